//! The insides of the `sgpu` program. This library has no public API: use the command.

mod accounting;
mod clock;
mod config;
mod exec;
mod gpu;
mod model;
mod process;
mod slurm;
mod store;
