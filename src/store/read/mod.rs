//! The queries behind the views and the idle policy.

pub mod chart;
pub mod health;
pub mod idle_evidence;
pub mod imports;
pub mod node_jobs;
pub mod report;
pub mod runs;
pub mod stalls;
pub mod timeline;
pub mod totals;
