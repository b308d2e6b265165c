//! The reasons for which a job that seems idle is spared.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub enum Doubt {
    SilentNode { node: String },
    UnknownGpus,
    Gap { gpu: String },
    InstantReadings { gpu: String },
    Activity { gpu: String, signal: &'static str, percent: f64 },
    Power { gpu: String, watts: f64, max_watts: f64 },
    OwnProcess { gpu: String },
    UnexplainedWork { gpu: String },
    ProcessesNotListed { node: String },
    NoGpuInSlurm,
    NotRunning { state: String },
    SlurmSilent,
    Heterogeneous,
    WarningNotSent,
    NoAddress,
    NoFreshReading,
}

impl Doubt {
    pub const NOT_RUNNING: &'static str = "not_running";

    /// Returns the code that JSON and CSV show as `reason`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::SilentNode { .. } => "silent_node",
            Self::UnknownGpus => "unknown_gpus",
            Self::Gap { .. } => "gap",
            Self::InstantReadings { .. } => "instant_readings",
            Self::Activity { .. } => "activity",
            Self::Power { .. } => "power",
            Self::OwnProcess { .. } => "process_on_other_gpu",
            Self::UnexplainedWork { .. } => "unexplained_work",
            Self::ProcessesNotListed { .. } => "processes_not_listed",
            Self::NoGpuInSlurm => "no_gpu_in_slurm",
            Self::NotRunning { .. } => Self::NOT_RUNNING,
            Self::SlurmSilent => "slurm_silent",
            Self::Heterogeneous => "heterogeneous",
            Self::WarningNotSent => "warning_not_sent",
            Self::NoAddress => "no_address",
            Self::NoFreshReading => "no_fresh_reading",
        }
    }
}

/// Each text completes the sentence "The job is spared, because ...".
impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SilentNode { node } => write!(f, "there are no current readings from {node}"),
            Self::UnknownGpus => f.write_str(
                "sgpu is not certain which GPUs the job holds: run `sgpu doctor` on its nodes",
            ),
            Self::Gap { gpu } => write!(f, "the readings of {gpu} have a gap"),
            Self::InstantReadings { gpu } => {
                write!(
                    f,
                    "the exact readings of {gpu} were missing or in doubt, so work could be missed"
                )
            }
            Self::Activity { gpu, signal, percent } => {
                write!(f, "{gpu} showed {signal} of {percent:.1}%")
            }
            Self::Power { gpu, watts, max_watts } => {
                write!(f, "{gpu} drew {watts:.0} W, and counts as idle only up to {max_watts:.0} W")
            }
            Self::OwnProcess { gpu } => {
                write!(f, "the job had a process on {gpu}, which Slurm did not give it")
            }
            Self::UnexplainedWork { gpu } => write!(
                f,
                "{gpu} was in use while no job held it, and sgpu could not trace that work to \
                 another user or job. It may be this job's work, such as a process started over \
                 ssh"
            ),
            Self::ProcessesNotListed { node } => write!(
                f,
                "{node} could not list its GPU processes for the whole idle time, \
                 or runs an older version of sgpu"
            ),
            Self::NoGpuInSlurm => f.write_str("Slurm does not list a GPU for the job"),
            Self::NotRunning { state } => write!(f, "Slurm shows the job as {state}"),
            Self::SlurmSilent => f.write_str("Slurm did not answer when sgpu asked about the job"),
            Self::Heterogeneous => f.write_str(
                "it is part of a heterogeneous job, and cancelling it would also end the other \
                 components",
            ),
            Self::WarningNotSent => {
                f.write_str("its warning email has not been sent: see `sgpu idle --acts`")
            }
            Self::NoAddress => {
                f.write_str("sgpu cannot make an email address from its owner's user name")
            }
            Self::NoFreshReading => f.write_str(
                "its nodes did not send a fresh reading in time: \
                 check their sgpu daemons and their clocks",
            ),
        }
    }
}
