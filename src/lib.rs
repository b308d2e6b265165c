//! The insides of the `sgpu` program. This library has no public API: use the command.
//!
//! docs/architecture.md describes the layers. Imports point down this list.

mod cli;
mod collector;
mod daemon;
mod hook;
mod web;

mod api;
mod duties;
mod home;

mod graph;
mod metrics;
mod output;
mod report;

mod compose;
mod container;
mod gpu;
mod mail;
mod process;
mod slurm;
mod store;

mod accounting;
mod findings;
mod schedule;

mod clock;
mod config;
mod exec;
mod listen;
mod model;
mod panics;
mod systemd;
mod tls;
mod when;

#[cfg(test)]
mod fuzz;

#[doc(hidden)]
pub use cli::main;
