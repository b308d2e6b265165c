//! Moves a node's records in time, after its clock has turned out to be wrong.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::chunk;
use crate::accounting::redating::{self, Redating};
use crate::accounting::run_evidence::{self, RunEvidence};
use crate::model::replication::QuarterHour;
use crate::model::{
    Device, EpochId, HardwareEvent, Millis, RecordedProcess, Sample, Series, Span, UnixMs, Uptime,
};
use crate::store::replication::journal::Change;
use crate::store::sql::row::params;
use crate::store::{NodeEpoch, Store};
use crate::sys::systemd::notify;

/// Up to the moment in this setting, Slurm's times may come from the wrong clock. So they are no
/// evidence that a record is misdated.
pub(in crate::store) const REDATED_UNTIL: &str = "redated_until_ms";

impl Store {
    /// The times in which an epoch's daemon ran, oldest first.
    pub fn uptime_spans(&self, epoch: EpochId) -> Result<Vec<Span>> {
        let all = self.uptime(epoch, Span::new(UnixMs::EPOCH, UnixMs::NEVER))?;
        Ok(all.into_iter().map(|uptime| uptime.span).collect())
    }

    /// The last moment up to `latest` at which no run held a GPU, unless that is before `earliest`.
    pub fn last_idle_moment(
        &self,
        epoch: EpochId,
        earliest: UnixMs,
        latest: UnixMs,
    ) -> Result<Option<UnixMs>> {
        // A run's evidence can be dated a little outside it.
        let margin = Millis::seconds(5);
        let sql =
            "SELECT MIN(start_ms) FROM record WHERE stream = ? AND end_ms >= ? AND start_ms <= ?";
        let mut moment = latest;
        while moment >= earliest {
            let around = params![epoch, moment - margin, moment];
            match self.db.value::<UnixMs>(sql, &around)? {
                Some(start) => moment = start - margin,
                None => return Ok(Some(moment)),
            }
        }
        Ok(None)
    }

    /// Moves all records and recomputes the ledger, except in the `gaps`, which are in the new
    /// time. Call it within a write, on a node. The samples of all that moves must
    /// not have expired.
    pub fn redate(
        &self,
        epoch: &NodeEpoch,
        redating: &Redating,
        gaps: &[Span],
    ) -> Result<NodeEpoch> {
        let first_uptime = self.uptime_spans(epoch.id)?.first().map(|span| span.start);
        let moves_first_record = self.end_of_former_names(epoch.id)? == UnixMs::EPOCH
            && first_uptime.is_some_and(|start| redating.instant(start) != start);
        let mut from = redating.earliest();
        if moves_first_record {
            from = from.min(epoch.known.start);
        }
        let from = from.floor(Millis::HOUR).max(epoch.samples_from);

        let later = Span::new(from, UnixMs::NEVER);
        let uptime = self.uptime(epoch.id, later)?;
        let processes = self.processes(epoch.id, later)?;
        let events = self.events_after(epoch.id, from)?;
        let mut moved = NodeEpoch { created: redating.instant(epoch.created), ..epoch.clone() };
        moved.known.end = redating.instant(epoch.known.end);
        self.seal(epoch.id, UnixMs::NEVER)?;
        self.hide_chunks(epoch.id, from)?;
        self.withdraw(epoch, from)?;

        for old in uptime {
            for span in redating.uptime(old.span) {
                self.put_uptime(epoch.id, &Uptime { span, ..old.clone() })?;
            }
        }
        for old in processes {
            self.put_processes(
                epoch.id,
                [&RecordedProcess { seen: redating.span(old.seen), ..old }],
            )?;
        }
        for old in events {
            self.put_event(
                epoch.id,
                &HardwareEvent { between: redating.span(old.between), ..old },
            )?;
        }
        for old in self.devices(epoch.id)? {
            self.put_device(epoch.id, &Device { present: redating.span(old.present), ..old })?;
        }
        self.redate_faults(epoch.id, redating)?;
        self.move_hidden_chunks(&moved, redating)?;
        let mut spans = self.move_evidence(&moved, redating)?;

        if moves_first_record && let Some(start) = first_uptime {
            let sql = "SELECT MIN(start_ms) FROM record WHERE stream = ?";
            let first_run = self.db.value::<UnixMs>(sql, &params![epoch.id])?;
            let adopted = first_run.unwrap_or(UnixMs::NEVER).max(moved.earliest_adoption());
            moved.known.start = redating.instant(start).min(adopted);
        }
        spans.push(Span::new(from, moved.known.end));
        self.put_epoch(&moved)?;
        self.recompute_ledger(&moved, &redating::outside_gaps(spans, gaps))?;
        self.put_setting(REDATED_UNTIL, &moved.known.end.to_string())?;
        Ok(moved)
    }

    /// Deletes an epoch's ledger, samples, uptime, processes and events from a moment on. A node
    /// does so before it writes them again, and tells the collector to do the same.
    pub(in crate::store) fn withdraw(&self, epoch: &NodeEpoch, from: UnixMs) -> Result<()> {
        self.clear_quarters(epoch, Span::new(from.ceil(Millis::QUARTER), UnixMs::NEVER))?;
        for (table, column) in [
            ("uptime", "start_ms"),
            ("process", "start_ms"),
            ("event", "end_ms"),
            ("chunk", "start_ms"),
        ] {
            let sql = format!("DELETE FROM {table} WHERE stream = ? AND {column} >= ?");
            self.db.execute(&sql, &params![epoch.id, from])?;
        }
        if self.has_journal {
            let sql = "DELETE FROM change WHERE which >= ? \
                AND kind IN ('uptime', 'processes', 'events', 'quarter', 'hour')";
            self.db.execute(sql, &params![from])?;
        }
        self.note_change(Change::Withdrawal, from)
    }

    /// Takes the quarter-hours that start in a span out of the ledger, and out of every sum.
    pub(in crate::store) fn clear_quarters(&self, epoch: &NodeEpoch, span: Span) -> Result<()> {
        let mut starts: BTreeSet<UnixMs> = BTreeSet::new();
        for table in ["capacity", "usage"] {
            let sql = format!(
                "SELECT DISTINCT start_ms FROM {table} WHERE stream = ? AND start_ms >= ? \
                 AND start_ms < ?"
            );
            starts.extend(self.db.all::<UnixMs>(&sql, &params![epoch.id, span])?);
        }
        let mut changed = BTreeSet::new();
        for start in starts {
            notify::alive();
            let empty = QuarterHour { span: Span::new(start, start), ..QuarterHour::default() };
            let hold_changes = self.put_quarter(epoch, &empty)?;
            // Only a node updates its holds. A collector gets each hold's sums with its record.
            if self.has_journal {
                changed.extend(self.update_holds(epoch.id, hold_changes)?);
            }
        }
        self.refresh_records(epoch.id, changed)?;
        let sql = "DELETE FROM node_day WHERE stream = ? AND capacity_ms = 0 AND allocated_ms = 0";
        self.db.execute(sql, &params![epoch.id])
    }

    /// Gives the chunks that will move the negative of their epoch's id, so that they cannot
    /// collide with the chunks that are written in their place.
    fn hide_chunks(&self, epoch: EpochId, from: UnixMs) -> Result<()> {
        let sql = "UPDATE chunk SET stream = -stream WHERE stream = ? AND start_ms >= ?";
        self.db.execute(sql, &params![epoch, from])
    }

    /// Moves one hour at a time, so that months of samples take little memory.
    fn move_hidden_chunks(&self, moved: &NodeEpoch, redating: &Redating) -> Result<()> {
        let hidden = EpochId(-moved.id.0);
        let open_hour = moved.known.end.floor(Millis::HOUR);
        let next = "SELECT MIN(start_ms) FROM chunk WHERE stream = ?";
        while let Some(start) = self.db.value::<UnixMs>(next, &params![hidden])? {
            notify::alive();
            let hour = Span::new(start, start.floor(Millis::HOUR) + Millis::HOUR);
            for old in self.chunks(hidden, hour)? {
                let samples = match chunk::decode(&old.samples) {
                    Ok(samples) => samples,
                    Err(error) => {
                        tracing::debug!(
                            "a damaged chunk's time now counts as unmeasured: {error:#}"
                        );
                        continue;
                    }
                };
                let mut by_hour: BTreeMap<UnixMs, Vec<Sample>> = BTreeMap::new();
                for sample in samples.iter().flat_map(|sample| redating.sample(sample)) {
                    by_hour.entry(sample.span.start.floor(Millis::HOUR)).or_default().push(sample);
                }
                for (hour, samples) in by_hour {
                    if hour >= open_hour {
                        self.put_samples(UnixMs::NEVER, &Series::from([(old.series, samples)]))?;
                    } else {
                        self.put_sealed(moved.id, old.series, &samples)?;
                    }
                }
            }
            self.put_chunks(hidden, hour, &[])?;
        }
        Ok(())
    }

    /// Moves each run's evidence, and returns the spans that must therefore be recomputed.
    fn move_evidence(&self, moved: &NodeEpoch, redating: &Redating) -> Result<Vec<Span>> {
        let mut changed: Vec<(RunEvidence, RunEvidence)> = Vec::new();
        self.each_evidence(|old| {
            let new = redating.run_evidence(&old);
            if new != old {
                changed.push((old, new));
            }
        })?;
        let mut spans = Vec::new();
        for (old, new) in &changed {
            self.put_evidence(moved, new)?;
            spans.extend(run_evidence::affected(old.record().as_ref(), new.record().as_ref()));
        }
        Ok(spans)
    }
}
