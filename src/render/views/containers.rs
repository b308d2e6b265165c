//! Containers, with their owners, CPUs and GPUs.

use std::io::{self, Write};

use serde_json::json;

use crate::model::{Container, GpuName, OwnerEvidence};
use crate::render::{Cell, Column, Format, Layout, Printer, column, escape_control, keys_where};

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

/// Gives ranges of indexes, or the labels if a MIG instance or an unknown GPU is among them.
fn short_list(names: &[GpuName]) -> Cell {
    let labels: Vec<&str> = names.iter().map(|name| name.label.as_str()).collect();
    match labels.iter().map(|label| label.parse().ok()).collect::<Option<Vec<u32>>>() {
        Some(indexes) if indexes.is_empty() => Cell::Text("none".to_owned()),
        Some(indexes) => Cell::Indexes(indexes),
        None => Cell::Text(labels.join(",")),
    }
}

fn user(container: &Container) -> Option<String> {
    container.owner.name.clone().or(container.owner.uid.map(|uid| uid.to_string()))
}

const COLUMNS: [Column<ContainerLine>; 20] = [
    column("id", "ID", |line| Cell::word(Some(&line.container.identity.id))),
    column("name", "NAME", |line| Cell::text(&line.container.identity.name)),
    column("node", "NODE", |line| Cell::word(Some(&line.node))),
    column("engine", "ENGINE", |line| Cell::word(Some(line.container.identity.engine.word()))),
    column("image", "IMAGE", |line| Cell::text(&line.container.identity.image)),
    column("user", "USER", |line| user(&line.container).map(Cell::Text)),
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
    column("gpu_memory_mib", "GPU-MEM", |line| line.container.memory.map(Cell::Memory)),
    column("utilization_percent", "UTIL", |line| {
        line.container.utilization_percent.map(Cell::Percent)
    }),
    column("outlived_job", "OUTLIVED", |line| {
        Some(Cell::Flag(line.container.identity.outlived_job))
    }),
    column("gpus_not_held", "NOT-HELD", |line| Some(labels(&line.container.not_held))),
];

const TABLE_ONLY_COLUMNS: [Column<ContainerLine>; 3] = [
    column("owner", "USER", |line| {
        let is_hint = line.container.evidence > Some(OwnerEvidence::Job);
        let doubt = if is_hint { "?" } else { "" };
        Some(Cell::Text(user(&line.container)? + doubt))
    }),
    column("given", "GIVEN", |line| line.container.given.as_deref().map(short_list)),
    column("used", "USED", |line| line.container.used.as_deref().map(short_list)),
];

/// Says so if the container has outlived its job, or uses a GPU that the job does not hold.
fn misuse_note(container: &Container) -> Option<String> {
    let job = container.job?;
    let name = container.identity.name.as_ref().unwrap_or(&container.identity.id);
    if container.identity.outlived_job {
        return Some(format!("{name} is still running, although job {job} has ended."));
    }
    if container.not_held.is_empty() {
        return None;
    }
    let gpus = short_list(&container.not_held).human(Default::default());
    Some(format!("{name} uses GPU {gpus}, which job {job} was not given."))
}

fn print_notes(printer: &mut Printer<impl Write>, lines: &[ContainerLine]) -> io::Result<()> {
    let containers = || lines.iter().map(|line| &line.container);
    let mut notes: Vec<String> = containers().filter_map(misuse_note).collect();
    let is_hint = |evidence| OwnerEvidence::Job < evidence && evidence < OwnerEvidence::Conflict;
    if containers().any(|container| container.evidence.is_some_and(is_hint)) {
        let note = "A user with ? is a guess from hints that whoever starts a container can forge.";
        notes.push(note.to_owned());
    }
    if !notes.is_empty() {
        writeln!(printer.out)?;
    }
    notes.iter().try_for_each(|note| printer.paragraph(&escape_control(note)))
}

/// Whether the table says on which node each container runs. The other formats always do.
#[derive(Clone, Copy, PartialEq)]
pub enum NodeColumn {
    Shown,
    Hidden,
}

pub fn print(
    printer: &mut Printer<impl Write>,
    lines: &[ContainerLine],
    node_column: NodeColumn,
) -> io::Result<()> {
    match printer.format {
        Format::Json => printer.json(json!({ "containers": printer.objects(&COLUMNS, lines) })),
        Format::Csv | Format::Parsable(_) => printer.separated(&COLUMNS, lines),
        Format::Table if lines.is_empty() && printer.header => {
            printer.text("No running container to show.")
        }
        Format::Table => {
            let node = keys_where(&[("node", node_column == NodeColumn::Shown)]);
            let has_jobs = lines.iter().any(|line| line.container.job.is_some());
            let job = keys_where(&[("job_id", has_jobs)]);
            let keys = format!(
                "{node} id name owner user_evidence?6 image {job} engine?7 cpuset?3 cpus?1 \
                 gpus?2 given used gpu_memory_mib?5 utilization_percent?4"
            );
            printer
                .table(&Layout::of(&[&COLUMNS[..], &TABLE_ONLY_COLUMNS].concat(), &keys), lines)?;
            if printer.header {
                print_notes(printer, lines)?;
            }
            printer.age()
        }
    }
}
