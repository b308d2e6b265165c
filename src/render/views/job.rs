//! One job in full: each run, with each of its devices.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::history::{self, HistoryLine};
use super::links;
use super::usage::{self, HasUsage};
use crate::model::{
    ContainerName, Device, Finding, HardwareEvent, HardwareEventKind, HoldDetail, JobState,
    KnownBy, Metric, Millis, RecordedProcess, Run, RunDetail, Share, Stall, Timeline, Usage,
    Vendor, Zone,
};
use crate::policy::findings::hardware::{SLOWDOWNS, describes_faults_of, xid_in_words};
use crate::render::{Cell, Column, Format, Layout, Printer, column, escape_control};

const DEVICE_LAYOUT: &str = "node index model?3 share gpu_seconds?1 utilization_percent \
    sm_percent tensor_percent memory_peak_mib power_watts energy_joules?2 \
    temperature_peak_celsius?4";

const IMPORTED_DEVICE_LAYOUT: &str =
    "node model share gpu_seconds utilization_percent memory_peak_mib memory_total_mib";

/// A device, with the run that held it.
pub struct HeldDevice<'a> {
    run: &'a Run,
    hold: &'a HoldDetail,
}

impl HeldDevice<'_> {
    fn device(&self) -> Option<&Device> {
        self.hold.device.as_ref()
    }
}

impl HasUsage for HeldDevice<'_> {
    fn usage(&self) -> &Usage {
        &self.hold.usage
    }
}

pub fn device_columns<'a>() -> Vec<Column<HeldDevice<'a>>> {
    let mut columns: Vec<Column<HeldDevice>> =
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
            column("memory_total_mib", "MEM-TOTAL", |held| held.device()?.memory.map(Cell::Memory)),
        ];
    columns.extend(usage::columns());
    columns.extend::<[Column<HeldDevice>; _]>([
        column("temperature_peak_celsius", "TEMP", |held| {
            held.hold.peaks.temperature.map(Cell::Temperature)
        }),
        column("slurm_index", "SLURM-INDEX", |held| {
            Cell::count(held.hold.hold.grant.index.map(|index| index.0))
        }),
        column("mapped_by", "MAPPED-BY", |held| {
            Cell::word(held.hold.hold.mapped_by.map(|by| by.word()))
        }),
        column("vendor", "VENDOR", |held| Cell::word(held.device()?.vendor.map(Vendor::word))),
    ]);
    columns.extend(usage::later_columns());
    columns
}

const EVENT_COLUMNS: [Column<HardwareEvent>; 5] = [
    column("kind", "KIND", |event| Cell::word(Some(event.kind.word()))),
    column("value", "VALUE", |event| Some(Cell::Count(event.value))),
    column("after", "AFTER", |event| Some(Cell::Instant(event.between.start))),
    column("before", "BEFORE", |event| Some(Cell::Instant(event.between.end))),
    column("count", "COUNT", |event| Cell::count(Some(event.count))),
];

const PROCESS_COLUMNS: [Column<RecordedProcess>; 7] = [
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

const STALL_COLUMNS: [Column<Stall>; 7] = [
    column("start", "START", |stall| Some(Cell::Instant(stall.span.start))),
    column("end", "END", |stall| (!stall.is_ongoing).then_some(Cell::Instant(stall.span.end))),
    column("stalled_gpu_seconds", "STALLED", |stall| Some(Cell::GpuTime(stall.gpu_time))),
    column("power_watts", "POWER", |stall| Some(Cell::Watts(stall.watts as f64))),
    column("earlier_power_watts", "EARLIER", |stall| Some(Cell::Watts(stall.earlier_watts as f64))),
    column("suspect_node", "NODE", |stall| Cell::word(Some(&stall.suspect.as_ref()?.node))),
    column("suspect_gpu_index", "GPU", |stall| {
        Cell::count(stall.suspect.as_ref()?.gpu_index.map(|index| index.0))
    }),
];

pub fn held_devices(detail: &RunDetail) -> Vec<HeldDevice<'_>> {
    let mut held: Vec<HeldDevice> =
        detail.holds.iter().map(|hold| HeldDevice { run: &detail.run, hold }).collect();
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
        Format::Json => printer.json_with_list(
            "runs",
            runs,
            |printer, (detail, findings)| run_json(printer, detail, findings),
            json!({ "total": printer.object(&usage::all_columns(), &total) }),
        ),
        Format::Csv | Format::Parsable(_) => {
            let mut columns: Vec<Column<HeldDevice>> = vec![
                column("job_id", "JOBID", |held| Cell::id(&held.run.job.shown_id().to_string())),
                column("name", "NAME", |held| Cell::text(&held.run.job.name)),
                column("user", "USER", |held| Cell::text(&held.run.job.user)),
                column("state", "STATE", |held| Cell::word(held.run.job.state.map(JobState::word))),
                column("start", "START", |held| Some(Cell::Instant(held.run.start.at))),
            ];
            columns.extend(device_columns());
            printer.separated(
                &columns,
                &runs
                    .iter()
                    .flat_map(|(detail, _)| held_devices(detail))
                    .collect::<Vec<HeldDevice>>(),
            )
        }
        Format::Table => {
            for (index, (detail, findings)) in runs.iter().enumerate() {
                if index > 0 {
                    writeln!(printer.out)?;
                }
                print_run(printer, detail, findings)?;
            }
            if runs.len() > 1 {
                let summary = usage::summary(&total, printer.zone);
                writeln!(printer.out, "\n{} runs: {summary}", runs.len())?;
            }
            if runs.iter().any(|(detail, _)| detail.run.end.is_none()) {
                printer.age()?;
            }
            Ok(())
        }
    }
}

fn device_json(printer: &Printer<impl Write>, held: &HeldDevice, timelines: &[Timeline]) -> Value {
    let hold = held.hold;
    let events: Vec<HardwareEvent> = hold.all_events().copied().collect();
    let timeline = timelines.iter().find(|timeline| {
        timeline.node == hold.node && Some(timeline.device.id) == hold.hold.device
    });
    let mut device = printer.object(&device_columns(), held);
    device.insert("events".to_owned(), printer.objects(&EVENT_COLUMNS, &events));
    device.insert("processes".to_owned(), printer.objects(&PROCESS_COLUMNS, &hold.processes));
    device.insert("timeline".to_owned(), timeline.map(timeline_json).into());
    Value::Object(device)
}

fn timeline_json(timeline: &Timeline) -> Value {
    json!({
        "step_seconds": timeline.window.len().as_seconds() / timeline.utilization.len() as f64,
        "utilization_percent": timeline.utilization,
        "memory_mib": timeline.memory,
    })
}

fn run_json(printer: &Printer<impl Write>, detail: &RunDetail, findings: &[Finding]) -> Value {
    let held = held_devices(detail);
    let devices = held.iter().map(|held| device_json(printer, held, &detail.timelines));
    let mut run = printer.object(&history::columns(), &HistoryLine::from(detail.run.clone()));
    run.insert("devices".to_owned(), devices.collect());
    run.insert("stalls".to_owned(), printer.objects(&STALL_COLUMNS, &detail.run.stalls));
    run.insert("findings".to_owned(), json!(findings));
    Value::Object(run)
}

pub fn device_layout(run: &Run) -> &'static str {
    if run.usage.imported > Millis::ZERO { IMPORTED_DEVICE_LAYOUT } else { DEVICE_LAYOUT }
}

/// A run's title, and its facts with their labels.
pub fn facts(run: &Run, zone: Zone) -> (String, Vec<(&'static str, String)>) {
    let job = &run.job;
    let columns = history::columns();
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
    let end = run.end.map_or("now".to_owned(), |end| time(end.at));
    let owner = parts(&[
        ("{}", "user"),
        ("account {}", "account"),
        ("partition {}", "partition"),
        ("cluster {}", "cluster"),
    ]);
    let elapsed = parts(&[
        ("{}", "elapsed_seconds"),
        ("limit {}", "time_limit_seconds"),
        ("waited {}", "wait_seconds"),
    ]);
    let cpus = parts(&[
        ("{} allocated", "cpus"),
        ("{} used", "cpu_percent"),
        ("{} of CPU time", "cpu_seconds"),
    ]);
    let gpu_traffic = parts(&[
        ("{} per GPU with other GPUs", "peer_traffic_mib_per_second"),
        ("{} per GPU over PCIe", "pcie_traffic_mib_per_second"),
    ]);
    let network = parts(&[
        ("{} per node over InfiniBand", "infiniband_traffic_mib_per_second"),
        ("{} in all", "infiniband_traffic_mib"),
        ("link errors: {}", "infiniband_errors"),
    ]);
    let containers: Vec<String> = run.containers.iter().map(describe_container).collect();
    let facts = [
        ("Owner", owner),
        ("Ran", format!("{} to {end} on {}", time(run.start.at), show("nodes"))),
        ("Elapsed", elapsed),
        ("CPUs", cpus),
        ("RAM", parts(&[("{} allocated", "memory_mib"), ("{} at the peak", "ram_peak_mib")])),
        ("GPUs", usage::summary(&run.usage, zone)),
        ("FLOPs", parts(&[("{} of the tensor cores' peak", "flop_utilization_percent")])),
        ("Traffic", gpu_traffic),
        ("Network", network),
        ("Inside", escape_control(&containers.join(", "))),
    ];
    (title, facts.into_iter().filter(|(_, text)| !text.is_empty()).collect())
}

fn print_run(
    printer: &mut Printer<impl Write>,
    detail: &RunDetail,
    findings: &[Finding],
) -> io::Result<()> {
    let run = &detail.run;
    let (title, facts) = facts(run, printer.zone);
    printer.heading(&title)?;
    for (label, text) in facts {
        writeln!(printer.out, "  {label:<8} {text}")?;
    }
    writeln!(printer.out)?;

    let held = held_devices(detail);
    let uuid = if run.usage.imported > Millis::ZERO { "" } else { "uuid?5" };
    let keys = format!("{} {uuid}", device_layout(run));
    printer.table(&Layout::of(&device_columns(), &keys), &held)?;
    super::timeline::print(printer, &detail.timelines)?;

    let notes = notes(run, &held, findings);
    if !notes.is_empty() {
        writeln!(printer.out)?;
    }
    for note in notes {
        printer.paragraph(&escape_control(&note))?;
    }
    if !findings.is_empty() {
        printer.section("Findings:")?;
    }
    for finding in findings {
        printer.paragraph(&escape_control(&finding.prose()))?;
        if let Some(line) = &finding.sbatch {
            writeln!(printer.out, "      {}", escape_control(line))?;
        }
    }
    Ok(())
}

fn describe_container(container: &ContainerName) -> String {
    let name = container.name.as_ref().unwrap_or(&container.id);
    let image = container.image.as_ref().map(|image| format!(" ({image})")).unwrap_or_default();
    format!("{} container {name}{image}", container.engine.word())
}

/// Says what happened to the hardware, and what limits the accuracy of the figures. XIDs and losses
/// that a finding describes are left out.
pub fn notes(run: &Run, held: &[HeldDevice], findings: &[Finding]) -> Vec<String> {
    let mut notes: Vec<String> =
        held.iter().flat_map(|held| hardware_notes(held, findings)).collect();
    notes.extend(accuracy_notes(run, held).into_iter().map(str::to_owned));
    notes
}

fn hardware_notes(held: &HeldDevice, findings: &[Finding]) -> Vec<String> {
    let hold = held.hold;
    let index = held.device().and_then(|device| device.index);
    let index = index.map_or("-".to_owned(), |index| index.to_string());
    let gpu = format!("GPU {index} of {}", hold.node);

    let mut notes = Vec::new();
    for (metric, cause) in SLOWDOWNS {
        if let Some(percent) = hold.usage.percent(metric).filter(|percent| *percent >= 1.0) {
            notes.push(format!("{gpu} was slowed by {cause} for {percent:.0}% of the time."));
        }
    }
    let xids: Vec<String> = hold.xids().into_iter().map(xid_in_words).collect();
    let is_in_finding = findings.iter().any(|finding| describes_faults_of(finding, &gpu));
    if !xids.is_empty() && !is_in_finding {
        notes.push(format!("{gpu} reported {}.", xids.join(", ")));
    }
    if !hold.losses.is_empty() && !is_in_finding {
        notes.push(format!("{gpu} was lost: the driver could no longer reach it."));
    }
    let corrected = hold.errors(HardwareEventKind::EccCorrected);
    let uncorrected = hold.errors(HardwareEventKind::EccUncorrected);
    if corrected != 0 || uncorrected != 0 {
        notes.push(format!(
            "{gpu} had {corrected} corrected and {uncorrected} uncorrected ECC errors."
        ));
    }
    notes
}

fn accuracy_notes(run: &Run, held: &[HeldDevice]) -> Vec<&'static str> {
    let usage = &run.usage;
    let is_over_a_tenth = |part: Millis, whole: Millis| part.0 * 10 > whole.0;
    let mut notes = Vec::new();
    if usage.imported > Millis::ZERO {
        notes.push(
            "This run was imported from sacct. If it shows a utilization, that is the mean that \
             Jobstats recorded for the whole run.",
        );
    }
    let devices = || held.iter().filter_map(HeldDevice::device);
    let has_shared_power = devices().any(|device| device.has_shared_power);
    let holds_whole_cards = held.iter().all(|held| held.hold.hold.share == Some(Share::WHOLE));
    if usage.estimated > Millis::ZERO && !(has_shared_power && holds_whole_cards) {
        notes.push("The GPU was shared, so this job's part of its use is an estimate.");
    }
    if has_shared_power {
        notes.push(
            "The GPU's power sensor also covers the card's other GPU or its CPU, so this job's \
             energy is an estimate.",
        );
    }
    if is_over_a_tenth(usage.gauge, usage.measured()) {
        notes.push(if devices().any(|device| device.vendor == Some(Vendor::Amd)) {
            "For some of the time the GPU had no busy counter that sgpu could trust, or its \
             instant readings contradicted it. Utilization is less certain for that time."
        } else {
            "The driver's samples were missing or wrong for some of the time. For that time, \
             utilization comes from instant readings or from NVIDIA's GPM counters."
        });
    }
    if is_over_a_tenth(usage.energy_gauge, usage.metrics[Metric::Power].over) {
        notes.push(
            "The GPU's energy counter could not be used for some of the time. For that time, \
             energy is added up from power readings.",
        );
    }
    if links::lacks_some_infiniband(run) {
        notes.push(
            "InfiniBand figures cover only a part of this run. They are the node's, and count only \
             while they are measured and no other job is on the node.",
        );
    }
    if held.iter().any(|held| held.device().is_none()) {
        notes.push("sgpu could not tell which GPU the job had, so that GPU's time is unmeasured.");
    }
    if run.start.by == KnownBy::LastSeen || run.end.is_some_and(|end| end.by == KnownBy::LastSeen) {
        notes.push(
            "Neither a hook nor Slurm reported when this run started or ended, so it may have \
             lasted longer than shown.",
        );
    }
    notes
}
