//! What the service needs from the daemon or the collector in which it runs.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;

use crate::accounting::timekeeper::ServiceTime;
use crate::api::client::CollectorClient;
use crate::model::fault::Fault;
use crate::model::health::ProblemId;
use crate::model::{BootMs, DaemonCounters, Millis, NodeStatus};
use crate::sys::clock;

/// The state that a daemon's recording loop publishes for the code that answers queries.
#[derive(Clone, Debug, Default)]
pub struct DaemonState {
    /// Whether jobs are private. It is None until Slurm has answered.
    pub private: Option<bool>,
    pub status: NodeStatus,
    pub open_faults: Vec<Fault>,
    /// The time at which the recording loop last published this state.
    pub updated_at: BootMs,
    /// False on a login host, whose daemon only authenticates its users to the collector.
    pub is_node: bool,
    /// The reason why the collector is not getting the records, if it is not.
    pub unsent: Option<String>,
    pub counters: DaemonCounters,
    pub time: ServiceTime,
}

impl DaemonState {
    pub fn is_fresh(&self) -> bool {
        clock::boot() - self.updated_at < Millis::seconds(15)
    }

    /// Returns the node's status. If the recording has stalled, the GPUs, containers and ports
    /// are left out, so that old readings do not appear to be new.
    pub fn status(&self) -> NodeStatus {
        let mut status = self.status.clone();
        if !self.is_fresh() {
            status.gpus.clear();
            status.containers.clear();
            status.infiniband.clear();
        }
        status
    }
}

/// What Slurm tells a collector about the cluster in which the collector runs.
pub struct OwnCluster {
    pub name: String,
    pub private: Option<bool>,
    /// The nodes that have GPUs, and so should be reporting.
    pub gpu_nodes: Arc<[String]>,
    /// The nodes that Slurm has powered down.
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
    /// Takes the number of occurrences of each fault that an admin has acknowledged.
    fn acknowledge_faults(&self, faults: Vec<(ProblemId, i64)>) -> Result<()>;
    /// Tells the daemon that a query has found the database to be damaged.
    fn report_damage(&self);
}

/// The program in which the query service runs.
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
