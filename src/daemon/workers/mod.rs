//! The threads that wait for something slow, so that the recording loop never does.

pub mod container_scanner;
pub mod pusher;
pub mod replicator;
pub mod slurm_poller;
