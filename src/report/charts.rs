//! The shapes of the two charts, in SVG's coordinates. The template gives them their looks.

use std::fmt::Write;

use chrono::Timelike;

use crate::model::{Chart, Load, Millis, Span, UnixMs, Zone};

const LEFT: f64 = 70.0;
pub const WIDTH: f64 = 900.0;
const PLOT: f64 = WIDTH - LEFT - 10.0;
const HEIGHT: f64 = 180.0;
const TOP: f64 = 10.0;
/// The map's classes: unmeasured, then utilization from 0 up.
const SHADES: [&str; 6] = ["unmeasured", "u0", "u1", "u2", "u3", "u4"];

#[derive(Default)]
pub struct Picture {
    pub height: f64,
    /// Each class with its outline.
    pub areas: Vec<(&'static str, String)>,
    /// Each with its place along the axis.
    pub times: Vec<(f64, String)>,
    pub levels: Vec<(f64, String)>,
}

struct Axis(Span);

impl Axis {
    fn of(chart: &Chart) -> Option<Self> {
        Some(Self(Span::new(chart.steps.first()?.0.start, chart.steps.last()?.0.end)))
            .filter(|axis| !axis.0.is_empty())
    }

    fn x(&self, at: UnixMs) -> f64 {
        (10.0 * (LEFT + PLOT * (at - self.0.start).as_seconds() / self.0.len().as_seconds()))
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

    /// At most about ten: midnights, or round hours, or quarter-hours.
    fn times(&self, zone: Zone) -> Vec<(f64, String)> {
        let by_day = self.0.len() > Millis(2 * Millis::DAY.0);
        let is_round = |at: &UnixMs| {
            (zone.local(*at).minute() == 0 || self.0.len() <= Millis(2 * Millis::HOUR.0))
                && (!by_day || zone.local(*at).hour() == 0)
        };
        let all: Vec<UnixMs> = self
            .0
            .ticks(Millis::QUARTER)
            .filter(is_round)
            .filter(|at| self.x(*at) < WIDTH - 50.0)
            .collect();
        let label = |at: &UnixMs| {
            (
                self.x(*at),
                zone.local(*at).format(if by_day { "%a %-d %b" } else { "%H:%M" }).to_string(),
            )
        };
        all.iter().step_by(all.len().div_ceil(10).max(1)).map(label).collect()
    }
}

/// The mean number of GPUs that were busy, idle and unmeasured in each step, stacked.
pub fn use_over_time(chart: &Chart, zone: Zone) -> Option<Picture> {
    let axis = Axis::of(chart)?;
    let gpus = |time: Millis, span: Span| time.as_seconds() / span.len().as_seconds().max(0.001);
    let most =
        chart.steps.iter().map(|(span, load)| gpus(load.allocated, *span)).fold(0.0, f64::max);
    let units = (0..8).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)));
    let unit = units.into_iter().find(|unit| 4.0 * unit >= most).filter(|_| most > 0.0)?;
    let ticks = (most / unit).ceil();
    let y = |count: f64| TOP + HEIGHT * (1.0 - count / (unit * ticks));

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
    let levels = (0..=ticks as u32)
        .map(|tick| f64::from(tick) * unit)
        .map(|count| (y(count).round(), count.to_string()));
    Some(Picture {
        height: TOP + HEIGHT,
        areas: areas.into(),
        times: axis.times(zone),
        levels: levels.collect(),
    })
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
