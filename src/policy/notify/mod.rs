//! The rules of notifications: which changes of a problem are news, and when a message may go.

pub mod pace;
pub mod problems;
