//! The question behind the report.

use anyhow::Result;

use super::runs::{Query, QueryContext};
use crate::model::query::{GroupBy, ReportQuery, Scope, TotalsQuery};
use crate::model::report::{DetailExpired, ReportData};
use crate::model::{Millis, Span, UnixMs};

const MAX_SCAN: Millis = Millis(100 * Millis::DAY.0);

/// A part of the report whose records have expired is left out. Any other error is passed on.
fn unless_expired<T>(part: Result<T>) -> Result<Option<T>> {
    match part {
        Err(error) if error.is::<DetailExpired>() => Ok(None),
        part => part.map(Some),
    }
}

impl Query for ReportQuery {
    const ROUTE: &'static str = "/v1/review";
    type Answer = ReportData;

    fn answer(
        &self,
        QueryContext { store, visible, .. }: &QueryContext,
        _: &mut Vec<String>,
    ) -> Result<ReportData> {
        let (scope, by) = (&self.books.scope, self.books.by);
        // Nodes have sums by day of their own, and every other grouping shares the owners'.
        let mut others: Vec<GroupBy> = GroupBy::ALL.to_vec();
        others.retain(|each| self.in_full && *each != by);
        let (along, apart): (Vec<GroupBy>, Vec<GroupBy>) =
            others.into_iter().partition(|each| *each != GroupBy::Node && by != GroupBy::Node);
        let (books, splits) = store.split_books(&self.books, &along, visible)?;
        let has_past = books.first_record.is_some_and(|first| first < self.before.end);
        let before = if has_past {
            let earlier = TotalsQuery { window: self.before, ..self.books.clone() };
            unless_expired(store.books(&earlier, visible))?
        } else {
            None
        };
        let window = books.window;
        let mut review = ReportData {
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
        let is_quick = window.len() <= MAX_SCAN
            || (!scope.picks_runs() && (scope.nodes.is_empty() || by != GroupBy::Node));
        if let Some((first, rest)) = apart.split_first().filter(|_| is_quick)
            && let query = (TotalsQuery { by: *first, ..self.books.clone() })
            && let Some((books, more)) = unless_expired(store.split_books(&query, rest, visible))?
        {
            review.splits.extend([(*first, books.groups)].into_iter().chain(more));
        }
        if self.in_full {
            (review.waste, review.waits, review.memory) =
                store.run_statistics(scope, window, visible)?;
            review.sick = if scope.picks_runs() {
                Vec::new()
            } else {
                store.faulty_gpus(scope, window, visible)?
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

    fn reach(&self, _: &ReportData) -> (Scope, UnixMs) {
        (self.books.scope.clone(), self.books.window.end)
    }
}
