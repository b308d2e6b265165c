//! Rows are known by their shape, since widths and columns differ from driver to driver.

use super::{amount, celsius, mib, name};
use crate::model::{GpuIndex, GpuStatus, LiveProcess, MigInstance};

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Cards,
    Instances,
    Processes,
}

/// What stands between a line's outer bars.
fn inside(line: &str) -> Option<&str> {
    Some(line.split_once('|')?.1.rsplit_once('|')?.0)
}

/// Takes the first word off a text.
fn word<'a>(rest: &mut &'a str) -> &'a str {
    let text = rest.trim_start();
    let (word, after) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    *rest = after;
    word
}

/// Gives the last table, as in a log of `nvidia-smi -l`, and warnings.
pub fn read(text: &str) -> (Vec<GpuStatus>, Vec<String>) {
    let (mut gpus, mut warnings): (Vec<GpuStatus>, Vec<String>) = Default::default();
    let (mut part, mut tables, mut heading) = (Part::Cards, 0, "");
    // The list of processes counts only if its end is there.
    let mut processes: Option<Vec<&str>> = None;
    let mut lines = text.lines().filter(|line| !line.trim().is_empty()).peekable();
    while let Some(line) = lines.next() {
        let Some(row) = inside(line) else {
            if line.contains("+---")
                && let Some(rows) = processes.take_if(|rows| !rows.is_empty())
            {
                add_processes(&mut gpus, heading, &rows);
            }
            continue;
        };
        let title = row.trim().to_ascii_lowercase();
        if title.starts_with("nvidia-smi ") {
            (gpus, part, processes, tables) = (Vec::new(), Part::Cards, None, tables + 1);
        } else if title.starts_with("mig devices:") {
            part = Part::Instances;
        } else if title.starts_with("processes:") || title.starts_with("compute processes:") {
            (part, heading) = (Part::Processes, "");
        } else if part == Part::Cards {
            let next = lines.peek().copied().and_then(inside);
            gpus.extend(card(row, next.unwrap_or_default()));
        } else if part == Part::Instances {
            add_instance(&mut gpus, row);
        } else if let Some(rows) = &mut processes {
            rows.push(row);
        } else if title.starts_with("===") {
            processes = Some(Vec::new());
        } else if title.contains("pid") {
            heading = row;
        }
    }
    warnings.extend(
        (tables > 1).then(|| format!("the file holds {tables} tables, and this is the last")),
    );
    warnings.extend(
        processes.map(|_| "the list of processes is cut short, and is left out".to_owned()),
    );
    (gpus, warnings)
}

/// A card's first line has its index, name, mode and bus id, and the second its readings.
fn card(first: &str, second: &str) -> Option<GpuStatus> {
    let [mut naming, bus, _] = first.split('|').collect::<Vec<&str>>()[..] else { return None };
    let index = GpuIndex(
        word(&mut naming).parse().ok().filter(|_| bus.contains(':') || bus.contains("ERR!"))?,
    );
    let model = naming.trim().rsplit_once(char::is_whitespace).map_or("", |(model, _mode)| model);
    let mut gpu = GpuStatus { index, name: name(model), ..GpuStatus::default() };

    if let [physical, memory, mut activity] = second.split('|').collect::<Vec<&str>>()[..] {
        let (draw, cap) = physical
            .replace("N/A", "?")
            .split_once('/')
            .map(|(a, b)| (a.to_owned(), b.to_owned()))
            .unwrap_or_default();
        gpu.fan_percent = draw.split_whitespace().find_map(|word| amount(word, "%"));
        gpu.temperature = draw.split_whitespace().find_map(celsius);
        gpu.power_watts = draw.split_whitespace().find_map(|word| amount(word, "W"));
        gpu.power_limit_watts = amount(&cap, "W");
        gpu.utilization_percent = amount(word(&mut activity), "%");
        set_memory(&mut gpu, memory);
    }
    Some(gpu)
}

fn set_memory(gpu: &mut GpuStatus, cell: &str) {
    let cell = cell.replace("N/A", "?");
    let (used, total) = cell.split_once('/').unwrap_or_default();
    // The oldest drivers put a percentage first.
    (gpu.memory_used, gpu.memory_total) = (used.split_whitespace().find_map(mib), mib(total));
}

fn add_instance(gpus: &mut [GpuStatus], row: &str) -> Option<()> {
    let (mut ids, rest) = row.split_once('|')?;
    let [index, gpu, compute] = [(); 3].map(|()| word(&mut ids).parse::<u32>().ok());
    let card = gpus.iter_mut().find(|card| Some(card.index.0) == index)?;
    let instance = Some(MigInstance { gpu: gpu?, compute: compute? });
    set_memory(
        card.instances.push_mut(GpuStatus { index: card.index, instance, ..GpuStatus::default() }),
        rest.split('|').next()?,
    );
    Some(())
}

fn add_processes(gpus: &mut [GpuStatus], heading: &str, rows: &[&str]) {
    let has = |title: &str| heading.split_whitespace().any(|word| word == title);
    gpus.iter_mut().for_each(|gpu| gpu.processes = Some(Vec::new()));
    for mut row in rows.iter().copied() {
        let index = word(&mut row).parse().ok();
        let Some(gpu) = gpus.iter_mut().find(|gpu| Some(gpu.index) == index) else { continue };
        if row.trim() == "Not Supported" {
            gpu.processes = None;
            continue;
        }
        let [place, compute] =
            [(); 2].map(|()| has("GI").then(|| word(&mut row).parse().ok()).flatten());
        let Ok(pid) = word(&mut row).parse() else { continue };
        let kind = if has("Type") { word(&mut row) } else { "C" };
        let (program, memory) = row.trim().rsplit_once(char::is_whitespace).unwrap_or(("", row));
        gpu.processes.get_or_insert_default().push(LiveProcess {
            pid,
            kind: name(kind),
            name: name(program),
            memory: mib(memory),
            instance: place.zip(compute).map(|(gpu, compute)| MigInstance { gpu, compute }),
            ..LiveProcess::default()
        });
    }
}
