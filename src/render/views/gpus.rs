//! Each GPU now, with its processes.

use std::io::{self, Write};

use serde_json::{Value, json};

use crate::model::{GpuStatus, LiveProcess};
use crate::render::{Cell, Column, Format, Layout, Printer, column, those_needed};

#[derive(Clone, Copy)]
pub struct GpuLine<'a> {
    pub node: Option<&'a str>,
    pub gpu: &'a GpuStatus,
}

pub fn gpu_columns<'a>() -> [Column<GpuLine<'a>>; 19] {
    [
        column("gpu", "GPU", |line| Cell::id(&line.gpu.label())),
        column("holder", "HELD-BY", |line| Cell::text(&line.gpu.holder())),
        column("node", "NODE", |line| Cell::word(line.node)),
        column("index", "INDEX", |line| Cell::count(Some(line.gpu.index.0))),
        column("gpu_instance", "GI", |line| Cell::count(line.gpu.instance.map(|place| place.gpu))),
        column("compute_instance", "CI", |line| {
            Cell::count(line.gpu.instance.map(|place| place.compute))
        }),
        column("uuid", "UUID", |line| {
            Cell::word(line.gpu.uuid.as_ref().map(|uuid| uuid.0.as_str()))
        }),
        column("minor", "MINOR", |line| Cell::count(line.gpu.minor.map(|minor| minor.0))),
        column("name", "NAME", |line| Cell::text(&line.gpu.name)),
        column("fan_percent", "FAN", |line| line.gpu.fan_percent.map(Cell::Percent)),
        column("temperature_celsius", "TEMP", |line| line.gpu.temperature.map(Cell::Temperature)),
        column("power_watts", "POWER", |line| line.gpu.power_watts.map(Cell::Watts)),
        column("power_limit_watts", "CAP", |line| line.gpu.power_limit_watts.map(Cell::Watts)),
        column("memory_used_mib", "MEM", |line| line.gpu.memory_used.map(Cell::Memory)),
        column("memory_total_mib", "OF", |line| line.gpu.memory_total.map(Cell::Memory)),
        column("utilization_percent", "UTIL", |line| {
            line.gpu.utilization_percent.map(Cell::Percent)
        }),
        column("job_ids", "JOBS", |line| {
            Some(Cell::Names(line.gpu.holders.iter().map(|holder| holder.id.to_string()).collect()))
        }),
        column("in_other_use", "OTHER-USE", |line| Some(Cell::Flag(line.gpu.in_other_use))),
        column("lost", "LOST", |line| Some(Cell::Flag(line.gpu.is_lost))),
    ]
}

fn process_columns<'a>() -> [Column<(GpuLine<'a>, &'a LiveProcess)>; 13] {
    [
        column("node", "NODE", |(line, _)| Cell::word(line.node)),
        column("gpu", "GPU", |(line, process)| {
            Cell::id(
                &GpuStatus {
                    index: line.gpu.index,
                    instance: process.instance,
                    ..GpuStatus::default()
                }
                .label(),
            )
        }),
        column("pid", "PID", |(_, process)| Cell::count(Some(process.pid.0))),
        column("type", "TYPE", |(_, process)| Cell::text(&process.kind)),
        column("name", "NAME", |(_, process)| Cell::text(&process.name)),
        column("memory_mib", "MEM", |(_, process)| process.memory.map(Cell::Memory)),
        column("user", "USER", |(_, process)| {
            Cell::text(&process.user.clone().or(process.uid.map(|uid| uid.to_string())))
        }),
        column("job_id", "JOBID", |(_, process)| Cell::id(&process.job?.to_string())),
        column("container", "CONTAINER-ID", |(_, process)| Cell::text(&process.container)),
        column("container_name", "CONTAINER", |(_, process)| {
            Cell::text(&process.container_name.clone().or(process.container.clone()))
        }),
        column("image", "IMAGE", |(_, process)| Cell::text(&process.image)),
        column("gpu_instance", "GI", |(_, process)| {
            Cell::count(process.instance.map(|place| place.gpu))
        }),
        column("compute_instance", "CI", |(_, process)| {
            Cell::count(process.instance.map(|place| place.compute))
        }),
    ]
}

fn processes(card: GpuLine<'_>) -> Option<Vec<(GpuLine<'_>, &LiveProcess)>> {
    Some(card.gpu.processes.as_ref()?.iter().map(|process| (card, process)).collect())
}

fn instances(card: GpuLine<'_>) -> impl Iterator<Item = GpuLine<'_>> {
    card.gpu.instances.iter().map(move |gpu| GpuLine { gpu, ..card })
}

pub fn print(
    printer: &mut Printer<impl Write>,
    nodes: &[(Option<String>, Vec<GpuStatus>)],
    host: Option<&str>,
) -> io::Result<()> {
    let cards: Vec<GpuLine> = nodes
        .iter()
        .flat_map(|(node, gpus)| gpus.iter().map(|gpu| GpuLine { node: node.as_deref(), gpu }))
        .collect();
    let lines: Vec<GpuLine> =
        cards.iter().flat_map(|card| [*card].into_iter().chain(instances(*card))).collect();
    let (columns, of_process) = (gpu_columns(), process_columns());
    match printer.format {
        Format::Json => {
            let gpus = cards.iter().map(|card| {
                let mut object = printer.object(&columns[2..], card);
                object.insert(
                    "processes".to_owned(),
                    processes(*card).map(|all| printer.objects(&of_process[2..], &all)).into(),
                );
                object.insert(
                    "mig_instances".to_owned(),
                    printer.objects(&columns[2..], &instances(*card).collect::<Vec<GpuLine>>()),
                );
                object
            });
            let gpus: Value = gpus.collect();
            printer.json(json!({ "gpus": gpus }))
        }
        Format::Csv | Format::Parsable(_) => printer.separated(&columns[2..], &lines),
        Format::Table => {
            let node = those_needed(&[(
                "node",
                nodes.iter().any(|(node, _)| node.is_some() && node.as_deref() != host),
            )]);
            let holder =
                those_needed(&[("holder", lines.iter().any(|line| line.gpu.holder().is_some()))]);
            let keys = format!(
                "{node} gpu name fan_percent?1 temperature_celsius power_watts power_limit_watts?2 memory_used_mib memory_total_mib utilization_percent {holder} uuid?3"
            );
            printer.table(&Layout::of(&columns, &keys), &lines)?;

            let all: Vec<(GpuLine, &LiveProcess)> =
                cards.iter().filter_map(|card| processes(*card)).flatten().collect();
            let has = |key: &str| {
                of_process.iter().any(|column| {
                    column.key == key && all.iter().any(|row| (column.cell)(row).is_some())
                })
            };
            let owners = those_needed(
                &["user", "job_id", "container_name", "image"].map(|key| (key, has(key))),
            );
            if !all.is_empty() && printer.header {
                printer.section("Processes:")?;
                printer.table(
                    &Layout::of(
                        &of_process,
                        &format!("{node} gpu pid type {owners} memory_mib name"),
                    ),
                    &all,
                )?;
            }
            printer.age()
        }
    }
}
