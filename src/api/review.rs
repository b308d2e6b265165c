//! The questions behind the report and the idle policy.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::questions::{Context, Question};
use crate::config::Idle;
use crate::findings::idle;
use crate::model::{
    Act, BooksQuery, GroupBy, MappedBy, Millis, Review, Run, RunDetail, RunFilter, Scope, Span,
    UnixMs, Usage, Zone,
};
use crate::slurm::hostlist;

/// What a replay tries where no rule is set.
const USUAL: (Millis, Millis) = (Millis::HOUR, Millis::seconds(7200));
const LONGEST_SCAN: Millis = Millis(100 * Millis::DAY.0);
const MOST_STEPS: i64 = 20_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReviewQuestion {
    pub books: BooksQuery,
    /// The period to compare with.
    pub before: Span,
    /// False for only the books of the two periods.
    pub in_full: bool,
    pub with_chart: bool,
}

impl ReviewQuestion {
    pub fn new(
        books: BooksQuery,
        (in_full, with_chart): (bool, bool),
        now: UnixMs,
        zone: Zone,
    ) -> Self {
        let end = if books.window.end == UnixMs::NEVER { now } else { books.window.end };
        Self {
            before: zone.period_before(Span::new(books.window.start, end)),
            books,
            in_full,
            with_chart,
        }
    }
}

impl Question for ReviewQuestion {
    const ROUTE: &'static str = "/v1/review";
    type Answer = Review;

    fn answer(
        &self,
        Context { store, visible, .. }: &Context,
        _: &mut Vec<String>,
    ) -> Result<Review> {
        let (scope, by) = (&self.books.scope, self.books.by);
        // Nodes have sums by day of their own, and every other grouping shares the owners'.
        let mut others: Vec<GroupBy> = GroupBy::ALL.to_vec();
        others.retain(|each| self.in_full && *each != by);
        let (along, apart): (Vec<GroupBy>, Vec<GroupBy>) =
            others.into_iter().partition(|each| *each != GroupBy::Node && by != GroupBy::Node);
        let (books, splits) = store.split_books(&self.books, &along, visible)?;
        let has_past = books.first_record.is_some_and(|first| first < self.before.end);
        // Far enough back, nodes and users are no longer recorded together, and such a part is left out.
        let before = has_past
            .then(|| {
                store.books(&BooksQuery { window: self.before, ..self.books.clone() }, visible).ok()
            })
            .flatten();
        let window = books.window;
        let mut review = Review {
            books,
            before,
            splits,
            waste: Vec::new(),
            waits: Vec::new(),
            memory: Vec::new(),
            sick: Vec::new(),
            chart: None,
        };
        // Nodes and owners together take a reading of the whole ledger.
        let is_quick = window.len() <= LONGEST_SCAN
            || (!scope.picks_runs() && (scope.nodes.is_empty() || by != GroupBy::Node));
        if let Some((first, rest)) = apart.split_first().filter(|_| is_quick)
            && let Ok((books, more)) =
                store.split_books(&BooksQuery { by: *first, ..self.books.clone() }, rest, visible)
        {
            review.splits.extend([(*first, books.groups)].into_iter().chain(more));
        }
        if self.in_full {
            (review.waste, review.waits, review.memory) =
                store.look_at_runs(scope, window, visible)?;
            review.sick = if scope.picks_runs() {
                Vec::new()
            } else {
                store.sick_gpus(scope, window, visible)?
            };
        }
        let recorded = Span::new(
            review.books.first_record.unwrap_or(window.start).max(window.start),
            window.end,
        );
        review.chart =
            self.with_chart.then(|| store.chart(scope, recorded, visible)).transpose()?;
        Ok(review)
    }

    fn reach(&self, _: &Review) -> (Scope, UnixMs) {
        (self.books.scope.clone(), self.books.window.end)
    }
}

/// What the idle policy has done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActsQuestion {
    pub window: Span,
}

impl Question for ActsQuestion {
    const ROUTE: &'static str = "/v1/acts";
    type Answer = Vec<Act>;

    fn answer(&self, context: &Context, _: &mut Vec<String>) -> Result<Vec<Act>> {
        context.store.acts(self.window, context.visible)
    }

    fn reach(&self, _: &Vec<Act>) -> (Scope, UnixMs) {
        (Scope::default(), UnixMs::EPOCH)
    }
}

/// What it would have done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReplayQuestion {
    pub scope: Scope,
    pub window: Span,
    /// In place of the configured times.
    pub warn_after: Option<Millis>,
    pub cancel_after: Option<Millis>,
}

pub fn is_exempt(rules: &Idle, run: &Run) -> bool {
    // A list that cannot be read exempts everything.
    let listed = hostlist::expand(&rules.exempt_nodes.join(","));
    listed.map_or(true, |listed| idle::is_exempt(rules, &run.job, &run.recorded_nodes, &listed))
}

impl Question for ReplayQuestion {
    const ROUTE: &'static str = "/v1/replay";
    type Answer = Vec<Act>;

    fn answer(
        &self,
        Context { store, visible, config, .. }: &Context,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Act>> {
        let is_unset = config.idle.all().all(|rules| rules.warn_after.is_none())
            && self.warn_after.or(self.cancel_after).is_none();
        warnings.extend(is_unset.then(|| {
            "no idle rule is set, so this tries a warning after 1h and a cancellation after 2h"
                .to_owned()
        }));
        warnings.extend(
            store.imports_span()?.filter(|span| !span.within(self.window).is_empty()).map(|_| {
                "imported runs have no timeline, so they count only if they were at 0% throughout"
                    .to_owned()
            }),
        );
        let mut acts = Vec::new();
        for run in store.runs(
            &RunFilter {
                scope: self.scope.clone(),
                window: Some(self.window),
                with_zero: true,
                ..RunFilter::default()
            },
            visible,
        )? {
            let mut rules = config.idle.of(run.job.partition.as_deref()).clone();
            rules.cancel_after =
                self.cancel_after.or(rules.cancel_after).or(is_unset.then_some(USUAL.1));
            let half = self.cancel_after.map(|time| Millis(time.0 / 2));
            rules.warn_after = self
                .warn_after
                .or(rules
                    .warn_after
                    .filter(|warn| self.cancel_after.is_none_or(|cancel| *warn < cancel)))
                .or(half)
                .or(is_unset.then_some(USUAL.0));
            rules.cancel_after =
                rules.cancel_after.filter(|cancel| Some(*cancel) > rules.warn_after);
            let Some(warn_after) =
                rules.warn_after.filter(|after| run.elapsed >= *after && !is_exempt(&rules, &run))
            else {
                continue;
            };

            let span = Span::new(run.start.at, run.start.at + run.elapsed);
            let step = (warn_after.0 / 20).clamp(1000, 60_000);
            let timelines = store.run_timelines(
                &run,
                span,
                (span.len().0 / step).clamp(1, MOST_STEPS) as usize,
                false,
            )?;
            let stretches = match run.usage {
                Usage { imported, zero, .. } if imported > Millis::ZERO => {
                    Vec::from_iter((zero == imported).then_some(span))
                }
                _ if run.job.gpus.is_some_and(|count| count as usize > timelines.len()) => continue,
                _ => idle::stretches(&timelines),
            };
            let due = idle::replay(&rules, &run.job, &stretches);
            let is_in_doubt = |detail: RunDetail| {
                !detail.strays.is_empty()
                    || detail
                        .holds
                        .iter()
                        .any(|held| held.hold.mapped_by == Some(MappedBy::Assumed))
            };
            if due.is_empty() || is_in_doubt(store.detail(run.clone())?) {
                continue;
            }
            for (kind, at, since) in due.into_iter().filter(|act| self.window.contains(act.1)) {
                let worked = timelines
                    .iter()
                    .flat_map(|line| line.points())
                    .any(|(when, percent)| when > at && percent > Some(0.0));
                let outcome = format!(
                    "it held its GPUs for {} more, and {}",
                    (span.end - at).words(),
                    if worked { "worked again" } else { "stayed idle" }
                );
                let evidence = format!("all its GPUs at 0% for {}", (at - since).words());
                acts.push(Act {
                    at,
                    kind,
                    cluster: run.cluster.clone(),
                    job: run.job.clone(),
                    since,
                    evidence,
                    grace: rules.grace(),
                    outcome: Some(outcome),
                });
            }
        }
        acts.sort_by_key(|act| act.at);
        Ok(acts)
    }

    fn reach(&self, _: &Vec<Act>) -> (Scope, UnixMs) {
        (self.scope.clone(), self.window.end)
    }
}
