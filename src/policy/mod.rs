//! The rules that judge a job: its findings, and the idle policy. They do no I/O and read no clock.

pub mod findings;
pub mod health;
pub mod idle;
pub mod node_comparison;
pub mod notify;
