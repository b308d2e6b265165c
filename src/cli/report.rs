//! `sgpu report`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::flags::{Database, Filters, Output, Window};
use super::groups::{self, GroupFlags, Request};
use super::warn;
use crate::config::{Config, time_parse};
use crate::model::query::{ReportDetail, ReportQuery, TotalsQuery};
use crate::model::{Millis, UnixMs};
use crate::render::report::{self, Report};
use crate::render::{Cell, Format};
use crate::slurm::hostlist;
use crate::sys::clock;

#[derive(clap::Args)]
#[command(after_help = "By default the report covers the last whole week, Monday to Monday. With \
                  --by week or --by month, it covers the last 12 and this one.")]
pub struct Args {
    /// Write the report to this file, as one HTML page with charts
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "csv", "parsable2"])]
    html: Option<PathBuf>,
    /// Show every table of the report, with all its rows
    #[arg(long, conflicts_with = "limit")]
    full: bool,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    groups: GroupFlags,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let zone = config.timezone;
    let now = clock::wall();
    let bounds = args.window.read(now, zone)?;
    let source = args.database.source(config);
    let mut window = time_parse::report_window(None, bounds, now, zone)?;
    if bounds.since.or(bounds.until).is_none() {
        if let Some(of_trend) = args.groups.default_window(now, zone) {
            window = of_trend;
        } else if let Some(week) = source.last_week_of_old_file(window, zone)? {
            warn([
                "the file ends before last week, so this report is on the last week of its records"
                    .to_owned(),
            ]);
            window = week;
        }
    }
    let scope = args.filters.scope(&source)?;
    args.filters.warn_of_unknown_names(&source, &args.groups.qos);
    args.filters.warn_of_left_out_sub_accounts(&args.groups.roll_up);
    let Some(by) = args.groups.of_whole_report(args.output.is_for_programs()) else {
        let html = args.html.as_deref();
        let request = Request { source: &source, window, scope, now, html, output: &args.output };
        return groups::run(&args.groups, request, config);
    };

    let query = TotalsQuery { window, by, scope };
    let detail = match args.output.format() {
        _ if args.html.is_some() => ReportDetail::SectionsAndChart,
        Format::Table | Format::Json => ReportDetail::Sections,
        _ => ReportDetail::TotalsOnly,
    };
    let report_query = ReportQuery::new(query.clone(), detail, now, zone).with_rates(config);
    let reply = source.ask(&report_query)?;

    let sums = &reply.answer.totals;
    let mut warnings = reply.warnings;
    let absent: Vec<String> =
        query.scope.nodes.iter().filter(|node| !sums.nodes.contains(node)).cloned().collect();
    if !absent.is_empty() && sums.usage.imported == Millis::ZERO {
        warnings.push(format!("the figures lack records from {}", hostlist::compress(&absent)));
    }
    if sums.rounded && args.output.format() != Format::Table {
        let show = |at: UnixMs| Cell::Instant(at).human(zone);
        warnings.push(format!(
            "the detail to cut this window exactly has expired, so it is rounded out to {} to {}",
            show(sums.window.start),
            show(sums.window.end)
        ));
    }
    if let Some(first) = sums.first_record
        && (sums.window.is_empty() || first >= query.window.end)
    {
        let when = if first >= query.window.end {
            "ends before sgpu's first record"
        } else {
            "starts after sgpu's last record"
        };
        warnings.push(format!(
            "this report is empty, because its period {when}. To see all that is recorded, give \
             `--since {}`",
            zone.date(first)
        ));
    }
    warn(warnings);

    let mut report = Report::new(&query, reply.answer, &reply.coverage, config);
    report.is_full = args.full;
    report.database.clone_from(&args.database.db);
    match &args.html {
        Some(file) => std::fs::write(file, report::html(&report)?)
            .with_context(|| format!("cannot write {}", file.display())),
        None => args.output.print(zone, &reply.coverage, |printer| report::print(printer, &report)),
    }
}
