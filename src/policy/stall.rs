//! Finds jobs that hang while their GPUs read as busy.
