//! Runs Slurm's commands, and reads its config files and hook variables.
//! Only this module parses Slurm's text. The rest of sgpu gets typed values.

mod accounts;
mod allocation;
mod call_log;
mod client;
pub mod conf;
mod conf_file;
mod configless;
pub mod controller_clock;
pub mod dump;
mod exclusive;
pub mod fit;
mod gres;
pub mod holdings;
pub mod hook_config;
pub mod hostlist;
mod job_reports;
pub mod js1;
mod node_state;
mod nodes;
mod overview;
mod queue;
mod reservations;
mod site;
mod sluid;
pub mod slurmd_gres;
pub mod spool;
mod text;
mod unknown;

pub use accounts::AccountListing;
pub use client::SlurmClient;
pub use configless::Shipping;
pub use job_reports::{AllocationCache, NodeJobsQuery};
pub use nodes::{GpuModelCount, SlurmNode, node_warnings, off_nodes};
pub use overview::{LIVE_COMMAND, Overview, OverviewPurpose};
pub use queue::{QueueFilter, QueueJob};
pub use site::HookSettings;
pub use sluid::Sluid;
pub use text::{memory_from_flag, state_from_flag, time_from_flag};
pub use waiting::waiting_jobs;

#[cfg(test)]
mod capture_tests;
#[cfg(test)]
mod fuzz_tests;
mod waiting;
