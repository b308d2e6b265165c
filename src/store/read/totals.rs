//! The totals of any window. Whole days come from the day caches and whole quarter-hours from the
//! ledger. The minutes that are left at each end are computed from the samples.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;

use crate::accounting::spread;
use crate::accounting::timekeeper::MAX_SKEW;
use crate::accounting::totals::{self, HoldUsage, ModelName, NodeTotals};
use crate::model::query::{GroupBy, Scope, TotalsQuery};
use crate::model::replication::Owner;
use crate::model::report::{Group, GroupKey, GroupedTotals, UsageTotals};
use crate::model::{
    Capacity, EpochId, Millis, OwnerId, RecordId, Span, Uid, UnixMs, Usage, Visibility,
};
use crate::store::sql::row::{CAPACITY, OWNER, Where, params, sum_columns, summed};
use crate::store::{NodeEpoch, Store};

/// The sums of one query, while they are being added up.
struct Tally<'a> {
    store: &'a Store,
    scope: &'a Scope,
    visible: &'a Visibility,
    epochs: &'a [NodeEpoch],
    /// The query's own grouping comes first.
    groups: Vec<(GroupBy, BTreeMap<GroupKey, Usage>)>,
    outside: BTreeMap<GroupKey, Usage>,
    capacity: Capacity,
}

/// Sums by owner, epoch and model. An id that no grouping needs is 0.
type Cells = HashMap<(OwnerId, EpochId, ModelName), Usage>;

/// A span, divided into whole days and what is left before and after them.
struct DaySplit {
    before: Span,
    days: Span,
    after: Span,
}

impl Store {
    pub fn totals(&self, query: &TotalsQuery, visible: &Visibility) -> Result<UsageTotals> {
        Ok(self.grouped_totals(query, &[], visible)?.totals)
    }

    /// Returns the totals, and other groupings of them from the same pass. It is slow if some of
    /// the groupings are by node and some by owner, since no day cache has both.
    pub fn grouped_totals(
        &self,
        query: &TotalsQuery,
        other_groupings: &[GroupBy],
        visible: &Visibility,
    ) -> Result<GroupedTotals> {
        let scope = &query.scope;
        let mut epochs = self.epochs()?;
        epochs.retain(|epoch| scope.has_node(&epoch.cluster, &epoch.node));
        let now = self.now()?;
        let requested =
            Span::new(query.window.start, query.window.end.min(now).max(query.window.start));
        let groupings = [query.by].into_iter().chain(other_groupings.iter().copied());
        let mut tally = Tally {
            store: self,
            scope,
            visible,
            epochs: &epochs,
            groups: groupings.map(|by| (by, BTreeMap::new())).collect(),
            outside: BTreeMap::new(),
            capacity: Capacity::default(),
        };

        let window = tally.add_recorded(requested, now)?;
        tally.add_stalled(window)?;
        let imports = self.imports_span()?;
        if imports.is_some_and(|span| !span.within(window).is_empty()) {
            tally.add_imported(window)?;
        }
        let silent = self.silent_gpu_time(scope, window)?;
        tally.capacity += Capacity { total: silent, unavailable: silent, outside: Millis::ZERO };

        let (_, sums) = tally.groups.remove(0);
        let usage: Usage = sums.values().copied().sum();
        // Capacity belongs to whole nodes, and is not known for the time of imported runs.
        let has_imports = usage.imported > Millis::ZERO;
        let knows_capacity = !scope.filters_jobs() && !epochs.is_empty() && !has_imports;
        let nodes: BTreeSet<String> = epochs.iter().map(|epoch| epoch.node.clone()).collect();
        let starts = epochs.iter().map(|epoch| epoch.known.start);
        let totals = UsageTotals {
            window,
            rounded: window != requested,
            usage,
            capacity: knows_capacity.then_some(tally.capacity),
            groups: largest_first(sums),
            outside: if scope.filters_jobs() { Vec::new() } else { largest_first(tally.outside) },
            nodes: nodes.into_iter().collect(),
            first_record: starts.chain(imports.map(|span| span.start)).min(),
        };
        let other_groupings = tally.groups.into_iter().map(|(by, sums)| (by, largest_first(sums)));
        Ok(GroupedTotals { totals, other_groupings: other_groupings.collect() })
    }

    /// The shortest span around a moment that the ledger still has: a quarter-hour, or a day.
    fn shortest_stored_span(&self, at: UnixMs) -> Result<Span> {
        let quarter = at.floor(Millis::QUARTER);
        let sql =
            "SELECT start_ms, end_ms FROM day WHERE start_ms <= ? AND end_ms > ? AND end_ms <= ?";
        let day = self.db.one(sql, &params![at, at, self.quarters_from()?])?;
        Ok(day.unwrap_or(Span::new(quarter, quarter + Millis::QUARTER)))
    }
}

fn largest_first(sums: BTreeMap<GroupKey, Usage>) -> Vec<Group> {
    let mut groups: Vec<Group> =
        sums.into_iter().map(|(key, usage)| Group { key, usage }).collect();
    groups.retain(|group| group.usage.allocated > Millis::ZERO);
    groups.sort_by_key(|group| std::cmp::Reverse(group.usage.allocated));
    groups
}

fn group_key(name: &str, uid: Option<Uid>) -> GroupKey {
    match (name, uid) {
        ("", None) => GroupKey::Unknown,
        ("", Some(uid)) => GroupKey::Named(uid.to_string()),
        _ => GroupKey::Named(name.to_owned()),
    }
}

impl Tally<'_> {
    /// Adds what the daemons recorded, and returns the window that was added. That is wider than
    /// `requested` where the detail to cut it exactly has expired.
    fn add_recorded(&mut self, requested: Span, now: UnixMs) -> Result<Span> {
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

    fn count(&mut self, owner: &Owner, node: &str, model: &str, usage: Usage) {
        let is_visible = self.visible.shows(owner.uid, Some(&owner.account));
        for (by, groups) in &mut self.groups {
            let key = match by {
                GroupBy::User | GroupBy::Account if !is_visible => GroupKey::Others,
                GroupBy::User => group_key(&owner.user, owner.uid),
                GroupBy::Account => group_key(&owner.account, None),
                // These groupings reveal nothing about anyone.
                GroupBy::Partition => group_key(&owner.partition, None),
                GroupBy::Model => group_key(model, None),
                GroupBy::Node => group_key(node, None),
            };
            *groups.entry(key).or_default() += usage;
        }
    }

    fn count_outside(&mut self, uid: Option<Uid>, name: &str, usage: Usage) {
        let key =
            if self.visible.shows(uid, None) { group_key(name, uid) } else { GroupKey::Others };
        *self.outside.entry(key).or_default() += usage;
    }

    fn is_grouped_by_any(&self, any: &[GroupBy]) -> bool {
        self.groups.iter().any(|(by, _)| any.contains(by))
    }

    fn needs_node(&self) -> bool {
        self.is_grouped_by_any(&[GroupBy::Node]) || !self.scope.nodes.is_empty()
    }

    fn owners(&self) -> Where {
        let mut conditions = Where::default();
        conditions.owners(self.scope, self.visible);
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
        conditions.on_nodes(self.scope);
        conditions
    }

    /// Adds to `cells` the rows of `usage` or of a day cache that start in a span.
    fn gather(&self, table: &str, span: Span, cells: &mut Cells) -> Result<()> {
        const NO_ID: &str = "CAST(0 AS BIGINT)";
        let has_owner = table != "node_day";
        let has_epoch = matches!(table, "node_day" | "usage");
        let mut conditions = Where::default();
        conditions.and("start_ms >= ? AND start_ms < ?", params![span]);
        if has_owner {
            conditions.among("owner", "owner o", self.owners());
        }
        if has_epoch {
            conditions.among("stream", "stream s", self.nodes());
        }
        let owner = if has_owner { "owner" } else { NO_ID };
        let epoch = if has_epoch && self.needs_node() { "stream" } else { NO_ID };
        let key = format!("{owner}, {epoch}, model");
        // SQLite groups by sorting, which takes longer than reading the rows and adding them here.
        let (sums, group_by) = if self.store.db.is_sqlite() {
            (sum_columns().to_owned(), "")
        } else {
            (summed(sum_columns()), " GROUP BY 1, 2, 3")
        };
        let sql = format!("SELECT {key}, {sums} FROM {table} WHERE {}{group_by}", conditions.sql());
        self.store.db.each(&sql, &conditions.params, |(key, usage): (_, Usage)| {
            *cells.entry(key).or_default() += usage;
            Ok(())
        })
    }

    fn count_cells(&mut self, cells: Cells) -> Result<()> {
        let sql = format!("SELECT id, {OWNER} FROM owner o WHERE id BETWEEN ? AND ?");
        let ids = || cells.keys().map(|(owner, ..)| *owner);
        let range = params![ids().min().unwrap_or_default(), ids().max().unwrap_or_default()];
        let owners: HashMap<OwnerId, Owner> =
            self.store.db.all(&sql, &range)?.into_iter().collect();
        let nodes: HashMap<EpochId, &str> =
            self.epochs.iter().map(|epoch| (epoch.id, epoch.node.as_str())).collect();
        let nobody = Owner::default();
        for ((owner, epoch, model), usage) in cells {
            self.count(
                owners.get(&owner).unwrap_or(&nobody),
                nodes.get(&epoch).unwrap_or(&""),
                &model,
                usage,
            );
        }
        Ok(())
    }

    /// Adds the stalled part of the busy time that has been added.
    fn add_stalled(&mut self, window: Span) -> Result<()> {
        if !self.groups.iter().flat_map(|(_, sums)| sums.values()).any(Usage::has_spun) {
            return Ok(());
        }
        let stalled = self.store.stalled_cells(self.owners(), self.nodes(), window)?;
        let as_usage = |(key, stalled)| (key, Usage { stalled, ..Usage::default() });
        self.count_cells(stalled.into_iter().map(as_usage).collect())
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

    /// Adds the imported runs. Whole days come from their cache, unless nodes matter, since the
    /// cache has none. The rest is added run by run.
    fn add_imported(&mut self, span: Span) -> Result<()> {
        let Self { scope, store, .. } = *self;
        let mut rest = vec![span];
        if !self.needs_node() {
            let DaySplit { before, days, after } = self.split_at_days(span)?;
            let mut cells = Cells::new();
            self.gather("import_day", days, &mut cells)?;
            self.count_cells(cells)?;
            rest = vec![before, after];
        }
        for piece in rest {
            store.each_import(self.owners(), piece, |owner, run, gpus| {
                if scope.nodes.is_empty() || scope.nodes.contains(&gpus.node) {
                    self.count(owner, &gpus.node, &gpus.model, spread::part(gpus, run, piece));
                }
            })?;
        }
        Ok(())
    }

    /// Adds a span that begins and ends on quarter-hours.
    fn add_stored(&mut self, span: Span) -> Result<()> {
        let DaySplit { before, days, after } = self.split_at_days(span)?;
        let needs_owner =
            self.is_grouped_by_any(&[GroupBy::User, GroupBy::Account, GroupBy::Partition])
                || self.scope.filters_jobs();
        let cache = match (self.needs_node(), needs_owner) {
            (false, _) => "owner_day",
            (true, false) => "node_day",
            (true, true) => {
                let has_ledger = days.is_empty() || days.start >= self.store.quarters_from()?;
                anyhow::ensure!(has_ledger, crate::model::report::DetailExpired);
                "usage"
            }
        };
        let mut cells = Cells::new();
        for (table, span) in [(cache, days), ("usage", before), ("usage", after)] {
            if !span.is_empty() {
                self.gather(table, span, &mut cells)?;
            }
        }
        self.count_cells(cells)?;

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
        let mut by_node: Vec<(&NodeEpoch, NodeTotals)> = Vec::new();
        for epoch in self.epochs.iter().filter(|epoch| !epoch.known.within(span).is_empty()) {
            let Some(node) = self.store.node_facts(epoch, span)? else { return Ok(false) };
            by_node.push((epoch, totals::compute(&node, span)));
        }
        for (epoch, totals) in by_node {
            let mut conditions = self.owners();
            conditions
                .and("r.stream = ? AND r.end_ms >= ? AND r.start_ms < ?", params![epoch.id, span]);
            let sql = format!(
                "SELECT r.id, {OWNER} FROM record r JOIN owner o ON o.id = r.owner WHERE {}",
                conditions.sql()
            );
            let owners: BTreeMap<RecordId, Owner> =
                self.store.db.all(&sql, &conditions.params)?.into_iter().collect();
            for (hold, HoldUsage { usage, .. }) in totals.held {
                if let Some(owner) = owners.get(&hold.record) {
                    self.count(owner, &epoch.node, &hold.model, usage);
                }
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
