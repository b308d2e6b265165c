//! Drives the real binary. The modules under `slurm` need root and Slurm: see `tests/run`.

#[cfg(feature = "rig")]
mod amd;
mod collector;
mod commands;
mod compose;
mod containers;
mod daemon;
mod drivers;
mod faults;
#[cfg(feature = "rig")]
mod flood;
mod gpus;
mod hook;
mod import;
mod layers;
mod metrics;
#[cfg(feature = "rig")]
mod slurm;
mod support;
mod systemd;
#[cfg(feature = "rig")]
mod users;
mod web;
