//! Jobs that hang while their GPUs read as busy.
