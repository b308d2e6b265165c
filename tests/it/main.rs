//! Drives the real binary. The modules under `slurm` need root and Slurm: see `tests/run`.

#[cfg(feature = "rig")]
mod amd;
mod bad_nodes;
mod bill;
mod budget;
mod collector;
mod commands;
mod compose;
mod containers;
mod daemon;
mod demand;
mod drivers;
mod faults;
#[cfg(feature = "rig")]
mod flood;
mod gpus;
mod groups;
mod health;
mod hook;
mod import;
mod layers;
mod links;
mod metrics;
mod notify;
#[cfg(feature = "rig")]
mod slurm;
mod support;
mod systemd;
#[cfg(feature = "rig")]
mod users;
mod web;
mod weekly_report;
