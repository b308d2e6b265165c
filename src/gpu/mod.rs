//! Readings from the GPUs' drivers. They are taken in a child process, because any call to a driver
//! can hang.
//!
//! [`GpuReader`] runs in the parent, and gives one [`Round`] for each poll. `child` is the other
//! side, and `protocol` has the lines that pass between the two.

mod amd;
mod card_states;
mod child;
mod child_process;
mod counter;
mod crash;
mod ecc;
mod energy;
mod energy_audit;
mod error_counter;
mod flops;
mod hardware;
mod history;
mod infiniband;
pub mod nvidia;
mod pci;
mod protocol;
mod reader;
mod schedule;
mod status;
mod sysfs;
mod traffic;
mod vendor_reader;

pub use amd::topology::render_nodes_in_rocm_order;
pub use child::{child_command, serve};
pub use child_process::STILL_STARTING;
pub use flops::add_flop_utilization;
pub use nvidia::dcgm::DcgmReader;
pub use pci::machine_has_gpus;
pub use protocol::PollReason;
pub use reader::{GpuReader, LostCard, Round};
pub use status::{GpuListing, statuses};
