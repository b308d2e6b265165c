//! Finds and repairs what a wrong clock did to a store. Such damage comes from releases that did
//! not yet compare the clock with other sources of time.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::accounting::misdating::{DatedAhead, NodeTimeHistory, VerifiedStart};
use crate::accounting::run_evidence::Follow;
use crate::accounting::timekeeper::MAX_SKEW;
use crate::accounting::totals;
use crate::model::{Capacity, Millis, RawJobId, RecordId, Span, UnixMs, Usage};
use crate::store::sql::row::{CAPACITY, map_columns, params, sum_columns, summed};
use crate::store::write::redate::REDATED_UNTIL;
use crate::store::{NodeEpoch, Store};

/// Selects the epochs whose runs and ledger may differ because not all their rows are stored yet.
/// The number is `UnixMs::NEVER`.
const CATCHING_UP: &str = "SELECT stream FROM contact WHERE behind = 1 AND replaced = 0 \
    AND closed_ms = 253402300800000 UNION SELECT stream FROM rejected";

#[derive(Debug)]
pub enum ClockDamage {
    /// A node's later records are dated ahead.
    DatedAhead(NodeEpoch, DatedAhead),
    /// Records reach into the future, and this store cannot move them: it is a collector's, or
    /// they have no room to move back.
    InTheFuture(NodeEpoch),
    /// A node's first start was dated far too early, so there is capacity before it existed.
    FalseGap(NodeEpoch, Span),
    /// Recent samples were deleted as if they were old, and are still taken to have expired.
    SamplesExpiredEarly(NodeEpoch),
    /// Recent quarter-hours were deleted too. When they came again, this day counted them twice.
    DayCountedTwice(Span),
}

impl ClockDamage {
    pub fn can_be_repaired(&self) -> bool {
        !matches!(self, Self::InTheFuture(_))
    }

    pub fn describe(&self, now: UnixMs) -> String {
        match self {
            Self::DatedAhead(epoch, found) => format!(
                "a wrong clock has dated the later records of {} up to {} ahead",
                epoch.node,
                found.lead.to_long_text()
            ),
            Self::InTheFuture(epoch) => format!(
                "the records of {node} reach {} into the future. If this host's clock is right, \
                 run `sgpu admin check --repair` on {node}'s own database",
                (epoch.known.end - now).to_long_text(),
                node = epoch.node
            ),
            Self::FalseGap(epoch, gap) => format!(
                "{} has {} of capacity between a brief first start and its next record, as a clock \
                 that started far behind leaves them",
                epoch.node,
                gap.len().to_long_text()
            ),
            Self::SamplesExpiredEarly(epoch) => format!(
                "a wrong clock has deleted samples of {} too early, and newer ones are ignored",
                epoch.node
            ),
            Self::DayCountedTwice(_) => "a wrong clock has deleted quarter-hours too early, and \
                the sums by day no longer equal the sums of the runs"
                .to_owned(),
        }
    }
}

impl Store {
    /// `now` must be right. Repair the first kind of damage that is found and then look again,
    /// since one kind can cause the others.
    pub fn clock_damage(&self, now: UnixMs) -> Result<Vec<ClockDamage>> {
        let mut epochs = self.epochs()?;
        let mut found = Vec::new();
        if self.is_node_store()?
            && let Some(epoch) = epochs.last()
        {
            found.extend(self.misdating(epoch, now)?);
            if matches!(found.first(), Some(ClockDamage::DatedAhead(..))) {
                return Ok(found);
            }
        }
        for epoch in &epochs {
            if epoch.known.end > now + MAX_SKEW {
                found.push(ClockDamage::InTheFuture(epoch.clone()));
            } else if epoch.samples_from > now + Millis::HOUR {
                found.push(ClockDamage::SamplesExpiredEarly(epoch.clone()));
            }
        }
        if let Some(day) = self.last_expired_day()? {
            let behind = self.epochs_catching_up()?;
            epochs.retain(|epoch| !behind.contains(&epoch.id.0));
            let mut is_doubled = !self.excess_usage("node_day", "stream")?.is_empty();
            for epoch in &epochs {
                let right = self.recomputed_capacity(epoch, day)?;
                let right_total = right.values().fold(Millis::ZERO, |sum, model| sum + model.total);
                is_doubled |= self.capacity_of(epoch, day)?.total > right_total;
            }
            if is_doubled {
                found.push(ClockDamage::DayCountedTwice(day));
            }
        }
        Ok(found)
    }

    fn misdating(&self, epoch: &NodeEpoch, now: UnixMs) -> Result<Option<ClockDamage>> {
        let checked_until = UnixMs(self.numeric_setting(REDATED_UNTIL)?.unwrap_or_default());
        let sql = "SELECT r.start_ms, j.slurm_start_ms FROM record r JOIN run j ON j.id = r.run \
            WHERE r.stream = ? AND r.start_ms > ? AND r.start_by = 'hook' \
            AND j.slurm_start_ms IS NOT NULL ORDER BY 1";
        let starts: Vec<(UnixMs, UnixMs)> = self.db.all(sql, &params![epoch.id, checked_until])?;
        let verified_starts: Vec<VerifiedStart> =
            starts.into_iter().map(|(recorded, slurm)| VerifiedStart { recorded, slurm }).collect();
        let uptime = self.uptime_spans(epoch.id)?;
        let floor = self.end_of_former_names(epoch.id)?;
        let history =
            NodeTimeHistory { uptime: &uptime, verified_starts: &verified_starts, floor, now };
        // What has lost its samples cannot be recomputed.
        let movable = |found: &DatedAhead| epoch.samples_from <= found.gap.end;
        if let Some(found) = history.dated_ahead().filter(movable) {
            return Ok(Some(ClockDamage::DatedAhead(epoch.clone(), found)));
        }
        let Some(gap) = history.false_gap() else { return Ok(None) };
        let inner = Span::new(gap.start + Millis::DAY, gap.end - Millis::DAY);
        let has_capacity = self.capacity_of(epoch, inner)?.total > Millis::ZERO;
        if has_capacity && gap.end > checked_until {
            return Ok(Some(ClockDamage::FalseGap(epoch.clone(), gap)));
        }
        Ok(None)
    }

    /// Call it within a write. A node's daemon must not be running.
    pub fn repair(&self, damage: &ClockDamage, now: UnixMs) -> Result<()> {
        match damage {
            ClockDamage::DatedAhead(epoch, found) => {
                let mut epoch = epoch.clone();
                epoch.samples_from = epoch.samples_from.min(found.gap.start);
                self.forget_expired_days(&epoch, Span::new(found.gap.start, found.gap.end))?;
                if self.quarters_from()? > found.gap.start {
                    self.set_quarters_from(self.day(found.gap.start)?.end)?;
                }
                self.remove_repeated_runs(&epoch)?;
                self.redate(&epoch, &found.redating, &[])?;
                // The daemon takes the wall clock's time at its next start.
                self.db.script("DELETE FROM setting WHERE name IN ('clock', 'dating')")
            }
            ClockDamage::FalseGap(epoch, gap) => {
                self.forget_expired_days(epoch, *gap)?;
                let end = gap.end.floor(Millis::QUARTER);
                self.clear_quarters(epoch, Span::new(gap.start, end))?;
                // With no samples there, a query cannot recompute that capacity either.
                let samples_from = epoch.samples_from.max(gap.end.floor(Millis::HOUR));
                self.put_epoch(&NodeEpoch { samples_from, ..epoch.clone() })?;
                self.put_setting(REDATED_UNTIL, &gap.end.to_string())
            }
            ClockDamage::SamplesExpiredEarly(epoch) => {
                // All that has come since is there, but the first hour of it is incomplete.
                let sql = "SELECT MIN(start_ms) FROM chunk WHERE stream = ?";
                let oldest = self.db.value::<UnixMs>(sql, &params![epoch.id])?;
                let samples_from = oldest.unwrap_or(now).floor(Millis::HOUR) + Millis::HOUR;
                self.db.update("stream", "samples_from_ms", &params![samples_from, epoch.id])
            }
            ClockDamage::DayCountedTwice(day) => self.repair_doubled_day(*day),
            ClockDamage::InTheFuture(_) => Ok(()),
        }
    }

    /// Drops the capacity of a gap's whole days whose quarter-hours are gone.
    fn forget_expired_days(&self, epoch: &NodeEpoch, gap: Span) -> Result<()> {
        let end = gap.end.min(self.quarters_from()?);
        let sql = "DELETE FROM node_day WHERE stream = ? AND allocated_ms = 0 \
            AND start_ms IN (SELECT start_ms FROM day WHERE start_ms >= ? AND end_ms <= ?)";
        self.db.execute(sql, &params![epoch.id, gap.start, end])
    }

    /// Removes the runs that were adopted from Slurm a second time, after their
    /// evidence was deleted.
    fn remove_repeated_runs(&self, epoch: &NodeEpoch) -> Result<()> {
        let sql = "SELECT DISTINCT b.id, b.raw_id FROM record a JOIN run x ON x.id = a.run \
            JOIN run y ON y.raw_id = x.raw_id AND y.slurm_start_ms = x.slurm_start_ms \
            JOIN record b ON b.run = y.id AND b.stream = a.stream AND b.id > a.id \
            WHERE a.stream = ?";
        for (record, job) in self.db.all::<(RecordId, RawJobId)>(sql, &params![epoch.id])? {
            // Void evidence keeps the daemon from adopting the run once more.
            for mut track in
                self.evidence_of_job(job)?.into_iter().filter(|track| track.id == record)
            {
                track.is_duplicate = true;
                track.follow = Follow::Done;
                self.put_evidence(epoch, &track)?;
            }
            self.remove_record(epoch.id, record)?;
        }
        Ok(())
    }

    fn last_expired_day(&self) -> Result<Option<Span>> {
        self.db.one(
            "SELECT start_ms, end_ms FROM day WHERE end_ms = ?",
            &params![self.quarters_from()?],
        )
    }

    fn epochs_catching_up(&self) -> Result<Vec<i64>> {
        self.db.all(CATCHING_UP, &[])
    }

    /// By how much the sums by day exceed the sums of the runs, for each epoch or each owner.
    fn excess_usage(&self, table: &str, key: &str) -> Result<BTreeMap<i64, Usage>> {
        let sums = summed(&map_columns(sum_columns(), "u.{}"));
        let settled = if key == "stream" {
            format!("WHERE u.stream NOT IN ({CATCHING_UP})")
        } else {
            String::new()
        };
        let days = format!("SELECT u.{key}, {sums} FROM {table} u {settled} GROUP BY 1");
        let mut excess: BTreeMap<i64, Usage> = self.db.all(&days, &[])?.into_iter().collect();
        let runs = format!(
            "SELECT r.{key}, {sums} FROM hold u JOIN record r ON r.stream = u.stream \
             AND r.id = u.record {settled} GROUP BY 1"
        );
        for (id, usage) in self.db.all::<(i64, Usage)>(&runs, &[])? {
            *excess.entry(id).or_default() += -usage;
        }
        excess.retain(|_, usage| usage.allocated > Millis::ZERO);
        Ok(excess)
    }

    /// The stored capacity of the days that start in a span.
    fn capacity_of(&self, epoch: &NodeEpoch, span: Span) -> Result<Capacity> {
        let sql = format!(
            "SELECT {} FROM node_day WHERE stream = ? AND start_ms >= ? AND start_ms < ?",
            summed(CAPACITY)
        );
        Ok(self.db.one(&sql, &params![epoch.id, span])?.unwrap_or_default())
    }

    /// A day's capacity by model, as it follows from the devices, uptime and runs.
    fn recomputed_capacity(
        &self,
        epoch: &NodeEpoch,
        day: Span,
    ) -> Result<BTreeMap<String, Capacity>> {
        let node = self.node_facts_without_samples(epoch, day)?;
        Ok(totals::compute(&node, day).capacity)
    }

    /// The runs' own sums were never doubled, so the day's sums are made to agree with them.
    fn repair_doubled_day(&self, day: Span) -> Result<()> {
        ensure!(
            self.epochs_catching_up()?.is_empty(),
            "a node is still sending its backlog, or has rows in `sgpu admin rejected`: repair \
             once that is settled"
        );
        for (table, key) in [("node_day", "stream"), ("owner_day", "owner")] {
            for (id, excess) in self.excess_usage(table, key)? {
                let sql = format!(
                    "SELECT model FROM {table} WHERE start_ms = ? AND {key} = ? \
                     AND allocated_ms >= ? ORDER BY allocated_ms DESC"
                );
                let Some(model) =
                    self.db.one::<String>(&sql, &params![day.start, id, excess.allocated])?
                else {
                    continue;
                };
                let sql = format!(
                    "UPDATE {table} SET {} WHERE start_ms = ? AND {key} = ? AND model = ?",
                    map_columns(sum_columns(), "{} = {} - ?")
                );
                self.db.execute(&sql, &params![excess, day.start, id, model])?;
            }
        }
        for epoch in self.epochs()? {
            for (model, right) in self.recomputed_capacity(&epoch, day)? {
                let sql = "UPDATE node_day SET capacity_ms = ?, unavailable_ms = ? \
                    WHERE start_ms = ? AND stream = ? AND model = ? AND capacity_ms > ?";
                let row = params![
                    right.total,
                    right.unavailable,
                    day.start,
                    epoch.id,
                    model,
                    right.total
                ];
                self.db.execute(sql, &row)?;
            }
        }
        Ok(())
    }
}
