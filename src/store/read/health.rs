//! What `sgpu health` reads: faults, the runs that they hit, drains, and where a card has been.
//! Nothing here reads samples, or the runs of a node that has no fault.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::model::fault::{
    Fault, FaultDoubt, FaultEnding, FaultKind, FaultSelection, FaultSite, NodeFault,
};
use crate::model::health::{JobsHit, ProblemId, Severity};
use crate::model::query::Scope;
use crate::model::{
    Device, DeviceId, EpochId, GpuUuid, HardwareEvent, HardwareEventKind, JobId, Millis, RawJobId,
    Run, Span, Uid, UnixMs, Uptime, Visibility,
};
use crate::store::sql::row::{Where, map_columns, params, read_columns};
use crate::store::write::node::{DEVICE, EVENT, UPTIME};
use crate::store::{NodeEpoch, Store};

const MAX_NAMED_JOBS: usize = 5;
/// An event spans the time between two readings. The key has its end, so this bounds a search.
const MAX_EVENT_LENGTH: Millis = Millis::HOUR;
const LEFT_JOIN_CONTACT: &str = "LEFT JOIN contact c ON c.stream = s.id";

/// A card's time in one node.
pub struct CardStay {
    pub cluster: String,
    pub node: String,
    pub card: Device,
    pub span: Span,
}

/// One device's events of one kind. Each XID code is a group of its own.
struct EventGroup {
    device: DeviceId,
    kind: HardwareEventKind,
    xid: Option<i64>,
    occurrences: i64,
    span: Span,
}
read_columns!(EventGroup {
    device: DeviceId, kind: HardwareEventKind, xid: Option<i64>, occurrences: i64, span: Span,
});

struct HitRun {
    raw_id: RawJobId,
    id: Option<JobId>,
    uid: Option<Uid>,
    account: Option<String>,
    gpu_time: Millis,
}
read_columns!(HitRun {
    raw_id: RawJobId, id: Option<JobId>, uid: Option<Uid>, account: Option<String>,
    gpu_time: Millis,
});

impl Store {
    pub fn faults(
        &self,
        scope: &Scope,
        window: Span,
        selection: FaultSelection,
    ) -> Result<Vec<NodeFault>> {
        let mut filter = Where::default();
        filter.on_nodes(scope);
        let mut open_until = window.start;
        if let FaultSelection::OpenExcept(xids) = selection {
            open_until = window.end;
            let marks = vec!["?"; xids.len()].join(", ");
            if !xids.is_empty() {
                filter.and(&format!("f.xid IS NULL OR f.xid NOT IN ({marks})"), params![xids]);
            }
        }
        filter.and("f.end_ms >= ? AND f.start_ms < ?", params![open_until, window.end]);
        // A node that is renamed or restored has its faults in two epochs. The later one counts.
        filter.and(
            "NOT EXISTS (SELECT 1 FROM fault later WHERE later.id = f.id AND later.stream > f.stream)",
            Vec::new(),
        );
        let sql = format!(
            "SELECT s.id, s.cluster, s.node, c.closed_ms, f.content FROM fault f \
             JOIN stream s ON s.id = f.stream {LEFT_JOIN_CONTACT} WHERE {}",
            filter.sql()
        );
        let rows: Vec<(EpochId, String, String, Option<UnixMs>, Fault)> =
            self.db.all(&sql, &filter.params)?;
        let mut faults = Vec::new();
        for (epoch, cluster, node, closed, mut fault) in rows {
            if let Some(closed) = closed.filter(|closed| *closed < fault.span.end) {
                fault.end(FaultEnding::RecordsEnded, closed);
            }
            if fault.span.end >= open_until {
                faults.push(NodeFault { epoch, cluster, node, fault });
            }
        }
        Ok(faults)
    }

    /// The epochs of some nodes, each with the time at which it was closed.
    fn epochs_in(&self, scope: &Scope) -> Result<Vec<(NodeEpoch, UnixMs)>> {
        let sql = "SELECT stream, closed_ms FROM contact";
        let closed: BTreeMap<EpochId, UnixMs> = self.db.all(sql, &[])?.into_iter().collect();
        let mut epochs = self.epochs()?;
        epochs.retain(|epoch| scope.has_node(&epoch.cluster, &epoch.node));
        let with_end = |epoch: NodeEpoch| {
            let end = closed.get(&epoch.id).copied().unwrap_or(UnixMs::NEVER);
            (epoch, end)
        };
        Ok(epochs.into_iter().map(with_end).collect())
    }

    /// Makes faults of the events that a release which did not follow faults has recorded. Since
    /// then every event has been part of a fault, so those are the events before a node's first.
    /// Their number depends on the window, so an acknowledgement of them goes by its time.
    pub fn unfollowed_faults(
        &self,
        scope: &Scope,
        window: Span,
        acknowledged_at: impl Fn(ProblemId) -> Option<UnixMs>,
    ) -> Result<Vec<NodeFault>> {
        let mut filter = Where::default();
        filter.on_nodes(scope).and("e.kind <> 'gpu_lost'", Vec::new());
        // The LIMIT and the CROSS JOIN make SQLite find each node's bound once, and then search its
        // events by their key.
        let sql = format!(
            "SELECT s.id, e.device, e.kind, CASE WHEN e.kind = 'xid' THEN e.value END, \
             CAST(SUM(CASE WHEN e.kind = 'xid' THEN e.count ELSE e.value END) AS BIGINT), \
             MIN(e.start_ms), MAX(e.end_ms) FROM (SELECT id, cluster, node, \
             (SELECT COALESCE(MIN(start_ms), ?) FROM fault WHERE stream = stream.id AND start_ms < ?) \
             AS until_ms FROM stream LIMIT ?) s CROSS JOIN event e \
             WHERE e.stream = s.id AND e.end_ms >= ? AND e.end_ms < s.until_ms AND {} \
             GROUP BY 1, 2, 3, 4",
            filter.sql()
        );
        let bounds = params![window.end, window.end, i64::MAX, window.start];
        let mut groups: BTreeMap<EpochId, Vec<EventGroup>> = BTreeMap::new();
        self.db.each(&sql, &[bounds, filter.params].concat(), |(epoch, group)| {
            groups.entry(epoch).or_default().push(group);
            Ok(())
        })?;
        if groups.is_empty() {
            return Ok(Vec::new());
        }
        let mut faults = Vec::new();
        for (epoch, closed) in self.epochs_in(scope)? {
            let Some(groups) = groups.remove(&epoch.id) else { continue };
            let devices = self.devices(epoch.id)?;
            for group in groups {
                let Some(mut fault) = group.into_fault(&epoch, closed, &devices) else { continue };
                if acknowledged_at(fault.id) >= Some(fault.last_occurred) {
                    fault.acknowledged = fault.occurrences;
                }
                let NodeEpoch { id, cluster, node, .. } = epoch.clone();
                faults.push(NodeFault { epoch: id, cluster, node, fault });
            }
        }
        Ok(faults)
    }

    /// Returns the runs that held a fault's card at one of its events, or while its state lasted.
    /// A critical XID leaves the card broken, so it counts as a state. A fault of the whole node
    /// hits every run there.
    pub fn jobs_hit(
        &self,
        NodeFault { epoch, fault, .. }: &NodeFault,
        severity: Severity,
        scope: &Scope,
        window: Span,
        visible: &Visibility,
    ) -> Result<Option<JobsHit>> {
        let hits_at_events = fault.kind.is_event() && severity != Severity::Critical;
        let is_repeated = hits_at_events || fault.kind == FaultKind::Slowed;
        let end = if is_repeated { fault.last_occurred + Millis(1) } else { fault.span.end };
        let span = Span::new(fault.span.start.max(window.start), end.min(window.end));
        let mut holds = Where::default();
        holds.and("r.stream = ? AND r.end_ms > ? AND r.start_ms < ?", params![epoch, span]);
        match (&fault.site.uuid, fault.site.index) {
            (Some(uuid), _) => _ = holds.and("card.uuid = ?", params![uuid]),
            // No hold can be matched to a card that was never read.
            (None, Some(_)) => return Ok(None),
            (None, None) => {}
        }
        if hits_at_events {
            let mut events = Where::default();
            events
                .and("e.kind = ?", params![fault.kind.word()])
                .one_of("e.value", fault.xid.as_slice());
            let sql = format!(
                "EXISTS (SELECT 1 FROM event e WHERE e.stream = r.stream \
                 AND e.device IN (d.id, card.id) AND e.end_ms >= r.start_ms \
                 AND e.end_ms < r.end_ms + {MAX_EVENT_LENGTH} \
                 AND e.start_ms >= r.start_ms AND e.start_ms < r.end_ms AND {})",
                events.sql()
            );
            holds.and(&sql, events.params);
        }
        let mut runs = Where::default();
        runs.owners(scope, visible);
        let sql = format!(
            "SELECT o.raw_id, o.job_id, o.uid, o.account, o.allocated_ms FROM run o \
             WHERE o.id IN (SELECT r.run FROM record r \
             JOIN hold h ON h.stream = r.stream AND h.record = r.id \
             LEFT JOIN device d ON d.stream = h.stream AND d.id = h.device \
             LEFT JOIN device card ON card.stream = d.stream AND card.id = COALESCE(d.parent, d.id) \
             WHERE {}) AND {} ORDER BY o.start_ms DESC",
            holds.sql(),
            runs.sql()
        );
        let mut hit = JobsHit::default();
        self.db.each(&sql, &[holds.params, runs.params].concat(), |run: HitRun| {
            hit.count += 1;
            hit.gpu_time += run.gpu_time;
            let id = run.id.unwrap_or(JobId::Plain(run.raw_id));
            let is_named = hit.newest.len() < MAX_NAMED_JOBS && !hit.newest.contains(&id);
            if is_named && visible.shows(run.uid, run.account.as_deref()) {
                hit.newest.push(id);
            }
            Ok(())
        })?;
        Ok(Some(hit))
    }

    /// Returns each node's periods of availability in time order, by its cluster and its name.
    pub fn availability(&self, scope: &Scope) -> Result<BTreeMap<(String, String), Vec<Uptime>>> {
        let mut filter = Where::default();
        filter.on_nodes(scope);
        let sql = format!(
            "SELECT s.cluster, s.node, {} FROM uptime u JOIN stream s ON s.id = u.stream \
             WHERE {} ORDER BY u.start_ms",
            map_columns(UPTIME, "u.{}"),
            filter.sql()
        );
        let mut by_node: BTreeMap<(String, String), Vec<Uptime>> = BTreeMap::new();
        self.db.each(&sql, &filter.params, |(cluster, node, uptime)| {
            by_node.entry((cluster, node)).or_default().push(uptime);
            Ok(())
        })?;
        Ok(by_node)
    }

    /// Returns the stays of one card, or of all the cards of some nodes.
    pub fn card_stays(&self, scope: &Scope, uuid: Option<&GpuUuid>) -> Result<Vec<CardStay>> {
        let mut filter = Where::default();
        filter.on_nodes(scope).one_of("d.uuid", uuid.as_slice());
        let sql = format!(
            "SELECT s.cluster, s.node, s.start_ms, c.closed_ms, {} FROM device d \
             JOIN stream s ON s.id = d.stream {LEFT_JOIN_CONTACT} \
             WHERE d.parent IS NULL AND d.uuid IS NOT NULL AND {}",
            map_columns(DEVICE, "d.{}"),
            filter.sql()
        );
        let rows: Vec<(String, String, UnixMs, Option<UnixMs>, Device)> =
            self.db.all(&sql, &filter.params)?;
        let stays = rows.into_iter().map(|(cluster, node, start, closed, card)| {
            let span = card.present.within(Span::new(start, closed.unwrap_or(UnixMs::NEVER)));
            CardStay { cluster, node, card, span }
        });
        Ok(stays.filter(|stay| !stay.span.is_empty()).collect())
    }

    /// Returns the events on all the cards of a run's nodes that began within `span`, each with
    /// its node and its device.
    pub fn events_on_nodes_of(
        &self,
        run: &Run,
        span: Span,
    ) -> Result<Vec<(String, Device, HardwareEvent)>> {
        let sql = format!(
            "SELECT s.node, {}, {} FROM record r JOIN stream s ON s.id = r.stream \
             JOIN event e ON e.stream = r.stream \
             JOIN device d ON d.stream = e.stream AND d.id = e.device \
             WHERE r.run = ? AND e.end_ms >= ? AND e.end_ms < ? AND e.start_ms >= ? AND e.start_ms < ?",
            map_columns(DEVICE, "d.{}"),
            map_columns(EVENT, "e.{}")
        );
        self.db.all(&sql, &params![run.id, span.start, span.end + MAX_EVENT_LENGTH, span])
    }
}

impl EventGroup {
    fn into_fault(self, epoch: &NodeEpoch, closed: UnixMs, devices: &[Device]) -> Option<Fault> {
        let find = |id: DeviceId| devices.iter().find(|device| device.id == id);
        let card = find(find(self.device)?.card())?;
        let kind = FaultKind::from_word(self.kind.word())?;
        let key = format!("{} {} {}", self.device, kind.word(), self.xid.unwrap_or_default());
        let id = ProblemId::of(&[&epoch.token, &key]);
        let mut fault = Fault {
            xid: self.xid,
            last_occurred: self.span.end,
            occurrences: self.occurrences,
            doubt: Some(FaultDoubt::NotFollowed),
            ..Fault::new(id, kind, FaultSite::from(card), self.span.start)
        };
        if !card.is_present() {
            fault.end(FaultEnding::Removed, card.present.end);
        } else if closed < UnixMs::NEVER {
            fault.end(FaultEnding::RecordsEnded, closed);
        }
        Some(fault)
    }
}
