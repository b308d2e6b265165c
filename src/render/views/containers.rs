//! Containers, with their owners, CPUs and GPUs.

use std::io::{self, Write};

use serde_json::json;

use crate::model::{Container, GpuName, OwnerEvidence};
use crate::render::{Cell, Column, Format, Layout, Printer, column, escape_control, those_needed};

pub struct ContainerLine {
    pub node: String,
    pub container: Container,
}

fn indexes(names: &Option<Vec<GpuName>>) -> Option<Cell> {
    let mut indexes: Vec<u32> =
        names.as_ref()?.iter().map(|name| Some(name.index?.0)).collect::<Option<_>>()?;
    indexes.dedup();
    Some(Cell::Indexes(indexes))
}

fn labels(names: &[GpuName]) -> Cell {
    Cell::Texts(names.iter().map(|name| name.label.clone()).collect())
}

/// Ranges of indexes, unless a MIG instance or an unknown GPU is among them.
fn brief(names: &Option<Vec<GpuName>>) -> Option<Cell> {
    let labels: Vec<&str> = names.as_ref()?.iter().map(|name| name.label.as_str()).collect();
    match labels.iter().map(|label| label.parse().ok()).collect::<Option<Vec<u32>>>() {
        Some(indexes) if indexes.is_empty() => Cell::word(Some("none")),
        Some(indexes) => Some(Cell::Indexes(indexes)),
        None => Some(Cell::Text(labels.join(","))),
    }
}

const COLUMNS: [Column<ContainerLine>; 20] = [
    column("id", "ID", |line| Cell::word(Some(&line.container.called.id))),
    column("name", "NAME", |line| Cell::text(&line.container.called.name)),
    column("node", "NODE", |line| Cell::word(Some(&line.node))),
    column("engine", "ENGINE", |line| Cell::word(Some(line.container.called.engine.word()))),
    column("image", "IMAGE", |line| Cell::text(&line.container.called.image)),
    column("user", "USER", |ContainerLine { container, .. }| {
        Cell::text(&container.owner.name.clone().or(container.owner.uid.map(|uid| uid.to_string())))
    }),
    column("user_evidence", "EVIDENCE", |line| {
        Cell::word(line.container.evidence.map(OwnerEvidence::word))
    }),
    column("job_id", "JOBID", |line| Cell::id(&line.container.job?.to_string())),
    column("start", "START", |line| Some(Cell::Instant(line.container.started))),
    column("cpuset", "CPUSET", |line| Cell::text(&line.container.cpuset)),
    column("cpus", "CPUS", |line| line.container.cpus.map(Cell::Fraction)),
    column("gpus", "GPUS", |line| {
        Cell::count(line.container.given.as_ref().map(|given| given.len() as u32))
    }),
    column("gpu_indexes", "GIVEN", |line| indexes(&line.container.given)),
    column("gpu_names", "GIVEN", |line| line.container.given.as_deref().map(labels)),
    column("gpu_indexes_used", "USED", |line| indexes(&line.container.used)),
    column("gpu_names_used", "USED", |line| line.container.used.as_deref().map(labels)),
    column("gpu_memory_mib", "GMEM", |line| line.container.memory.map(Cell::Memory)),
    column("utilization_percent", "UTIL", |line| {
        line.container.utilization_percent.map(Cell::Percent)
    }),
    column("outlived_job", "OUTLIVED", |line| Some(Cell::Flag(line.container.called.outlived_job))),
    column("gpus_not_held", "NOT-HELD", |line| Some(labels(&line.container.not_held))),
];

const FOR_TABLES: [Column<ContainerLine>; 3] = [
    column("owner", "USER", |line| {
        let is_hint = line.container.evidence > Some(OwnerEvidence::Job);
        (COLUMNS[5].cell)(line)
            .map(|user| Cell::Text(user.human(Default::default()) + if is_hint { "?" } else { "" }))
    }),
    column("given", "GIVEN", |line| brief(&line.container.given)),
    column("used", "USED", |line| brief(&line.container.used)),
];

fn flag(container: &Container) -> Option<String> {
    let (name, job) =
        (container.called.name.as_ref().unwrap_or(&container.called.id), container.job?);
    if container.called.outlived_job {
        return Some(format!("{name} has outlived job {job}."));
    }
    let stray = brief(&Some(container.not_held.clone()).filter(|names| !names.is_empty()))?;
    Some(format!(
        "{name} uses GPU {}, which job {job} was not given.",
        stray.human(Default::default())
    ))
}

pub fn print(
    printer: &mut Printer<impl Write>,
    lines: &[ContainerLine],
    with_nodes: bool,
) -> io::Result<()> {
    match printer.format {
        Format::Json => printer.json(json!({ "containers": printer.objects(&COLUMNS, lines) })),
        Format::Csv | Format::Parsable(_) => printer.separated(&COLUMNS, lines),
        Format::Table if lines.is_empty() && printer.header => {
            printer.text("No running container to show.")
        }
        Format::Table => {
            let [node, job] = [
                ("node", with_nodes),
                ("job_id", lines.iter().any(|line| line.container.job.is_some())),
            ]
            .map(|key| those_needed(&[key]));
            let keys = format!(
                "{node} id name owner user_evidence?6 image {job} engine?7 cpuset?3 cpus?1 gpus?2 given used gpu_memory_mib?5 utilization_percent?4"
            );
            printer.table(&Layout::of(&[&COLUMNS[..], &FOR_TABLES].concat(), &keys), lines)?;
            let has_hints = lines.iter().any(|line| {
                line.container
                    .evidence
                    .is_some_and(|each| OwnerEvidence::Job < each && each < OwnerEvidence::Conflict)
            });
            let hints = has_hints.then(|| {
                "A user with ? rests on hints, which whoever starts a container can forge."
                    .to_owned()
            });
            let notes: Vec<String> = lines
                .iter()
                .filter_map(|line| flag(&line.container))
                .chain(hints)
                .filter(|_| printer.header)
                .collect();
            write!(printer.out, "{}", if notes.is_empty() { "" } else { "\n" })?;
            notes.iter().try_for_each(|note| printer.paragraph(&escape_control(note)))?;
            printer.age()
        }
    }
}
