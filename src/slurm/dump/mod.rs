//! Output of `sacct -P`, from the command or as someone saved it, read a row at a time.

mod row;
mod table;

use std::collections::HashMap;
use std::io::Read;
use std::process::Command;

use anyhow::Result;

use super::SlurmClient;
use super::client::{SlurmCommand, new_token};
use super::conf::SlurmConf;
use crate::model::import::Import;
use crate::model::{Share, UnixMs, Zone};
use table::Table;

const FIELDS: &str = "JobID,JobIDRaw,Cluster,UID,User,Account,Partition,QOS,State,ExitCode,Submit,Eligible,Start,End,\
    ElapsedRaw,Timelimit,NodeList,AllocTRES,AdminComment,JobName";

impl SlurmClient {
    pub fn sacct(&self, since: UnixMs, until: UnixMs, zone: Zone) -> Command {
        let time = |at: UnixMs| zone.local(at).to_utc().format("%Y-%m-%dT%H:%M:%S").to_string();
        let options = [
            format!("--format={FIELDS}"),
            format!("--delimiter={}", new_token()),
            format!("--starttime={}", time(since)),
            format!("--endtime={}", time(until)),
        ];
        let flags = ["--allusers", "--allocations", "--duplicates", "--parsable"]
            .into_iter()
            .chain(options.iter().map(String::as_str));
        let mut command =
            self.command(&SlurmCommand::plain("sacct", &flags.collect::<Vec<&str>>()));
        command.env("TZ", "UTC");
        command
    }
}

pub enum Row {
    /// With what was wrong with its summary, if anything.
    Run(Box<Import>, Option<String>),
    /// A step, or a job that never ran or had no GPU.
    Other,
    /// It had shards, and how many make a GPU on its node is not known.
    UnknownShare,
    Bad(String),
}

pub struct Dump<R> {
    table: Table<R>,
    zone: Zone,
    conf: SlurmConf,
    /// What one shard and one MPS unit are on each node.
    units: HashMap<String, [Option<Share>; 2]>,
}

impl<R: Read> Dump<R> {
    /// Times with no offset are in `zone`.
    pub fn open(source: R, zone: Zone, conf: SlurmConf) -> Result<Self> {
        Ok(Self { table: Table::open(source)?, zone, conf, units: HashMap::new() })
    }

    /// The next row, with its line's number.
    pub fn read(&mut self) -> Result<Option<(u64, Row)>> {
        let Some((line, fields)) = self.table.read()? else { return Ok(None) };
        let unit = |node: &str| {
            *self.units.entry(node.to_owned()).or_insert_with(|| self.conf.gres(node, None).units())
        };
        let row = fields.and_then(|fields| row::read(&fields, self.zone, unit));
        Ok(Some((line, row.unwrap_or_else(|error| Row::Bad(format!("{error:#}"))))))
    }
}
