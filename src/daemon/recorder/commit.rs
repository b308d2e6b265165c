//! Writes what the recorder knows to the store. If a commit fails, nothing is forgotten, and the
//! next commit tries again.

use anyhow::{Result, bail};

use super::dating::Dating;
use super::{LEDGER_INTERVAL, Recorder};
use crate::accounting::redating;
use crate::accounting::run_evidence::{self, RunEvidence};
use crate::accounting::totals::HoldSpan;
use crate::daemon::collector_state::Backlog;
use crate::daemon::job_log;
use crate::model::{Millis, Span, UnixMs};
use crate::store::{NodeEpoch, UnsentSamples};

/// Readings stay in memory at full resolution for this long.
const KEEP_READINGS: Millis = Millis::seconds(120);
/// While commits fail, readings stay in memory for this long.
const KEEP_UNSTORED_READINGS: Millis = Millis::HOUR;
const EXPIRY_INTERVAL: Millis = Millis::HOUR;

#[derive(Clone, Copy, PartialEq)]
pub enum CommitMode {
    /// Store the samples if a sampling interval has ended. Store the rest too if something has
    /// changed, or if the ledger is due.
    WhatIsDue,
    Everything,
}

/// What a full commit writes besides the samples. The recorder takes these values over only after
/// the transaction has succeeded.
struct LedgerUpdate {
    epoch: NodeEpoch,
    dating: Dating,
    changed_runs: Vec<RunEvidence>,
    /// The ledger is computed again for these spans.
    spans: Vec<Span>,
    bindings_json: String,
    is_expiry_due: bool,
    backlog_problem: Option<String>,
}

impl Recorder {
    pub fn is_ledger_current(&self) -> bool {
        self.epoch.known.end >= self.read_until
    }

    /// After a successful commit, everything that the applied hooks reported is in the store.
    /// Returns true if something has changed that the collector should get soon.
    pub fn commit(&mut self, mode: CommitMode) -> Result<bool> {
        if let Some(error) = &self.failed_read {
            bail!("some evidence could not be read, so a run might be recorded twice: {error:#}");
        }
        self.processes.complete_user_names();
        if let Some(current) = self.uptime.last_mut() {
            current.span.end = current.span.start.max(self.read_until);
        }
        let has_changes = self.has_changes();
        let mut dating = self.dating.clone();
        dating.note_progress(self.read_until);
        let gap = dating.take_gap_to_record(self.timebase.boot_time_of(self.read_until));
        let is_full = mode == CommitMode::Everything
            || has_changes
            || gap.is_some()
            || self.read_until - self.epoch.known.end >= LEDGER_INTERVAL;
        if !is_full && self.readings.boundary(self.read_until) <= self.samples_stored_until {
            return Ok(false);
        }

        let changed_spans = self.spans_of_changed_runs();
        let samples_from = self.samples_stale_from.min(earliest_start(&changed_spans));
        let sample_span = Span::new(self.readings.boundary(samples_from), self.read_until);
        let holds = self.holds_since(sample_span.start);
        let series = self.readings.cut(sample_span, &holds, &self.inventory);
        self.ledger_stale_from = self.ledger_stale_from.min(sample_span.start);

        let mut update = None;
        if is_full {
            update = Some(self.plan_ledger_update(changed_spans, dating, gap)?);
        }
        let written = self.store.write(|| {
            self.store.put_samples(sample_span.start, &series)?;
            match &mut update {
                Some(update) => self.write_ledger_update(update),
                None => Ok(()),
            }
        });
        let keep = if written.is_ok() { KEEP_READINGS } else { KEEP_UNSTORED_READINGS };
        self.readings.forget_before(self.read_until - keep);
        written?;

        self.samples_stale_from = self.read_until;
        self.samples_stored_until = self.read_until;
        if let Some(update) = update {
            self.finish_ledger_update(update);
        }
        Ok(has_changes)
    }

    pub fn close(mut self) -> Result<()> {
        self.commit(CommitMode::Everything)?;
        self.store.checkpoint()
    }

    fn changed_runs(&self) -> impl Iterator<Item = &RunEvidence> {
        self.reconciler.runs().filter(|run| self.stored_runs.get(&run.id) != Some(run))
    }

    /// Returns false if nothing has happened since the last full commit, except that time passed.
    fn has_changes(&self) -> bool {
        let has_news = |run: &RunEvidence| {
            self.stored_runs.get(&run.id).is_none_or(|stored| run.has_changed_since(stored))
        };
        self.changed_runs().any(has_news)
            || self.inventory.devices != self.stored_devices
            || self.uptime.len() > 1
            || !self.events.is_empty()
            || self.faults.unstored().next().is_some()
            || self.backfill_from.max(self.former_names_end) < self.epoch.known.start
    }

    /// Returns the time whose accounting may differ because runs have changed.
    fn spans_of_changed_runs(&self) -> Vec<Span> {
        let mut spans = Vec::new();
        for run in self.changed_runs() {
            let stored = self.stored_runs.get(&run.id).and_then(RunEvidence::record);
            spans.extend(run_evidence::affected(stored.as_ref(), run.record().as_ref()));
        }
        spans
    }

    fn holds_since(&self, start: UnixMs) -> Vec<HoldSpan> {
        let runs = self.reconciler.runs().filter(|run| run.end().is_none_or(|end| end.at >= start));
        let mut holds = Vec::new();
        for record in runs.filter_map(RunEvidence::record) {
            holds.extend(HoldSpan::all_of(&record));
        }
        holds
    }

    fn plan_ledger_update(
        &self,
        mut spans: Vec<Span>,
        dating: Dating,
        gap: Option<Span>,
    ) -> Result<LedgerUpdate> {
        let mut epoch = self.epoch.clone();
        // The ledger grows backwards to cover a run that began before it, or a backfill.
        let earliest_run = earliest_start(&spans).max(epoch.earliest_adoption());
        let wanted_start = self.backfill_from.min(earliest_run).max(self.former_names_end);
        epoch.known = Span::new(epoch.known.start.min(wanted_start), self.read_until);
        spans.push(Span::new(epoch.known.start, self.epoch.known.start));
        spans.push(Span::new(self.ledger_stale_from, self.read_until));
        spans.extend(gap);
        Ok(LedgerUpdate {
            spans: redating::outside_gaps(spans, &dating.gaps),
            epoch,
            dating,
            changed_runs: self.changed_runs().cloned().collect(),
            bindings_json: serde_json::to_string(&self.registry.bindings)?,
            is_expiry_due: self.read_until - self.last_expiry >= EXPIRY_INTERVAL,
            backlog_problem: None,
        })
    }

    /// This runs inside the commit's transaction.
    fn write_ledger_update(&self, update: &mut LedgerUpdate) -> Result<()> {
        let store = &self.store;
        let epoch = &update.epoch;
        store.put_epoch(epoch)?;
        update.dating.save(store, &self.boot_id, self.timebase)?;
        self.identity.save(store)?;
        store.put_setting("acked", &self.acked_seq.to_string())?;
        if update.bindings_json != self.stored_bindings_json {
            store.put_setting("containers", &update.bindings_json)?;
        }
        for device in &self.inventory.devices {
            if !self.stored_devices.contains(device) {
                store.put_device(epoch.id, device)?;
            }
        }
        for uptime in &self.uptime {
            store.put_uptime(epoch.id, uptime)?;
        }
        store.put_processes(epoch.id, self.processes.unstored())?;
        for fault in self.faults.unstored() {
            store.put_fault(epoch.id, fault)?;
        }
        for event in &self.events {
            store.put_event(epoch.id, event)?;
        }
        for run in &update.changed_runs {
            store.put_evidence(epoch, run)?;
        }
        store.recompute_ledger(epoch, &update.spans)?;
        store.seal(epoch.id, self.readings.start())?;
        if update.is_expiry_due {
            update.backlog_problem = self.expire(&mut update.epoch)?;
        }
        // This comes last, since it goes on after an error, which may have ended the transaction.
        store.find_stalls(&[&update.epoch.token], &self.config.findings)
    }

    /// Deletes what is past its retention, except for what the collector still lacks. Returns a
    /// warning if that backlog is near its limit.
    fn expire(&self, epoch: &mut NodeEpoch) -> Result<Option<String>> {
        let retention = &self.config.retention;
        let collector = &self.config.collector;
        let unsent = if collector.urls().is_empty() {
            UnsentSamples { since: UnixMs::NEVER, days: Vec::new() }
        } else {
            self.store.unsent_samples(epoch, self.acked_seq)?
        };
        let backlog =
            Backlog::new(unsent.since, &unsent.days, i64::from(collector.backlog_mib) << 20);
        let cutoff = |keep: Millis| self.store.expiry_cutoff(self.read_until, keep);
        let samples_cutoff =
            cutoff(retention.samples.min(retention.quarter_hours))?.min(backlog.keep_from);
        for mut former in self.store.epochs()?.into_iter().filter(|other| other.id != epoch.id) {
            self.store.expire_samples(&mut former, samples_cutoff)?;
        }
        self.store.expire_samples(epoch, samples_cutoff)?;
        let ledger_cutoff =
            cutoff(retention.quarter_hours)?.min(unsent.since).min(backlog.keep_from);
        self.store.expire_quarters(ledger_cutoff)?;
        Ok(backlog.problem)
    }

    fn finish_ledger_update(&mut self, update: LedgerUpdate) {
        for run in update.changed_runs {
            job_log::committed(self.stored_runs.get(&run.id), &run);
            self.stored_runs.insert(run.id, run);
        }
        self.epoch = update.epoch;
        self.dating = update.dating;
        self.ledger_stale_from = self.read_until;
        if update.is_expiry_due {
            self.last_expiry = self.read_until;
            self.backlog_problem = update.backlog_problem;
        }
        self.stored_bindings_json = update.bindings_json;
        self.stored_devices.clone_from(&self.inventory.devices);
        self.uptime.drain(..self.uptime.len() - 1);
        self.events.clear();
        self.faults.mark_stored();
        self.processes.mark_stored();
        self.reconciler.expire(self.read_until, |run| self.stored_runs.get(&run.id) == Some(run));
        self.stored_runs.retain(|_, run| self.reconciler.knows(run.job.raw_id));
    }
}

fn earliest_start(spans: &[Span]) -> UnixMs {
    spans.iter().map(|span| span.start).min().unwrap_or(UnixMs::NEVER)
}
