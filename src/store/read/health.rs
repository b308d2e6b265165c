//! Reads the evidence for problems of GPUs and nodes.
