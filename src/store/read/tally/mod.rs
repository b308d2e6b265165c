//! Adds up the GPU time of a span by group. Whole days come from the day caches and whole
//! quarter-hours from the ledger. The minutes that are left at each end are computed from the
//! samples.

mod cells;
mod missing_labels;

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use crate::accounting::gpu_types::GpuTypes;
use crate::accounting::spread;
use crate::accounting::timekeeper::MAX_SKEW;
use crate::accounting::totals::{self, HoldUsage, NodeFacts};
use crate::model::breakdown::{Dimension, Labels};
use crate::model::query::Scope;
use crate::model::replication::Owner;
use crate::model::report::{DetailExpired, GroupKey};
use crate::model::{Capacity, Millis, OwnerId, RecordId, Span, Uid, UnixMs, Usage, Visibility};
use crate::store::sql::row::{CAPACITY, Where, params, sum_columns, summed};
use crate::store::{NodeEpoch, Store};
pub(super) use cells::Cell;
use cells::Table;
use missing_labels::QosByDay;

/// The GPU time that a query is about.
#[derive(Clone, Copy)]
pub(super) struct Selection<'a> {
    pub window: Span,
    pub scope: &'a Scope,
    pub qos: &'a [String],
    pub visible: &'a Visibility,
}

/// The sums of one span.
#[derive(Default)]
pub(super) struct Sums {
    /// The span that was added up. It is wider than the one asked for where the detail to cut that
    /// exactly has expired.
    pub window: Span,
    pub total: Usage,
    /// The groups of each of the tally's groupings.
    pub groups: Vec<BTreeMap<Labels, Usage>>,
    pub outside: BTreeMap<GroupKey, Usage>,
    pub capacity: Option<Capacity>,
    pub inferred_type: Millis,
}

/// Adds up spans of one query's window.
pub(super) struct Tally<'a> {
    store: &'a Store,
    selection: Selection<'a>,
    groupings: &'a [Vec<Dimension>],
    now: UnixMs,
    /// The query's window, cut off at the present.
    pub window: Span,
    /// The epochs of the nodes in the scope, in the order of their ids.
    pub epochs: Vec<NodeEpoch>,
    imports: Option<Span>,
    /// The sums of the span that is being added up.
    sums: Sums,
    capacity: Capacity,

    // These are read when they are first needed.
    owners: HashMap<OwnerId, (String, Owner)>,
    types: Option<GpuTypes>,
    qos_by_day: Option<QosByDay>,
}

/// All the names to which some GPU time is booked. An empty one is unknown or not needed.
#[derive(Clone, Copy)]
struct Booking<'a> {
    cluster: &'a str,
    node: &'a str,
    model: &'a str,
    owner: &'a Owner,
    /// What a look-up gave for the QOS and the type. Each is used only if the owner lacks it.
    found_qos: Option<&'a str>,
    found_type: Option<&'a str>,
}

/// A span, divided into whole days and what is left before and after them.
struct DaySplit {
    before: Span,
    days: Span,
    after: Span,
}

impl Store {
    /// The shortest span around a moment that the ledger still has: a quarter-hour, or a day.
    pub(super) fn shortest_stored_span(&self, at: UnixMs) -> Result<Span> {
        let quarter = at.floor(Millis::QUARTER);
        let sql =
            "SELECT start_ms, end_ms FROM day WHERE start_ms <= ? AND end_ms > ? AND end_ms <= ?";
        let day = self.db.one(sql, &params![at, at, self.quarters_from()?])?;
        Ok(day.unwrap_or(Span::new(quarter, quarter + Millis::QUARTER)))
    }
}

fn group_key(name: &str, uid: Option<Uid>) -> GroupKey {
    match (name, uid) {
        ("", None) => GroupKey::Unknown,
        ("", Some(uid)) => GroupKey::Named(uid.to_string()),
        _ => GroupKey::Named(name.to_owned()),
    }
}

impl Sums {
    fn count(
        &mut self,
        selection: Selection,
        groupings: &[Vec<Dimension>],
        booking: Booking,
        usage: Usage,
    ) {
        fn stored_or<'a>(stored: &'a str, found: Option<&'a str>) -> &'a str {
            if stored.is_empty() { found.unwrap_or_default() } else { stored }
        }
        let owner = booking.owner;
        let qos = stored_or(&owner.qos, booking.found_qos);
        let gpu_type = stored_or(&owner.gpu_type, booking.found_type);
        // A QOS often belongs to one project, so it is as private as the account.
        let is_visible = selection.visible.shows(owner.uid, Some(&owner.account));
        let has_wanted_qos = is_visible && selection.qos.iter().any(|wanted| wanted == qos);
        if !selection.qos.is_empty() && !has_wanted_qos {
            return;
        }
        let label = |dimension| match dimension {
            Dimension::User | Dimension::Account | Dimension::Qos if !is_visible => {
                GroupKey::Others
            }
            Dimension::User => group_key(&owner.user, owner.uid),
            Dimension::Account => group_key(&owner.account, None),
            Dimension::Qos => group_key(qos, None),
            // These groupings reveal nothing about anyone.
            Dimension::Partition => group_key(&owner.partition, None),
            Dimension::Type => group_key(gpu_type, None),
            Dimension::Model => group_key(booking.model, None),
            Dimension::Node => group_key(booking.node, None),
            Dimension::Cluster => group_key(booking.cluster, None),
        };
        for (by, groups) in groupings.iter().zip(&mut self.groups) {
            *groups.entry(Labels::new(by, label)).or_default() += usage;
        }
        self.total += usage;
        if gpu_type != owner.gpu_type {
            self.inferred_type += usage.allocated;
        }
    }
}

impl<'a> Tally<'a> {
    pub fn new(
        store: &'a Store,
        selection: Selection<'a>,
        groupings: &'a [Vec<Dimension>],
    ) -> Result<Self> {
        let mut epochs = store.epochs()?;
        epochs.retain(|epoch| selection.scope.has_node(&epoch.cluster, &epoch.node));
        let now = store.now()?;
        let Span { start, end } = selection.window;
        Ok(Self {
            store,
            selection,
            groupings,
            now,
            window: Span::new(start, end.min(now).max(start)),
            epochs,
            imports: store.imports_span()?,
            sums: Sums::default(),
            capacity: Capacity::default(),
            owners: HashMap::new(),
            types: None,
            qos_by_day: None,
        })
    }

    pub fn first_record(&self) -> Option<UnixMs> {
        let starts = self.epochs.iter().map(|epoch| epoch.known.start);
        starts.chain(self.imports.map(|span| span.start)).min()
    }

    /// Adds up a span that lies within the window.
    pub fn sum(&mut self, requested: Span) -> Result<Sums> {
        self.sums.groups = vec![BTreeMap::new(); self.groupings.len()];
        let window = self.add_recorded(requested)?;
        self.add_stalled(window)?;
        if self.imports.is_some_and(|span| !span.within(window).is_empty()) {
            self.add_imported(window)?;
        }
        let silent = self.store.silent_gpu_time(self.selection.scope, window)?;
        let mut capacity = std::mem::take(&mut self.capacity);
        capacity += Capacity { total: silent, unavailable: silent, outside: Millis::ZERO };

        let sums = std::mem::take(&mut self.sums);
        // Capacity belongs to whole nodes, and is not known for the time of imported runs.
        let has_imports = sums.total.imported > Millis::ZERO;
        let knows_capacity = !self.filters_jobs() && !self.epochs.is_empty() && !has_imports;
        Ok(Sums { window, capacity: knows_capacity.then_some(capacity), ..sums })
    }

    /// Adds what the daemons recorded, and returns the window that was added. That is wider than
    /// `requested` where the detail to cut it exactly has expired.
    fn add_recorded(&mut self, requested: Span) -> Result<Span> {
        let now = self.now;
        let start = requested.start.ceil(Millis::QUARTER);
        let end = if requested.end < now {
            requested.end.floor(Millis::QUARTER).max(start)
        } else if self.epochs.iter().any(|epoch| epoch.known.end > now + MAX_SKEW) {
            // A wrong clock has dated some records in the future, and those must not count.
            now.ceil(Millis::QUARTER)
        } else {
            // Nothing is stored after now, so the last day can be taken whole from its cache.
            UnixMs::NEVER
        };
        let mut stored = Span::new(start, end);
        let mut window = requested;
        let mut widen_window = |span: Span| {
            window.start = window.start.min(span.start);
            window.end = window.end.max(span.end.min(now));
        };

        for remainder in [Span::new(requested.start, start), Span::new(end, requested.end)] {
            let remainder = remainder.within(requested);
            if remainder.is_empty() || self.add_from_samples(remainder)? {
                continue;
            }
            let rounded = self.store.shortest_stored_span(remainder.start)?;
            stored.start = stored.start.min(rounded.start);
            stored.end = stored.end.max(rounded.end);
            widen_window(rounded);
        }
        if !requested.is_empty() && !stored.is_empty() {
            stored.start = self.store.shortest_stored_span(stored.start)?.start;
            stored.end = self.store.shortest_stored_span(stored.end - Millis(1))?.end;
            widen_window(stored);
            self.add_stored(stored)?;
        }
        Ok(window)
    }

    fn count_outside(&mut self, uid: Option<Uid>, name: &str, usage: Usage) {
        let is_visible = self.selection.visible.shows(uid, None);
        let key = if is_visible { group_key(name, uid) } else { GroupKey::Others };
        *self.sums.outside.entry(key).or_default() += usage;
    }

    fn is_grouped_by(&self, dimension: Dimension) -> bool {
        self.groupings.iter().any(|by| by.contains(&dimension))
    }

    fn filters_jobs(&self) -> bool {
        self.selection.scope.filters_jobs() || !self.selection.qos.is_empty()
    }

    fn needs_node(&self) -> bool {
        self.is_grouped_by(Dimension::Node) || !self.selection.scope.nodes.is_empty()
    }

    fn needs_qos(&self) -> bool {
        self.is_grouped_by(Dimension::Qos) || !self.selection.qos.is_empty()
    }

    fn needs_type(&self) -> bool {
        self.is_grouped_by(Dimension::Type)
    }

    fn needs_owner(&self) -> bool {
        self.filters_jobs() || self.groupings.iter().flatten().any(|by| by.is_of_owner())
    }

    fn owners(&self) -> Where {
        let mut conditions = Where::default();
        conditions.owners(self.selection.scope, self.selection.visible);
        conditions
    }

    /// Picks the rows that start in a span and belong to the nodes of the scope.
    fn on_nodes_in(&self, span: Span) -> Where {
        let mut conditions = Where::default();
        conditions
            .among("stream", "stream s", self.nodes())
            .and("start_ms >= ? AND start_ms < ?", params![span]);
        conditions
    }

    fn nodes(&self) -> Where {
        let mut conditions = Where::default();
        conditions.on_nodes(self.selection.scope);
        conditions
    }

    /// Adds the stalled part of the busy time that has been added.
    fn add_stalled(&mut self, window: Span) -> Result<()> {
        if !self.sums.total.has_spun() {
            return Ok(());
        }
        let stalled = self.store.stalled_cells(self.owners(), self.nodes(), window)?;
        let as_usage = |(cell, stalled)| (cell, Usage { stalled, ..Usage::default() });
        self.count_cells(stalled.into_iter().map(as_usage).collect(), window)
    }

    fn split_at_days(&self, span: Span) -> Result<DaySplit> {
        let sql = "SELECT MIN(start_ms), MAX(end_ms) FROM day WHERE start_ms >= ? AND end_ms <= ?";
        let no_days = Span::new(span.start, span.start);
        let days = self.store.db.value(sql, &params![span])?.unwrap_or(no_days);
        Ok(DaySplit {
            before: Span::new(span.start, days.start),
            days,
            after: Span::new(days.end, span.end),
        })
    }

    /// Adds the imported runs. Whole days come from their cache, unless the query needs what that
    /// lacks: nodes, the QOS, or a type that only the node can tell. The rest is added run by run.
    fn add_imported(&mut self, span: Span) -> Result<()> {
        let mut rest = vec![span];
        if !self.needs_node() && !self.needs_qos() {
            let DaySplit { before, days, after } = self.split_at_days(span)?;
            let cells = self.gather(Table::ImportDay, days, &[])?;
            let lacks_type = self.needs_type() && cells.keys().any(|cell| cell.model.is_empty());
            if !lacks_type || self.load_types()?.names().next().is_none() {
                self.count_imported_cells(cells)?;
                rest = vec![before, after];
            }
        }
        if self.needs_type() {
            self.load_types()?;
        }
        let nodes = &self.selection.scope.nodes;
        for piece in rest {
            self.store.each_import(self.owners(), piece, |cluster, owner, run, gpus| {
                if !nodes.is_empty() && !nodes.contains(&gpus.node) {
                    return;
                }
                let booking = Booking {
                    cluster,
                    node: &gpus.node,
                    model: &gpus.model,
                    owner: &Owner { gpu_type: gpus.model.clone(), ..owner.clone() },
                    found_qos: None,
                    found_type: self.types.as_ref().and_then(|all| all.of_imported(cluster, gpus)),
                };
                let usage = spread::part(gpus, run, piece);
                self.sums.count(self.selection, self.groupings, booking, usage);
            })?;
        }
        Ok(())
    }

    /// Adds a span that begins and ends on quarter-hours.
    fn add_stored(&mut self, span: Span) -> Result<()> {
        let DaySplit { before, days, after } = self.split_at_days(span)?;
        let cache = match (self.needs_node(), self.needs_owner()) {
            (false, _) => Table::OwnerDay,
            (true, false) => Table::NodeDay,
            (true, true) => {
                let has_ledger = days.is_empty() || days.start >= self.store.quarters_from()?;
                anyhow::ensure!(has_ledger, DetailExpired);
                Table::Ledger
            }
        };
        for (table, span) in [(cache, days), (Table::Ledger, before), (Table::Ledger, after)] {
            if !span.is_empty() {
                let mut cells = self.gather(table, span, &[])?;
                self.count_days_that_lack_labels(&mut cells)?;
                self.count_cells(cells, span)?;
            }
        }

        let db = &self.store.db;
        for (table, span) in [("node_day", days), ("capacity", before), ("capacity", after)] {
            let conditions = self.on_nodes_in(span);
            let sql =
                format!("SELECT {} FROM {table} WHERE {}", summed(CAPACITY), conditions.sql());
            self.capacity += db.one(&sql, &conditions.params)?.unwrap_or_default();
        }

        let conditions = self.on_nodes_in(span);
        let sql = format!(
            "SELECT NULLIF(o.uid, -1), o.user_name, {} FROM outside u \
             JOIN owner o ON o.id = u.owner WHERE {} GROUP BY 1, 2",
            summed(sum_columns()),
            conditions.sql()
        );
        for (uid, name, usage) in
            db.all::<(Option<Uid>, String, Usage)>(&sql, &conditions.params)?
        {
            self.count_outside(uid, &name, usage);
        }
        Ok(())
    }

    /// Adds part of a quarter-hour. Returns false, and adds nothing, if its samples are gone.
    fn add_from_samples(&mut self, span: Span) -> Result<bool> {
        if span.start < self.store.quarters_from()? {
            return Ok(false);
        }
        let mut by_node: Vec<(NodeEpoch, NodeFacts, totals::NodeTotals)> = Vec::new();
        for epoch in self.epochs.iter().filter(|epoch| !epoch.known.within(span).is_empty()) {
            let Some(mut node) = self.store.node_facts(epoch, span)? else { return Ok(false) };
            let totals = totals::compute(&node, span);
            node.series.clear();
            by_node.push((epoch.clone(), node, totals));
        }
        if self.needs_type() {
            self.load_types()?;
        }
        for (epoch, node, totals) in by_node {
            let owners: BTreeMap<RecordId, Owner> =
                self.store.record_owners(epoch.id, span, self.owners())?;
            let held_devices = node.held_devices();
            for (hold, HoldUsage { usage, .. }) in totals.held {
                let Some(owner) = owners.get(&hold.record) else { continue };
                let device = held_devices.get(&(hold.record, hold.slot)).copied();
                let found_type = (self.types.as_ref())
                    .and_then(|types| types.of_hold(epoch.id, device, &hold.model, span));
                let booking = Booking {
                    cluster: &epoch.cluster,
                    node: &epoch.node,
                    model: &hold.model,
                    owner: &Owner { gpu_type: node.gpu_type(device), ..owner.clone() },
                    found_qos: None,
                    found_type,
                };
                self.sums.count(self.selection, self.groupings, booking, usage);
            }
            for capacity in totals.capacity.into_values() {
                self.capacity += capacity;
            }
            for (key, usage) in totals.outside {
                self.count_outside(key.uid, &key.user.unwrap_or_default(), usage);
            }
        }
        Ok(true)
    }
}
