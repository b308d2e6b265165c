//! Reads any number of runs a page at a time, so that no service holds more than one page.
//!
//! Each page is a query of its own, for the runs that are older than the last one of the page
//! before. A service of the first release ignores that condition, and then gives what it can.

use anyhow::Result;

use super::Source;
use crate::model::query::{JobQuery, JobRun, Reply, RunCursor, RunFilter};
use crate::model::{Coverage, Run};
use crate::query::Query;

const OLD_SERVICE_WARNING: &str =
    "the daemon or the collector is too old to send all the runs: upgrade both";

/// A query whose answer is a list of runs.
pub trait PagedQuery: Query {
    type Row;
    const PAGE_SIZE: u32;
    /// A query with no limit gets at most this many runs.
    const MAX_RUNS: u32;

    fn page(&self, older_than: Option<RunCursor>, limit: Option<u32>) -> Self;

    /// The newest run comes first.
    fn rows(answer: Self::Answer) -> Vec<Self::Row>;

    fn cursor(row: &Self::Row) -> RunCursor;
}

impl PagedQuery for RunFilter {
    type Row = Run;
    const PAGE_SIZE: u32 = 5000;
    const MAX_RUNS: u32 = 100_000;

    fn page(&self, older_than: Option<RunCursor>, limit: Option<u32>) -> Self {
        Self { older_than, limit, ..self.clone() }
    }

    fn rows(answer: Vec<Run>) -> Vec<Run> {
        answer
    }

    fn cursor(run: &Run) -> RunCursor {
        RunCursor { start: run.start.at, id: run.id }
    }
}

impl PagedQuery for JobQuery {
    type Row = JobRun;
    const PAGE_SIZE: u32 = 500;
    const MAX_RUNS: u32 = 2000;

    fn page(&self, older_than: Option<RunCursor>, limit: Option<u32>) -> Self {
        Self { older_than, limit, ..self.clone() }
    }

    fn rows(mut answer: Vec<JobRun>) -> Vec<JobRun> {
        answer.reverse();
        answer
    }

    fn cursor(run: &JobRun) -> RunCursor {
        RunFilter::cursor(&run.detail.run)
    }
}

impl Source<'_> {
    /// Calls `visit` with each page of the newest `limit` runs, newest first. It is called at least
    /// once. The reply has the warnings and the coverage of all the pages.
    pub fn each_page<Q: PagedQuery>(
        &self,
        query: &Q,
        limit: Option<u32>,
        visit: impl FnMut(Vec<Q::Row>) -> Result<()>,
    ) -> Result<Reply<()>> {
        each_page(query, limit, |page| self.ask(page), visit)
    }

    /// Returns every run that matches, newest first.
    pub fn all_rows<Q: PagedQuery>(&self, query: &Q) -> Result<Reply<Vec<Q::Row>>> {
        let mut answer = Vec::new();
        let Reply { warnings, coverage, .. } = self.each_page(query, None, |rows| {
            answer.extend(rows);
            Ok(())
        })?;
        Ok(Reply { answer, warnings, coverage })
    }
}

fn each_page<Q: PagedQuery>(
    query: &Q,
    limit: Option<u32>,
    ask: impl Fn(&Q) -> Result<Reply<Q::Answer>>,
    mut visit: impl FnMut(Vec<Q::Row>) -> Result<()>,
) -> Result<Reply<()>> {
    let mut notes = Reply { answer: (), warnings: Vec::new(), coverage: Coverage::default() };
    let mut rows_of = |page: Q| ask(&page).map(|reply| Q::rows(add_notes(&mut notes, reply)));
    let mut wanted = limit.unwrap_or(u32::MAX);
    let mut cursor: Option<RunCursor> = None;
    let is_incomplete = loop {
        let size = wanted.min(Q::PAGE_SIZE);
        let rows = rows_of(query.page(cursor, Some(size)))?;
        let is_new = |row: &Q::Row| cursor.is_none_or(|cursor| Q::cursor(row) < cursor);
        if rows.len() > size as usize || !rows.iter().all(is_new) {
            // The service knows no pages, so it is asked for all that it gives at once.
            let mut rows = rows_of(query.page(None, None))?;
            let is_capped = rows.len() >= Q::MAX_RUNS as usize;
            rows.retain(is_new);
            let is_incomplete = is_capped && rows.len() < wanted as usize;
            rows.truncate(wanted as usize);
            visit(rows)?;
            break is_incomplete;
        }
        wanted -= rows.len() as u32;
        let is_last = rows.len() < size as usize || wanted == 0;
        cursor = rows.last().map(Q::cursor);
        visit(rows)?;
        if is_last {
            break false;
        }
    };
    notes.warnings.extend(is_incomplete.then(|| OLD_SERVICE_WARNING.to_owned()));
    Ok(notes)
}

/// Adds what a page's reply says besides its answer, and returns the answer.
fn add_notes<T>(notes: &mut Reply<()>, page: Reply<T>) -> T {
    for warning in page.warnings {
        if !notes.warnings.contains(&warning) {
            notes.warnings.push(warning);
        }
    }
    let known = &mut notes.coverage;
    known.age = known.age.max(page.coverage.age);
    for missing in page.coverage.missing_nodes {
        let mut nodes = known.missing_nodes.iter();
        if !nodes.any(|node| node.cluster == missing.cluster && node.node == missing.node) {
            known.missing_nodes.push(missing);
        }
    }
    page.answer
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, Serialize};

    use super::*;
    use crate::model::{RunId, UnixMs};
    use crate::query::{Basis, QueryContext};

    /// Stands for a list of runs, each of which is only its id.
    #[derive(Default, Serialize, Deserialize)]
    struct Ids {
        below: Option<i64>,
        limit: Option<u32>,
    }

    impl Query for Ids {
        const ROUTE: &'static str = "";
        type Answer = Vec<i64>;

        fn answer(&self, _: &QueryContext, _: &mut Vec<String>) -> Result<Vec<i64>> {
            unreachable!()
        }

        fn basis(&self, _: &Vec<i64>) -> Basis {
            unreachable!()
        }
    }

    impl PagedQuery for Ids {
        type Row = i64;
        const PAGE_SIZE: u32 = 3;
        const MAX_RUNS: u32 = 8;

        fn page(&self, older_than: Option<RunCursor>, limit: Option<u32>) -> Self {
            Self { below: older_than.map(|cursor| cursor.id.0), limit }
        }

        fn rows(answer: Vec<i64>) -> Vec<i64> {
            answer
        }

        fn cursor(id: &i64) -> RunCursor {
            RunCursor { start: UnixMs::EPOCH, id: RunId(*id) }
        }
    }

    #[test]
    fn each_run_comes_once_and_an_old_service_says_what_it_lacks() {
        // The first release took a limit for a list of runs, but not for a job.
        for (knows_cursor, knows_limit) in [(true, true), (false, true), (false, false)] {
            for (stored, limit) in [(0, None), (3, None), (7, None), (20, None), (20, Some(5))] {
                let ask = |query: &Ids| {
                    let below = query.below.filter(|_| knows_cursor).unwrap_or(stored);
                    let limit = query.limit.filter(|_| knows_limit).unwrap_or(Ids::MAX_RUNS);
                    let answer = (0..below).rev().take(limit as usize).collect();
                    Ok(Reply {
                        answer,
                        warnings: vec!["note".into()],
                        coverage: Coverage::default(),
                    })
                };
                let mut seen = Vec::new();
                let notes = each_page(&Ids::default(), limit, ask, |ids| {
                    seen.extend(ids);
                    Ok(())
                });
                let is_cut = !knows_cursor && stored == 20 && limit.is_none();
                let count = if is_cut { Ids::MAX_RUNS } else { limit.unwrap_or(u32::MAX) };
                assert_eq!(seen, (0..stored).rev().take(count as usize).collect::<Vec<_>>());
                let expected = ["note", OLD_SERVICE_WARNING];
                assert_eq!(notes.unwrap().warnings, expected[..1 + usize::from(is_cut)]);
            }
        }
    }
}
