//! The insides of the `sgpu` program. This library has no public API: use the command.
//!
//! docs/architecture.md describes the layers. Imports point down this list.

mod cli;

mod collector;
mod daemon;
mod web;

mod scheduler;

mod render;

mod query;

mod api;

mod compose;
mod gpu;
mod host;
mod mail;
mod slurm;
mod store;

mod accounting;
mod policy;

mod sys;

mod config;

mod wire;

mod model;

#[cfg(test)]
mod fuzz;

#[doc(hidden)]
pub use crate::cli::main;
