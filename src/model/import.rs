//! Runs that are imported from `sacct`.

use super::{Job, Mib, Millis, Minor, Share, Span};

/// A run as `sacct` told of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Import {
    /// None for the one that the store already has.
    pub cluster: Option<String>,
    /// Its raw id is 0 where only an array task's own is known.
    pub job: Job,
    pub span: Span,
    pub gpus: Vec<ImportedGpus>,
    pub cpu_time: Option<Millis>,
    pub ram_peak: Option<Mib>,
}

/// Some GPUs of an imported run that are alike in all that is known.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImportedGpus {
    pub node: String,
    pub model: String,
    pub count: u32,
    /// Of each.
    pub share: Share,
    pub held: Millis,
    pub minor: Option<Minor>,
    pub utilization_percent: Option<f64>,
    pub memory_peak: Option<Mib>,
    pub memory_total: Option<Mib>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Imported {
    pub new: u64,
    /// They had been imported before, and have taken what this import adds.
    pub again: u64,
    /// A daemon has recorded them, and its figures stand.
    pub recorded: u64,
    /// Of those imported again, the ones that had been read in another time zone.
    pub retimed: u64,
}
