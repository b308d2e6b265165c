//! The sentences under a table of groups, which say what limits its figures.

use crate::accounting::billing::CostedUsage;
use crate::accounting::grouping::CostedGroup;
use crate::config::Config;
use crate::model::breakdown::{Breakdown, Dimension, Grouping};
use crate::model::report::GroupKey;
use crate::model::{Metric, Millis, UnixMs};
use crate::render::Cell;

pub fn all(
    grouping: &Grouping,
    groups: &[CostedGroup],
    breakdown: &Breakdown,
    before: Option<&Breakdown>,
    config: &Config,
) -> Vec<String> {
    if groups.is_empty() {
        let note = if breakdown.periods.is_empty() {
            "sgpu has no records of this period."
        } else {
            "No job held a GPU in this period, as far as the records show."
        };
        return vec![note.to_owned()];
    }
    let total: CostedUsage = groups.iter().map(|group| group.sums).sum();
    let mut notes = about_periods(grouping, breakdown, before, config);
    if total.usage.imported > Millis::ZERO {
        notes.push(format!(
            "{} of the GPU time was imported from sacct, and is spread evenly over each run.",
            Cell::gpu_hours(total.usage.imported)
        ));
    }
    notes.extend(about_types(grouping, groups, breakdown));
    notes.extend(about_cost(&total, config));
    notes
}

fn about_periods(
    grouping: &Grouping,
    breakdown: &Breakdown,
    before: Option<&Breakdown>,
    config: &Config,
) -> Vec<String> {
    let zone = config.timezone;
    let time = |at: UnixMs| Cell::Instant(at).human(zone);
    let window = breakdown.window;
    let mut notes = Vec::new();
    if breakdown.rounded {
        let note = "The detailed records for this time have expired, so its bounds were moved to \
                    the nearest that sgpu still has.";
        notes.push(note.to_owned());
    }
    if let Some(Breakdown { window, .. }) = before {
        notes.push(format!("PREVIOUS is for {} to {}.", time(window.start), time(window.end)));
    }
    let earliest_start = before.map_or(window.start, |before| before.window.start);
    if let Some(first) = breakdown.first_record.filter(|first| earliest_start < *first) {
        notes.push(format!(
            "The records begin at {}, so a period that starts before then is incomplete.",
            time(first)
        ));
    }
    if let Some(unit) = grouping.calendar_unit() {
        let mut partial: Vec<String> = [window.start, window.end]
            .into_iter()
            .filter(|at| breakdown.first_record.is_some_and(|first| first <= *at))
            .filter(|at| unit.containing(*at, zone).start != *at)
            .map(|at| unit.name(at, zone))
            .collect();
        partial.dedup();
        if !partial.is_empty() {
            notes.push(format!("The figures cover only a part of {}.", partial.join(" and of ")));
        }
    }
    notes
}

fn about_types(grouping: &Grouping, groups: &[CostedGroup], breakdown: &Breakdown) -> Vec<String> {
    let mut notes = Vec::new();
    if breakdown.inferred_type > Millis::ZERO {
        notes.push(format!(
            "{} of the GPU time was stored without a type. It counts under the type that Slurm \
             gives to the same GPUs, or to the same model, at other times.",
            Cell::gpu_hours(breakdown.inferred_type)
        ));
    }
    let lacks_type = groups.iter().any(|group| group.labels.gpu_type == GroupKey::Unknown);
    if lacks_type && grouping.dimensions().contains(&Dimension::Type) {
        let note = "A type of - is unknown: the GRES has no type, sacct did not give it, or the \
                    node runs the first release of sgpu. `--by type,model` may tell more.";
        notes.push(note.to_owned());
    }
    notes
}

fn about_cost(total: &CostedUsage, config: &Config) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(currency) = config.currency().filter(|_| total.cost.is_some()) {
        notes.push(format!("Costs are in {}.", crate::render::escape_control(currency)));
    }
    if total.unpriced > Millis::ZERO {
        notes.push(format!(
            "The cost leaves out {} of GPU time, for which no rate is known.",
            Cell::gpu_hours(total.unpriced)
        ));
    }
    let allocated = total.usage.allocated;
    let with_energy = total.usage.metrics[Metric::Power].over;
    let is_priced = config.report.cost_per_kwh.is_some();
    if (is_priced || with_energy > Millis::ZERO) && with_energy.0 * 100 < allocated.0 * 99 {
        notes.push(format!(
            "Energy was measured for only {} of the {} of GPU time. The figures for energy, its \
             cost and CO2 cover only that part.",
            Cell::gpu_hours(with_energy),
            Cell::gpu_hours(allocated)
        ));
    }
    notes
}
