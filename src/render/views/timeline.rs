//! A run's timelines, drawn with blocks.

use std::io::{self, Write};

use crate::model::{Millis, Timeline};
use crate::render::table::DEFAULT_WIDTH;
use crate::render::{Printer, escape_control};

const BLOCKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Draws the mean utilization of some steps as one character.
fn block(steps: &[Option<f64>]) -> char {
    let known: Vec<f64> = steps.iter().flatten().copied().collect();
    if known.is_empty() {
        return '?';
    }
    let mean_percent = known.iter().sum::<f64>() / known.len() as f64;
    if mean_percent == 0.0 {
        return '_';
    }
    let eighths = (mean_percent * 0.08).ceil() as usize;
    BLOCKS[eighths.clamp(1, 8) - 1]
}

pub fn print(printer: &mut Printer<impl Write>, timelines: &[Timeline]) -> io::Result<()> {
    let Some(first) = timelines.first().filter(|first| !first.window.is_empty()) else {
        return Ok(());
    };
    let labels: Vec<String> = timelines
        .iter()
        .map(|timeline| format!("{} {}", escape_control(&timeline.node), timeline.device.label()))
        .collect();
    let margin = labels.iter().map(|label| label.chars().count()).max().unwrap_or(0);
    let max_blocks = printer.width.unwrap_or(DEFAULT_WIDTH).saturating_sub(margin + 2).max(20);
    let steps_per_block = first.utilization.len().div_ceil(max_blocks).max(1);

    printer.section("Utilization over time (_ is 0%, ? is unmeasured):")?;
    for (label, timeline) in labels.iter().zip(timelines) {
        let blocks: String = timeline.utilization.chunks(steps_per_block).map(block).collect();
        writeln!(printer.out, "{label:<margin$}  {blocks}")?;
    }
    let format = if first.window.len() > Millis::DAY { "%b %d %H:%M" } else { "%H:%M:%S" };
    let [from, to] = [first.window.start, first.window.end]
        .map(|at| printer.zone.local(at).format(format).to_string());
    let rest = first.utilization.len().div_ceil(steps_per_block).saturating_sub(from.len());
    writeln!(printer.out, "{:margin$}  {from}{to:>rest$}", "")
}
