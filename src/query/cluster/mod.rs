//! Joins Slurm's queue and nodes with what the daemons measure, for the live views.
//!
//! Slurm is asked as the user who runs this process, and applies its own privacy rule.

pub mod free;
pub mod idle;
pub mod obstacle;
pub mod queue;
pub mod snapshot;
