//! The report's sentences: its summary, what changed, what to do, and what limits its figures.

use rust_decimal::Decimal;

use super::{Report, command};
use crate::model::health::{Problem, Severity};
use crate::model::report::{Group, GroupKey};
use crate::model::{Metric, Millis, Money, Run, UnixMs, Usage};
use crate::policy::report::{self, Change, ChangeKind, Concern, Recommendation, covers_all};
use crate::render::units::decimal_with_commas;
use crate::render::{Cell, counted, escape_control};
use crate::slurm::hostlist;

/// A recommendation in words.
pub struct Advice {
    pub code: &'static str,
    /// The user, the job or the nodes that it is about.
    pub subject: Option<String>,
    pub title: String,
    pub gpu_time: Option<Millis>,
    pub cost: Option<Money>,
    /// The GPU-hours and the money, as text.
    pub stake: Option<String>,
    pub detail: String,
    pub command: String,
}

fn gpu_hours(time: Millis) -> String {
    format!("{} GPU-hours", Cell::gpu_hours(time).trim_end_matches('h'))
}

/// A share is never rounded to none or to all.
pub fn share(part: Millis, whole: Millis) -> String {
    match 100.0 * part.as_seconds() / whole.as_seconds() {
        percent if part < whole && percent >= 99.95 => ">99.9%".to_owned(),
        percent if part < whole && percent >= 98.5 => format!("{percent:.1}%"),
        percent if part > Millis::ZERO && percent < 0.1 => "<0.1%".to_owned(),
        percent if part > Millis::ZERO && percent < 0.95 => format!("{percent:.1}%"),
        percent => format!("{percent:.0}%"),
    }
}

impl Report {
    fn time(&self, at: UnixMs) -> String {
        Cell::Instant(at).human(self.zone)
    }

    fn percent(&self, percent: f64) -> String {
        Cell::Percent(percent).human(self.zone)
    }

    fn money(&self, amount: Money) -> String {
        self.with_currency(decimal_with_commas(amount.to_cents().0))
    }

    pub(super) fn round_money(&self, amount: Money) -> String {
        if amount.0 < Decimal::ONE_HUNDRED {
            return self.money(amount);
        }
        self.with_currency(decimal_with_commas(amount.0.round()))
    }

    fn with_currency(&self, amount: String) -> String {
        match &self.currency {
            Some(currency) => format!("{amount} {}", escape_control(currency)),
            None => amount,
        }
    }

    fn nodes(&self, nodes: &[String]) -> String {
        Cell::Names(nodes.to_vec()).human(self.zone)
    }

    /// The period's main figures. It is also all that is said of a period with no GPU time.
    pub(super) fn summary(&self) -> String {
        let totals = &self.data.totals;
        let usage = &totals.usage;
        if !self.has_records() {
            return self.why_no_records();
        }
        if usage.allocated == Millis::ZERO {
            return "No job held a GPU in this period.".to_owned();
        }
        let mut text = format!("Jobs held {}", gpu_hours(usage.allocated));
        if let Some(capacity) = totals.capacity {
            text += &format!(", {} of the capacity", share(usage.allocated, capacity.total));
        }
        text += &match usage.percent(Metric::Utilization).map(|percent| self.percent(percent)) {
            None => ". Their utilization was not measured.".to_owned(),
            Some(percent) if covers_all(usage.measured(), usage) => {
                format!(", at {percent} utilization.")
            }
            Some(percent) => format!(
                ". Utilization was {percent} in the {} of that time that was measured.",
                share(usage.measured(), usage.allocated)
            ),
        };
        let total = self.costs.total(0, totals);
        if let Some(amount) = total.cost {
            let bound = if self.costs.is_whole(&total) { "" } else { "at least " };
            text += &format!(" They cost {bound}{}.", self.money(amount));
        }
        // With earlier periods, the table below has the energy.
        if self.periods().len() == 1 && covers_all(usage.metrics[Metric::Power].over, usage) {
            text.extend(self.energy().map(|energy| format!(" They drew {energy}.")));
        }
        text
    }

    fn why_no_records(&self) -> String {
        let totals = &self.data.totals;
        let reason = match totals.first_record {
            None => "Nothing has been recorded or imported yet.".to_owned(),
            Some(first) if first >= self.requested.end => {
                format!("The records begin at {}.", self.time(first))
            }
            Some(_) if totals.window.is_empty() => "The records end before it.".to_owned(),
            Some(_) => "No daemon ran in it, and no imported job did.".to_owned(),
        };
        format!("There are no records for this period, so its figures are unknown. {reason}")
    }

    pub(super) fn describe(&self, change: &Change) -> String {
        let direction = if change.now > change.before { "up" } else { "down" };
        let [now, before] = [change.now, change.before].map(|percent| self.percent(percent));
        let name = escape_control(change.subject.as_deref().unwrap_or_default());
        let held = |who: &str| {
            let [now, before] = [change.now, change.before].map(mean_gpus);
            format!("{who} held {now} GPUs on average, {direction} from {before}.")
        };
        match change.kind {
            ChangeKind::GpusHeld => held("Jobs"),
            ChangeKind::GpusOfAccount => held(&format!("Account {name}")),
            ChangeKind::GpusOfUser => held(&format!("User {name}")),
            ChangeKind::Utilization => format!("Utilization was {now}, {direction} from {before}."),
            ChangeKind::Unavailable => {
                format!("{now} of the capacity was unavailable, {direction} from {before}.")
            }
            ChangeKind::Measured => {
                format!("{now} of the GPU time was measured, {direction} from {before}.")
            }
        }
    }

    pub(super) fn advice(&self, recommendation: &Recommendation) -> Advice {
        let Recommendation { concern, gpu_time } = recommendation;
        let (code, subject) = match concern {
            Concern::IdleUser { user, .. } => ("idle_user", Some((*user).to_owned())),
            Concern::IdleJob(run) => ("idle_job", Some(run.job.shown_id().to_string())),
            Concern::StalledJobs { user } => ("stalled_jobs", Some((*user).to_owned())),
            Concern::Hardware(problems) => {
                ("hardware", problems.first().map(|worst| worst.node.clone()))
            }
            Concern::Unavailable { nodes } => ("unavailable", hostlist_of(nodes)),
            Concern::Unmeasured { nodes } => ("unmeasured", hostlist_of(nodes)),
            Concern::OutsideSlurm { largest_user } => {
                ("outside_slurm", largest_user.and_then(|group| Some(group.key.name()?.to_owned())))
            }
        };
        let cost = gpu_time.and_then(|time| self.costs.at_stake(concern, time));
        let stake = gpu_time.map(|time| match cost {
            Some(cost) => format!("{}, {}", gpu_hours(time), self.round_money(cost)),
            None => gpu_hours(time),
        });
        Advice {
            code,
            subject,
            title: escape_control(&self.what_to_do(concern)),
            gpu_time: *gpu_time,
            cost,
            stake,
            detail: escape_control(&self.why(concern)),
            command: command::evidence(self, concern),
        }
    }

    fn what_to_do(&self, concern: &Concern) -> String {
        let is_of_one_user = self.scope.users.len() == 1;
        match concern {
            Concern::IdleUser { user, .. } if is_of_one_user => {
                let lists_jobs =
                    |other: &Recommendation| matches!(other.concern, Concern::IdleJob(_));
                let other =
                    if self.recommendations().iter().any(lists_jobs) { "other " } else { "" };
                format!("Look at the {other}idle jobs of {user}")
            }
            Concern::IdleUser { user, .. } => format!("Ask {user} about idle GPUs"),
            Concern::IdleJob(run) => match report::owner(run).filter(|_| !is_of_one_user) {
                Some(user) => format!("Ask {user} about idle job {}", run.job.shown_id()),
                None => format!("Look at idle job {}", run.job.shown_id()),
            },
            Concern::StalledJobs { user } if is_of_one_user => {
                format!("Look at the stalled jobs of {user}")
            }
            Concern::StalledJobs { user } => format!("Ask {user} about stalled jobs"),
            Concern::Hardware(problems) => hardware_title(problems),
            Concern::Unavailable { .. } => "Find out why GPUs were unavailable".to_owned(),
            Concern::Unmeasured { .. } => "Find out why GPUs were not measured".to_owned(),
            Concern::OutsideSlurm { .. } => "Look into the use of GPUs outside Slurm".to_owned(),
        }
    }

    fn why(&self, concern: &Concern) -> String {
        match concern {
            Concern::IdleUser { usage, most_idle_run, .. } => {
                let run = most_idle_run.map(|run| {
                    let idle = Cell::gpu_hours(run.usage.idle());
                    format!(" Job {} had {idle} of the idle time.", run.job.shown_id())
                });
                format!("{}{}", self.utilization(usage), run.unwrap_or_default())
            }
            Concern::IdleJob(run) => {
                format!("{} {}", job_in_words(run), self.utilization(&run.usage))
            }
            Concern::StalledJobs { .. } => {
                "The GPUs read as busy, but the jobs seem to have hung.".to_owned()
            }
            Concern::Hardware(problems) => {
                problems.first().map(|worst| worst.message.clone()).unwrap_or_default()
            }
            Concern::Unavailable { nodes } if nodes.is_empty() => {
                "Nodes were drained, down or reserved, or did not report.".to_owned()
            }
            Concern::Unavailable { nodes } => {
                format!(
                    "Most was on {}: drained, down, reserved or not reporting.",
                    self.nodes(nodes)
                )
            }
            Concern::Unmeasured { nodes } if nodes.is_empty() => {
                "It is spread over many nodes. Run `sgpu doctor` on one of them.".to_owned()
            }
            Concern::Unmeasured { nodes } => {
                format!("Most was on {}. Run `sgpu doctor` there.", self.nodes(nodes))
            }
            Concern::OutsideSlurm { largest_user } => match largest_user {
                Some(Group { key: GroupKey::Named(user), usage }) => format!(
                    "No job held those GPUs. {user} used them most, for {}.",
                    Cell::gpu_hours(usage.allocated)
                ),
                _ => "Something used GPUs that no job held.".to_owned(),
            },
        }
    }

    fn utilization(&self, usage: &Usage) -> String {
        let percent = Cell::shown(usage.percent(Metric::Utilization).map(Cell::Percent), self.zone);
        format!("Utilization was {percent} over {}.", Cell::gpu_hours(usage.measured()))
    }

    /// Says what limits the accuracy of the figures.
    pub(super) fn notes(&self) -> Vec<String> {
        let totals = &self.data.totals;
        let usage = &totals.usage;
        let mut notes = Vec::new();
        if !self.has_records() {
            return notes;
        }
        if totals.rounded {
            notes.push(format!(
                "The detailed records for this period have expired, so the period was widened. \
                 It now runs from {} to {}.",
                self.time(totals.window.start),
                self.time(totals.window.end)
            ));
        }
        let periods = self.periods();
        let oldest_start =
            periods.last().map_or(totals.window.start, |(_, oldest)| oldest.window.start);
        if let Some(first) = totals.first_record.filter(|first| oldest_start < *first) {
            let which = if first > totals.window.start { "this" } else { "the oldest" };
            notes.push(format!(
                "The records begin at {}, so they cover only a part of {which} period.",
                self.time(first)
            ));
        }
        if usage.imported > Millis::ZERO {
            notes.push(format!(
                "{} of the GPU time was imported from sacct, and is spread evenly over each run. \
                 sacct does not tell the cluster's capacity.",
                if usage.imported < usage.allocated {
                    share(usage.imported, usage.allocated)
                } else {
                    "All".to_owned()
                }
            ));
        }
        notes.extend(self.energy_note());
        notes.extend(self.price_note());
        if self.data.overview.is_none() {
            let note = "The service that answered runs an older sgpu, so hardware problems and \
                        earlier periods are left out. Upgrade it.";
            notes.push(note.to_owned());
        }
        notes
    }

    fn energy_note(&self) -> Option<String> {
        let usage = &self.data.totals.usage;
        let with_energy = usage.metrics[Metric::Power].over;
        if covers_all(with_energy, usage) {
            return None;
        }
        let has_price = self.costs.has_energy_price();
        let Some(energy) = self.energy() else {
            return has_price.then(|| "No energy was measured, so none is in the cost.".to_owned());
        };
        Some(format!(
            "Energy was measured for only {} of the GPU time. That part drew {energy}.{}",
            share(with_energy, usage.allocated),
            if has_price { " The cost has no other energy." } else { "" }
        ))
    }

    /// The energy that was measured, with its CO2.
    fn energy(&self) -> Option<String> {
        let usage = &self.data.totals.usage;
        let energy = Cell::Joules(usage.joules()?).human(self.zone);
        Some(match self.costs.co2_kg(usage) {
            Some(kg) => format!("{energy}, or {} of CO2", self.kilograms(kg)),
            None => energy,
        })
    }

    pub(super) fn kilograms(&self, kg: f64) -> String {
        format!("{} kg", Cell::shown(co2_cell(kg), self.zone))
    }

    fn price_note(&self) -> Option<String> {
        if self.costs.lacks_data() {
            return Some(
                "The cost is unknown, because the service that answered cannot apply the \
                         rates under [billing]. Upgrade it."
                    .to_owned(),
            );
        }
        let totals = &self.data.totals;
        let unpriced = self.costs.total(0, totals).unpriced;
        (unpriced > Millis::ZERO).then(|| {
            format!(
                "The cost leaves out {}, or {} of the GPU time, for which no rate is known.",
                gpu_hours(unpriced),
                share(unpriced, totals.usage.allocated)
            )
        })
    }
}

/// Kilograms of CO2 are an estimate, so large amounts have no decimals.
pub fn co2_cell(kg: f64) -> Option<Cell> {
    let decimals = if kg < 100.0 { 2 } else { 0 };
    Some(Cell::Exact(Decimal::try_from(kg).ok()?.round_dp(decimals).normalize()))
}

fn whole_number(number: f64) -> String {
    decimal_with_commas(Decimal::from(number.round() as u64))
}

fn hostlist_of(nodes: &[String]) -> Option<String> {
    (!nodes.is_empty()).then(|| hostlist::compress(nodes))
}

fn mean_gpus(gpus: f64) -> String {
    match gpus {
        0.0 => "0".to_owned(),
        ..0.01 => "under 0.01".to_owned(),
        ..1.0 => format!("{gpus:.2}"),
        ..100.0 => format!("{gpus:.1}"),
        _ => whole_number(gpus),
    }
}

fn job_in_words(run: &Run) -> String {
    const MAX_NAME_CHARS: usize = 24;
    let name = match &run.job.name {
        Some(name) if name.chars().count() > MAX_NAME_CHARS => {
            format!("\"{}…\"", name.chars().take(MAX_NAME_CHARS - 1).collect::<String>())
        }
        Some(name) => format!("\"{name}\""),
        None => "It".to_owned(),
    };
    let gpus = run.job.gpus.filter(|gpus| *gpus > 0);
    format!("{name} held {}.", gpus.map_or("GPUs".to_owned(), |gpus| counted(gpus, "GPU")))
}

fn hardware_title(problems: &[Problem]) -> String {
    let Some((worst, others)) = problems.split_first() else { return String::new() };
    let title = match worst.severity {
        Severity::Critical => format!("Repair {}, which has a critical problem", worst.node),
        Severity::Warning => format!("Check the hardware of {}", worst.node),
    };
    match u32::try_from(others.len()) {
        Ok(count @ 1..) => format!("{title}, and see {}", counted(count, "other problem")),
        _ => title,
    }
}
