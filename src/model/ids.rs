//! The ids of jobs, users, devices and stored rows. Each has its own type, so that they cannot be
//! mixed up.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::number;

number! {
    /// Slurm's own job number. Each array task and heterogeneous component has one.
    RawJobId(u32)
}
number! {
    /// A Unix user id.
    Uid(u32)
}
number! {
    /// A process id.
    Pid(u32)
}
number! {
    /// A position in slurmd's list of GPUs. It is neither a minor number nor a [`GpuIndex`].
    SlurmIndex(u32)
}
number! {
    /// A GPU's minor number, which is the N of `/dev/nvidiaN` or of `/dev/dri/renderDN`.
    Minor(u32)
}
number! {
    /// The number that nvidia-smi or amd-smi prints. On a node with both makes, the AMD cards are
    /// numbered after the NVIDIA cards. It can change at boot, so it is never a key.
    GpuIndex(u32)
}
number! {
    /// The N of an AMD card's `/dev/dri/cardN`.
    CardNumber(u32)
}
number! {
    /// The id of an epoch, which is one incarnation of one node's database. The table is named
    /// `stream`.
    EpochId(i64)
}
number! {
    /// The id of a device. It is unique within its epoch.
    DeviceId(i64)
}
number! {
    /// The id of one node's record of one run. It is unique within its epoch.
    RecordId(i64)
}
number! {
    /// The database id of a run.
    RunId(i64)
}
number! {
    /// The id of a combination of cluster, user, account and partition, to which time is accounted.
    OwnerId(i64)
}

impl Uid {
    pub const ROOT: Self = Self(0);

    /// Returns false for system accounts and for `nobody`.
    pub fn is_human(self) -> bool {
        self.0 >= 1000 && self.0 != 65534
    }
}

/// The UUID of a card or a MIG instance, which stays the same across reboots.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GpuUuid(pub String);

/// A job id as users type it: `123`, `123_4` for an array task, or `123+1` for a component of a
/// heterogeneous job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum JobId {
    Plain(RawJobId),
    Task(RawJobId, u32),
    Component(RawJobId, u32),
}

impl JobId {
    /// Returns the id of the whole array or heterogeneous job, or a plain job's own id.
    pub fn leader(self) -> RawJobId {
        match self {
            Self::Plain(id) | Self::Task(id, _) | Self::Component(id, _) => id,
        }
    }

    /// Returns true if this id refers to the job with the given shown id and raw id. A plain id
    /// matches a raw id, and also every task of an array and every component of a heterogeneous
    /// job.
    pub fn names(self, shown: Self, raw: RawJobId) -> bool {
        [shown, Self::Plain(raw), Self::Plain(shown.leader())].contains(&self)
    }

    /// Parses an id. A step, such as `123.0` or `123.batch`, gives the id of its job.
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
