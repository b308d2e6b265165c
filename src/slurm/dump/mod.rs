//! Reads the output of `sacct -P` one row at a time, from the command or from a saved file.

mod row;
mod table;
mod time;

use std::collections::HashMap;
use std::io::Read;

use anyhow::{Context, Result};

use super::client::{SlurmCommand, new_token};
use super::conf::SlurmConf;
use super::{SlurmClient, call_log};
use crate::model::import::Import;
use crate::model::{Share, Span, UnixMs, Zone};
use crate::sys::exec::OutputStream;
use table::SacctTable;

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

pub enum DumpRow {
    Run {
        run: Box<Import>,
        /// Why the run's Jobstats summary could not be read, if it has one that is damaged.
        summary_error: Option<String>,
    },
    /// The row is a step, or a job that never ran or had no GPU.
    Other,
    /// The job had shards, and it is not known how many of them make one GPU on its node.
    UnknownShare,
    /// The row cannot be used, for this reason.
    Bad(String),
}

/// The share of a GPU that one shard and one MPS unit are on a node. None means unknown.
#[derive(Clone, Copy)]
struct UnitShares {
    shard: Option<Share>,
    mps: Option<Share>,
}

pub struct Dump<R> {
    table: SacctTable<R>,
    zone: Zone,
    conf: SlurmConf,
    units_by_node: HashMap<String, UnitShares>,
}

impl<R: Read> Dump<R> {
    /// A time without an offset is taken to be in `zone`.
    pub fn open(source: R, zone: Zone, conf: SlurmConf) -> Result<Self> {
        Ok(Self { table: SacctTable::open(source)?, zone, conf, units_by_node: HashMap::new() })
    }

    /// Returns the next row, with its line number.
    pub fn read(&mut self) -> Result<Option<(u64, DumpRow)>> {
        let Some((line, fields)) = self.table.read()? else { return Ok(None) };
        let units_on = |node: &str| {
            *self.units_by_node.entry(node.to_owned()).or_insert_with(|| {
                let [shard, mps] = self.conf.gres(node, None).units();
                UnitShares { shard, mps }
            })
        };
        let row = fields.and_then(|fields| row::read(&fields, self.zone, units_on));
        Ok(Some((line, row.unwrap_or_else(|error| DumpRow::Bad(format!("{error:#}"))))))
    }
}
