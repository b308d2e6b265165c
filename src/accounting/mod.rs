//! The rules of the books. Pure: no I/O and no clock.
//!
//! Hooks and Slurm's answers become records (`reconciler`), readings become samples (`trace`),
//! and any span's figures are a function of the two (`books`). So a fact that comes late is
//! handled by booking its span again.

pub mod hardware_events;
pub mod inventory;
pub mod mapping;
pub mod misdating;
pub mod reading_buffer;
pub mod reconciler;
pub mod redating;
pub mod run_evidence;
pub mod spread;
mod sum;
pub mod tenancy;
pub mod timebase;
pub mod timekeeper;
pub mod timeline;
pub mod totals;

#[cfg(test)]
mod balance_tests;
