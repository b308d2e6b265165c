//! The trend of groups by time, drawn with characters and in SVG.
//!
//! The charts show how many GPUs were held on average, and not GPU-hours. So a short month, or a
//! week that has only begun, does not look like a fall.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::label_text;
use crate::accounting::grouping::CostedGroup;
use crate::model::breakdown::{Breakdown, Grouping, Labels};
use crate::model::report::ChartUsage;
use crate::model::{Millis, Span, Zone};
use crate::render::report::charts::{self, Layer, Picture};
use crate::render::table::{DEFAULT_WIDTH, cut};
use crate::render::{Printer, escape_control};

const CHART_ROWS: usize = 8;
/// The characters of busy, idle and unmeasured time.
const SHADES: [char; 3] = ['█', '▒', '·'];
const BLOCKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const MAX_BAR_WIDTH: usize = 8;
const MAX_NAME_WIDTH: usize = 24;
/// The CSS classes of the largest groups. Any other groups are drawn together.
const COLOURS: [&str; 7] = ["c0", "c1", "c2", "c3", "c4", "c5", "c6"];

pub struct Trend {
    /// Each day, week or month with its name, cut to the time that has records.
    periods: Vec<(Span, String)>,
    /// The usage of all groups in each period.
    totals: Vec<ChartUsage>,
    /// The name of each large group, with its GPU time in each period. The last may be the sum of
    /// the others. There are none if the grouping is by time alone.
    series: Vec<(String, Vec<Millis>)>,
}

impl Trend {
    /// Returns None unless the groups are by time, and there are at least two periods.
    pub fn new(
        grouping: &Grouping,
        groups: &[CostedGroup],
        breakdown: &Breakdown,
        zone: Zone,
    ) -> Option<Self> {
        let unit = grouping.calendar_unit()?;
        let window = breakdown.window;
        let recorded = Span::new(window.start.max(breakdown.first_record?), window.end);
        let spans = recorded.cut_at(unit.boundaries(recorded, zone));
        if spans.len() < 2 || groups.is_empty() {
            return None;
        }

        let mut totals = vec![ChartUsage::default(); spans.len()];
        let mut by_labels: BTreeMap<&Labels, Vec<Millis>> = BTreeMap::new();
        for group in groups {
            let position = spans.partition_point(|span| span.end < group.period.end);
            totals[position] += group.sums.usage.into();
            let times = by_labels.entry(&group.labels).or_insert(vec![Millis::ZERO; spans.len()]);
            times[position] += group.sums.usage.allocated;
        }

        let dimensions = grouping.dimensions();
        let name = |labels: &Labels| {
            let texts = dimensions.iter().map(|dimension| label_text(labels.get(*dimension)));
            let texts: Vec<String> = texts.map(|text| text.unwrap_or("-".to_owned())).collect();
            escape_control(&texts.join(" "))
        };
        let mut series: Vec<(String, Vec<Millis>)> = Vec::new();
        if !dimensions.is_empty() {
            series.extend(by_labels.into_iter().map(|(labels, times)| (name(labels), times)));
        }
        series.sort_by_cached_key(|(_, times)| Reverse(sum(times)));
        if series.len() > COLOURS.len() {
            let others = series.split_off(COLOURS.len());
            let in_period = |at: usize| Millis(others.iter().map(|(_, times)| times[at].0).sum());
            let times = (0..spans.len()).map(in_period).collect();
            series.push((format!("({} more)", others.len()), times));
        }
        let periods = spans.into_iter().map(|span| (span, unit.name(span.start, zone))).collect();
        Some(Self { periods, totals, series })
    }

    /// The busy, idle and unmeasured time of each period.
    fn parts(&self) -> [Vec<Millis>; 3] {
        let part = |time: fn(&ChartUsage) -> Millis| self.totals.iter().map(time).collect();
        [
            part(|usage| usage.busy),
            part(|usage| usage.measured - usage.busy),
            part(|usage| usage.allocated - usage.measured),
        ]
    }

    pub fn pictures(&self) -> Vec<Picture> {
        let mut pictures = Vec::new();
        if !self.series.is_empty() {
            let classes = COLOURS.into_iter().chain(["unmeasured"]);
            let layers: Vec<Layer> = (classes.zip(&self.series))
                .map(|(class, (name, times))| Layer { class, name, times })
                .collect();
            let title = "GPUs held on average, by group";
            pictures.extend(charts::stacked_bars(title, &self.periods, &layers));
        }
        let parts = self.parts();
        let layers: Vec<Layer> = (["busy", "idle", "unmeasured"].into_iter().zip(&parts))
            .map(|(name, times)| Layer { class: name, name, times })
            .collect();
        pictures.extend(charts::stacked_bars("GPUs held on average", &self.periods, &layers));
        pictures
    }

    pub fn print(&self, printer: &mut Printer<impl Write>) -> io::Result<()> {
        let names = self.series.iter().map(|(name, _)| name.width().min(MAX_NAME_WIDTH));
        let margin = names.max().unwrap_or(0).max(6);
        // The right margin has room for a group's highest value.
        let room = printer.width.unwrap_or(DEFAULT_WIDTH).saturating_sub(margin + 9).max(20);
        let bars = Bars::new(&self.periods, room);

        printer.section(&format!(
            "GPUs held on average ({} busy, {} idle, {} unmeasured):",
            SHADES[0], SHADES[1], SHADES[2]
        ))?;
        let parts = self.parts().map(|times| bars.mean_gpus(&times));
        let height = |bar: usize| parts.iter().map(|part| part[bar]).sum::<f64>();
        let top = (0..bars.count()).map(height).fold(0.0, f64::max);
        for row in (0..CHART_ROWS).rev() {
            let level = top * (row as f64 + 0.5) / CHART_ROWS as f64;
            let shade = |bar: usize| match shade_at(level, parts.each_ref().map(|part| part[bar])) {
                None if row == 0 && height(bar) > 0.0 => '_',
                shade => shade.unwrap_or(' '),
            };
            let label = match row + 1 {
                CHART_ROWS => gpu_count(top),
                rows if 2 * rows == CHART_ROWS => gpu_count(top / 2.0),
                _ => String::new(),
            };
            writeln!(printer.out, "{label:>margin$} │{}", bars.draw(shade).trim_end())?;
        }
        writeln!(printer.out, "{:>margin$} └{}", 0, "─".repeat(bars.count() * bars.width))?;
        writeln!(printer.out, "{:margin$}  {}", "", bars.axis())?;

        if !self.series.is_empty() {
            printer.section("Each group, up to its highest value at the right:")?;
        }
        for (name, times) in &self.series {
            let gpus = bars.mean_gpus(times);
            let top = gpus.iter().copied().fold(0.0, f64::max);
            let block = |bar: usize| match (gpus[bar] / top * 8.0).ceil() as usize {
                0 => ' ',
                eighths => BLOCKS[eighths.min(8) - 1],
            };
            let padding = " ".repeat(margin.saturating_sub(name.width()));
            let name = cut(name, margin);
            writeln!(printer.out, "{name}{padding}  {} {}", bars.draw(block), gpu_count(top))?;
        }
        Ok(())
    }
}

fn sum(times: &[Millis]) -> Millis {
    Millis(times.iter().map(|time| time.0).sum())
}

/// Returns the shade that a stack of busy, idle and unmeasured GPUs has at some height.
fn shade_at(level: f64, parts: [f64; 3]) -> Option<char> {
    let mut top = 0.0;
    let reaches_level = |(part, _): &(f64, char)| {
        top += part;
        top > level
    };
    parts.into_iter().zip(SHADES).find(reaches_level).map(|(_, shade)| shade)
}

fn gpu_count(gpus: f64) -> String {
    match gpus {
        ..0.01 => "<0.01".to_owned(),
        ..1.0 => format!("{gpus:.2}"),
        ..10.0 => format!("{gpus:.1}"),
        _ => format!("{gpus:.0}"),
    }
}

/// How periods are laid out across a terminal. If there are too many, a bar stands for several.
struct Bars<'a> {
    periods: &'a [(Span, String)],
    periods_per_bar: usize,
    width: usize,
}

impl<'a> Bars<'a> {
    fn new(periods: &'a [(Span, String)], room: usize) -> Self {
        let width = (room / periods.len()).clamp(1, MAX_BAR_WIDTH);
        Self { periods, periods_per_bar: periods.len().div_ceil(room), width }
    }

    fn count(&self) -> usize {
        self.periods.len().div_ceil(self.periods_per_bar)
    }

    /// Takes the GPU time of each period, and returns the mean number of GPUs of each bar.
    fn mean_gpus(&self, times: &[Millis]) -> Vec<f64> {
        let mean = |(times, periods): (&[Millis], &[(Span, String)])| {
            let seconds: f64 = periods.iter().map(|(span, _)| span.len().as_seconds()).sum();
            sum(times).as_seconds() / seconds
        };
        let periods = self.periods.chunks(self.periods_per_bar);
        times.chunks(self.periods_per_bar).zip(periods).map(mean).collect()
    }

    /// Draws one line, with a gap between bars that are wide enough for one.
    fn draw(&self, character: impl Fn(usize) -> char) -> String {
        let gap = usize::from(self.width > 2);
        let bar =
            |bar: usize| character(bar).to_string().repeat(self.width - gap) + &" ".repeat(gap);
        (0..self.count()).map(bar).collect()
    }

    /// Names as many bars as fit, each from its left edge on.
    fn axis(&self) -> String {
        let mut axis = String::new();
        for (bar, (_, name)) in self.periods.iter().step_by(self.periods_per_bar).enumerate() {
            let position = bar * self.width;
            let has_room = position + name.len() <= self.count() * self.width + MAX_BAR_WIDTH / 2;
            if bar == 0 || (position > axis.len() && has_room) {
                axis = format!("{axis:position$}{name}");
            }
        }
        axis
    }
}
