//! The GPU memory that a Compose project promises.

use std::io::{self, Write};

use serde_json::{Value, json};

use crate::compose::{
    ComposePlan, FitStatus, Fraction, GpuId, GpuPlan, MemoryReservation, Move, Proposal, Remarks,
};
use crate::model::Vendor;
use crate::render::{Cell, Column, Format, Layout, Printer, column, keys_where};

const BAR_CELLS: usize = 20;
const BAR_OVERFLOW: usize = 4;
/// A shortened UUID has `GPU-` and the first group of digits.
const SHORT_UUID: usize = 12;

/// A GPU, and in the rows that have one, a service on it.
#[derive(Clone, Copy)]
struct ReservationLine<'a> {
    plan: &'a ComposePlan,
    gpu: &'a GpuPlan,
    reservation: Option<&'a MemoryReservation>,
}

fn number(fraction: Option<Fraction>) -> Option<Cell> {
    fraction?.to_f64().map(Cell::Fraction)
}

/// Keeps all digits, because 100.4% is over-allocated and 100% is not.
fn percent(fraction: Fraction) -> String {
    format!("{}%", fraction.times(100))
}

fn aligned(text: Option<String>, width: usize) -> Option<Cell> {
    Some(Cell::Text(format!("{:>width$}", text.as_deref().unwrap_or("-"))))
}

fn short_id(line: &ReservationLine) -> Option<Cell> {
    let id = line.gpu.id.to_string();
    let is_unique = |prefix: &&str| {
        line.plan.gpus.iter().filter(|gpu| gpu.id.to_string().starts_with(*prefix)).count() == 1
    };
    if id.len() > SHORT_UUID + 1
        && let Some(prefix) = id.get(..SHORT_UUID).filter(is_unique)
    {
        return Some(Cell::Text(format!("{prefix}…")));
    }
    Some(Cell::Text(id))
}

fn bar(gpu: &GpuPlan) -> Option<Cell> {
    let reached =
        |cell: &usize| gpu.known().times(BAR_CELLS as u32) > Fraction::WHOLE.times(*cell as u32);
    let cells = (0..BAR_CELLS + BAR_OVERFLOW).take_while(reached).count();
    let rest = if gpu.total().is_some() { "." } else { "?" };
    let bar = "#".repeat(cells.min(BAR_CELLS))
        + &rest.repeat(BAR_CELLS.saturating_sub(cells))
        + &"!".repeat(cells.saturating_sub(BAR_CELLS));
    Some(Cell::Map(bar))
}

fn gpu_columns<'a>() -> [Column<ReservationLine<'a>>; 11] {
    [
        column("id", "ID", |line| Cell::id(&line.gpu.id.to_string())),
        column("uuid", "UUID", |line| {
            Cell::word(Some(&line.gpu.device.as_ref()?.uuid.as_ref()?.0))
        }),
        column("model", "MODEL", |line| Cell::text(&line.gpu.device.as_ref()?.name)),
        column("total_fraction", "TOTAL", |line| number(line.gpu.total())),
        column("known_fraction", "KNOWN", |line| number(Some(line.gpu.known()))),
        column("remaining_fraction", "LEFT", |line| number(line.gpu.remaining())),
        column("status", "STATUS", |line| Cell::word(line.gpu.status().map(FitStatus::word))),
        column("promised_mib", "PROMISED", |line| {
            line.gpu.memory(line.gpu.total()).map(Cell::Memory)
        }),
        column("remaining_mib", "LEFT", |line| {
            line.gpu.memory(line.gpu.remaining()).map(Cell::Memory)
        }),
        column("memory_used_mib", "MEASURED", |line| {
            line.gpu.device.as_ref()?.memory_used.map(Cell::Memory)
        }),
        column("memory_total_mib", "OF", |line| {
            line.gpu.device.as_ref()?.memory_total.map(Cell::Memory)
        }),
    ]
}

fn service_columns<'a>() -> [Column<ReservationLine<'a>>; 5] {
    [
        column("name", "NAME", |line| Cell::word(Some(&line.reservation?.name))),
        column("server", "SERVER", |line| Cell::word(Some(line.reservation?.server))),
        column("copies", "COPIES", |line| Cell::count(Some(line.reservation?.copies))),
        column("fraction", "SHARE", |line| number(line.reservation?.fraction)),
        column("memory_mib", "PROMISED", |line| {
            line.gpu.memory(line.reservation?.fraction).map(Cell::Memory)
        }),
    ]
}

/// These columns show the same facts in the form that the table uses.
fn table_columns<'a>() -> [Column<ReservationLine<'a>>; 6] {
    [
        column("gpu", "GPU", short_id),
        column("total", " TOTAL", |line| {
            let at_least = || {
                (line.gpu.known() > Fraction::NONE)
                    .then(|| format!(">{}", percent(line.gpu.known())))
            };
            aligned(line.gpu.total().map(percent).or_else(at_least), 6)
        }),
        column("left", "  LEFT", |line| aligned(line.gpu.remaining().map(percent), 6)),
        column("verdict", "STATUS", |line| {
            Cell::word(Some(&line.gpu.status()?.word().to_uppercase()))
        }),
        column("bar", "", |line| bar(line.gpu)),
        column("share", "SHARE", |line| aligned(line.reservation?.fraction.map(percent), 5)),
    ]
}

fn count(plan: &ComposePlan, status: FitStatus) -> Option<Cell> {
    Some(Cell::Count(plan.with_status(status).count() as i64))
}

const TOTAL: [Column<ComposePlan>; 7] = [
    column("gpus", "GPUS", |plan| Some(Cell::Count(plan.gpus.len() as i64))),
    column("services", "SERVICES", |plan| Some(Cell::Count(plan.services as i64))),
    column("mean_fraction", "MEAN", |plan| plan.mean().map(Cell::Fraction)),
    column("gpus_over", "OVER", |plan| count(plan, FitStatus::Over)),
    column("gpus_high", "HIGH", |plan| count(plan, FitStatus::High)),
    column("gpus_ok", "OK", |plan| count(plan, FitStatus::Ok)),
    column("gpus_low", "LOW", |plan| count(plan, FitStatus::Low)),
];

fn ids(ids: &[GpuId]) -> Vec<String> {
    ids.iter().map(GpuId::to_string).collect()
}

fn services(line: ReservationLine<'_>) -> impl Iterator<Item = ReservationLine<'_>> {
    line.gpu
        .reservations
        .iter()
        .map(move |reservation| ReservationLine { reservation: Some(reservation), ..line })
}

pub fn print(
    printer: &mut Printer<impl Write>,
    plan: &ComposePlan,
    remarks: &Remarks,
) -> io::Result<()> {
    let gpus: Vec<ReservationLine> =
        plan.gpus.iter().map(|gpu| ReservationLine { plan, gpu, reservation: None }).collect();
    let all: Vec<ReservationLine> = gpus.iter().copied().flat_map(services).collect();
    let of_gpu = gpu_columns();
    let of_service = service_columns();
    match printer.format {
        Format::Json => {
            let gpu = |line: &ReservationLine| {
                let mut object = printer.object(&gpu_columns(), line);
                let services: Vec<ReservationLine> = services(*line).collect();
                object
                    .insert("services".to_owned(), printer.objects(&service_columns(), &services));
                object
            };
            let document = json!({
                "gpus": gpus.iter().map(gpu).collect::<Value>(),
                "total": printer.object(&TOTAL, plan),
                "host_gpus": plan.host_gpus,
                "left_out": plan.left_out,
                "proposal": plan.proposal.as_ref().map(proposal_json),
                "warnings": remarks.warnings,
                "notes": remarks.notes,
            });
            printer.json(document)
        }
        Format::Csv | Format::Parsable(_) => {
            let [gpu_id, gpu_details @ ..] = &of_gpu;
            printer
                .separated(&[std::slice::from_ref(gpu_id), &of_service, gpu_details].concat(), &all)
        }
        Format::Table if gpus.is_empty() => {
            if printer.header {
                printer.text("No running service is known to promise GPU memory.")
            } else {
                Ok(())
            }
        }
        Format::Table => {
            let columns = [&table_columns()[..], &of_gpu, &of_service].concat();
            let is_measured = plan.gpus.iter().any(|gpu| gpu.device.is_some());
            let memory =
                keys_where(&[("promised_mib memory_used_mib memory_total_mib", is_measured)]);
            printer.table(
                &Layout::of(&columns, &format!("gpu total left verdict {memory} bar?1")),
                &gpus,
            )?;
            if !printer.header {
                return Ok(());
            }
            let has_copies = all
                .iter()
                .filter_map(|line| line.reservation)
                .any(|reservation| reservation.copies > 1);
            let rest =
                keys_where(&[("copies", has_copies), ("share", true), ("memory_mib", is_measured)]);
            printer.section("Services:")?;
            printer.table(&Layout::of(&columns, &format!("gpu name server {rest}")), &all)?;
            print_summary(printer, plan)?;
            printer.age()
        }
    }
}

fn proposal_json(proposal: &Proposal) -> Value {
    let (fits, moves): (Option<bool>, &[Move]) = match proposal {
        Proposal::Fits(moves) => (Some(true), moves),
        Proposal::Impossible { .. } => (Some(false), &[]),
        Proposal::Undecided => (None, &[]),
    };
    let move_json = |Move { service, from, to, .. }: &Move| {
        let from = ids(from);
        let to = ids(to);
        json!({"service": service, "from": from, "to": to})
    };
    json!({"fits": fits, "moves": moves.iter().map(move_json).collect::<Value>()})
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn print_summary(printer: &mut Printer<impl Write>, plan: &ComposePlan) -> io::Result<()> {
    let statuses = FitStatus::ALL.map(|status| {
        format!("{} {}", plan.with_status(status).count(), status.word().to_uppercase())
    });
    let mean = printer.show(plan.mean().map(|mean| Cell::Percent(mean * 100.0)));
    let services = counted(plan.services, "service");
    let gpus = counted(plan.gpus.len(), "GPU");
    writeln!(printer.out)?;
    printer
        .text(&format!("{services} on {gpus}: {}. Mean promised: {mean}", statuses.join(", ")))?;
    if !plan.left_out.is_empty() {
        printer.text(&format!("Left out, though they have GPUs: {}", plan.left_out.join(", ")))?;
    }
    let Some(proposal) = &plan.proposal else { return Ok(()) };
    writeln!(printer.out)?;
    print_alerts(printer, plan)?;
    print_proposal(printer, plan, proposal)
}

fn print_alerts(printer: &mut Printer<impl Write>, plan: &ComposePlan) -> io::Result<()> {
    for gpu in plan.with_status(FitStatus::Over) {
        let excess = gpu.known() - Fraction::WHOLE;
        let memory = gpu
            .memory(Some(excess))
            .map(|mib| format!(" ({})", printer.show(Some(Cell::Memory(mib)))));
        let at_least = if gpu.total().is_some() { "" } else { "more than " };
        let excess = percent(excess) + &memory.unwrap_or_default();
        printer.text(&format!("ALERT: GPU {} is over-allocated by {at_least}{excess}.", gpu.id))?;
    }
    Ok(())
}

fn print_moves(
    printer: &mut Printer<impl Write>,
    plan: &ComposePlan,
    moves: &[Move],
) -> io::Result<()> {
    printer.text(if moves.iter().all(|step| step.vendor == Vendor::Nvidia) {
        "It all fits if these get other device_ids, and no CUDA_VISIBLE_DEVICES:"
    } else {
        "It all fits if these get only the following GPUs, and no variable narrows them:"
    })?;
    for Move { service, vendor, from, to } in moves {
        // AMD's own numbers can differ from the indexes, and a render node is never in doubt.
        let files: Option<Vec<String>> =
            to.iter().map(|id| Some(plan.render_nodes.get(id)?.to_string())).collect();
        let target = match (vendor, files) {
            (Vendor::Nvidia, _) => format!("{:?}", ids(to)),
            (Vendor::Amd, Some(files)) => {
                format!("GPU {} as {}", ids(to).join(","), files.join(" "))
            }
            (Vendor::Amd, None) => format!("GPU {}", ids(to).join(",")),
        };
        printer.text(&format!("  {service}: {target} (now on GPU {})", ids(from).join(",")))?;
    }
    Ok(())
}

fn print_proposal(
    printer: &mut Printer<impl Write>,
    plan: &ComposePlan,
    proposal: &Proposal,
) -> io::Result<()> {
    match proposal {
        Proposal::Fits(moves) => print_moves(printer, plan, moves),
        Proposal::Impossible { gpus, is_restricted } => {
            let gpus = counted(*gpus, "GPU");
            printer.text(&match plan.host_gpus {
                Some(_) => format!("No placement fits on the host's {gpus}: lower a share."),
                None => format!(
                    "No placement fits on the file's {gpus}: lower a share, \
                     or give --host-gpus N if the host has more."
                ),
            })?;
            if *is_restricted {
                let part = if plan.uses(Vendor::Nvidia) { "a MIG instance" } else { "a partition" };
                printer.text(&format!(
                    "sgpu did not try moves to {part}, a smaller card, an unresolved UUID, or a \
                     GPU whose use is unknown."
                ))?;
            }
            Ok(())
        }
        Proposal::Undecided => {
            printer.text("The search reached its limit without a placement. One may still exist.")
        }
    }
}
