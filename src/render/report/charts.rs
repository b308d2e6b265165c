//! The shapes of the charts, in SVG's coordinates. The template gives them their looks.

use std::fmt::Write;

use chrono::Timelike;

use crate::model::report::{Chart, ChartUsage};
use crate::model::{Millis, Span, Timeline, UnixMs, Zone};

const LEFT_MARGIN: f64 = 70.0;
const RIGHT_MARGIN: f64 = 10.0;
const TOP_MARGIN: f64 = 10.0;
const FULL_WIDTH: f64 = 900.0;
/// A page has two panels side by side.
const PANEL_WIDTH: f64 = 450.0;
const HEIGHT: f64 = 180.0;
/// The CSS classes of a heat map with their meanings: unmeasured, then utilization from 0 up.
const SHADES: [(&str, &str); 6] = [
    ("unmeasured", "unmeasured"),
    ("u0", "under 5%"),
    ("u1", "5-25%"),
    ("u2", "25-50%"),
    ("u3", "50-75%"),
    ("u4", "75% or more"),
];
const STROKES: [&str; 8] =
    ["line c0", "line c1", "line c2", "line c3", "line c4", "line c5", "line c6", "line c7"];

pub struct Picture {
    pub title: String,
    /// The legend: each CSS class with its meaning.
    pub key: Vec<(&'static str, String)>,
    pub has_grid: bool,
    pub width: f64,
    pub height: f64,
    /// Each CSS class with its SVG path.
    pub areas: Vec<(&'static str, String)>,
    /// Each label comes after its position on the axis.
    pub x_labels: Vec<(f64, String)>,
    pub y_labels: Vec<(f64, String)>,
}

struct TimeAxis {
    window: Span,
    picture_width: f64,
}

impl TimeAxis {
    fn new(window: Span, picture_width: f64) -> Option<Self> {
        (!window.is_empty()).then_some(Self { window, picture_width })
    }

    fn of(chart: &Chart) -> Option<Self> {
        let (first, _) = chart.steps.first()?;
        let (last, _) = chart.steps.last()?;
        Self::new(Span::new(first.start, last.end), FULL_WIDTH)
    }

    /// The position is rounded to one decimal, which keeps the page small.
    fn x(&self, at: UnixMs) -> f64 {
        let plot_width = self.picture_width - LEFT_MARGIN - RIGHT_MARGIN;
        let seconds = (at - self.window.start).as_seconds();
        let x = LEFT_MARGIN + plot_width * seconds / self.window.len().as_seconds();
        (10.0 * x).round() / 10.0
    }

    fn add_box(&self, outline: &mut String, span: Span, top: f64, height: f64) {
        let left = self.x(span.start);
        let right = self.x(span.end);
        let _ = write!(outline, "M{left} {top:.1}H{right}v{height:.1}H{left}z");
    }

    /// Labels as many midnights, whole hours, quarter-hours or minutes as fit.
    fn labels(&self, zone: Zone) -> Vec<(f64, String)> {
        let length = self.window.len();
        let only_midnights = length > Millis(2 * Millis::DAY.0);
        let only_whole_hours = length > Millis(2 * Millis::HOUR.0);
        let is_round = |at: &UnixMs| {
            let time = zone.local(*at);
            (!only_whole_hours || time.minute() == 0) && (!only_midnights || time.hour() == 0)
        };
        let has_room = |at: &UnixMs| self.x(*at) < self.picture_width - 50.0;
        let step = if length < Millis::HOUR { Millis::seconds(60) } else { Millis::QUARTER };
        let ticks: Vec<UnixMs> =
            self.window.ticks(step).filter(is_round).filter(has_room).collect();

        let format = if only_midnights { "%a %-d %b" } else { "%H:%M" };
        let label = |at: &UnixMs| (self.x(*at), zone.local(*at).format(format).to_string());
        let max_labels = self.picture_width as usize / 90;
        ticks.iter().step_by(ticks.len().div_ceil(max_labels).max(1)).map(label).collect()
    }
}

/// The mean number of GPUs that were busy, idle and unmeasured in each step, stacked.
pub fn use_over_time(chart: &Chart, zone: Zone) -> Option<Picture> {
    let axis = TimeAxis::of(chart)?;
    let gpus = |time: Millis, span: Span| time.as_seconds() / span.len().as_seconds().max(0.001);
    let max_gpus =
        chart.steps.iter().map(|(span, load)| gpus(load.allocated, *span)).fold(0.0, f64::max);
    if max_gpus <= 0.0 {
        return None;
    }
    let scale = Scale::up_to(max_gpus, HEIGHT)?;

    let mut areas = ["busy", "idle", "unmeasured"].map(|class| (class, String::new()));
    for (span, load) in &chart.steps {
        let mut bottom = scale.y(0.0);
        let stacked_times = [load.busy, load.measured, load.allocated];
        for ((_, outline), time) in areas.iter_mut().zip(stacked_times) {
            // In SVG, y grows downwards.
            let top = scale.y(gpus(time, *span));
            if bottom > top {
                axis.add_box(outline, *span, top, bottom - top);
            }
            bottom = top;
        }
    }
    Some(Picture {
        title: "GPUs held by jobs".to_owned(),
        key: areas.iter().map(|(class, _)| (*class, (*class).to_owned())).collect(),
        has_grid: true,
        width: FULL_WIDTH,
        height: TOP_MARGIN + HEIGHT,
        areas: areas.into(),
        x_labels: axis.labels(zone),
        y_labels: scale.labels(""),
    })
}

/// One part of each bar of [`stacked_bars`].
pub struct Layer<'a> {
    pub class: &'static str,
    pub name: &'a str,
    /// The GPU time in each period.
    pub times: &'a [Millis],
}

/// Draws a bar for each named period, whose height is the mean number of GPUs.
pub fn stacked_bars(title: &str, periods: &[(Span, String)], layers: &[Layer]) -> Option<Picture> {
    let ((first, _), (last, _)) = periods.first().zip(periods.last())?;
    let axis = TimeAxis::new(Span::new(first.start, last.end), FULL_WIDTH)?;
    let gpus =
        |layer: &Layer, at: usize| layer.times[at].as_seconds() / periods[at].0.len().as_seconds();
    let heights = (0..periods.len()).map(|at| layers.iter().map(|layer| gpus(layer, at)).sum());
    let scale = Scale::up_to(heights.fold(0.0, f64::max), HEIGHT)?;

    let mut areas: Vec<_> = layers.iter().map(|layer| (layer.class, String::new())).collect();
    let mut x_labels: Vec<(f64, String)> = Vec::new();
    for (at, (span, name)) in periods.iter().enumerate() {
        let gap = if periods.len() <= 100 { Millis(span.len().0 / 10) } else { Millis::ZERO };
        let mut below = 0.0;
        for (layer, (_, outline)) in layers.iter().zip(&mut areas) {
            let [bottom, top] = [below, below + gpus(layer, at)].map(|gpus| scale.y(gpus));
            if bottom > top {
                axis.add_box(outline, Span::new(span.start, span.end - gap), top, bottom - top);
            }
            below += gpus(layer, at);
        }
        let x = axis.x(span.start);
        let label_width = 7.5 * name.len() as f64;
        let is_free = x_labels.last().is_none_or(|(last, _)| x >= last + label_width);
        if is_free && x + label_width <= FULL_WIDTH {
            x_labels.push((x, name.clone()));
        }
    }
    Some(Picture {
        title: title.to_owned(),
        key: layers.iter().map(|layer| (layer.class, layer.name.to_owned())).collect(),
        has_grid: true,
        width: FULL_WIDTH,
        height: TOP_MARGIN + HEIGHT,
        areas,
        x_labels,
        y_labels: scale.labels(""),
    })
}

/// A vertical axis from 0, in round steps.
struct Scale {
    unit: f64,
    ticks: f64,
    height: f64,
}

impl Scale {
    fn up_to(max: f64, height: f64) -> Option<Self> {
        let mut units =
            (0..8).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)));
        let unit = units.find(|unit| 4.0 * unit >= max)?;
        Some(Self { unit, ticks: (max / unit).ceil().max(1.0), height })
    }

    fn y(&self, value: f64) -> f64 {
        TOP_MARGIN + self.height * (1.0 - value / (self.unit * self.ticks))
    }

    fn labels(&self, suffix: &str) -> Vec<(f64, String)> {
        let values = (0..=self.ticks as u32).map(|tick| f64::from(tick) * self.unit);
        values.map(|value| (self.y(value).round(), format!("{value}{suffix}"))).collect()
    }
}

fn label(timeline: &Timeline) -> String {
    format!("{} {}", timeline.node, timeline.device.label())
}

/// The legend of the panels: the colour of each device's line.
pub fn line_legend(timelines: &[Timeline]) -> Vec<(&'static str, String)> {
    STROKES.into_iter().cycle().zip(timelines.iter().map(label)).collect()
}

/// Draws a line for each device, with gaps where it was not measured. Gives None if no device was
/// ever measured.
pub fn panel(
    title: &str,
    unit: &str,
    timelines: &[Timeline],
    value: impl Fn(&Timeline, usize) -> Option<f64>,
    zone: Zone,
) -> Option<Picture> {
    let axis = TimeAxis::new(timelines.first()?.window, PANEL_WIDTH)?;
    let points = |timeline: &Timeline| {
        let steps = timeline.points().into_iter().enumerate();
        steps.map(|(step, (at, _))| Some((at, value(timeline, step)?))).collect()
    };
    let series: Vec<Vec<Option<(UnixMs, f64)>>> = timelines.iter().map(points).collect();
    let max = series.iter().flatten().flatten().map(|(_, value)| *value).max_by(f64::total_cmp)?;
    let scale = Scale::up_to(if unit == "%" { 100.0 } else { max }, HEIGHT * 0.7)?;
    let paths = series.iter().map(|points| line_path(points, &axis, &scale));
    Some(Picture {
        title: title.to_owned(),
        key: Vec::new(),
        has_grid: true,
        width: PANEL_WIDTH,
        height: TOP_MARGIN + scale.height,
        areas: STROKES.into_iter().cycle().zip(paths).collect(),
        x_labels: axis.labels(zone),
        y_labels: scale.labels(unit),
    })
}

fn line_path(points: &[Option<(UnixMs, f64)>], axis: &TimeAxis, scale: &Scale) -> String {
    let mut path = String::new();
    for unbroken in points.split(Option::is_none) {
        for (index, (at, value)) in unbroken.iter().flatten().enumerate() {
            let position = format!("{} {:.0}", axis.x(*at), scale.y(*value));
            // `h0` is a line of no length, which makes a single point visible.
            path += &if index == 0 { format!("M{position}h0") } else { format!("L{position}") };
        }
    }
    path
}

/// The heat map of one run's devices.
pub fn run_heat_map(timelines: &[Timeline], zone: Zone) -> Option<Picture> {
    let first = timelines.first()?;
    let window = first.window;
    let step_count = first.utilization.len() as i64;
    let step_start = |step: i64| window.start + Millis(window.len().0 * step / step_count);
    // The shade depends only on the ratio of busy to measured time.
    let load = |percent: &Option<f64>| match percent {
        Some(percent) => ChartUsage {
            allocated: window.len(),
            measured: Millis(1000),
            busy: Millis((percent * 10.0) as i64),
        },
        None => ChartUsage { allocated: window.len(), ..ChartUsage::default() },
    };
    let chart = Chart {
        steps: (0..step_count)
            .map(|step| (Span::new(step_start(step), step_start(step + 1)), ChartUsage::default()))
            .collect(),
        map: timelines
            .iter()
            .map(|timeline| (label(timeline), timeline.utilization.iter().map(load).collect()))
            .collect(),
    };
    heat_map(&chart, zone)
}

/// Gives an index into [`SHADES`], or None if jobs held the GPU for under a tenth of the step.
fn shade(load: &ChartUsage, step: Span) -> Option<usize> {
    if load.allocated.0 * 10 < step.len().0 {
        return None;
    }
    let Some(percent) = (100 * load.busy.0).checked_div(load.measured.0) else { return Some(0) };
    Some(1 + [5, 25, 50, 75].partition_point(|min| *min <= percent))
}

/// Draws a row for each GPU or node, shaded by its utilization in each step.
pub fn heat_map(chart: &Chart, zone: Zone) -> Option<Picture> {
    let axis = TimeAxis::of(chart)?;
    if chart.map.is_empty() {
        return None;
    }
    let row_count = chart.map.len() as f64;
    let row_height = (900.0 / row_count).floor().clamp(1.0, 13.0);
    let box_height = if row_height > 3.0 { row_height - 1.0 } else { row_height };
    let rows_per_label = (12.0 / row_height).ceil() as usize;

    let mut areas = SHADES.map(|(class, _)| (class, String::new()));
    let mut y_labels = Vec::new();
    for (row, (label, loads)) in chart.map.iter().enumerate() {
        let top = TOP_MARGIN + row_height * row as f64;
        let steps = chart.steps.iter().zip(loads);
        let cells: Vec<(Span, Option<usize>)> =
            steps.map(|((span, _), load)| (*span, shade(load, *span))).collect();
        // Neighbours with the same shade become one box.
        for neighbours in cells.chunk_by(|(_, a), (_, b)| a == b) {
            if let (Some((first, Some(shade))), Some((last, _))) =
                (neighbours.first(), neighbours.last())
            {
                let (_, outline) = &mut areas[*shade];
                axis.add_box(outline, Span::new(first.start, last.end), top, box_height);
            }
        }
        if row.is_multiple_of(rows_per_label) {
            y_labels.push((top + row_height / 2.0, label.clone()));
        }
    }
    Some(Picture {
        title: "Utilization while held".to_owned(),
        key: SHADES.map(|(class, meaning)| (class, meaning.to_owned())).into(),
        has_grid: false,
        width: FULL_WIDTH,
        height: TOP_MARGIN + row_height * row_count,
        areas: areas.into(),
        x_labels: axis.labels(zone),
        y_labels,
    })
}
