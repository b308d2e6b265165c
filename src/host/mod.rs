//! What is running on this machine: processes and containers.

pub mod container;
pub mod process;
