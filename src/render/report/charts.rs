//! The shapes of the charts, in SVG's coordinates. The template gives them their looks.

use std::fmt::Write;

use chrono::Timelike;

use crate::model::report::{Chart, Load};
use crate::model::{Millis, Span, Timeline, UnixMs, Zone};

const LEFT: f64 = 70.0;
const WIDTH: f64 = 900.0;
/// Of a panel, of which a page has two side by side.
const HALF: f64 = 450.0;
const HEIGHT: f64 = 180.0;
const TOP: f64 = 10.0;
/// The map's classes: unmeasured, then utilization from 0 up.
const SHADES: [&str; 6] = ["unmeasured", "u0", "u1", "u2", "u3", "u4"];

const SHADE_WORDS: [&str; 6] =
    ["unmeasured", "under 5%", "5-25%", "25-50%", "50-75%", "75% or more"];
const STROKES: [&str; 8] =
    ["line c0", "line c1", "line c2", "line c3", "line c4", "line c5", "line c6", "line c7"];

pub struct Picture {
    pub title: String,
    /// Each class with its meaning.
    pub key: Vec<(&'static str, String)>,
    pub has_grid: bool,
    pub width: f64,
    pub height: f64,
    /// Each class with its outline.
    pub areas: Vec<(&'static str, String)>,
    /// Each with its place along the axis.
    pub times: Vec<(f64, String)>,
    pub levels: Vec<(f64, String)>,
}

/// A window, and the picture's width.
struct Axis(Span, f64);

impl Axis {
    fn of(chart: &Chart) -> Option<Self> {
        Some(Self(Span::new(chart.steps.first()?.0.start, chart.steps.last()?.0.end), WIDTH))
            .filter(|axis| !axis.0.is_empty())
    }

    fn x(&self, at: UnixMs) -> f64 {
        (10.0
            * (LEFT
                + (self.1 - LEFT - 10.0) * (at - self.0.start).as_seconds()
                    / self.0.len().as_seconds()))
        .round()
            / 10.0
    }

    fn add_box(&self, outline: &mut String, span: Span, top: f64, height: f64) {
        let _ = write!(
            outline,
            "M{} {top:.1}H{}v{height:.1}H{}z",
            self.x(span.start),
            self.x(span.end),
            self.x(span.start)
        );
    }

    /// As many as fit: midnights, or round hours, quarter-hours or minutes.
    fn times(&self, zone: Zone) -> Vec<(f64, String)> {
        let by_day = self.0.len() > Millis(2 * Millis::DAY.0);
        let is_round = |at: &UnixMs| {
            (zone.local(*at).minute() == 0 || self.0.len() <= Millis(2 * Millis::HOUR.0))
                && (!by_day || zone.local(*at).hour() == 0)
        };
        let all: Vec<UnixMs> = self
            .0
            .ticks(if self.0.len() < Millis::HOUR { Millis::seconds(60) } else { Millis::QUARTER })
            .filter(is_round)
            .filter(|at| self.x(*at) < self.1 - 50.0)
            .collect();
        let label = |at: &UnixMs| {
            (
                self.x(*at),
                zone.local(*at).format(if by_day { "%a %-d %b" } else { "%H:%M" }).to_string(),
            )
        };
        all.iter().step_by(all.len().div_ceil(self.1 as usize / 90).max(1)).map(label).collect()
    }
}

/// The mean number of GPUs that were busy, idle and unmeasured in each step, stacked.
pub fn use_over_time(chart: &Chart, zone: Zone) -> Option<Picture> {
    let axis = Axis::of(chart)?;
    let gpus = |time: Millis, span: Span| time.as_seconds() / span.len().as_seconds().max(0.001);
    let most =
        chart.steps.iter().map(|(span, load)| gpus(load.allocated, *span)).fold(0.0, f64::max);
    let scale = Scale::up_to(Some(most).filter(|most| *most > 0.0)?, HEIGHT)?;
    let y = |count: f64| scale.y(count);

    let mut areas = ["busy", "idle", "unmeasured"].map(|class| (class, String::new()));
    for (span, load) in &chart.steps {
        let edges = [Millis::ZERO, load.busy, load.measured, load.allocated]
            .map(|time| y(gpus(time, *span)));
        for ((_, outline), pair) in
            areas.iter_mut().zip(edges.windows(2)).filter(|(_, pair)| pair[0] > pair[1])
        {
            axis.add_box(outline, *span, pair[1], pair[0] - pair[1]);
        }
    }
    Some(Picture {
        title: "GPUs held by jobs".to_owned(),
        key: areas.iter().map(|(class, _)| (*class, (*class).to_owned())).collect(),
        has_grid: true,
        width: WIDTH,
        height: TOP + HEIGHT,
        areas: areas.into(),
        times: axis.times(zone),
        levels: scale.levels(""),
    })
}

/// A vertical axis from 0, in round steps.
struct Scale {
    unit: f64,
    ticks: f64,
    height: f64,
}

impl Scale {
    fn up_to(most: f64, height: f64) -> Option<Self> {
        let mut units =
            (0..8).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)));
        let unit = units.find(|unit| 4.0 * unit >= most)?;
        Some(Self { unit, ticks: (most / unit).ceil().max(1.0), height })
    }

    fn y(&self, value: f64) -> f64 {
        TOP + self.height * (1.0 - value / (self.unit * self.ticks))
    }

    fn levels(&self, suffix: &str) -> Vec<(f64, String)> {
        let values = (0..=self.ticks as u32).map(|tick| f64::from(tick) * self.unit);
        values.map(|value| (self.y(value).round(), format!("{value}{suffix}"))).collect()
    }
}

fn label(line: &Timeline) -> String {
    format!("{} {}", line.node, line.device.label())
}

pub fn strokes(lines: &[Timeline]) -> Vec<(&'static str, String)> {
    STROKES.into_iter().cycle().zip(lines.iter().map(label)).collect()
}

/// A line for each device, broken where it was not measured. None if none ever was.
pub fn panel(
    title: &str,
    suffix: &str,
    lines: &[Timeline],
    value: impl Fn(&Timeline, usize) -> Option<f64>,
    zone: Zone,
) -> Option<Picture> {
    let axis =
        Axis(lines.first().map(|line| line.window).filter(|window| !window.is_empty())?, HALF);
    let points = |line: &Timeline| {
        line.points()
            .into_iter()
            .enumerate()
            .map(|(step, (at, _))| Some((at, value(line, step)?)))
            .collect()
    };
    let all: Vec<Vec<Option<(UnixMs, f64)>>> = lines.iter().map(points).collect();
    let most = all.iter().flatten().flatten().map(|point| point.1).max_by(f64::total_cmp)?;
    let scale = Scale::up_to(if suffix == "%" { 100.0 } else { most }, HEIGHT * 0.7)?;
    let outline = |points: &Vec<Option<(UnixMs, f64)>>| {
        let mut outline = String::new();
        for unbroken in points.split(Option::is_none) {
            // A point alone is drawn as a line of no length.
            for ((at, value), nth) in unbroken.iter().flatten().zip(0..) {
                let _ = write!(
                    outline,
                    "{}{} {:.0}{}",
                    if nth == 0 { 'M' } else { 'L' },
                    axis.x(*at),
                    scale.y(*value),
                    if nth == 0 { "h0" } else { "" }
                );
            }
        }
        outline
    };
    Some(Picture {
        title: title.to_owned(),
        key: Vec::new(),
        has_grid: true,
        width: HALF,
        height: TOP + scale.height,
        areas: STROKES.into_iter().cycle().zip(all.iter().map(outline)).collect(),
        times: axis.times(zone),
        levels: scale.levels(suffix),
    })
}

/// The map of one run's devices.
pub fn map_of(lines: &[Timeline], zone: Zone) -> Option<Picture> {
    let (window, count) = lines.first().map(|line| (line.window, line.utilization.len() as i64))?;
    let edge = |step: i64| window.start + Millis(window.len().0 * step / count);
    let load = |percent: &Option<f64>| Load {
        allocated: window.len(),
        measured: Millis(percent.map_or(0, |_| 1000)),
        busy: Millis((percent.unwrap_or_default() * 10.0) as i64),
    };
    let chart = Chart {
        steps: (0..count)
            .map(|step| (Span::new(edge(step), edge(step + 1)), Load::default()))
            .collect(),
        map: lines
            .iter()
            .map(|line| (label(line), line.utilization.iter().map(load).collect()))
            .collect(),
    };
    map(&chart, zone)
}

/// None where no job held it for a tenth of the step.
fn shade(load: &Load, step: Span) -> Option<usize> {
    (load.allocated.0 * 10 >= step.len().0).then_some(())?;
    let percent = (100 * load.busy.0).checked_div(load.measured.0);
    Some(
        percent.map_or(0, |percent| 1 + [5, 25, 50, 75].partition_point(|least| *least <= percent)),
    )
}

pub fn map(chart: &Chart, zone: Zone) -> Option<Picture> {
    let (axis, count) = (Axis::of(chart)?, Some(chart.map.len()).filter(|count| *count > 0)?);
    let row = (900.0 / count as f64).floor().clamp(1.0, 13.0);
    let mut picture = Picture {
        title: "Utilization while held".to_owned(),
        key: SHADES.into_iter().zip(SHADE_WORDS.map(str::to_owned)).collect(),
        has_grid: false,
        width: WIDTH,
        height: TOP + row * count as f64,
        areas: SHADES.map(|class| (class, String::new())).into(),
        times: axis.times(zone),
        levels: Vec::new(),
    };
    for (nth, (label, loads)) in chart.map.iter().enumerate() {
        let top = TOP + row * nth as f64;
        let cells: Vec<(Span, Option<usize>)> = chart
            .steps
            .iter()
            .zip(loads)
            .map(|((span, _), load)| (*span, shade(load, *span)))
            .collect();
        for run in cells.chunk_by(|a, b| a.1 == b.1) {
            if let Some(shade) = run[0].1 {
                axis.add_box(
                    &mut picture.areas[shade].1,
                    Span::new(run[0].0.start, run[run.len() - 1].0.end),
                    top,
                    if row > 3.0 { row - 1.0 } else { row },
                );
            }
        }
        picture.levels.extend(
            nth.is_multiple_of((12.0 / row).ceil() as usize)
                .then(|| (top + row / 2.0, label.clone())),
        );
    }
    Some(picture)
}
