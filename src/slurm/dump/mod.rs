//! Reads the output of sacct one row at a time, from the command or from a saved file.
//!
//! `table` and `json` turn each format into the same `Fields`, and `row` makes a run of those.

mod fields;
mod fixed_width;
mod json;
mod lines;
mod notes;
mod row;
mod run_times;
mod table;
#[cfg(test)]
mod tests;
mod time;

use std::collections::HashMap;
use std::fmt;
use std::io::Read;

use anyhow::{Context, Result};

use super::client::{SlurmCommand, new_token};
use super::conf::SlurmConf;
use super::{SlurmClient, call_log};
use crate::model::import::Import;
use crate::model::{Share, Span, UnixMs, Zone};
use crate::sys::exec::OutputStream;
use fields::Fields;
use lines::Lines;
use notes::DumpNotes;
use row::RowId;
use table::Header;

const HOW_TO_SAVE: &str = "save `sacct -a -X -D -P -o JobID,JobIDRaw,JobName,User,Account,\
    Partition,QOS,State,Submit,Start,End,ElapsedRaw,NodeList,AllocTRES,AdminComment`";
const FIELDS: &str = "JobID,JobIDRaw,Cluster,UID,User,Account,Partition,QOS,State,ExitCode,Submit,\
    Eligible,Start,End,ElapsedRaw,Timelimit,NodeList,AllocTRES,AdminComment,JobName";

impl SlurmClient {
    /// Runs sacct for the jobs in `window`, and passes its output to `read` as it arrives.
    pub fn sacct(
        &self,
        window: Span,
        zone: Zone,
        read: impl FnOnce(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let time = |at: UnixMs| zone.local(at).to_utc().format("%Y-%m-%dT%H:%M:%S").to_string();
        let request = SlurmCommand::plain(
            "sacct",
            &[
                "--allusers",
                "--allocations",
                "--duplicates",
                "--parsable",
                &format!("--format={FIELDS}"),
                &format!("--delimiter={}", new_token()),
                &format!("--starttime={}", time(window.start)),
                &format!("--endtime={}", time(window.end)),
            ],
        );
        let mut command = self.command(&request);
        command.env("TZ", "UTC");
        call_log::timed(&request.summary(), || {
            let mut output = OutputStream::start(command, self.timeout)?;
            let result = read(&mut output);
            // If sacct failed, that is the cause of any error from `read`, so it is reported first.
            output.finish().context("give a file of saved `sacct -P` output instead")?;
            result
        })
    }
}

/// Where in a dump a row is.
#[derive(Clone, Copy)]
pub enum Place {
    Line(u64),
    JsonEntry(u64),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(number) => write!(f, "line {number}"),
            Self::JsonEntry(number) => write!(f, "entry {number} of \"jobs\""),
        }
    }
}

pub enum DumpRow {
    Run(Box<DumpRun>),
    Step,
    NotStarted,
    NoGpu,
    /// The job had shards, and it is not known how many of them make one GPU on its node.
    UnknownShare,
    /// The row cannot be used, for this reason.
    Bad(String),
}

pub struct DumpRun {
    pub import: Import,
    /// Why the run's Jobstats summary could not be read, if it has one that is damaged.
    pub summary_error: Option<String>,
    /// True if the row names a cluster, but the name is cut.
    pub has_cut_cluster: bool,
    has_ambiguous_times: bool,
}

/// Says how to get the whole of a value that sacct has cut.
fn cut_advice(column: &str) -> String {
    format!("save the dump with `sacct -P`, or widen the column, as in `-o {column}%200`")
}

/// The share of a GPU that one shard and one MPS unit are on a node. None means unknown.
#[derive(Clone, Copy)]
struct UnitShares {
    shard: Option<Share>,
    mps: Option<Share>,
}

/// Reads one dump, or the dumps of several calls of sacct.
pub struct DumpReader {
    zone: Zone,
    conf: SlurmConf,
    units_by_node: HashMap<String, UnitShares>,
    notes: DumpNotes,
}

impl DumpReader {
    /// A time without an offset is taken to be in `zone`.
    pub fn new(zone: Zone, conf: SlurmConf) -> Self {
        Self { zone, conf, units_by_node: HashMap::new(), notes: DumpNotes::default() }
    }

    /// Calls `visit` with each row. The format is told from the content.
    pub fn read(
        &mut self,
        source: impl Read,
        mut visit: impl FnMut(Place, DumpRow) -> Result<()>,
    ) -> Result<()> {
        let mut visit_fields = |place: Place, fields: Result<Fields>| {
            let row = fields.and_then(|fields| self.read_row(&fields));
            let row = row.unwrap_or_else(|error| DumpRow::Bad(format!("{error:#}")));
            self.notes.add_row(&row);
            visit(place, row)
        };
        let mut lines = Lines::new(source);
        match table::find_header(&mut lines)? {
            Header::Table(table) => table.read(&mut lines, &mut visit_fields),
            Header::Json => json::read(lines.into_rest(), &mut visit_fields),
        }
    }

    /// Says what is lacking in all that has been read.
    pub fn warnings(&self) -> Vec<String> {
        self.notes.warnings()
    }

    fn read_row(&mut self, fields: &Fields) -> Result<DumpRow> {
        let row_id = RowId::of(fields)?;
        self.notes.add_id(&row_id);
        let ids = match row_id {
            RowId::Step { .. } => return Ok(DumpRow::Step),
            RowId::Pending => return Ok(DumpRow::NotStarted),
            RowId::Job(ids) => ids,
        };
        let units_on = |node: &str| {
            *self.units_by_node.entry(node.to_owned()).or_insert_with(|| {
                let [shard, mps] = self.conf.gres(node, None).units();
                UnitShares { shard, mps }
            })
        };
        let row = row::read(fields, ids, self.zone, units_on)?;
        if matches!(row, DumpRow::Run(_)) {
            self.notes.add_cut_values(fields);
        }
        Ok(row)
    }
}
