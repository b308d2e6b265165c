//! The queries that users may ask: the messages, who may see what, the server and its client.

pub mod client;
mod questions;
pub mod server;

pub use questions::{JobQuestion, JobRun, Live, LiveQuestion, LiveRun, Question, Reply};
