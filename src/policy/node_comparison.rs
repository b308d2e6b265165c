//! Finds the nodes on which jobs fail more often, or run slower, than elsewhere.
