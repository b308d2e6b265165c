//! The books for any window: whole days from their caches, whole quarter-hours from the ledger,
//! and the odd minutes at each end booked afresh from the samples.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;

use crate::accounting::spread;
use crate::accounting::timekeeper::MAX_SKEW;
use crate::accounting::totals::{self, ModelName, NodeTotals};
use crate::model::query::{GroupBy, Scope, TotalsQuery};
use crate::model::replication::Owner;
use crate::model::report::{Group, GroupKey, UsageTotals};
use crate::model::{
    Capacity, EpochId, Millis, OwnerId, RecordId, Span, Uid, UnixMs, Usage, Visibility,
};
use crate::store::sql::row::{CAPACITY, OWNER, Where, params, sum_columns, summed};
use crate::store::{NodeEpoch, Store};

/// The same time, in one other grouping.
pub type Split = (GroupBy, Vec<Group>);

struct Tally<'a> {
    store: &'a Store,
    scope: &'a Scope,
    visible: &'a Visibility,
    epochs: &'a [NodeEpoch],
    groups: Vec<(GroupBy, BTreeMap<GroupKey, Usage>)>,
    outside: BTreeMap<GroupKey, Usage>,
    capacity: Capacity,
}

/// Sums by owner, stream and model. An id that no grouping needs is 0.
type Cells = HashMap<(OwnerId, EpochId, ModelName), Usage>;

impl Store {
    pub fn books(&self, query: &TotalsQuery, visible: &Visibility) -> Result<UsageTotals> {
        Ok(self.split_books(query, &[], visible)?.0)
    }

    /// With other groupings from the same pass. That is quick unless they have both nodes and owners.
    pub fn split_books(
        &self,
        query: &TotalsQuery,
        also: &[GroupBy],
        visible: &Visibility,
    ) -> Result<(UsageTotals, Vec<Split>)> {
        let scope = &query.scope;

        let mut epochs = self.epochs()?;
        epochs.retain(|epoch| scope.has_node(&epoch.cluster, &epoch.node));
        let now = self.now()?;
        let asked =
            Span::new(query.window.start, query.window.end.min(now).max(query.window.start));
        let mut tally = Tally {
            store: self,
            scope,
            visible,
            epochs: &epochs,
            groups: [query.by].iter().chain(also).map(|by| (*by, BTreeMap::new())).collect(),
            outside: BTreeMap::new(),
            capacity: Capacity::default(),
        };

        // Nothing is booked after now, so a window that reaches it can take its last day whole.
        let open_ended = asked.end >= now;
        let has_future = epochs.iter().any(|epoch| epoch.known.end > now + MAX_SKEW);
        let last_end = if has_future { now.ceil(Millis::QUARTER) } else { UnixMs::NEVER };
        let mut window = asked;
        let start = asked.start.ceil(Millis::QUARTER);
        let mut whole = Span::new(
            start,
            if open_ended { last_end } else { asked.end.floor(Millis::QUARTER).max(start) },
        );
        for piece in [Span::new(asked.start, whole.start), Span::new(whole.end, asked.end)]
            .map(|piece| piece.within(asked))
        {
            if piece.is_empty() || tally.from_samples(piece)? {
                continue;
            }
            let quarter = self.finest(piece.start)?;
            (whole.start, whole.end) = (whole.start.min(quarter.start), whole.end.max(quarter.end));
            (window.start, window.end) =
                (window.start.min(quarter.start), window.end.max(quarter.end.min(now)));
        }
        if !asked.is_empty() && !whole.is_empty() {
            let (first, last) = (self.finest(whole.start)?, self.finest(whole.end - Millis(1))?);
            (whole.start, whole.end) = (first.start, last.end);
            (window.start, window.end) =
                (window.start.min(first.start), window.end.max(last.end.min(now)));
            tally.stored(whole)?;
        }

        let imports = self.imports_span()?;
        if imports.is_some_and(|span| !span.within(window).is_empty()) {
            tally.imported(window)?;
        }
        let usage: Usage = tally.groups[0].1.values().copied().sum();
        let has_imports = usage.imported > Millis::ZERO;
        let silence = self.silence(scope, window)?;
        tally.capacity += Capacity { total: silence, unavailable: silence, outside: Millis::ZERO };

        let groups = |sums: BTreeMap<GroupKey, Usage>| -> Vec<Group> {
            let mut groups: Vec<Group> =
                sums.into_iter().map(|(key, usage)| Group { key, usage }).collect();
            groups.retain(|group| group.usage.allocated > Millis::ZERO);
            groups.sort_by_key(|group| std::cmp::Reverse(group.usage.allocated));
            groups
        };
        let mut splits: Vec<Split> =
            tally.groups.into_iter().map(|(by, sums)| (by, groups(sums))).collect();
        let books = UsageTotals {
            window,
            rounded: window != asked,
            usage,
            capacity: (!scope.picks_runs() && !epochs.is_empty() && !has_imports)
                .then_some(tally.capacity),
            groups: splits.remove(0).1,
            outside: if scope.picks_runs() { Vec::new() } else { groups(tally.outside) },
            nodes: epochs
                .iter()
                .map(|epoch| epoch.node.clone())
                .collect::<BTreeSet<String>>()
                .into_iter()
                .collect(),
            first_record: epochs
                .iter()
                .map(|epoch| epoch.known.start)
                .chain(imports.map(|span| span.start))
                .min(),
        };
        Ok((books, splits))
    }

    /// The shortest span around a moment that the ledger still has: a quarter-hour, or a day.
    fn finest(&self, at: UnixMs) -> Result<Span> {
        let quarter = at.floor(Millis::QUARTER);
        let sql =
            "SELECT start_ms, end_ms FROM day WHERE start_ms <= ? AND end_ms > ? AND end_ms <= ?";
        let day = self.db.one(sql, &params![at, at, self.quarters_from()?])?;
        Ok(day.unwrap_or(Span::new(quarter, quarter + Millis::QUARTER)))
    }
}

fn group(is_shown: bool, name: &str, uid: Option<Uid>) -> GroupKey {
    match (name, uid) {
        _ if !is_shown => GroupKey::Others,
        ("", None) => GroupKey::Unknown,
        ("", Some(uid)) => GroupKey::Named(uid.to_string()),
        _ => GroupKey::Named(name.to_owned()),
    }
}

impl Tally<'_> {
    fn count(&mut self, owner: &Owner, node: &str, model: &str, usage: Usage) {
        let is_shown = self.visible.shows(owner.uid, Some(&owner.account));
        for (by, groups) in &mut self.groups {
            let key = match by {
                GroupBy::User => group(is_shown, &owner.user, owner.uid),
                GroupBy::Account => group(is_shown, &owner.account, None),
                // These name nobody.
                GroupBy::Partition => group(true, &owner.partition, None),
                GroupBy::Model => group(true, model, None),
                GroupBy::Node => group(true, node, None),
            };
            *groups.entry(key).or_default() += usage;
        }
    }

    fn count_outside(&mut self, uid: Option<Uid>, name: &str, usage: Usage) {
        *self.outside.entry(group(self.visible.shows(uid, None), name, uid)).or_default() += usage;
    }

    fn is_by(&self, any: &[GroupBy]) -> bool {
        self.groups.iter().any(|(by, _)| any.contains(by))
    }

    fn needs_node(&self) -> bool {
        self.is_by(&[GroupBy::Node]) || !self.scope.nodes.is_empty()
    }

    fn owners(&self) -> Where {
        let mut conditions = Where::default();
        conditions.owners(self.scope, self.visible);
        conditions
    }

    fn on_nodes(&self, mut conditions: Where) -> Where {
        conditions.on_nodes(self.scope);
        conditions
    }

    /// Adds a table's rows in a span. Its conditions are on `o`, an owner, and `s`, a stream.
    fn gather(&self, table: &str, span: Span, cells: &mut Cells) -> Result<()> {
        let (has_owner, has_epoch) = (table != "node_day", matches!(table, "node_day" | "usage"));
        let mut conditions = Where::default();
        conditions.and("start_ms >= ? AND start_ms < ?", params![span]);
        if has_owner {
            conditions.among("owner", "owner o", self.owners());
        }
        if has_epoch {
            conditions.among("stream", "stream s", self.on_nodes(Where::default()));
        }
        let id = |column: &'static str, is_there: bool| {
            if is_there { column } else { "CAST(0 AS BIGINT)" }
        };
        let key = format!(
            "{}, {}, model",
            id("owner", has_owner),
            id("stream", has_epoch && self.needs_node())
        );
        // SQLite groups by sorting, which takes longer than reading the rows.
        let (sums, ending) = if self.store.db.is_sqlite() {
            (sum_columns().to_owned(), "")
        } else {
            (summed(sum_columns()), " GROUP BY 1, 2, 3")
        };
        let sql = format!("SELECT {key}, {sums} FROM {table} WHERE {}{ending}", conditions.sql());
        self.store.db.each(&sql, &conditions.params, |(key, usage): (_, Usage)| {
            *cells.entry(key).or_default() += usage;
            Ok(())
        })
    }

    fn count_cells(&mut self, cells: Cells) -> Result<()> {
        let sql = format!("SELECT id, {OWNER} FROM owner o WHERE id BETWEEN ? AND ?");
        let ids = || cells.keys().map(|key| key.0);
        let owners: HashMap<OwnerId, Owner> = self
            .store
            .db
            .all(&sql, &params![ids().min().unwrap_or_default(), ids().max().unwrap_or_default()])?
            .into_iter()
            .collect();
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

    /// The days that lie wholly in a span, and what is left at its ends.
    fn whole_days(&self, span: Span) -> Result<(Span, [Span; 2])> {
        let sql = "SELECT MIN(start_ms), MAX(end_ms) FROM day WHERE start_ms >= ? AND end_ms <= ?";
        let days = self
            .store
            .db
            .one::<Option<Span>>(sql, &params![span])?
            .flatten()
            .unwrap_or(Span::new(span.start, span.start));
        Ok((days, [Span::new(span.start, days.start), Span::new(days.end, span.end)]))
    }

    /// Adds the imported runs: whole days from their cache, which knows no nodes, and the rest run by run.
    fn imported(&mut self, span: Span) -> Result<()> {
        let (scope, store) = (self.scope, self.store);
        let mut rest = vec![span];
        if !self.needs_node() {
            let ((days, ends), mut cells) = (self.whole_days(span)?, Cells::new());
            self.gather("import_day", days, &mut cells)?;
            self.count_cells(cells)?;
            rest = ends.into();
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
    fn stored(&mut self, span: Span) -> Result<()> {
        let (days, ends) = self.whole_days(span)?;
        let needs_owner = self.is_by(&[GroupBy::User, GroupBy::Account, GroupBy::Partition])
            || self.scope.picks_runs();
        let cache = match (self.needs_node(), needs_owner) {
            (false, _) => "owner_day",
            (true, false) => "node_day",
            (true, true) => {
                let whole = days.is_empty() || days.start >= self.store.quarters_from()?;
                anyhow::ensure!(whole, crate::model::report::DetailExpired);
                "usage"
            }
        };
        let mut cells = Cells::new();
        for (table, span) in [(cache, days), ("usage", ends[0]), ("usage", ends[1])] {
            if !span.is_empty() {
                self.gather(table, span, &mut cells)?;
            }
        }
        self.count_cells(cells)?;

        let within = |span: Span| {
            let mut conditions = Where::default();
            conditions
                .among("stream", "stream s", self.on_nodes(Where::default()))
                .and("start_ms >= ? AND start_ms < ?", params![span]);
            conditions
        };
        let (db, whole) = (&self.store.db, within(span));
        let parts = [("node_day", days), ("capacity", ends[0]), ("capacity", ends[1])]
            .map(|(table, span)| (table, within(span)));
        for (table, conditions) in parts {
            let sql =
                format!("SELECT {} FROM {table} WHERE {}", summed(CAPACITY), conditions.sql());
            self.capacity += db.one(&sql, &conditions.params)?.unwrap_or_default();
        }
        let sql = format!(
            "SELECT NULLIF(o.uid, -1), o.user_name, {} FROM outside u JOIN owner o ON o.id = u.owner WHERE {} GROUP BY 1, 2",
            summed(sum_columns()),
            whole.sql()
        );
        for (uid, name, usage) in db.all::<(Option<Uid>, String, Usage)>(&sql, &whole.params)? {
            self.count_outside(uid, &name, usage);
        }
        Ok(())
    }

    /// Adds part of a quarter-hour. Gives false, and adds nothing, if its samples are gone.
    fn from_samples(&mut self, span: Span) -> Result<bool> {
        if span.start < self.store.quarters_from()? {
            return Ok(false);
        }
        let mut pages: Vec<(&NodeEpoch, NodeTotals)> = Vec::new();
        for epoch in self.epochs.iter().filter(|epoch| !epoch.known.within(span).is_empty()) {
            let Some(node) = self.store.node(epoch, span)? else { return Ok(false) };
            pages.push((epoch, totals::book(&node, span)));
        }
        for (epoch, page) in pages {
            let mut conditions = self.owners();
            conditions
                .and("r.stream = ? AND r.end_ms >= ? AND r.start_ms < ?", params![epoch.id, span]);
            let sql = format!(
                "SELECT r.id, {OWNER} FROM record r JOIN owner o ON o.id = r.owner WHERE {}",
                conditions.sql()
            );
            let owners: BTreeMap<RecordId, Owner> =
                self.store.db.all(&sql, &conditions.params)?.into_iter().collect();
            for (hold, (usage, _)) in page.held {
                if let Some(owner) = owners.get(&hold.record) {
                    self.count(owner, &epoch.node, &hold.model, usage);
                }
            }
            page.capacity.into_values().for_each(|capacity| self.capacity += capacity);
            page.outside.into_iter().for_each(|(who, usage)| {
                self.count_outside(who.uid, &who.user.unwrap_or_default(), usage)
            });
        }
        Ok(true)
    }
}
