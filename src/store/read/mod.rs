//! The queries behind the views and the idle policy.

mod billed_runs;
pub mod chart;
mod demand;
pub mod gpu_types;
pub mod health;
pub mod idle_evidence;
pub mod imports;
pub mod names;
pub mod node_jobs;
mod queue_waits;
pub mod report;
pub mod runs;
pub mod stalls;
mod tally;
pub mod timeline;
pub mod totals;
