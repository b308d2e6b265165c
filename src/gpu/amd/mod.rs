//! Reads AMD's cards from the files that the amdgpu driver has under `/sys`.
//!
//! It loads no library, and never opens `/dev/kfd`: while anyone holds that open, an admin cannot
//! change a card's partitions.

mod card;
pub mod child;
mod counters;
mod identity;
mod power;
mod processes;
mod sysfs;
mod table;
pub mod topology;
mod utilization;
