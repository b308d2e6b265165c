//! What a collector knows from each node's last batch: which nodes are silent, and which retired.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use crate::model::query::Scope;
use crate::model::replication::{Batch, Cursor};
use crate::model::{
    Coverage, EpochId, KnownBy, Millis, MissingNode, NodeReport, RunId, Span, UnixMs,
};
use crate::store::sql::row::{Where, columns, map_columns, params};
use crate::store::write::node::EPOCH_COLUMNS;
use crate::store::{NodeEpoch, Store};

const CONTACT: &str =
    "life, seq, floor_ms, closed_ms, replaced, seen_ms, overdue_ms, behind, boot_id, private";
const JOINED: &str = "stream s JOIN contact c ON c.stream = s.id";
/// A node is silent once it has missed two batches and a retry, which takes this long.
const RETRY: Millis = Millis::seconds(10);

/// What the collector knows of one epoch from its last batch.
#[derive(Clone, Debug)]
pub(in crate::store) struct Contact {
    pub cursor: Cursor,
    /// An earlier epoch of the node accounts for the time before this.
    pub floor: UnixMs,
    /// When the epoch was retired or replaced, or `NEVER` while it is in service.
    pub closed: UnixMs,
    /// A later epoch has taken over the node's name.
    pub replaced: bool,
    pub seen: UnixMs,
    /// From this moment on, the node counts as silent.
    pub overdue: UnixMs,
    /// The node has changes that it has not sent yet.
    pub behind: bool,
    pub boot_id: Option<String>,
    /// What the node's Slurm says of `PrivateData`.
    pub private: Option<bool>,
}
columns!(Cursor { daemon_start_id: String, seq: i64 });
columns!(Contact {
    cursor: Cursor, floor: UnixMs, closed: UnixMs, replaced: bool, seen: UnixMs, overdue: UnixMs,
    behind: bool, boot_id: Option<String>, private: Option<bool>,
});

impl Default for Contact {
    fn default() -> Self {
        let never_yet = UnixMs::EPOCH;
        Self {
            cursor: Cursor::default(),
            floor: never_yet,
            closed: UnixMs::NEVER,
            replaced: false,
            seen: never_yet,
            overdue: never_yet,
            behind: true,
            boot_id: None,
            private: None,
        }
    }
}

impl Contact {
    /// Notes that a batch has arrived. A retired node that reports again is back in service.
    pub fn note_batch(&mut self, batch: &Batch, now: UnixMs) {
        let interval = batch.interval.clamp(Millis::ZERO, Millis::HOUR);
        self.seen = now;
        self.overdue = now + interval + interval + RETRY;
        self.closed = UnixMs::NEVER;
        self.behind = batch.changes.as_ref().is_none_or(|changes| changes.more);
        self.boot_id.clone_from(&batch.boot_id);
        self.private = batch.private.or(self.private);
    }

    pub fn is_reporting(&self, now: UnixMs) -> bool {
        now < self.overdue && self.closed == UnixMs::NEVER
    }
}

fn in_service(scope: &Scope) -> Where {
    let mut conditions = Where::default();
    conditions.on_nodes(scope).and("c.closed_ms = ?", params![UnixMs::NEVER]);
    conditions
}

impl Store {
    fn contacts(&self, conditions: &Where) -> Result<Vec<(NodeEpoch, Contact)>> {
        let sql = format!(
            "SELECT {}, {CONTACT} FROM {JOINED} WHERE {}",
            map_columns(EPOCH_COLUMNS, "s.{}"),
            conditions.sql()
        );
        self.db.all(&sql, &conditions.params)
    }

    pub(in crate::store) fn contact(&self, token: &str) -> Result<Option<(NodeEpoch, Contact)>> {
        Ok(self.contacts(Where::default().and("s.token = ?", params![token]))?.pop())
    }

    /// The newest epoch of each node of this name.
    pub(in crate::store) fn contacts_of(
        &self,
        node: &str,
        cluster: Option<&str>,
    ) -> Result<Vec<(NodeEpoch, Contact)>> {
        let mut conditions = Where::default();
        conditions
            .and("s.node = ? AND c.replaced = 0", params![node])
            .one_of("s.cluster", cluster.as_slice());
        self.contacts(&conditions)
    }

    pub(in crate::store) fn put_contact(&self, epoch: EpochId, contact: &Contact) -> Result<()> {
        self.db.upsert("contact", "stream", &format!("stream, {CONTACT}"), &params![epoch, contact])
    }

    /// Stores a contact that is closed, and ends the epoch's open records at its last data.
    pub(in crate::store) fn close_epoch(&self, epoch: &NodeEpoch, contact: &Contact) -> Result<()> {
        self.put_contact(epoch.id, contact)?;
        let sql = "UPDATE record SET end_ms = CASE WHEN start_ms > ? THEN start_ms ELSE ? END, \
            end_by = ? \
            WHERE stream = ? AND end_ms = ? RETURNING run";
        let end = epoch.known.end;
        let runs: Vec<RunId> =
            self.db.all(sql, &params![end, end, KnownBy::LastSeen, epoch.id, UnixMs::NEVER])?;
        runs.into_iter().try_for_each(|run| self.refresh_run(run))
    }

    /// From `at` on, the node no longer counts as capacity, and is not reported as missing.
    pub fn retire(&self, node: &str, cluster: Option<&str>, at: UnixMs, now: UnixMs) -> Result<()> {
        match &self.contacts_of(node, cluster)?[..] {
            [] => bail!("no node {node} has ever reported here: `sgpu gpus -a` lists the nodes"),
            [(epoch, contact)] => {
                ensure!(
                    !contact.is_reporting(now),
                    "{node} reported a moment ago: stop its daemon, and try again in a minute or \
                     two"
                );
                self.close_epoch(
                    epoch,
                    &Contact { closed: at.min(now).max(epoch.known.end), ..contact.clone() },
                )
            }
            _ => bail!("several clusters have a node {node}: name one with -M"),
        }
    }

    /// How fresh the records of some nodes are, and which lack something before `until`.
    pub fn coverage(&self, scope: &Scope, until: UnixMs) -> Result<Coverage> {
        let now = self.now()?;
        let nodes = in_service(scope);
        let mut heard = nodes.clone();
        heard.and("c.overdue_ms > ?", params![now]);
        let sql = format!("SELECT MIN(c.seen_ms) FROM {JOINED} WHERE {}", heard.sql());
        let oldest: Option<UnixMs> = self.db.value(&sql, &heard.params)?;

        let mut missing_nodes = nodes;
        missing_nodes
            .and("c.overdue_ms <= ? OR c.behind = 1", params![now])
            .and("s.end_ms < ?", params![until]);
        let missing_node = |(epoch, _): (NodeEpoch, Contact)| MissingNode {
            cluster: epoch.cluster,
            node: epoch.node,
            since: epoch.known.end,
        };
        let mut missing_nodes: Vec<MissingNode> =
            self.contacts(&missing_nodes)?.into_iter().map(missing_node).collect();
        missing_nodes.sort_by(|a, b| (&a.cluster, &a.node).cmp(&(&b.cluster, &b.node)));
        Ok(Coverage { age: oldest.map(|seen| Span::new(seen, now).len()), missing_nodes })
    }

    /// The moment up to which a running job's readings have arrived from the nodes that report on
    /// time. It is None if there is no such node, as in a daemon's store.
    pub fn run_received_until(&self, run: RunId) -> Result<Option<UnixMs>> {
        let sql = format!(
            "SELECT MIN(s.end_ms) FROM {JOINED} JOIN record r ON r.stream = s.id \
             WHERE r.run = ? AND r.end_ms = ? AND c.overdue_ms > ? AND c.behind = 0"
        );
        self.db.value(&sql, &params![run, UnixMs::NEVER, self.now()?])
    }

    /// Takes the nodes that Slurm has powered down off the list of those that lack
    /// records. One that
    /// left with a run open, or with records still to send, does lack some and stays on it.
    pub fn excuse_powered_down(
        &self,
        cluster: &str,
        off_nodes: &BTreeSet<String>,
        coverage: &mut Coverage,
    ) -> Result<()> {
        let is_off =
            |missing: &MissingNode| missing.cluster == cluster && off_nodes.contains(&missing.node);
        if !coverage.missing_nodes.iter().any(is_off) {
            return Ok(());
        }
        let sql = format!(
            "SELECT s.node FROM {JOINED} WHERE s.cluster = ? AND c.closed_ms = ? AND (c.behind = 1 \
             OR EXISTS (SELECT 1 FROM record r WHERE r.stream = s.id AND r.end_ms = ?))"
        );
        let unfinished: Vec<String> =
            self.db.all(&sql, &params![cluster, UnixMs::NEVER, UnixMs::NEVER])?;
        coverage
            .missing_nodes
            .retain(|missing| !is_off(missing) || unfinished.contains(&missing.node));
        Ok(())
    }

    pub fn node_reports(&self, scope: &Scope) -> Result<Vec<NodeReport>> {
        let now = self.now()?;
        let nodes = in_service(scope);
        let sql = format!(
            "SELECT s.cluster, s.node, c.seen_ms, c.overdue_ms, t.readings FROM {JOINED} \
             JOIN status t ON t.stream = s.id WHERE {}",
            nodes.sql()
        );
        let rows: Vec<(String, String, UnixMs, UnixMs, String)> =
            self.db.all(&sql, &nodes.params)?;
        let mut reports = Vec::new();
        for (cluster, node, seen, overdue, readings) in rows {
            let mut status = None;
            if now < overdue {
                match serde_json::from_str(&readings) {
                    Ok(parsed) => status = Some(parsed),
                    Err(error) => {
                        tracing::debug!("cannot read the status of node {node:?}: {error}")
                    }
                }
            }
            reports.push(NodeReport { cluster, node, age: Span::new(seen, now).len(), status });
        }
        Ok(reports)
    }

    /// When the last batch from any node arrived.
    pub fn last_batch_time(&self) -> Result<Option<UnixMs>> {
        self.db.value("SELECT MAX(seen_ms) FROM contact WHERE seen_ms > 0", &[])
    }

    /// Returns those of the given nodes that have never reported.
    pub fn never_reported(&self, cluster: &str, nodes: &[String]) -> Result<Vec<String>> {
        let known: BTreeSet<String> = self
            .db
            .all("SELECT node FROM stream WHERE cluster = ?", &params![cluster])?
            .into_iter()
            .collect();
        Ok(nodes.iter().filter(|node| !known.contains(*node)).cloned().collect())
    }

    /// What each cluster's nodes say of `PrivateData`.
    pub fn privacy(&self) -> Result<BTreeMap<String, Option<bool>>> {
        let sql = format!(
            "SELECT s.cluster, MAX(c.private) FROM {JOINED} WHERE c.replaced = 0 GROUP BY 1"
        );
        Ok(self.db.all(&sql, &[])?.into_iter().collect())
    }

    /// The GPU time in a window after the last records of nodes that fell silent.
    pub(in crate::store) fn silent_gpu_time(&self, scope: &Scope, window: Span) -> Result<Millis> {
        let by_node = self.silent_gpu_time_by_node(scope, window)?;
        Ok(Millis(by_node.into_iter().map(|(_, time)| time.0).sum()))
    }

    /// A node is listed once for each of its epochs.
    pub(in crate::store) fn silent_gpu_time_by_node(
        &self,
        scope: &Scope,
        window: Span,
    ) -> Result<Vec<(String, Millis)>> {
        let mut silent = Where::default();
        silent.on_nodes(scope).and(
            "c.overdue_ms <= ? OR c.behind = 1 OR c.closed_ms < ?",
            params![self.now()?, UnixMs::NEVER],
        );
        let sql = format!(
            "SELECT s.node, s.end_ms, c.closed_ms, COUNT(*) FROM {JOINED} \
             JOIN device d ON d.stream = s.id \
             WHERE d.parent IS NULL AND d.end_ms = ? AND {} GROUP BY s.id, 1, 2, 3",
            silent.sql()
        );
        let gaps: Vec<(String, Span, i64)> =
            self.db.all(&sql, &[params![UnixMs::NEVER], silent.params].concat())?;
        let gpu_time = |(node, gap, cards): (String, Span, i64)| {
            (node, Millis(gap.within(window).len().0 * cards))
        };
        Ok(gaps.into_iter().map(gpu_time).collect())
    }
}
