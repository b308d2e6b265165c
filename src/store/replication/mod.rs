//! Copies a node's changes into a collector's store, each exactly once.

pub mod contacts;
pub mod fresh_readings;
pub mod ingest;
pub mod journal;
pub mod rejected;
pub mod retry_rules;
mod validate;
