//! Where a request would start.

use std::io::{self, Write};

use serde_json::json;

use crate::model::Millis;
use crate::query::cluster::free::{ExtraResources, Offer};
use crate::render::{Cell, Column, Format, Layout, Printer, column, escape_control};

/// A table shows this many; JSON and CSV have them all.
const MAX_COUNT: usize = 10;

impl Offer {
    fn flags(&self) -> String {
        let place = &self.place;
        let ExtraResources { cpus, memory, time } = self.asked;
        let kind = place.model.as_ref().map(|model| format!("{model}:")).unwrap_or_default();
        // A minute less than the gap, which shrinks while the user types.
        let gap = place
            .until
            .map(|until| until - place.start_by.unwrap_or(self.now) - Millis::seconds(60));
        let flags = [
            self.by_flag.as_ref().map(|cluster| format!("--clusters={cluster}")),
            Some(format!("--partition={}", place.partition)),
            place.reservation.as_ref().map(|name| format!("--reservation={name}")),
            (place.nodes.len() > 1).then(|| format!("--nodes={}", place.nodes.len())),
            Some(format!("--gres=gpu:{kind}{}", place.gpus_each)),
            cpus.map(|cpus| format!("--cpus-per-task={cpus}")),
            memory.map(|mib| {
                if mib.0 % 1024 == 0 {
                    format!("--mem={}G", mib.0 / 1024)
                } else {
                    format!("--mem={mib}M")
                }
            }),
            time.or(gap).map(|time| format!("--time={}", (time.0 / 60_000).max(1))),
        ];
        flags.into_iter().flatten().collect::<Vec<String>>().join(" ")
    }
}

const COLUMNS: [Column<Offer>; 14] = [
    column("nodes", "NODES", |offer| Some(Cell::Names(offer.place.nodes.clone()))),
    column("cluster", "CLUSTER", |offer| Cell::text(&offer.cluster)),
    column("partition", "PARTITION", |offer| Cell::word(Some(&offer.place.partition))),
    column("model", "MODEL", |offer| Cell::text(&offer.place.model)),
    column("gpus_free", "GPUS-FREE", |offer| Cell::count(Some(offer.place.gpus_free))),
    column("cpus_free", "CPUS-FREE", |offer| Cell::count(offer.place.cpus_free)),
    column("memory_free_mib", "RAM-FREE", |offer| offer.place.memory_free.map(Cell::Memory)),
    column("gpus_in_other_use", "OTHER-USE", |offer| Cell::count(Some(offer.in_other_use))),
    column("starts_now", "NOW", |offer| Some(Cell::Flag(offer.place.start_by.is_none()))),
    column("start_by", "START-BY", |offer| offer.place.start_by.map(Cell::Instant)),
    column("until", "UNTIL", |offer| offer.place.until.map(Cell::Instant)),
    column("sbatch", "SBATCH", |offer| Some(Cell::Text(offer.flags()))),
    column("needs_boot", "NEEDS-BOOT", |offer| Some(Cell::Flag(offer.place.needs_boot))),
    column("gpus_lost", "LOST", |offer| Cell::count(Some(offer.lost))),
];

/// `waiting` jobs could take the same GPUs, and `models` are all that there are.
pub fn print(
    printer: &mut Printer<impl Write>,
    offers: &[Offer],
    waiting: u32,
    models: &[String],
) -> io::Result<()> {
    let best = offers.first();
    let start_by = best.and_then(|offer| offer.place.start_by).map(Cell::Instant);
    match (&printer.format, best) {
        (Format::Json, _) => printer.json(json!({
            "starts_now": best.is_some() && start_by.is_none(),
            "start_by": start_by.map(|at| at.json(printer.zone)),
            "jobs_waiting": waiting,
            "places": printer.objects(&COLUMNS, offers),
        })),
        (Format::Csv | Format::Parsable(_), _) => printer.separated(&COLUMNS, offers),
        (Format::Table, None) => {
            let models = if models.is_empty() {
                String::new()
            } else {
                format!(" The models here are {}.", models.join(", "))
            };
            printer.text(&format!("It would not start now, and no running job's limit makes room: no partition that is open to you has a node in service that is large enough and allows that time, or the jobs in the way have no limit or are hidden.{models}"))
        }
        (Format::Table, Some(best)) => {
            let shown = &offers[..offers.len().min(MAX_COUNT)];
            let optional = [
                ("cluster", shown.iter().any(|offer| offer.is_elsewhere)),
                ("gpus_in_other_use", shown.iter().any(|offer| offer.in_other_use > 0)),
                ("gpus_lost", shown.iter().any(|offer| offer.lost > 0)),
                ("needs_boot", shown.iter().any(|offer| offer.place.needs_boot)),
                ("start_by", start_by.is_some()),
                ("until?1", shown.iter().any(|offer| offer.place.until.is_some())),
            ];
            let keys = format!(
                "nodes partition model gpus_free cpus_free?2 memory_free_mib?3 {}",
                crate::render::those_needed(&optional)
            );
            if printer.header {
                let at_once = if best.place.needs_boot {
                    "It would start as soon as Slurm has powered up its nodes:"
                } else {
                    "It would start now:"
                };
                let verdict = start_by.map_or(at_once.to_owned(), |at| {
                    format!(
                        "No room now. The running jobs' limits free enough by {}:",
                        at.human(printer.zone)
                    )
                });
                writeln!(printer.out, "{verdict}\n")?;
            }
            printer.table(&Layout::of(&COLUMNS, &keys), shown)?;
            if printer.header {
                printer.more(offers.len() - shown.len())?;
                let there = best
                    .cluster
                    .as_ref()
                    .filter(|_| best.is_elsewhere && best.by_flag.is_none())
                    .map(|name| format!("On {name}: "));
                writeln!(
                    printer.out,
                    "\n{}",
                    escape_control(&format!(
                        "{}sbatch {}",
                        there.unwrap_or_default(),
                        best.flags()
                    ))
                )?;
            }
            if printer.header && waiting > 0 {
                writeln!(
                    printer.out,
                    "\n{} already waiting for GPUs, and may go first.",
                    if waiting == 1 {
                        "1 job is".to_owned()
                    } else {
                        format!("{waiting} jobs are")
                    }
                )?;
            }
            Ok(())
        }
    }
}
