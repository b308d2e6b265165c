//! The rules that judge: findings, the idle policy, health, and what a report recommends. They do no
//! I/O and read no clock.

pub mod findings;
pub mod health;
pub mod idle;
pub mod node_comparison;
pub mod notify;
pub mod report;
