//! Slurm's commands, config files and hook variables. Its text goes no further than here.

mod client;
pub mod conf;
mod gres;
pub mod hostlist;
mod nodes;
mod queue;
mod sightings;
mod site;
pub mod spool;
mod text;

pub use client::Client;
pub use nodes::SlurmNode;
pub use queue::{QueueFilter, QueueJob};
pub use sightings::Grants;
pub use text::state_from_flag;
