//! The order of a report's parts, which is the same in the text, on the page and in the email.

use std::io;

use super::charts::{self, Picture};
use super::page::{Page, Part};
use super::wording::{Advice, share};
use super::{Report, Sink, command, periods, sections};
use crate::model::Millis;
use crate::model::report::UsageTotals;
use crate::policy::report::covers_all;

const DEFINITIONS: &str = "GPU time is the time for which jobs held GPUs: one GPU for one hour is \
    1h. Busy is the time in which a kernel ran on the GPU, and idle is the rest of the measured \
    time. Stalled is the part of busy in which a job hung. Unmeasured time is left out of every \
    average. This report was made by sgpu.";

/// How much of the tables a report has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Length {
    /// The main tables with their top rows. It has no charts.
    Short,
    /// Every table with its top rows.
    Page,
    Full,
}

/// Takes all the parts of a report, and writes them for people.
pub trait Writer: Sink {
    /// True if charts and large figures can be shown.
    const CAN_DRAW: bool;

    fn part(&mut self, part: Part) -> io::Result<()>;
}

impl Writer for Page {
    const CAN_DRAW: bool = true;

    fn part(&mut self, part: Part) -> io::Result<()> {
        self.parts.push(part);
        Ok(())
    }
}

pub fn write<W: Writer>(report: &Report, length: Length, out: &mut W) -> io::Result<()> {
    let draws = W::CAN_DRAW && length != Length::Short;
    let has_gpu_time = report.data.totals.usage.allocated > Millis::ZERO;
    let chart = report.data.chart.as_ref().filter(|_| draws);
    let draw = |out: &mut W, picture: Option<Picture>| {
        picture.map_or(Ok(()), |picture| out.part(Part::Picture(picture)))
    };

    if let Some(warning) = &report.warning {
        out.part(Part::Warning(warning.clone()))?;
    }
    if draws && has_gpu_time {
        out.part(Part::Figures(periods::headlines(report)))?;
    } else {
        out.part(Part::Paragraph(report.summary()))?;
    }
    let is_blank =
        |totals: &UsageTotals| totals.usage.allocated == Millis::ZERO && totals.capacity.is_none();
    if !report.has_records() || report.data.periods().all(is_blank) {
        return Ok(());
    }
    periods::table(report, out)?;
    what_changed(report, out)?;
    what_to_do(report, out)?;
    draw(out, chart.and_then(|chart| charts::use_over_time(chart, report.zone)))?;
    sections::all(report, length, out)?;
    draw(out, chart.and_then(|chart| charts::heat_map(chart, report.zone)))?;

    closing_notes(report, length, draws, out)
}

fn what_changed(report: &Report, out: &mut impl Writer) -> io::Result<()> {
    let Some(changes) = report.changes() else { return Ok(()) };
    out.part(Part::Heading("What changed".to_owned()))?;
    out.part(if changes.is_empty() {
        Part::Paragraph("No figure changed much since the period before.".to_owned())
    } else {
        Part::List(changes.iter().map(|change| report.describe(change)).collect())
    })
}

fn what_to_do(report: &Report, out: &mut impl Writer) -> io::Result<()> {
    let advice: Vec<Advice> =
        report.recommendations().iter().map(|one| report.advice(one)).collect();
    let usage = &report.data.totals.usage;
    let part = if !advice.is_empty() {
        Part::Advice(advice)
    } else if usage.allocated == Millis::ZERO {
        return Ok(());
    } else if usage.measured() == Millis::ZERO {
        Part::Paragraph(
            "sgpu cannot tell which jobs were idle, since none was measured.".to_owned(),
        )
    } else if covers_all(usage.measured(), usage) {
        Part::Paragraph("sgpu found nothing that needs action.".to_owned())
    } else {
        Part::Paragraph(format!(
            "sgpu found nothing that needs action, but only {} of the GPU time was measured.",
            share(usage.measured(), usage.allocated)
        ))
    };
    out.part(Part::Heading("What to do".to_owned()))?;
    out.part(part)
}

fn closing_notes(
    report: &Report,
    length: Length,
    is_page: bool,
    out: &mut impl Writer,
) -> io::Result<()> {
    let mut notes = report.notes();
    if report.data.totals.usage.allocated == Millis::ZERO {
        return out.part(Part::Notes(notes));
    }
    if is_page {
        notes.push(DEFINITIONS.to_owned());
    }
    let more = match length {
        Length::Short => {
            Some("Add `--full` to `sgpu report` for all rows, and tables of nodes and more.")
        }
        Length::Page => Some("Add `--full` to `sgpu report` for all rows of the tables."),
        Length::Full => None,
    };
    notes.extend(more.map(str::to_owned));
    // Buying and splitting is decided for whole nodes, and not by one account or user.
    if report.scope.filters_jobs() {
        return out.part(Part::Notes(notes));
    }
    notes.push("To decide whether to buy GPUs or to split them, run:".to_owned());
    out.part(Part::Notes(notes))?;
    out.part(Part::Command(command::demand(report)))
}
