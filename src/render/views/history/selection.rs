//! Folds, sorts and limits the lines of a history while its runs arrive, newest first.
//!
//! With a limit, only the lines that can still be among the first are kept.

use std::cmp::Ordering;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::HistoryLine;
use crate::model::{JobId, RawJobId, Run, Uid};
use crate::render::{Cell, Column, SortDirection};
use crate::slurm::hostlist;

/// An array's id lists its tasks only if the list has at most this many characters.
const MAX_TASK_LIST: usize = 12;

/// One column of `--sort`.
pub struct SortKey {
    pub column: Column<HistoryLine>,
    pub direction: SortDirection,
}

pub struct LineSelection {
    sort_keys: Vec<SortKey>,
    folds_arrays: bool,
    limit: usize,
    runs_added: usize,
    lines: Vec<RankedLine>,
    /// An array's line is not known until all the runs have arrived. The key has the cluster.
    arrays: BTreeMap<(String, RawJobId, Option<Uid>), FoldedArray>,
    has_dropped_lines: bool,
}

struct RankedLine {
    /// The line's value for each sort key.
    values: Vec<Option<Cell>>,
    /// Lines with equal values stay in the order in which their first runs arrived.
    arrival: usize,
    line: Box<HistoryLine>,
}

struct FoldedArray {
    arrival: usize,
    line: HistoryLine,
    tasks: BTreeSet<u32>,
}

pub struct SelectedLines {
    pub lines: Vec<HistoryLine>,
    /// True if the limit left out any lines.
    pub has_more: bool,
}

impl LineSelection {
    pub fn new(sort_keys: Vec<SortKey>, folds_arrays: bool, limit: Option<u32>) -> Self {
        Self {
            sort_keys,
            folds_arrays,
            limit: limit.map_or(usize::MAX, |limit| limit as usize),
            runs_added: 0,
            lines: Vec::new(),
            arrays: BTreeMap::new(),
            has_dropped_lines: false,
        }
    }

    pub fn add(&mut self, run: Run) {
        let arrival = self.runs_added;
        self.runs_added += 1;
        let line = HistoryLine::from(run);
        let Some(JobId::Task(id, task)) = line.run.job.id.filter(|_| self.folds_arrays) else {
            return self.add_line(arrival, line);
        };
        match self.arrays.entry((line.run.cluster.clone(), id, line.run.job.uid)) {
            Entry::Vacant(entry) => {
                entry.insert(FoldedArray { arrival, line, tasks: BTreeSet::from([task]) });
            }
            Entry::Occupied(mut entry) => {
                entry.get_mut().tasks.insert(task);
                entry.get_mut().line.merge(line);
            }
        }
    }

    pub fn finish(mut self) -> SelectedLines {
        for ((_, id, _), array) in std::mem::take(&mut self.arrays) {
            self.add_line(array.arrival, array.into_line(id));
        }
        self.keep_first_lines();
        let lines = self.lines.into_iter().map(|ranked| *ranked.line).collect();
        SelectedLines { lines, has_more: self.has_dropped_lines }
    }

    fn add_line(&mut self, arrival: usize, line: HistoryLine) {
        let values = self.sort_keys.iter().map(|key| (key.column.cell)(&line)).collect();
        self.lines.push(RankedLine { values, arrival, line: Box::new(line) });
        if self.lines.len() / 2 > self.limit {
            self.keep_first_lines();
        }
    }

    fn keep_first_lines(&mut self) {
        self.lines.sort_by(|a, b| {
            let values = a.values.iter().zip(&b.values);
            (values.zip(&self.sort_keys))
                .map(|((a, b), key)| Cell::order(a.as_ref(), b.as_ref(), key.direction))
                .fold(Ordering::Equal, Ordering::then)
                .then(a.arrival.cmp(&b.arrival))
        });
        self.has_dropped_lines |= self.lines.len() > self.limit;
        self.lines.truncate(self.limit);
    }
}

impl FoldedArray {
    fn into_line(self, id: RawJobId) -> HistoryLine {
        let Self { mut line, tasks, .. } = self;
        if tasks.len() > 1 {
            let list = hostlist::ranges(&tasks.iter().map(u32::to_string).collect::<Vec<String>>());
            let fits = list.len() <= MAX_TASK_LIST;
            line.id = if fits { format!("{id}_[{list}]") } else { format!("{id}_*") };
            line.run.job.raw_id = id;
        }
        line
    }
}
