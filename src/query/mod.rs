//! Answers every question for a given caller.

pub mod access;
pub mod idle;
pub mod live;
pub mod local_gpus;
pub mod report;
pub mod runs;
pub mod service;
pub mod test_mail;

pub use idle::{ActsQuestion, ReplayQuestion};
pub use live::{
    ContainersQuestion, GpusQuestion, Live, LiveQuestion, LiveRun, Subject, TimelineQuestion,
};
pub use report::ReviewQuestion;
pub use runs::{JobQuestion, JobRun, Question, Reply};
