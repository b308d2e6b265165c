//! The books for any window: whole days from their caches, whole quarter-hours from the ledger,
//! and the odd minutes at each end booked afresh from the samples.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::field::{CAPACITY, SUMS, Where, params, summed};
use super::ingest::MOST_SKEW;
use super::{Store, Stream};
use crate::accounting::books::{self, Page};
use crate::accounting::spread;
use crate::model::{
    Books, BooksQuery, Capacity, Group, GroupBy, GroupKey, Millis, RecordId, Span, Uid, UnixMs,
    Usage, Visible,
};

/// An owner's uid, or -1, and account; and a group's name, or nothing.
type Key = (i64, String, String);

struct Tally<'a> {
    store: &'a Store,
    query: &'a BooksQuery,
    visible: &'a Visible,
    groups: BTreeMap<GroupKey, Usage>,
    outside: BTreeMap<GroupKey, Usage>,
    capacity: Capacity,
}

impl Store {
    pub fn books(&self, query: &BooksQuery, visible: &Visible) -> Result<Books> {
        let scope = &query.scope;

        let mut streams = self.streams()?;
        streams.retain(|stream| scope.has_node(&stream.cluster, &stream.node));
        let now = self.now()?;
        let asked =
            Span::new(query.window.start, query.window.end.min(now).max(query.window.start));
        let mut tally = Tally {
            store: self,
            query,
            visible,
            groups: BTreeMap::new(),
            outside: BTreeMap::new(),
            capacity: Capacity::default(),
        };

        // Nothing is booked after now, so a window that reaches it can take its last day whole.
        let open_ended = asked.end >= now;
        let has_future = streams.iter().any(|stream| stream.known.end > now + MOST_SKEW);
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
            if piece.is_empty() || tally.afresh(&streams, piece)? {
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
        let has_imports = tally.groups.values().any(|usage| usage.imported > Millis::ZERO);
        let silence = self.silence(scope, window)?;
        tally.capacity += Capacity { total: silence, unavailable: silence, outside: Millis::ZERO };

        let groups = |sums: BTreeMap<GroupKey, Usage>| -> Vec<Group> {
            let mut groups: Vec<Group> =
                sums.into_iter().map(|(key, usage)| Group { key, usage }).collect();
            groups.retain(|group| group.usage.allocated > Millis::ZERO);
            groups.sort_by_key(|group| std::cmp::Reverse(group.usage.allocated));
            groups
        };
        Ok(Books {
            window,
            rounded: window != asked,
            usage: tally.groups.values().copied().sum(),
            capacity: (!scope.picks_runs() && !streams.is_empty() && !has_imports)
                .then_some(tally.capacity),
            groups: groups(tally.groups),
            outside: if scope.picks_runs() { Vec::new() } else { groups(tally.outside) },
            nodes: streams
                .iter()
                .map(|stream| stream.node.clone())
                .collect::<BTreeSet<String>>()
                .into_iter()
                .collect(),
            first_record: streams
                .iter()
                .map(|stream| stream.known.start)
                .chain(imports.map(|span| span.start))
                .min(),
        })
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

fn group(by_user: bool, shown: bool, uid: Option<Uid>, name: Option<String>) -> GroupKey {
    match name
        .filter(|name| !name.is_empty())
        .or_else(|| uid.filter(|_| by_user).map(|uid| uid.to_string()))
    {
        _ if !shown => GroupKey::Others,
        Some(name) => GroupKey::Named(name),
        None => GroupKey::Unknown,
    }
}

impl Tally<'_> {
    fn count(&mut self, (uid, account, name): Key, usage: Usage) {
        let (by, uid) = (self.query.by, uid.try_into().ok().map(Uid));
        // Totals by partition, model or node name nobody.
        let shown = !matches!(by, GroupBy::User | GroupBy::Account)
            || self.visible.shows(uid, Some(&account));
        let key = group(by == GroupBy::User, shown, uid, Some(name));
        *self.groups.entry(key).or_default() += usage;
    }

    fn count_outside(&mut self, uid: Option<Uid>, name: Option<String>, usage: Usage) {
        *self.outside.entry(group(true, self.visible.shows(uid, None), uid, name)).or_default() +=
            usage;
    }

    /// The columns of a group's [`Key`], over `o` (owner), `s` (stream) and `u` (the sums).
    fn key(&self) -> &'static str {
        match self.query.by {
            GroupBy::User => "o.uid, o.account, o.user_name",
            GroupBy::Account => "o.uid, o.account, o.account",
            GroupBy::Partition => "CAST(-1 AS BIGINT), CAST('' AS TEXT), o.partition_name",
            GroupBy::Model => "CAST(-1 AS BIGINT), CAST('' AS TEXT), u.model",
            GroupBy::Node => "CAST(-1 AS BIGINT), CAST('' AS TEXT), s.node",
        }
    }

    fn owners(&self) -> Where {
        let mut conditions = Where::default();
        conditions.owners(&self.query.scope, self.visible);
        conditions
    }

    fn on_nodes(&self, mut conditions: Where) -> Where {
        conditions.on_nodes(&self.query.scope);
        conditions
    }

    fn sum<T: super::field::Take>(
        &self,
        columns: &str,
        from: &str,
        mut conditions: Where,
        span: Span,
        grouped: bool,
    ) -> Result<Vec<T>> {
        if span.is_empty() {
            return Ok(Vec::new());
        }
        conditions.and("u.start_ms >= ? AND u.start_ms < ?", params![span]);
        let sql = format!(
            "SELECT {columns} FROM {from} WHERE {}{}",
            conditions.sql(),
            if grouped { " GROUP BY 1, 2, 3" } else { "" }
        );
        self.store.db.all(&sql, &conditions.params)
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
        let (query, store) = (self.query, self.store);
        let mut rest = vec![span];
        if query.by != GroupBy::Node && query.scope.nodes.is_empty() {
            let (days, ends) = self.whole_days(span)?;
            let columns = format!("{}, {}", self.key(), summed(SUMS));
            let rows: Vec<(Key, Usage)> = self.sum(
                &columns,
                "import_day u JOIN owner o ON o.id = u.owner",
                self.owners(),
                days,
                true,
            )?;
            rows.into_iter().for_each(|(key, usage)| self.count(key, usage));
            rest = ends.into();
        }
        for piece in rest {
            store.each_import(self.owners(), piece, |owner, run, gpus| {
                let name = match query.by {
                    GroupBy::User => &owner.user,
                    GroupBy::Account => &owner.account,
                    GroupBy::Partition => &owner.partition,
                    GroupBy::Model => &gpus.model,
                    GroupBy::Node => &gpus.node,
                };
                if query.scope.nodes.is_empty() || query.scope.nodes.contains(&gpus.node) {
                    self.count(
                        (
                            owner.uid.map_or(-1, |uid| uid.0.into()),
                            owner.account.clone(),
                            name.clone(),
                        ),
                        spread::part(gpus, run, piece),
                    );
                }
            })?;
        }
        Ok(())
    }

    /// Adds a span that begins and ends on quarter-hours.
    fn stored(&mut self, span: Span) -> Result<()> {
        const STREAM: &str = "JOIN stream s ON s.id = u.stream";
        const OWNER: &str = "JOIN owner o ON o.id = u.owner";
        let (days, ends) = self.whole_days(span)?;

        let (scope, by) = (&self.query.scope, self.query.by);
        let needs_node = by == GroupBy::Node || !scope.nodes.is_empty();
        let needs_owner = !matches!(by, GroupBy::Node | GroupBy::Model) || scope.picks_runs();
        let ledger = || (format!("usage u {OWNER} {STREAM}"), self.on_nodes(self.owners()));
        let cache = match (needs_node, needs_owner) {
            (false, _) => (format!("owner_day u {OWNER}"), self.owners()),
            (true, false) => (format!("node_day u {STREAM}"), self.on_nodes(Where::default())),
            (true, true) => {
                let whole = days.is_empty() || days.start >= self.store.quarters_from()?;
                anyhow::ensure!(
                    whole,
                    "that far back, nodes and users are no longer recorded together: ask for one or the other"
                );
                ledger()
            }
        };
        let columns = format!("{}, {}", self.key(), summed(SUMS));
        let mut rows: Vec<(Key, Usage)> = Vec::new();
        for ((from, conditions), span) in [(cache, days), (ledger(), ends[0]), (ledger(), ends[1])]
        {
            rows.extend(self.sum(&columns, &from, conditions, span, true)?);
        }
        rows.into_iter().for_each(|(key, usage)| self.count(key, usage));

        let nodes = self.on_nodes(Where::default());
        for (table, span) in [("node_day", days), ("capacity", ends[0]), ("capacity", ends[1])] {
            let sums: Vec<Capacity> = self.sum(
                &summed(CAPACITY),
                &format!("{table} u {STREAM}"),
                nodes.clone(),
                span,
                false,
            )?;
            sums.into_iter().for_each(|capacity| self.capacity += capacity);
        }
        let columns = format!("o.uid, o.account, o.user_name, {}", summed(SUMS));
        for ((uid, _, name), usage) in self.sum::<(Key, Usage)>(
            &columns,
            &format!("outside u {OWNER} {STREAM}"),
            nodes,
            span,
            true,
        )? {
            self.count_outside(uid.try_into().ok().map(Uid), Some(name), usage);
        }
        Ok(())
    }

    /// Adds part of a quarter-hour. Gives false, and adds nothing, if its samples are gone.
    fn afresh(&mut self, streams: &[Stream], span: Span) -> Result<bool> {
        if span.start < self.store.quarters_from()? {
            return Ok(false);
        }
        let mut pages: Vec<(&Stream, Page)> = Vec::new();
        for stream in streams.iter().filter(|stream| !stream.known.within(span).is_empty()) {
            let Some(node) = self.store.node(stream, span)? else { return Ok(false) };
            pages.push((stream, books::book(&node, span)));
        }
        for (stream, page) in pages {
            let mut conditions = self.owners();
            conditions
                .and("r.stream = ? AND r.end_ms >= ? AND r.start_ms < ?", params![stream.id, span]);
            let sql = format!(
                "SELECT r.id, {} FROM record r JOIN owner o ON o.id = r.owner JOIN stream s ON s.id = r.stream WHERE {}",
                self.key().replace("u.model", "s.node"),
                conditions.sql()
            );
            let keys: BTreeMap<RecordId, Key> =
                self.store.db.all(&sql, &conditions.params)?.into_iter().collect();
            for (hold, (usage, _)) in page.held {
                if let Some((uid, account, name)) = keys.get(&hold.record).cloned() {
                    self.count(
                        (
                            uid,
                            account,
                            if self.query.by == GroupBy::Model { hold.model } else { name },
                        ),
                        usage,
                    );
                }
            }
            page.capacity.into_values().for_each(|capacity| self.capacity += capacity);
            page.outside
                .into_iter()
                .for_each(|(who, usage)| self.count_outside(who.uid, who.user, usage));
        }
        Ok(true)
    }
}
