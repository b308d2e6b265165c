//! Processes, from `/proc` and the cgroup tree: whose they are, and what they use.

mod cgroup;
mod counters;
mod exits;
mod meter;
mod origin;
mod table;
mod users;

pub use origin::{mount_namespace, origin};
pub use table::{ProcessOwner, ProcessTable, from_ticks};
pub use users::{UserIds, Users, user_id, user_name};
