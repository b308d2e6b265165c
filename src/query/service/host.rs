//! What the service needs from the daemon or the collector in which it runs.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;

use crate::accounting::timekeeper::ServiceTime;
use crate::api::client::CollectorClient;
use crate::model::{BootMs, DaemonCounters, Millis, NodeStatus};
use crate::sys::clock;

/// What a daemon's recording side tells its serving side.
#[derive(Clone, Debug, Default)]
pub struct DaemonState {
    /// Unknown until Slurm has answered.
    pub private: Option<bool>,
    pub status: NodeStatus,
    /// When the recording last told it.
    pub told: BootMs,
    /// False on a login host, whose daemon only vouches for its users.
    pub is_node: bool,
    /// Why the collector is not getting the records.
    pub unsent: Option<String>,
    pub vitals: DaemonCounters,
    pub time: ServiceTime,
}

impl DaemonState {
    pub fn is_fresh(&self) -> bool {
        clock::boot() - self.told < Millis::seconds(15)
    }

    /// If the recording has stalled, its last readings are not passed off as new.
    pub fn status(&self) -> NodeStatus {
        let mut status = self.status.clone();
        if !self.is_fresh() {
            (status.gpus, status.containers) = Default::default();
        }
        status
    }
}

/// What Slurm tells a collector of the cluster that it is in.
pub struct OwnCluster {
    pub name: String,
    pub private: Option<bool>,
    /// Those that should be reporting.
    pub gpu_nodes: Arc<[String]>,
    /// Those that Slurm has powered down.
    pub off_nodes: Arc<BTreeSet<String>>,
}

/// What the service can ask of a daemon's recording loop. Each call may block.
pub trait DaemonControl: Send + Sync {
    /// Returns when the GPUs have just been read, or when that takes too long.
    fn refresh_readings(&self);
    /// Returns when the store and the collector are up to date, or when that takes too long.
    fn refresh_records(&self);
    /// Returns when the containers have just been listed, or when that takes too long.
    fn refresh_containers(&self);
    fn set_gpus_released(&self, is_released: bool) -> Result<()>;
    /// A query has found that the database is damaged.
    fn report_damage(&self);
}

pub enum Host {
    Daemon {
        state: watch::Receiver<DaemonState>,
        control: Arc<dyn DaemonControl>,
        collector: Option<Arc<CollectorClient>>,
    },
    Collector {
        own_cluster: Box<dyn Fn() -> Option<OwnCluster> + Send + Sync>,
        time: watch::Receiver<ServiceTime>,
    },
}
