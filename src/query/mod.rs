//! Answers every question for a given caller.

pub mod access;
pub mod idle;
pub mod live;
pub mod local_gpus;
pub mod report;
pub mod runs;
pub mod service;
pub mod test_mail;

pub use runs::Query;
