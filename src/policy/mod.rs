//! The rules that judge a job: its findings, and the idle policy. They do no I/O and read no clock.

pub mod findings;
pub mod idle;
