//! Whether a row that was set aside may be stored now. Rows carry no version, so the rules rest on
//! what only grows: the time that a quarter-hour covers, and the time that the
//! ledger has for a run.
//! Where that does not decide it, the row is kept and the store is left alone.

use std::cmp::Ordering;

use anyhow::Result;

use super::contacts::Contact;
use crate::accounting::timekeeper::MAX_SKEW;
use crate::model::health::ProblemId;
use crate::model::replication::{Chunk, QuarterHour, ReplicatedRow};
use crate::model::{
    Device, DeviceId, JobState, KnownBy, Millis, Peaks, Record, RecordId, RecordedProcess, Span,
    UnixMs, Uptime, Usage,
};
use crate::store::sql::row::{params, summed};
use crate::store::write::chunk;
use crate::store::{NodeEpoch, Store};

const UNDECIDED: &str = "the store has another version of this row, which may be newer";
const EXPIRED: &str = "the store no longer keeps such detail for that time";
const REPLACED: &str = "that time is counted by another installation of this node";
const FROM_THE_FUTURE: &str = "the row is dated later than it arrived, so a clock was wrong";
const TOO_LATE_TO_WITHDRAW: &str = "the node withdrew records that a wrong clock had misdated. \
    Doing so now \
    would remove their corrected form too, so that time may be counted twice";
const NOT_IN_LEDGER: &str =
    "the ledger lacks this run's time: retry the node's quarter rows first, if it has any here";

pub enum Verdict {
    Store,
    Superseded,
    Keep(&'static str),
}

/// The thing whose whole state a row is, within its stream.
#[derive(PartialEq, Eq, Hash)]
pub enum Subject {
    Device(DeviceId),
    Uptime(UnixMs),
    Fault(ProblemId),
    Record(RecordId),
    Quarter(UnixMs),
    Samples { start: UnixMs, end: UnixMs },
}

impl Subject {
    pub fn of(row: &ReplicatedRow) -> Option<Self> {
        match row {
            ReplicatedRow::Device(device) => Some(Self::Device(device.id)),
            ReplicatedRow::Uptime(uptime) => Some(Self::Uptime(uptime.span.start)),
            ReplicatedRow::Record { record, .. } => Some(Self::Record(record.id)),
            ReplicatedRow::Fault(fault) => Some(Self::Fault(fault.id)),
            ReplicatedRow::NoRecord(id) => Some(Self::Record(*id)),
            ReplicatedRow::Quarter(quarter) => Some(Self::Quarter(quarter.span.start)),
            ReplicatedRow::Samples { span, .. } => {
                Some(Self::Samples { start: span.start, end: span.end })
            }
            ReplicatedRow::Processes(_) | ReplicatedRow::Event(_) | ReplicatedRow::Withdrawn(_) => {
                None
            }
        }
    }
}

fn allocated(totals: &[(Peaks, Usage)]) -> Millis {
    totals.iter().fold(Millis::ZERO, |sum, (_, usage)| sum + usage.allocated)
}

/// How much is known of a run's end. It grows from one version of a record to the next.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EndKnowledge {
    has_end: bool,
    has_exact_end: bool,
    has_final_state: bool,
}

fn progress(record: &Record) -> EndKnowledge {
    EndKnowledge {
        has_end: record.end.is_some(),
        has_exact_end: record.end.is_some_and(|end| end.by != KnownBy::LastSeen),
        has_final_state: record.job.state.is_some_and(JobState::is_final),
    }
}

fn has_same_items<T: PartialEq>(a: &[T], b: &[T]) -> bool {
    a.len() == b.len() && a.iter().all(|item| b.contains(item))
}

impl Store {
    /// `seen` is when the row first arrived. A row of processes loses those that
    /// are stored already.
    pub(in crate::store) fn judge(
        &self,
        epoch: &NodeEpoch,
        contact: &Contact,
        row: &mut ReplicatedRow,
        seen: UnixMs,
    ) -> Result<Verdict> {
        Ok(match row {
            ReplicatedRow::Device(device) => self.judge_device(epoch, device)?,
            ReplicatedRow::Uptime(uptime) => self.judge_uptime(epoch, uptime)?,
            ReplicatedRow::Processes(processes) => self.drop_known_processes(epoch, processes)?,
            // An event never changes.
            ReplicatedRow::Event(_) => Verdict::Store,
            ReplicatedRow::Fault(fault) => match self.fault(epoch.id, fault.id)? {
                None => Verdict::Store,
                Some(stored) if stored == **fault || !stored.is_open() => Verdict::Superseded,
                Some(_) if !fault.is_open() => Verdict::Store,
                Some(_) => Verdict::Keep(UNDECIDED),
            },
            ReplicatedRow::Withdrawn(_) => Verdict::Keep(TOO_LATE_TO_WITHDRAW),
            ReplicatedRow::Record { record, hold_sums } => {
                self.judge_record(epoch, record, hold_sums)?
            }
            ReplicatedRow::NoRecord(id) => self.judge_removal(epoch, *id)?,
            ReplicatedRow::Quarter(quarter) if quarter.span.end > seen + MAX_SKEW => {
                Verdict::Keep(FROM_THE_FUTURE)
            }
            ReplicatedRow::Quarter(quarter) => self.judge_quarter(epoch, contact, quarter)?,
            ReplicatedRow::Samples { span, chunks } => self.judge_samples(epoch, *span, chunks)?,
        })
    }

    fn judge_device(&self, epoch: &NodeEpoch, device: &Device) -> Result<Verdict> {
        Ok(match self.devices(epoch.id)?.into_iter().find(|stored| stored.id == device.id) {
            None => Verdict::Store,
            Some(stored) if stored == *device => Verdict::Superseded,
            Some(_) => Verdict::Keep(UNDECIDED),
        })
    }

    fn judge_uptime(&self, epoch: &NodeEpoch, uptime: &Uptime) -> Result<Verdict> {
        let span = uptime.span;
        let stored = self.uptime(epoch.id, Span::new(span.start, span.end + Millis(1)))?;
        let is_covered =
            stored.iter().any(|other| other.span.start == span.start && other.span.end >= span.end);
        let is_cut_short =
            stored.iter().any(|other| span.start < other.span.start && other.span.start < span.end);
        Ok(if is_covered {
            Verdict::Superseded
        } else if is_cut_short {
            Verdict::Keep(UNDECIDED)
        } else {
            Verdict::Store
        })
    }

    fn drop_known_processes(
        &self,
        epoch: &NodeEpoch,
        processes: &mut Vec<RecordedProcess>,
    ) -> Result<Verdict> {
        for process in std::mem::take(processes) {
            let stored = self.processes_from(epoch.id, process.seen.start)?;
            let is_known = stored.iter().any(|other| {
                other.device == process.device
                    && other.pid == process.pid
                    && other.seen.end >= process.seen.end
            });
            if !is_known {
                processes.push(process);
            }
        }
        Ok(if processes.is_empty() { Verdict::Superseded } else { Verdict::Store })
    }

    fn judge_quarter(
        &self,
        epoch: &NodeEpoch,
        contact: &Contact,
        row: &QuarterHour,
    ) -> Result<Verdict> {
        // What an expired quarter-hour had added to the sums by day is not known any more.
        if row.span.start < self.quarters_from()? {
            return Ok(Verdict::Keep(EXPIRED));
        }
        if row.span.end > contact.closed || row.span.end <= contact.floor {
            return Ok(Verdict::Keep(REPLACED));
        }
        let stored = self.quarter(epoch.id, row.span)?;
        let covered = |quarter: &QuarterHour| {
            quarter.capacity.iter().fold(Millis::ZERO, |sum, (_, capacity)| sum + capacity.total)
        };
        let is_same = has_same_items(&row.held, &stored.held)
            && has_same_items(&row.capacity, &stored.capacity)
            && has_same_items(&row.outside, &stored.outside);
        Ok(match covered(row).cmp(&covered(&stored)) {
            Ordering::Greater => Verdict::Store,
            Ordering::Less => Verdict::Superseded,
            Ordering::Equal if is_same => Verdict::Superseded,
            Ordering::Equal => Verdict::Keep(UNDECIDED),
        })
    }

    fn judge_samples(&self, epoch: &NodeEpoch, span: Span, chunks: &[Chunk]) -> Result<Verdict> {
        if span.start < epoch.samples_from {
            return Ok(Verdict::Keep(EXPIRED));
        }
        // A chunk that cannot be read has no samples to offer, or to lose.
        let spans = |chunk: &Chunk| -> Vec<Span> {
            let samples = chunk::decode(&chunk.samples).unwrap_or_default();
            samples.iter().map(|sample| sample.span).collect()
        };
        let time_within = |chunks: &[Chunk]| {
            chunks
                .iter()
                .flat_map(spans)
                .fold(Millis::ZERO, |sum, sample| sum + sample.within(span).len())
        };
        let stored = self.chunks(epoch.id, Span::new(span.start.floor(Millis::HOUR), span.end))?;
        // Storing the row replaces whole chunks, so one that crosses its boundary
        // is lost or doubled.
        let crosses_a_boundary = |chunk: &Chunk| {
            let samples = spans(chunk);
            let inside = samples.iter().filter(|sample| span.contains(sample.start)).count();
            0 < inside && inside < samples.len()
        };
        Ok(if time_within(chunks) <= time_within(&stored) {
            Verdict::Superseded
        } else if stored.iter().any(crosses_a_boundary) {
            Verdict::Keep(UNDECIDED)
        } else {
            Verdict::Store
        })
    }

    /// The GPU time that the ledger has for some versions of one record. Returns `None` if
    /// that part of the ledger has expired.
    fn ledger_time(&self, epoch: &NodeEpoch, versions: &[&Record]) -> Result<Option<Millis>> {
        let Some(first) = versions.iter().min_by_key(|record| record.start.at) else {
            return Ok(None);
        };
        if first.start.at < self.quarters_from()? {
            return Ok(None);
        }
        let end = versions.iter().map(|record| record.span().end).max().unwrap_or(first.start.at);
        // A later version may have moved the run's boundaries a little.
        let around =
            Span::new(first.start.at - Millis::HOUR, end.min(epoch.known.end) + Millis::HOUR);
        let sql = format!(
            "SELECT {} FROM usage WHERE start_ms BETWEEN ? AND ? AND stream = ? AND record = ?",
            summed("allocated_ms")
        );
        self.db.one(&sql, &params![around, epoch.id, first.id])
    }

    fn judge_record(
        &self,
        epoch: &NodeEpoch,
        row: &Record,
        totals: &[(Peaks, Usage)],
    ) -> Result<Verdict> {
        let row_time = allocated(totals);
        let Some((stored, stored_totals)) = self.record(epoch.id, row.id)? else {
            // The node may have withdrawn the run since, and then the ledger has nothing for it.
            return Ok(match self.ledger_time(epoch, &[row])? {
                Some(ledger) if ledger < row_time => Verdict::Keep(NOT_IN_LEDGER),
                Some(Millis::ZERO) if row.end.is_none() => Verdict::Keep(NOT_IN_LEDGER),
                None if row.end.is_none() => Verdict::Keep(EXPIRED),
                _ => Verdict::Store,
            });
        };
        if stored == *row && stored_totals == totals {
            return Ok(Verdict::Superseded);
        }
        let Some(ledger) = self.ledger_time(epoch, &[row, &stored])? else {
            return Ok(Verdict::Keep(EXPIRED));
        };
        let stored_time = allocated(&stored_totals);
        Ok(if row_time == stored_time {
            match progress(row).cmp(&progress(&stored)) {
                Ordering::Greater => Verdict::Store,
                Ordering::Less => Verdict::Superseded,
                Ordering::Equal => Verdict::Keep(UNDECIDED),
            }
        } else if row_time > ledger {
            Verdict::Keep(NOT_IN_LEDGER)
        } else if stored_time == ledger {
            Verdict::Superseded
        } else if (row_time == ledger || stored_time < row_time)
            && progress(row) >= progress(&stored)
        {
            Verdict::Store
        } else {
            Verdict::Keep(UNDECIDED)
        })
    }

    fn judge_removal(&self, epoch: &NodeEpoch, id: RecordId) -> Result<Verdict> {
        let Some((stored, totals)) = self.record(epoch.id, id)? else {
            return Ok(Verdict::Superseded);
        };
        let has_left_the_ledger = allocated(&totals) > Millis::ZERO
            && self.ledger_time(epoch, &[&stored])? == Some(Millis::ZERO);
        Ok(if has_left_the_ledger { Verdict::Store } else { Verdict::Keep(UNDECIDED) })
    }
}
