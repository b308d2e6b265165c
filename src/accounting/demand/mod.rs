//! The rules behind `sgpu demand`. Each takes the runs of a window one at a time, so that the runs
//! are read once, and counts a run by its GPU time.

mod fits;
mod occupancy;
mod reasons;
mod sizes;
#[cfg(test)]
mod tests;
mod waits;

pub use fits::FitTally;
pub use occupancy::OccupancyTally;
pub use reasons::{PartitionTypes, cause_of, coverage_of, waits_by_reason};
pub use waits::WaitTally;
