use std::fmt;

use serde::{Deserialize, Serialize};

use super::number;

number! {
    /// Slurm's own job number. Each array task and heterogeneous component has one.
    RawJobId(u32)
}
number! { Uid(u32) }
number! { Pid(u32) }
number! {
    /// A position in slurmd's list of GPUs: neither a minor nor an NVML index.
    SlurmIndex(u32)
}
number! {
    /// The N of `/dev/nvidiaN`.
    Minor(u32)
}
number! {
    /// The number that nvidia-smi prints. It can change at boot, so it is never a key.
    GpuIndex(u32)
}
number! {
    /// One life of one node's database.
    EpochId(i64)
}
number! {
    /// A device, numbered within its stream.
    DeviceId(i64)
}
number! {
    /// One node's record of one run, numbered within its stream.
    RecordId(i64)
}
number! { RunId(i64) }
number! {
    /// A combination of cluster, user, account and partition that time is booked to.
    OwnerId(i64)
}

impl Uid {
    pub const ROOT: Self = Self(0);

    /// False for the system's accounts, and for `nobody`.
    pub fn is_human(self) -> bool {
        self.0 >= 1000 && self.0 != 65534
    }
}

/// A device's lasting name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GpuUuid(pub String);

/// A job as users name it: `123`, `123_4` or `123+1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum JobId {
    Plain(RawJobId),
    Task(RawJobId, u32),
    Component(RawJobId, u32),
}

impl JobId {
    /// The id that a whole array or heterogeneous job goes by.
    pub fn leader(self) -> RawJobId {
        match self {
            Self::Plain(id) | Self::Task(id, _) | Self::Component(id, _) => id,
        }
    }

    /// A plain id is a raw id, or that of a whole array or heterogeneous job.
    pub fn names(self, shown: Self, raw: RawJobId) -> bool {
        [shown, Self::Plain(raw), Self::Plain(shown.leader())].contains(&self)
    }

    /// A step (`123.0`, `123.batch`) names its job.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().split('.').next()?;
        Some(match (text.split_once('_'), text.split_once('+')) {
            (Some((id, task)), _) => Self::Task(id.parse().ok()?, task.parse().ok()?),
            (_, Some((id, offset))) => Self::Component(id.parse().ok()?, offset.parse().ok()?),
            _ => Self::Plain(text.parse().ok()?),
        })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(id) => write!(f, "{id}"),
            Self::Task(id, task) => write!(f, "{id}_{task}"),
            Self::Component(id, offset) => write!(f, "{id}+{offset}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_ids_are_read_as_slurm_spells_them() {
        for (text, shown) in [
            ("123", Some("123")),
            ("120_7", Some("120_7")),
            ("130+1", Some("130+1")),
            ("120.batch", Some("120")),
            ("120_7.0", Some("120_7")),
            ("120_[4-10%2]", None),
            ("train", None),
            ("99999999999", None),
        ] {
            let id = JobId::parse(text).map(|id| id.to_string());
            assert_eq!(id.as_deref(), shown, "{text}");
        }
    }
}
