//! The rules of accounting. This code is pure: it does no I/O and reads no clock.
//!
//! Hook events and Slurm's answers become records (`reconciler`), and GPU readings become samples
//! (`reading_buffer`). The totals of any span are a function of those two (`totals`). So when a
//! fact arrives late, its span is simply computed again.
//!
//! The records of a job's nodes are merged into one run (`run_merging`), and runs from `sacct` are
//! matched with those that are already stored (`import_matching`).

pub mod billing;
pub mod budget;
pub mod demand;
pub mod email_retry;
pub mod faults;
pub mod gpu_types;
pub mod grouping;
pub mod hardware_events;
pub mod import_matching;
pub mod inventory;
pub mod mapping;
pub mod misdating;
pub mod node_metrics;
pub mod queue_waits;
pub mod reading_buffer;
pub mod reconciler;
pub mod redating;
pub mod run_evidence;
pub mod run_merging;
pub mod run_statistics;
pub mod spans;
pub mod spread;
pub mod stall;
mod sum;
pub mod tenancy;
pub mod timebase;
pub mod timekeeper;
pub mod timeline;
pub mod totals;

#[cfg(test)]
mod balance_tests;
