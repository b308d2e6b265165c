//! A run's timelines, drawn with blocks.

use std::io::{self, Write};

use crate::model::Timeline;
use crate::render::{Printer, escape_control};

const BLOCKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

fn letter(steps: &[Option<f64>]) -> char {
    let known: Vec<f64> = steps.iter().flatten().copied().collect();
    match known.iter().sum::<f64>() / known.len() as f64 {
        _ if known.is_empty() => '?',
        0.0 => '_',
        mean => BLOCKS[((mean * 0.08).ceil() as usize).clamp(1, 8) - 1],
    }
}

pub fn print(printer: &mut Printer<impl Write>, timelines: &[Timeline]) -> io::Result<()> {
    let Some(first) = timelines.first().filter(|first| !first.window.is_empty()) else {
        return Ok(());
    };
    let labels: Vec<String> = timelines
        .iter()
        .map(|line| format!("{} {}", escape_control(&line.node), line.device.label()))
        .collect();
    let margin = labels.iter().map(|label| label.chars().count()).max().unwrap_or_default();
    let room =
        printer.width.unwrap_or(crate::render::table::NARROW).saturating_sub(margin + 2).max(20);
    let together = first.utilization.len().div_ceil(room).max(1);

    printer.section("Utilization over time (_ is 0%, ? is unmeasured):")?;
    for (label, line) in labels.iter().zip(timelines) {
        writeln!(
            printer.out,
            "{label:<margin$}  {}",
            line.utilization.chunks(together).map(letter).collect::<String>()
        )?;
    }
    let format =
        if first.window.len() > crate::model::Millis::DAY { "%b %d %H:%M" } else { "%H:%M:%S" };
    let [from, to] = [first.window.start, first.window.end]
        .map(|at| printer.zone.local(at).format(format).to_string());
    let rest = first.utilization.len().div_ceil(together).saturating_sub(from.len());
    writeln!(printer.out, "{:margin$}  {from}{to:>rest$}", "")
}
