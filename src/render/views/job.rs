//! One job in full: each run, with each of its devices.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::history::{self, HistoryLine};
use super::usage::{self, HasUsage};
use crate::model::{
    ContainerName, Device, Finding, HardwareEvent, HardwareEventKind, HoldDetail, JobState,
    KnownBy, Metric, Millis, RecordedProcess, Run, RunDetail, Timeline, Usage, Zone,
};
use crate::policy::findings::hardware::{SLOWDOWNS, xid_in_words};
use crate::render::{Cell, Column, Format, Layout, Printer, column, escape_control};

const DEVICES: &str = "node index model?3 share gpu_seconds?1 utilization_percent sm_percent tensor_percent memory_peak_mib \
    power_watts energy_joules?2 temperature_peak_celsius?4 uuid?5";

const IMPORTED: &str =
    "node model share gpu_seconds utilization_percent memory_peak_mib memory_total_mib";

/// A device, with the run that held it.
pub struct Held<'a> {
    run: &'a Run,
    hold: &'a HoldDetail,
}

impl Held<'_> {
    fn device(&self) -> Option<&Device> {
        self.hold.device.as_ref()
    }
}

impl HasUsage for Held<'_> {
    fn usage(&self) -> &Usage {
        &self.hold.usage
    }
}

pub fn device_columns<'a>() -> Vec<Column<Held<'a>>> {
    let mut columns: Vec<Column<Held>> =
        vec![
            column("node", "NODE", |held| Some(Cell::Text(held.hold.node.clone()))),
            column("index", "GPU", |held| Cell::count(held.device()?.index.map(|index| index.0))),
            column("uuid", "UUID", |held| {
                Cell::word(
                    held.device()
                        .and_then(|device| Some(device.uuid.as_ref()?.0.as_str()))
                        .or(held.hold.hold.grant.uuid()),
                )
            }),
            column("model", "MODEL", |held| Cell::text(&held.device()?.model)),
            column("share", "SHARE", |held| {
                held.hold.hold.share.map(|share| Cell::Fraction(share.fraction()))
            }),
            column("memory_peak_mib", "GPU-MEM", |held| held.hold.peaks.memory.map(Cell::Memory)),
            column("memory_total_mib", "OF", |held| held.device()?.memory.map(Cell::Memory)),
        ];
    columns.extend(usage::columns());
    columns.extend::<[Column<Held>; _]>([
        column("temperature_peak_celsius", "TEMP", |held| {
            held.hold.peaks.temperature.map(Cell::Temperature)
        }),
        column("slurm_index", "SLURM-INDEX", |held| {
            Cell::count(held.hold.hold.grant.index.map(|index| index.0))
        }),
        column("mapped_by", "MAPPED-BY", |held| {
            Cell::word(held.hold.hold.mapped_by.map(|by| by.word()))
        }),
    ]);
    columns.extend(usage::later_columns());
    columns
}

const EVENT: [Column<HardwareEvent>; 5] = [
    column("kind", "KIND", |event| Cell::word(Some(event.kind.word()))),
    column("value", "VALUE", |event| Some(Cell::Count(event.value))),
    column("after", "AFTER", |event| Some(Cell::Instant(event.between.start))),
    column("before", "BEFORE", |event| Some(Cell::Instant(event.between.end))),
    column("count", "COUNT", |event| Cell::count(Some(event.count))),
];

const PROCESS: [Column<RecordedProcess>; 7] = [
    column("pid", "PID", |process| Cell::count(Some(process.pid.0))),
    column("name", "NAME", |process| Cell::text(&process.name)),
    column("user", "USER", |process| {
        Cell::text(&process.user.clone().or(process.uid.map(|uid| uid.to_string())))
    }),
    column("raw_id", "JOBIDRAW", |process| Cell::count(process.job.map(|job| job.0))),
    column("first_seen", "FIRST", |process| Some(Cell::Instant(process.seen.start))),
    column("last_seen", "LAST", |process| Some(Cell::Instant(process.seen.end))),
    column("memory_peak_mib", "GPU-MEM", |process| process.memory_peak.map(Cell::Memory)),
];

pub fn held(detail: &RunDetail) -> Vec<Held<'_>> {
    let mut held: Vec<Held> =
        detail.holds.iter().map(|hold| Held { run: &detail.run, hold }).collect();
    held.sort_by_key(|held| {
        (&held.hold.node, held.hold.device.as_ref().and_then(|device| device.index))
    });
    held
}

pub fn print(
    printer: &mut Printer<impl Write>,
    runs: &[(RunDetail, Vec<Finding>)],
) -> io::Result<()> {
    let total: Usage = runs.iter().map(|(detail, _)| detail.run.usage).sum();
    match printer.format {
        Format::Json => {
            let runs: Vec<Value> =
                runs.iter().map(|(detail, findings)| run_json(printer, detail, findings)).collect();
            printer.json(
                json!({ "runs": runs, "total": printer.object(&usage::all_columns(), &total) }),
            )
        }
        Format::Csv | Format::Parsable(_) => {
            let mut columns: Vec<Column<Held>> = vec![
                column("job_id", "JOBID", |held| Cell::id(&held.run.job.shown_id().to_string())),
                column("name", "NAME", |held| Cell::text(&held.run.job.name)),
                column("user", "USER", |held| Cell::text(&held.run.job.user)),
                column("state", "STATE", |held| Cell::word(held.run.job.state.map(JobState::word))),
                column("start", "START", |held| Some(Cell::Instant(held.run.start.at))),
            ];
            columns.extend(device_columns());
            printer.separated(
                &columns,
                &runs.iter().flat_map(|(detail, _)| held(detail)).collect::<Vec<Held>>(),
            )
        }
        Format::Table => {
            for (nth, (detail, findings)) in runs.iter().enumerate() {
                write!(printer.out, "{}", if nth > 0 { "\n" } else { "" })?;
                run_text(printer, detail, findings)?;
            }
            if runs.len() > 1 {
                let summary = usage::summary(&total, |cell| printer.show(cell));
                writeln!(printer.out, "\n{} runs: {summary}", runs.len())?;
            }
            if runs.iter().any(|(detail, _)| detail.run.end.is_none()) {
                printer.age()
            } else {
                Ok(())
            }
        }
    }
}

fn run_json(printer: &Printer<impl Write>, detail: &RunDetail, findings: &[Finding]) -> Value {
    let devices = held(detail).into_iter().map(|held| {
        let mut device = printer.object(&device_columns(), &held);
        device.insert("events".to_owned(), printer.objects(&EVENT, &held.hold.all_events().copied().collect::<Vec<HardwareEvent>>()));
        device.insert("processes".to_owned(), printer.objects(&PROCESS, &held.hold.processes));
        let is_its = |line: &&Timeline| line.node == held.hold.node && Some(line.device.id) == held.hold.hold.device;
let timeline = |line: &Timeline| json!({"step_seconds": line.window.len().as_seconds() / line.utilization.len() as f64, "utilization_percent": line.utilization, "memory_mib": line.memory});
device.insert("timeline".to_owned(), detail.timelines.iter().find(is_its).map(timeline).into());
Value::Object(device)
    });
    let mut run = printer.object(&history::columns(), &HistoryLine::from(detail.run.clone()));
    run.insert("devices".to_owned(), devices.collect());
    run.insert("findings".to_owned(), json!(findings));
    Value::Object(run)
}

pub fn device_layout(run: &Run) -> &'static str {
    if run.usage.imported > Millis::ZERO { IMPORTED } else { DEVICES }
}

/// A run's title, and its facts with their labels.
pub fn facts(run: &Run, zone: Zone) -> (String, Vec<(&'static str, String)>) {
    let (job, columns) = (&run.job, history::columns());
    let line = HistoryLine::from(run.clone());
    let cell =
        |key: &str| crate::render::find(&columns, key).and_then(|column| (column.cell)(&line));
    let show = |key: &str| Cell::shown(cell(key), zone);
    // Each part is left out where its value is unknown.
    let parts = |parts: &[(&str, &str)]| {
        let known = parts
            .iter()
            .filter_map(|(pattern, key)| cell(key).map(|_| pattern.replace("{}", &show(key))));
        known.collect::<Vec<String>>().join(", ")
    };
    let time = |at| zone.local(at).format("%Y-%m-%d %H:%M:%S").to_string();
    let exit =
        job.exit_code.as_ref().filter(|code| *code != "0:0").map(|code| format!(" (exit {code})"));
    let title = format!(
        "Job {}  {}  {}{}",
        show("job_id"),
        show("name"),
        job.state.map_or("state unknown", JobState::word),
        exit.unwrap_or_default()
    );
    let facts = [
        (
            "Owner",
            parts(&[
                ("{}", "user"),
                ("account {}", "account"),
                ("partition {}", "partition"),
                ("cluster {}", "cluster"),
            ]),
        ),
        (
            "Ran",
            format!(
                "{} to {} on {}",
                time(run.start.at),
                run.end.map_or("now".to_owned(), |end| time(end.at)),
                show("nodes")
            ),
        ),
        (
            "Elapsed",
            parts(&[
                ("{}", "elapsed_seconds"),
                ("limit {}", "time_limit_seconds"),
                ("waited {}", "wait_seconds"),
            ]),
        ),
        (
            "CPUs",
            parts(&[
                ("{} allocated", "cpus"),
                ("{} used", "cpu_percent"),
                ("{} of CPU time", "cpu_seconds"),
            ]),
        ),
        ("RAM", parts(&[("{} allocated", "memory_mib"), ("{} at the peak", "ram_peak_mib")])),
        ("GPUs", usage::summary(&run.usage, |cell| Cell::shown(cell, zone))),
        (
            "In",
            escape_control(
                &run.containers.iter().map(container).collect::<Vec<String>>().join(", "),
            ),
        ),
    ];
    (title, facts.into_iter().filter(|(_, text)| !text.is_empty()).collect())
}

fn run_text(
    printer: &mut Printer<impl Write>,
    detail: &RunDetail,
    findings: &[Finding],
) -> io::Result<()> {
    let (run, held) = (&detail.run, held(detail));
    let ((title, facts), notes) = (facts(run, printer.zone), notes(run, &held));

    printer.heading(&title)?;
    for (label, text) in facts {
        writeln!(printer.out, "  {label:<8} {text}")?;
    }
    writeln!(printer.out)?;

    printer.table(&Layout::of(&device_columns(), device_layout(run)), &held)?;
    super::timeline::print(printer, &detail.timelines)?;
    if !notes.is_empty() {
        writeln!(printer.out)?;
    }
    notes.iter().try_for_each(|note| printer.paragraph(&escape_control(note)))?;
    if !findings.is_empty() {
        printer.section("Findings:")?;
    }
    for finding in findings {
        printer.paragraph(&escape_control(&finding.prose()))?;
        finding
            .sbatch
            .iter()
            .try_for_each(|line| writeln!(printer.out, "      {}", escape_control(line)))?;
    }
    Ok(())
}

fn container(called: &ContainerName) -> String {
    let image = called.image.as_ref().map(|image| format!(" ({image})")).unwrap_or_default();
    format!(
        "{} container {}{image}",
        called.engine.word(),
        called.name.as_ref().unwrap_or(&called.id)
    )
}

/// What happened to the hardware, and what limits the figures.
pub fn notes(run: &Run, held: &[Held]) -> Vec<String> {
    let mut notes = Vec::new();
    for held in held {
        let gpu = format!(
            "GPU {} of {}",
            held.device()
                .and_then(|device| device.index)
                .map_or("-".to_owned(), |index| index.to_string()),
            held.hold.node
        );
        for (metric, cause) in SLOWDOWNS {
            let slowed = held.hold.usage.percent(metric).filter(|percent| *percent >= 1.0);
            notes.extend(slowed.map(|percent| {
                format!("{gpu} was slowed by {cause} for {percent:.0}% of the time.")
            }));
        }
        let xids: Vec<String> = held.hold.xids().into_iter().map(xid_in_words).collect();
        notes.extend((!xids.is_empty()).then(|| format!("{gpu} reported {}.", xids.join(", "))));
        notes.extend((!held.hold.losses.is_empty()).then(|| format!("{gpu} was lost.")));
        let errors = [HardwareEventKind::EccCorrected, HardwareEventKind::EccUncorrected]
            .map(|kind| held.hold.errors(kind));
        notes.extend((errors != [0, 0]).then(|| {
            format!("{gpu} had {} corrected and {} uncorrected ECC errors.", errors[0], errors[1])
        }));
    }
    let last_seen =
        [Some(run.start), run.end].into_iter().flatten().any(|edge| edge.by == KnownBy::LastSeen);
    let limits = [
        (
            run.usage.imported > Millis::ZERO,
            "Imported from sacct. Any utilization is Jobstats' mean for the whole run.",
        ),
        (
            run.usage.estimated > Millis::ZERO,
            "The card was shared, so this job's part of its figures is an estimate.",
        ),
        (
            run.usage.gauge.0 * 10 > run.usage.measured().0,
            "The driver's samples were missing or wrong for some of the time, so utilization there rests on instant readings or GPM.",
        ),
        (
            run.usage.energy_gauge.0 * 10 > run.usage.metrics[Metric::Power].over.0,
            "The energy counter could not be used for some of the time, so energy there is added up from power readings.",
        ),
        (
            held.iter().any(|held| held.device().is_none()),
            "A GPU could not be identified, so its time is unmeasured.",
        ),
        (
            last_seen,
            "Neither a hook nor Slurm gave this run's start or end, so it may have lasted longer.",
        ),
    ];
    notes.extend(
        limits.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()),
    );
    notes
}
