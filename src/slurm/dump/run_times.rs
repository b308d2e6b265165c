//! Works out when a row's job ran, from its Start, its End and its elapsed time.

use anyhow::{Context, Result, bail, ensure};

use super::fields::Fields;
use super::time::{self, DumpTime};
use crate::model::{Millis, Span, UnixMs, Zone};
use crate::slurm::text;

const MAX_LENGTH: Millis = Millis(3650 * Millis::DAY.0);
/// A spreadsheet may have dropped the seconds of a time.
const ROUNDING: Millis = Millis::seconds(60);
/// Local times that are read in the wrong zone are off by one of these across a clock change.
const CLOCK_CHANGES: [Millis; 2] = [Millis::HOUR, Millis::seconds(1800)];

pub struct RunTimes {
    pub span: Span,
    /// How long the job held its GPUs, which can be less than the span.
    pub held: Millis,
    pub has_end: bool,
    pub submit: Option<UnixMs>,
    pub eligible: Option<UnixMs>,
    /// True if the job may have run for longer, because the row does not say in which of two
    /// repeated hours it started or ended.
    pub is_ambiguous: bool,
}

/// Returns None for a job that has not started.
pub fn read(row: &Fields, zone: Zone) -> Result<Option<RunTimes>> {
    let time = |name: &str| time::parse(row.get(name), zone).with_context(|| name.to_owned());
    ensure!(!row.get("start").is_empty(), "it has GPUs and no Start");
    let Some(start) = time("start")? else { return Ok(None) };
    let submit = time("submit")?.map(|submit| submit.first);
    let eligible = time("eligible")?.map(|eligible| eligible.first);
    // No job starts before it is submitted.
    let start = match submit {
        Some(submit) if start.first < submit => DumpTime { first: start.last, ..start },
        _ => start,
    };

    let end = time("end")?;
    let elapsed = elapsed(row)?;
    let spans = end.map(|end| possible_spans(start, end)).unwrap_or_default();
    let (span, held) = match (end, elapsed) {
        (Some(end), Some(elapsed)) => {
            let fitting = spans.iter().find(|span| span.len() + ROUNDING >= elapsed);
            let span = match fitting {
                Some(span) => Span::new(span.start, span.end.max(span.start + elapsed)),
                None => across_clock_change(start, end, elapsed)?,
            };
            (span, elapsed)
        }
        (Some(_), None) => {
            let shortest = *spans.first().context("it ends before it starts")?;
            (shortest, shortest.len())
        }
        (None, Some(elapsed)) => (Span::new(start.first, start.first + elapsed), elapsed),
        (None, None) => {
            bail!("it is still running, and there is no ElapsedRaw to say for how long")
        }
    };
    ensure!(span.len() <= MAX_LENGTH, "it lasts for more than ten years");
    let is_ambiguous = elapsed.is_none() && spans.iter().any(|other| other.len() > held);
    Ok(Some(RunTimes { span, held, has_end: end.is_some(), submit, eligible, is_ambiguous }))
}

/// The shortest comes first, and of two that are equally long the earlier.
fn possible_spans(start: DumpTime, end: DumpTime) -> Vec<Span> {
    let mut spans = Vec::new();
    for start in [start.first, start.last] {
        let ends = [end.first, end.last].into_iter().filter(|end| *end >= start);
        spans.extend(ends.map(|end| Span::new(start, end)));
    }
    spans.sort_by_key(|span| span.len());
    spans
}

/// Accepts an elapsed time that does not fit between Start and End only if clocks that went back
/// in another time zone explain the difference.
fn across_clock_change(start: DumpTime, end: DumpTime, elapsed: Millis) -> Result<Span> {
    let span = Span::new(start.first, start.first + elapsed);
    let is_explained = start.is_local
        && CLOCK_CHANGES.iter().any(|change| (span.end - end.first - *change).abs() <= ROUNDING);
    if !is_explained {
        ensure!(end.last >= start.first, "it ends before it starts");
        bail!("its elapsed time is longer than from Start to End");
    }
    Ok(span)
}

fn elapsed(row: &Fields) -> Result<Option<Millis>> {
    let (given, time) = match (row.get("elapsedraw"), row.get("elapsed")) {
        ("", "") => return Ok(None),
        ("", clock) => (clock, text::duration(clock)),
        (raw, _) => (raw, row.number("elapsedraw").map(|seconds| Millis::seconds(seconds.into()))),
    };
    let time = time
        .filter(|time| *time >= Millis::ZERO)
        .with_context(|| format!("{given:?} is not an elapsed time: give a number of seconds"))?;
    Ok(Some(time))
}
