//! What a collector knows of each node's last word: who is silent, and who is retired.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use crate::model::query::Scope;
use crate::model::replication::{Batch, Cursor};
use crate::model::{
    Coverage, EpochId, KnownBy, Millis, MissingNode, NodeReport, RunId, Span, UnixMs,
};
use crate::store::sql::row::{Where, columns, each, params};
use crate::store::write::node::STREAM;
use crate::store::{NodeEpoch, Store};

const CONTACT: &str =
    "life, seq, floor_ms, closed_ms, replaced, seen_ms, overdue_ms, behind, boot_id, private";
const JOINED: &str = "stream s JOIN contact c ON c.stream = s.id";
/// A node is silent once it has missed two batches, and the retry of the second.
const RETRY: Millis = Millis::seconds(10);

#[derive(Clone, Debug)]
pub(in crate::store) struct Contact {
    pub cursor: Cursor,
    pub floor: UnixMs,
    pub closed: UnixMs,
    pub replaced: bool,
    pub seen: UnixMs,
    pub overdue: UnixMs,
    pub behind: bool,
    pub boot_id: Option<String>,
    pub private: Option<bool>,
}
columns!(Cursor { life: String, seq: i64 });
columns!(Contact { cursor: Cursor, floor: UnixMs, closed: UnixMs, replaced: bool, seen: UnixMs, overdue: UnixMs, behind: bool, boot_id: Option<String>, private: Option<bool> });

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
    /// A retired node that speaks again is back in service.
    pub fn hear(&mut self, batch: &Batch, now: UnixMs) {
        let interval = batch.interval.clamp(Millis::ZERO, Millis::HOUR);
        (self.seen, self.overdue, self.closed) =
            (now, now + interval + interval + RETRY, UnixMs::NEVER);
        self.behind = batch.changes.as_ref().is_none_or(|changes| changes.more);
        self.boot_id.clone_from(&batch.boot_id);
        self.private = batch.private.or(self.private);
    }

    pub fn is_heard(&self, now: UnixMs) -> bool {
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
            each(STREAM, "s.{}"),
            conditions.sql()
        );
        self.db.all(&sql, &conditions.params)
    }

    pub(in crate::store) fn contact(&self, token: &str) -> Result<Option<(NodeEpoch, Contact)>> {
        Ok(self.contacts(Where::default().and("s.token = ?", params![token]))?.pop())
    }

    /// The newest stream of each node of this name.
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

    /// Stores a contact that is closed, and ends the stream's open records where it last saw them.
    pub(in crate::store) fn close(&self, epoch: &NodeEpoch, contact: &Contact) -> Result<()> {
        self.put_contact(epoch.id, contact)?;
        let sql = "UPDATE record SET end_ms = CASE WHEN start_ms > ? THEN start_ms ELSE ? END, end_by = ? \
            WHERE stream = ? AND end_ms = ? RETURNING run";
        let end = epoch.known.end;
        let runs: Vec<RunId> =
            self.db.all(sql, &params![end, end, KnownBy::LastSeen, epoch.id, UnixMs::NEVER])?;
        runs.into_iter().try_for_each(|run| self.refresh_run(run))
    }

    /// The node is no longer capacity from `at` on, and is no longer missed.
    pub fn retire(&self, node: &str, cluster: Option<&str>, at: UnixMs, now: UnixMs) -> Result<()> {
        match &self.contacts_of(node, cluster)?[..] {
            [] => bail!("no node {node} has ever reported here: check its name"),
            [(epoch, contact)] => {
                ensure!(
                    !contact.is_heard(now),
                    "{node} reported a moment ago: stop its daemon, and try again in a minute or two"
                );
                self.close(
                    epoch,
                    &Contact { closed: at.min(now).max(epoch.known.end), ..contact.clone() },
                )
            }
            _ => bail!("several clusters have a node {node}: name one with -M"),
        }
    }

    /// How fresh the records of some nodes are, and which lack something before `until`.
    pub fn coverage(&self, scope: &Scope, until: UnixMs) -> Result<Coverage> {
        let (now, nodes) = (self.now()?, in_service(scope));
        let mut heard = nodes.clone();
        heard.and("c.overdue_ms > ?", params![now]);
        let sql = format!("SELECT MIN(c.seen_ms) FROM {JOINED} WHERE {}", heard.sql());
        let oldest: Option<UnixMs> = self.db.one(&sql, &heard.params)?.flatten();

        let mut lacking = nodes;
        lacking
            .and("c.overdue_ms <= ? OR c.behind = 1", params![now])
            .and("s.end_ms < ?", params![until]);
        let lack = |(epoch, _): (NodeEpoch, Contact)| MissingNode {
            cluster: epoch.cluster,
            node: epoch.node,
            since: epoch.known.end,
        };
        let mut lacking: Vec<MissingNode> =
            self.contacts(&lacking)?.into_iter().map(lack).collect();
        lacking.sort_by(|a, b| (&a.cluster, &a.node).cmp(&(&b.cluster, &b.node)));
        Ok(Coverage { age: oldest.map(|seen| Span::new(seen, now).len()), lacking })
    }

    /// Takes the nodes that Slurm has powered down off the list of those that lack records. One that
    /// left with a run open, or with records still to send, does lack some and stays on it.
    pub fn excuse_powered_down(
        &self,
        cluster: &str,
        off_nodes: &BTreeSet<String>,
        coverage: &mut Coverage,
    ) -> Result<()> {
        let is_off = |lack: &MissingNode| lack.cluster == cluster && off_nodes.contains(&lack.node);
        if !coverage.lacking.iter().any(is_off) {
            return Ok(());
        }
        let sql = format!(
            "SELECT s.node FROM {JOINED} WHERE s.cluster = ? AND c.closed_ms = ? AND (c.behind = 1 \
             OR EXISTS (SELECT 1 FROM record r WHERE r.stream = s.id AND r.end_ms = ?))"
        );
        let unfinished: Vec<String> =
            self.db.all(&sql, &params![cluster, UnixMs::NEVER, UnixMs::NEVER])?;
        coverage.lacking.retain(|lack| !is_off(lack) || unfinished.contains(&lack.node));
        Ok(())
    }

    pub fn node_reports(&self, scope: &Scope) -> Result<Vec<NodeReport>> {
        let (now, nodes) = (self.now()?, in_service(scope));
        let sql = format!(
            "SELECT s.cluster, s.node, c.seen_ms, c.overdue_ms, t.readings FROM {JOINED} JOIN status t ON t.stream = s.id WHERE {}",
            nodes.sql()
        );
        let rows: Vec<(String, String, UnixMs, UnixMs, String)> =
            self.db.all(&sql, &nodes.params)?;
        let reports = rows.into_iter().map(|(cluster, node, seen, overdue, readings)| NodeReport {
            cluster,
            node,
            age: Span::new(seen, now).len(),
            status: serde_json::from_str(&readings).ok().filter(|_| now < overdue),
        });
        Ok(reports.collect())
    }

    /// When a node was last heard.
    pub fn last_sign_of_life(&self) -> Result<Option<UnixMs>> {
        Ok(self.db.one("SELECT MAX(seen_ms) FROM contact WHERE seen_ms > 0", &[])?.flatten())
    }

    /// Those of some nodes that have never reported.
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
    pub(in crate::store) fn silence(&self, scope: &Scope, window: Span) -> Result<Millis> {
        let mut silent = Where::default();
        silent.on_nodes(scope).and(
            "c.overdue_ms <= ? OR c.behind = 1 OR c.closed_ms < ?",
            params![self.now()?, UnixMs::NEVER],
        );
        let sql = format!(
            "SELECT s.end_ms, c.closed_ms, COUNT(*) FROM {JOINED} JOIN device d ON d.stream = s.id \
             WHERE d.parent IS NULL AND d.end_ms = ? AND {} GROUP BY s.id, 1, 2",
            silent.sql()
        );
        let gaps: Vec<(Span, i64)> =
            self.db.all(&sql, &[params![UnixMs::NEVER], silent.params].concat())?;
        Ok(Millis(gaps.into_iter().map(|(gap, cards)| gap.within(window).len().0 * cards).sum()))
    }
}
