//! `sgpu free`: where a job would start, or why it cannot.

use std::io::{self, Write};

use serde_json::json;

use crate::model::{Millis, Zone};
use crate::query::cluster::free::{ExtraResources, Offer};
use crate::query::cluster::obstacle::{ClusterObstacle, Obstacle};
use crate::render::{
    Cell, Column, Format, Layout, Printer, column, counted, escape_control, keys_where,
};

/// A table shows this many offers. JSON and CSV have them all.
const MAX_OFFERS: usize = 10;

impl Offer {
    fn sbatch_flags(&self) -> String {
        let placement = &self.placement;
        let ExtraResources { cpus, memory, time } = self.extras;
        let mut flags = Vec::new();
        if let Some(cluster) = &self.sbatch_cluster {
            flags.push(format!("--clusters={cluster}"));
        }
        flags.push(format!("--partition={}", placement.partition));
        if let Some(name) = &placement.reservation {
            flags.push(format!("--reservation={name}"));
        }
        if placement.nodes.len() > 1 {
            flags.push(format!("--nodes={}", placement.nodes.len()));
        }
        let model = placement.model.as_ref().map(|model| format!("{model}:")).unwrap_or_default();
        flags.push(format!("--gres=gpu:{model}{}", placement.gpus_each));
        if let Some(cpus) = cpus {
            flags.push(format!("--cpus-per-task={cpus}"));
        }
        match memory {
            Some(mib) if mib.0 % 1024 == 0 => flags.push(format!("--mem={}G", mib.0 / 1024)),
            Some(mib) => flags.push(format!("--mem={mib}M")),
            None => {}
        }
        // The time before a reservation shrinks while the user types, so a minute is taken off.
        let start = placement.start_by.unwrap_or(self.now);
        let time_available = placement.until.map(|until| until - start - Millis::seconds(60));
        if let Some(time) = time.or(time_available) {
            flags.push(format!("--time={}", (time.0 / 60_000).max(1)));
        }
        flags.join(" ")
    }
}

const COLUMNS: [Column<Offer>; 14] = [
    column("nodes", "NODES", |offer| Some(Cell::Names(offer.placement.nodes.clone()))),
    column("cluster", "CLUSTER", |offer| Cell::text(&offer.cluster)),
    column("partition", "PARTITION", |offer| Cell::word(Some(&offer.placement.partition))),
    column("model", "MODEL", |offer| Cell::text(&offer.placement.model)),
    column("gpus_free", "GPUS-FREE", |offer| Cell::count(Some(offer.placement.gpus_free))),
    column("cpus_free", "CPUS-FREE", |offer| Cell::count(offer.placement.cpus_free)),
    column("memory_free_mib", "RAM-FREE", |offer| offer.placement.memory_free.map(Cell::Memory)),
    column("gpus_in_other_use", "NON-SLURM-USE", |offer| Cell::count(Some(offer.in_other_use))),
    column("starts_now", "STARTS-NOW", |offer| {
        Some(Cell::Flag(offer.placement.start_by.is_none()))
    }),
    column("start_by", "STARTS-BY", |offer| offer.placement.start_by.map(Cell::Instant)),
    column("until", "FREE-UNTIL", |offer| offer.placement.until.map(Cell::Instant)),
    column("sbatch", "SBATCH", |offer| Some(Cell::Text(offer.sbatch_flags()))),
    column("needs_boot", "NEEDS-BOOT", |offer| Some(Cell::Flag(offer.placement.needs_boot))),
    column("gpus_lost", "LOST", |offer| Cell::count(Some(offer.lost))),
];

/// `waiting_jobs` could take the same GPUs. `obstacles` say why there is no offer, if there is none.
pub fn print(
    printer: &mut Printer<impl Write>,
    offers: &[Offer],
    waiting_jobs: u32,
    obstacles: &[ClusterObstacle],
) -> io::Result<()> {
    let best = offers.first();
    let start_by = best.and_then(|offer| offer.placement.start_by).map(Cell::Instant);
    match (&printer.format, best) {
        (Format::Json, _) => printer.json(json!({
            "starts_now": best.is_some() && start_by.is_none(),
            "start_by": start_by.map(|at| at.json(printer.zone)),
            "jobs_waiting": waiting_jobs,
            "places": printer.objects(&COLUMNS, offers),
        })),
        (Format::Csv | Format::Parsable(_), _) => printer.separated(&COLUMNS, offers),
        (Format::Table, None) => {
            for ClusterObstacle { cluster, obstacle } in obstacles {
                let cause = explain(obstacle, printer.zone);
                match cluster {
                    Some(name) if obstacles.len() > 1 => {
                        printer.text(&format!("{name}: {cause}"))?
                    }
                    _ => printer.text(&cause)?,
                }
            }
            Ok(())
        }
        (Format::Table, Some(_)) if !printer.header => print_table(printer, offers),
        (Format::Table, Some(best)) => {
            writeln!(printer.out, "{}\n", verdict(best, printer.zone))?;
            print_table(printer, offers)?;
            if offers.len() > MAX_OFFERS {
                writeln!(printer.out, "and {} more; --csv lists them", offers.len() - MAX_OFFERS)?;
            }
            writeln!(printer.out, "\n{}", escape_control(&sbatch_command(best)))?;
            if waiting_jobs > 0 {
                let jobs = counted(waiting_jobs, "pending job");
                let verb = if waiting_jobs == 1 { "is" } else { "are" };
                writeln!(
                    printer.out,
                    "\n{jobs} {verb} waiting for free GPUs, and may start before yours.\n\
                     Jobs that wait for something else, such as a dependency, are not counted."
                )?;
            }
            Ok(())
        }
    }
}

fn verdict(best: &Offer, zone: Zone) -> String {
    if let Some(start_by) = best.placement.start_by {
        let time = Cell::Instant(start_by).human(zone);
        format!(
            "Your job would have to wait.\n\
             The running jobs have time limits, so there will be room for it by {time}:"
        )
    } else if best.placement.needs_boot {
        "Your job would start as soon as Slurm has powered up its nodes:".to_owned()
    } else {
        "Your job would start now:".to_owned()
    }
}

fn print_table(printer: &mut Printer<impl Write>, offers: &[Offer]) -> io::Result<()> {
    let shown = &offers[..offers.len().min(MAX_OFFERS)];
    let optional = keys_where(&[
        ("cluster", shown.iter().any(|offer| offer.is_elsewhere)),
        ("gpus_in_other_use", shown.iter().any(|offer| offer.in_other_use > 0)),
        ("gpus_lost", shown.iter().any(|offer| offer.lost > 0)),
        ("needs_boot", shown.iter().any(|offer| offer.placement.needs_boot)),
        ("start_by", shown.iter().any(|offer| offer.placement.start_by.is_some())),
        ("until?1", shown.iter().any(|offer| offer.placement.until.is_some())),
    ]);
    let keys = format!("nodes partition model gpus_free cpus_free?2 memory_free_mib?3 {optional}");
    printer.table(&Layout::of(&COLUMNS, &keys), shown)
}

fn sbatch_command(offer: &Offer) -> String {
    let command = format!("sbatch {}", offer.sbatch_flags());
    match &offer.cluster {
        Some(name) if offer.is_elsewhere && offer.sbatch_cluster.is_none() => {
            format!("On {name}: {command}")
        }
        _ => command,
    }
}

fn explain(obstacle: &Obstacle, zone: Zone) -> String {
    let hostlist = |nodes: &Vec<String>| Cell::Names(nodes.clone()).human(zone);
    match obstacle {
        Obstacle::NoGpus => "sgpu found no GPUs in Slurm's list of nodes.".to_owned(),
        Obstacle::NoSuchModel { wanted, models } if models.is_empty() => format!(
            "Slurm does not name the GPU models of this cluster, so none matches {wanted}. \
             Leave out --model."
        ),
        Obstacle::NoSuchModel { wanted, models } => {
            format!("This cluster has no {wanted} GPUs. It has: {}.", models.join(", "))
        }
        Obstacle::NotInPartitions { wanted, partitions } => format!(
            "No such GPUs are in partition {}. They are in: {}.",
            wanted.join(" or "),
            partitions.join(", ")
        ),
        Obstacle::TooFewNodes { nodes_needed, gpus_per_node, nodes_found } => format!(
            "The job needs {} with {} of one model in one partition, and sgpu found \
             {nodes_found}. Ask for fewer GPUs.",
            counted(*nodes_needed, "node"),
            counted(*gpus_per_node, "working GPU")
        ),
        Obstacle::TooFewCpus { wanted, max } => format!(
            "Too few nodes with such GPUs have {wanted} CPUs. The largest has {max}. \
             Ask for fewer with --cpus."
        ),
        Obstacle::PartitionsClosed { partitions } => {
            format!("The partitions with such GPUs are not up: {}.", partitions.join(", "))
        }
        Obstacle::TimeLimit { max } => format!(
            "The partitions that could run the job allow at most {}. Ask for less with --time.",
            Cell::Duration(*max).human(zone)
        ),
        Obstacle::OutOfService { nodes } => format!(
            "Nodes that the job needs are out of service: {}. `sinfo -R` says why.",
            hostlist(nodes)
        ),
        Obstacle::UnknownUse { nodes } => format!(
            "Slurm does not say which GPUs are in use on {}, so sgpu cannot tell.",
            hostlist(nodes)
        ),
        Obstacle::TooLittleMemory { wanted, max_free } => format!(
            "No node with such GPUs has {} of RAM free, and sgpu cannot tell that one ever will. \
             The most that is free now is {}.",
            Cell::Memory(*wanted).human(zone),
            Cell::Memory(*max_free).human(zone)
        ),
        Obstacle::NoKnownEnd => "Your job would have to wait, and sgpu cannot tell for how long. \
            The nodes are taken by jobs or reservations whose end it cannot see."
            .to_owned(),
    }
}
