//! Works out from the nodes' last reports for how long a running job has been idle.

use std::collections::BTreeMap;

use super::{NodeEvidence, measured_gpus};
use crate::config::Idle;
use crate::model::query::Live;
use crate::model::{Millis, NodeStatus, RawJobId, Span, UnixMs};

/// The driver's samples of the last moments may not have reached a node's newest poll.
const DRIVER_LAG: Millis = Millis::SECOND;

/// What the nodes of one run last reported about its GPUs.
pub struct LiveReadings {
    pub nodes: Vec<NodeEvidence>,
    pub zero_since: UnixMs,
    /// The samples of every node should be complete up to this moment.
    pub complete_until: UnixMs,
    /// The node whose clock is furthest ahead shows at least this time now.
    pub latest_node_time: UnixMs,
    /// One line for each GPU, for people to read.
    pub gpu_summaries: Vec<String>,
}

impl LiveReadings {
    /// `stored_until` has the end of each node's stored readings. Returns None if no GPU of the
    /// job is being measured.
    pub fn of(
        job: RawJobId,
        node_names: &[String],
        live: &Live,
        stored_until: &BTreeMap<String, UnixMs>,
    ) -> Option<Self> {
        let mut nodes = Vec::new();
        let mut gpu_summaries = Vec::new();
        let mut zero_since = None;
        let mut latest_node_time = UnixMs::EPOCH;
        for name in node_names {
            let mut node =
                NodeEvidence { name: name.clone(), read_until: None, processes_listed: None };
            if let Some(report) = live.nodes.iter().find(|report| report.node == *name)
                && let Some(status) = &report.status
                && let Some(&read_until) = stored_until.get(name)
            {
                node.read_until = Some(read_until);
                node.processes_listed = processes_listed(status);
                latest_node_time = latest_node_time.max(read_until + report.age);
                for (gpu, zero_for) in measured_gpus(status, job) {
                    // The status can be newer than the stored readings.
                    let polled = gpu.processes_listed.map_or(read_until, |span| span.end);
                    zero_since = zero_since.max(Some(polled.max(read_until) - zero_for));
                    let uuid = gpu.uuid.as_ref().map_or("", |uuid| &uuid.0);
                    let under = if report.age < Millis::SECOND { "under " } else { "" };
                    gpu_summaries.push(format!(
                        "{name} GPU {} ({uuid}) at 0% for {}, in a reading {under}{} old",
                        gpu.label(),
                        zero_for.to_text(),
                        report.age.max(Millis::SECOND).to_text()
                    ));
                }
            }
            nodes.push(node);
        }
        let read_until = nodes.iter().filter_map(|node| node.read_until).min()?;
        Some(Self {
            nodes,
            zero_since: zero_since?,
            complete_until: read_until - DRIVER_LAG,
            latest_node_time,
            gpu_summaries,
        })
    }

    /// Returns the time whose samples the decision may need.
    pub fn sample_window(&self, settings: &Idle) -> Span {
        let max_idle_time = settings.cancel_after.or(settings.warn_after).unwrap_or_default();
        Span::new(self.complete_until - max_idle_time, UnixMs::NEVER)
    }
}

/// Returns the time in which the processes of every GPU of a node were listed.
fn processes_listed(status: &NodeStatus) -> Option<Span> {
    status.devices().map(|gpu| gpu.processes_listed).reduce(|a, b| Some(a?.within(b?)))?
}
