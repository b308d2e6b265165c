//! Tests on a real Slurm, a fresh one for each.

mod amd;
mod clocks;
mod cluster;
mod containers;
mod dashboards;
mod decisions;
mod doctor;
mod faults;
mod federation;
mod gpu_map;
mod health;
mod host_use;
mod install;
mod kinds;
mod live;
mod load;
mod lost_gpu;
mod measuring;
mod node_states;
mod prometheus;
mod released;
mod rig;
mod setup;
mod site;
mod stalled;
mod states;
