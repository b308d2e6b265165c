//! Reads the table of nvidia-smi. Rows are recognized by their shape, since widths and columns
//! differ from driver to driver.

use super::{amount, celsius, mib, name};
use crate::gpu::GpuListing;
use crate::model::{GpuIndex, GpuStatus, LiveProcess, MigInstance, Vendor};

#[derive(Clone, Copy, PartialEq)]
enum TableSection {
    Cards,
    Instances,
    Processes,
}

/// What stands between a line's outer bars.
fn between_bars(line: &str) -> Option<&str> {
    Some(line.split_once('|')?.1.rsplit_once('|')?.0)
}

/// Takes the first word off a text.
fn take_word<'a>(rest: &mut &'a str) -> &'a str {
    let text = rest.trim_start();
    let (word, after) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    *rest = after;
    word
}

/// Gives the last table, as in a log of `nvidia-smi -l`, and warnings.
pub fn read(text: &str) -> GpuListing {
    let mut gpus: Vec<GpuStatus> = Vec::new();
    let mut section = TableSection::Cards;
    let mut tables = 0;
    let mut heading = "";
    // The list of processes counts only if its end is there.
    let mut processes: Option<Vec<&str>> = None;
    let mut lines = text.lines().filter(|line| !line.trim().is_empty()).peekable();
    while let Some(line) = lines.next() {
        let Some(row) = between_bars(line) else {
            if line.contains("+---")
                && let Some(rows) = processes.take_if(|rows| !rows.is_empty())
            {
                add_processes(&mut gpus, heading, &rows);
            }
            continue;
        };
        let title = row.trim().to_ascii_lowercase();
        if title.starts_with("nvidia-smi ") {
            gpus.clear();
            section = TableSection::Cards;
            processes = None;
            tables += 1;
        } else if title.starts_with("mig devices:") {
            section = TableSection::Instances;
        } else if title.starts_with("processes:") || title.starts_with("compute processes:") {
            section = TableSection::Processes;
            heading = "";
        } else if section == TableSection::Cards {
            let next = lines.peek().copied().and_then(between_bars);
            gpus.extend(card(row, next.unwrap_or_default()));
        } else if section == TableSection::Instances {
            add_instance(&mut gpus, row);
        } else if let Some(rows) = &mut processes {
            rows.push(row);
        } else if title.starts_with("===") {
            processes = Some(Vec::new());
        } else if title.contains("pid") {
            heading = row;
        }
    }
    let mut warnings = Vec::new();
    if tables > 1 {
        warnings.push(format!("the file holds {tables} tables, and this is the last"));
    }
    if processes.is_some() {
        warnings.push("the list of processes is cut short, and is left out".to_owned());
    }
    GpuListing { gpus, warnings }
}

/// A card's first line has its index, name, mode and bus id, and the second its readings.
fn card(first: &str, second: &str) -> Option<GpuStatus> {
    let [mut name_cell, bus, _] = first.split('|').collect::<Vec<&str>>()[..] else { return None };
    if !bus.contains(':') && !bus.contains("ERR!") {
        return None;
    }
    let index = GpuIndex(take_word(&mut name_cell).parse().ok()?);
    let model =
        name_cell.trim().rsplit_once(char::is_whitespace).map_or("", |(model, _mode)| model);
    let vendor = Some(Vendor::Nvidia);
    let mut gpu = GpuStatus { index, vendor, name: name(model), ..GpuStatus::default() };

    if let [power_cell, memory, mut activity] = second.split('|').collect::<Vec<&str>>()[..] {
        // The slash of "N/A" must not be taken for the one before the power limit.
        let power_cell = power_cell.replace("N/A", "?");
        let (draw, cap) = power_cell.split_once('/').unwrap_or_default();
        gpu.fan_percent = draw.split_whitespace().find_map(|word| amount(word, "%"));
        gpu.temperature = draw.split_whitespace().find_map(celsius);
        gpu.power_watts = draw.split_whitespace().find_map(|word| amount(word, "W"));
        gpu.power_limit_watts = amount(cap, "W");
        gpu.utilization_percent = amount(take_word(&mut activity), "%");
        set_memory(&mut gpu, memory);
    }
    Some(gpu)
}

fn set_memory(gpu: &mut GpuStatus, cell: &str) {
    let cell = cell.replace("N/A", "?");
    let (used, total) = cell.split_once('/').unwrap_or_default();
    // The oldest drivers put a percentage first.
    gpu.memory_used = used.split_whitespace().find_map(mib);
    gpu.memory_total = mib(total);
}

/// Takes the two ids of a MIG instance off a text, even if they are not numbers.
fn take_instance(rest: &mut &str) -> Option<MigInstance> {
    let gpu = take_word(rest).parse().ok();
    let compute = take_word(rest).parse().ok();
    Some(MigInstance { gpu: gpu?, compute: compute? })
}

/// Gives None for a row that is not an instance's first line.
fn add_instance(gpus: &mut [GpuStatus], row: &str) -> Option<()> {
    let (mut ids, rest) = row.split_once('|')?;
    let index = GpuIndex(take_word(&mut ids).parse().ok()?);
    let instance = Some(take_instance(&mut ids)?);
    let card = gpus.iter_mut().find(|card| card.index == index)?;

    let device = GpuStatus { index, instance, vendor: card.vendor, ..GpuStatus::default() };
    set_memory(card.instances.push_mut(device), rest.split('|').next()?);
    Some(())
}

fn add_processes(gpus: &mut [GpuStatus], heading: &str, rows: &[&str]) {
    let has_column = |title: &str| heading.split_whitespace().any(|word| word == title);
    for gpu in gpus.iter_mut() {
        gpu.processes = Some(Vec::new());
    }
    for mut row in rows.iter().copied() {
        let index = take_word(&mut row).parse().ok();
        let Some(gpu) = gpus.iter_mut().find(|gpu| Some(gpu.index) == index) else { continue };
        if row.trim() == "Not Supported" {
            gpu.processes = None;
            continue;
        }
        let instance = if has_column("GI") { take_instance(&mut row) } else { None };
        let Ok(pid) = take_word(&mut row).parse() else { continue };
        let kind = if has_column("Type") { take_word(&mut row) } else { "C" };
        let (program, memory) = row.trim().rsplit_once(char::is_whitespace).unwrap_or(("", row));
        gpu.processes.get_or_insert_default().push(LiveProcess {
            pid,
            kind: name(kind),
            name: name(program),
            memory: mib(memory),
            instance,
            ..LiveProcess::default()
        });
    }
}
