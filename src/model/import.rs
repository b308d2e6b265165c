//! Runs that are imported from `sacct`.

use super::{Job, Mib, Millis, Minor, Share, Span};

/// One run as `sacct` reported it.
#[derive(Clone, Debug, PartialEq)]
pub struct Import {
    /// The run's cluster. None means the cluster that the store already has.
    pub cluster: Option<String>,
    /// The job. Its raw id is 0 if only an id such as `123_4` is known for an array task.
    pub job: Job,
    pub span: Span,
    pub gpus: Vec<ImportedGpus>,
    pub cpu_time: Option<Millis>,
    pub ram_peak: Option<Mib>,
}

/// A group of an imported run's GPUs that are the same in everything that is known about them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImportedGpus {
    pub node: String,
    pub model: String,
    pub count: u32,
    /// The share that the run held of each GPU.
    pub share: Share,
    pub held: Millis,
    pub minor: Option<Minor>,
    pub utilization_percent: Option<f64>,
    pub memory_peak: Option<Mib>,
    pub memory_total: Option<Mib>,
}

/// The result of an import, as numbers of runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Imported {
    pub new: u64,
    /// These runs had been imported before, and were updated with what this import adds.
    pub again: u64,
    /// These runs were recorded by a daemon, whose figures are kept.
    pub recorded: u64,
    /// These are the runs in `again` whose times had been read in another time zone.
    pub retimed: u64,
}
