//! Each GPU now, with its processes.

use std::io::{self, Write};

use serde_json::{Value, json};

use crate::model::{GpuStatus, LiveProcess, Vendor};
use crate::render::{Cell, Column, Format, Layout, Printer, column, keys_where};

#[derive(Clone, Copy)]
pub struct GpuLine<'a> {
    pub node: Option<&'a str>,
    pub gpu: &'a GpuStatus,
}

/// The columns that a table can show.
pub fn table_columns<'a>() -> Vec<Column<GpuLine<'a>>> {
    let mut columns: Vec<Column<GpuLine>> = vec![
        column("gpu", "GPU", |line| Cell::id(&line.gpu.label())),
        column("holder", "HELD-BY", |line| Cell::text(&line.gpu.holder())),
    ];
    columns.extend(gpu_columns());
    columns
}

/// The columns of JSON and CSV.
fn gpu_columns<'a>() -> [Column<GpuLine<'a>>; 18] {
    [
        column("node", "NODE", |line| Cell::word(line.node)),
        column("index", "INDEX", |line| Cell::count(Some(line.gpu.index.0))),
        column("gpu_instance", "GI", |line| {
            Cell::count(line.gpu.instance.map(|instance| instance.gpu))
        }),
        column("compute_instance", "CI", |line| {
            Cell::count(line.gpu.instance.map(|instance| instance.compute))
        }),
        column("uuid", "UUID", |line| {
            Cell::word(line.gpu.uuid.as_ref().map(|uuid| uuid.0.as_str()))
        }),
        column("minor", "MINOR", |line| Cell::count(line.gpu.minor.map(|minor| minor.0))),
        column("name", "NAME", |line| Cell::text(&line.gpu.name)),
        column("fan_percent", "FAN", |line| line.gpu.fan_percent.map(Cell::Percent)),
        column("temperature_celsius", "TEMP", |line| line.gpu.temperature.map(Cell::Temperature)),
        column("power_watts", "POWER", |line| line.gpu.power_watts.map(Cell::Watts)),
        column("power_limit_watts", "LIMIT", |line| line.gpu.power_limit_watts.map(Cell::Watts)),
        column("memory_used_mib", "MEM", |line| line.gpu.memory_used.map(Cell::Memory)),
        column("memory_total_mib", "TOTAL", |line| line.gpu.memory_total.map(Cell::Memory)),
        column("utilization_percent", "UTIL", |line| {
            line.gpu.utilization_percent.map(Cell::Percent)
        }),
        column("job_ids", "JOBS", |line| {
            Some(Cell::Names(line.gpu.holders.iter().map(|holder| holder.id.to_string()).collect()))
        }),
        column("in_other_use", "NON-SLURM-USE", |line| Some(Cell::Flag(line.gpu.in_other_use))),
        column("lost", "LOST", |line| Some(Cell::Flag(line.gpu.is_lost))),
        column("vendor", "VENDOR", |line| Cell::word(line.gpu.vendor.map(Vendor::word))),
    ]
}

type ProcessLine<'a> = (GpuLine<'a>, &'a LiveProcess);

/// A table needs these columns too. In JSON, a process is listed under its GPU.
fn process_location_columns<'a>() -> [Column<ProcessLine<'a>>; 2] {
    [
        column("node", "NODE", |(line, _)| Cell::word(line.node)),
        column("gpu", "GPU", |(line, process)| {
            let index = line.gpu.index;
            let gpu = GpuStatus { index, instance: process.instance, ..GpuStatus::default() };
            Cell::id(&gpu.label())
        }),
    ]
}

fn process_columns<'a>() -> [Column<ProcessLine<'a>>; 11] {
    [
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
            Cell::count(process.instance.map(|instance| instance.gpu))
        }),
        column("compute_instance", "CI", |(_, process)| {
            Cell::count(process.instance.map(|instance| instance.compute))
        }),
    ]
}

fn processes(card: GpuLine<'_>) -> Option<Vec<ProcessLine<'_>>> {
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
    match printer.format {
        Format::Json => {
            let gpus: Value = cards.iter().map(|card| card_json(printer, *card)).collect();
            printer.json(json!({ "gpus": gpus }))
        }
        Format::Csv | Format::Parsable(_) => printer.separated(&gpu_columns(), &lines),
        Format::Table => {
            let has_other_nodes =
                nodes.iter().any(|(node, _)| node.is_some() && node.as_deref() != host);
            let node = keys_where(&[("node", has_other_nodes)]);
            let has_holders = lines.iter().any(|line| line.gpu.holder().is_some());
            let holder = keys_where(&[("holder", has_holders)]);
            let keys = format!(
                "{node} gpu name fan_percent?1 temperature_celsius power_watts \
                 power_limit_watts?2 memory_used_mib memory_total_mib utilization_percent \
                 {holder} uuid?3"
            );
            printer.table(&Layout::of(&table_columns(), &keys), &lines)?;
            print_processes(printer, &cards, &node)?;
            printer.age()
        }
    }
}

fn card_json(printer: &Printer<impl Write>, card: GpuLine) -> Value {
    let processes = processes(card).map(|lines| printer.objects(&process_columns(), &lines));
    let instances: Vec<GpuLine> = instances(card).collect();
    let mut object = printer.object(&gpu_columns(), &card);
    object.insert("processes".to_owned(), processes.into());
    object.insert("mig_instances".to_owned(), printer.objects(&gpu_columns(), &instances));
    Value::Object(object)
}

fn print_processes(
    printer: &mut Printer<impl Write>,
    cards: &[GpuLine],
    node_key: &str,
) -> io::Result<()> {
    let lines: Vec<ProcessLine> =
        cards.iter().filter_map(|card| processes(*card)).flatten().collect();
    if lines.is_empty() || !printer.header {
        return Ok(());
    }
    let columns = [&process_location_columns()[..], &process_columns()].concat();
    let has_values = |key: &str| {
        let column = columns.iter().find(|column| column.key == key);
        column.is_some_and(|column| lines.iter().any(|line| (column.cell)(line).is_some()))
    };
    let owner_keys = ["user", "job_id", "container_name", "image"];
    let owners = keys_where(&owner_keys.map(|key| (key, has_values(key))));
    let keys = format!("{node_key} gpu pid type {owners} memory_mib name");
    printer.section("Processes:")?;
    printer.table(&Layout::of(&columns, &keys), &lines)
}
