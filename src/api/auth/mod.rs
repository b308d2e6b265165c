//! Proves who sends a request between hosts, with MUNGE or with a shared key.

pub mod identity;
pub mod munge;
