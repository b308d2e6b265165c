//! Reads how jobs fared on each node.
