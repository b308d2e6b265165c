//! The reasons for which a job that seems idle is spared.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub enum Doubt {
    SilentNode { node: String },
    UnknownGpus,
    Gap { gpu: String },
    InstantReadings { gpu: String },
    Activity { gpu: String, signal: &'static str, percent: f64 },
    Power { gpu: String, watts: f64, most_watts: f64 },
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

    /// The `reason` in JSON and CSV.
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

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SilentNode { node } => write!(f, "there are no current readings from {node}"),
            Self::UnknownGpus => f.write_str(
                "sgpu is not certain which GPUs the job holds: run `sgpu doctor` on its nodes",
            ),
            Self::Gap { gpu } => write!(f, "the readings of {gpu} have a gap"),
            Self::InstantReadings { gpu } => {
                write!(f, "{gpu} gave only instant readings, which can miss work between them")
            }
            Self::Activity { gpu, signal, percent } => {
                write!(f, "{gpu} showed {signal} of {percent:.1}%")
            }
            Self::Power { gpu, watts, most_watts } => {
                write!(f, "{gpu} drew {watts:.0} W, and counts as idle only up to {most_watts:.0} W")
            }
            Self::OwnProcess { gpu } => {
                write!(f, "the job had a process on {gpu}, which it does not hold")
            }
            Self::UnexplainedWork { gpu } => write!(
                f,
                "{gpu} worked while no job held it and no process was seen, so that may be this job"
            ),
            Self::ProcessesNotListed { node } => write!(
                f,
                "{node} did not list the processes on its GPUs all that time, or runs an older sgpu"
            ),
            Self::NoGpuInSlurm => f.write_str("Slurm does not list a GPU for the job"),
            Self::NotRunning { state } => write!(f, "Slurm shows the job as {state}"),
            Self::SlurmSilent => f.write_str("Slurm could not be asked about the job"),
            Self::Heterogeneous => {
                f.write_str("the other components of this heterogeneous job would end with it")
            }
            Self::WarningNotSent => {
                f.write_str("its warning has not been sent: see `sgpu idle --acts`")
            }
            Self::NoAddress => f.write_str("its owner has no user name that makes a mail address"),
            Self::NoFreshReading => f.write_str(
                "no fresh reading came from its nodes in time: check their daemons and their clocks",
            ),
        }
    }
}
