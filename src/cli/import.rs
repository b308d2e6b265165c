//! `sgpu import sacct`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use super::flags::Window;
use super::{tell, warn};
use crate::api::client;
use crate::config::Config;
use crate::host::process::user_id;
use crate::model::import::{Import, Imported};
use crate::model::{Millis, Uid};
use crate::slurm::SlurmClient;
use crate::slurm::conf::SlurmConf;
use crate::slurm::dump::{Dump, Row};
use crate::store::{DbLocation, Store};
use crate::sys::clock;
use crate::sys::exec::{OutputStream, joined};

/// Of runs and their GPUs together. Each batch is one commit, which a daemon's own must wait for.
const BATCH: usize = 6000;
const MAX_NAMED: u64 = 20;
const DEFAULT_PAST: Millis = Millis(365 * Millis::DAY.0);
/// slurmdbd holds a whole answer in memory, so it is asked for this much at a time.
const AT_ONCE: Millis = Millis(30 * Millis::DAY.0);
const SACCT_DEADLINE: Duration = Duration::from_secs(3600);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Backfill from sacct, or from its saved -P output. It can safely be run again
    Sacct(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// Saved output, with its header; - is standard input [default: run sacct, for the last year]
    #[arg(conflicts_with_all = ["since", "until"])]
    file: Option<PathBuf>,
    /// The cluster that these jobs ran on [default: the file's, else this one]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Write to this file, which is made if need be, with no daemon and no root
    #[arg(long, value_name = "FILE")]
    db: Option<PathBuf>,
    #[command(flatten)]
    window: Window,
}

#[derive(Default)]
struct Counts {
    other: u64,
    unknown_share: u64,
    bad: u64,
}

struct Reading<'a> {
    args: &'a Args,
    config: &'a Config,
    conf: SlurmConf,
    counts: Counts,
    uids: HashMap<String, Option<Uid>>,
    batches: mpsc::SyncSender<Vec<Import>>,
    bar: ProgressBar,
}

pub fn run(Command::Sacct(args): &Command, config: &Config) -> Result<()> {
    let (batches, incoming) = mpsc::sync_channel::<Vec<Import>>(2);
    let conf = SlurmConf::of(&config.slurm).unwrap_or_default();
    let mut reading = Reading {
        args,
        config,
        conf,
        counts: Counts::default(),
        uids: HashMap::new(),
        batches,
        bar: ProgressBar::no_length(),
    };
    let (stored, read, counts) = std::thread::scope(|threads| {
        let storing = threads.spawn(move || store(args, config, incoming));
        let read = reading.all();
        reading.bar.finish_and_clear();
        let Reading { counts, batches, .. } = reading;
        drop(batches);
        (joined(storing), read, counts)
    });
    let Imported { new, again, recorded, retimed } = stored?;
    read?;
    let parts = [
        (again, "already imported"),
        (recorded, "already recorded"),
        (counts.other, "left out as a step, or a job that held no GPU"),
    ];
    let rest: String = parts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("; {count} {what}"))
        .collect();
    writeln!(io::stdout(), "Imported {new} new run{}{rest}.", if new == 1 { "" } else { "s" })?;
    let no_gpus = "no job has a GPU in AllocTRES: Slurm records them only if AccountingStorageTRES lists gres/gpu";
    warn((new + again + recorded == 0 && counts.other > 0).then(|| no_gpus.to_owned()));
    warn(
        (new + again + recorded + counts.other + counts.unknown_share + counts.bad == 0)
            .then(|| "there are no rows under the header".to_owned()),
    );
    warn((retimed > 0).then(|| {
        format!("{retimed} runs had been imported in another time zone, and now have these times")
    }));
    warn((counts.unknown_share > 0).then(|| format!("{} runs on shards are left out: import on a host with the cluster's gres.conf, which says how many make a GPU", counts.unknown_share)));
    ensure!(counts.bad == 0, "rows with faults: {}. Mend them, and import again", counts.bad);
    Ok(())
}

fn store(args: &Args, config: &Config, batches: mpsc::Receiver<Vec<Import>>) -> Result<Imported> {
    let (mut total, mut file) = (Imported::default(), None);
    for batch in batches {
        let done = match (&args.db, &mut file) {
            (Some(path), slot) => {
                // Not before the first batch, so that a wrong file leaves no empty database.
                let store = slot.take().map_or_else(
                    || Store::open(&DbLocation::File(path.clone()), config.timezone),
                    Ok,
                )?;
                let store: &Store = slot.insert(store);
                store
                    .write(|| store.import(&batch))
                    .with_context(|| format!("cannot write to {}", path.display()))?
            }
            (None, _) => client::import(config, &batch)?,
        };
        total = Imported {
            new: total.new + done.new,
            again: total.again + done.again,
            recorded: total.recorded + done.recorded,
            retimed: total.retimed + done.retimed,
        };
    }
    Ok(total)
}

impl Reading<'_> {
    fn all(&mut self) -> Result<()> {
        let Some(path) = &self.args.file else { return self.ask_sacct() };
        let mut read = || {
            let file = File::open(if path.as_os_str() == "-" {
                "/dev/stdin".as_ref()
            } else {
                path.as_path()
            })?;
            let length = file.metadata()?.len();
            self.bar.set_style(ProgressStyle::with_template(if length > 0 {
                "{wide_bar} {percent}%, {eta} left"
            } else {
                "{spinner} {bytes}"
            })?);
            self.bar.set_length(length);
            self.rows(self.bar.wrap_read(file))
        };
        read().with_context(|| format!("cannot import {}", path.display()))
    }

    fn ask_sacct(&mut self) -> Result<()> {
        let (now, zone) = (clock::wall(), self.config.timezone);
        let (since, until) = self.args.window.read(now, zone)?;
        let (since, until) =
            (since.unwrap_or(now - DEFAULT_PAST), until.unwrap_or(now + Millis::SECOND));
        let window = crate::model::Span::new(since, until.min(now + Millis::SECOND));
        let parts = window.cut_at(window.ticks(AT_ONCE));
        self.bar.set_length(parts.len() as u64);
        for part in parts {
            let mut output = OutputStream::start(
                SlurmClient::new(&self.config.slurm, SACCT_DEADLINE)
                    .sacct(part.start, part.end, zone),
                SACCT_DEADLINE,
            )?;
            let read = self.rows(&mut output);
            // Why sacct failed says more than that its answer has no header.
            output.finish().context("give a file of saved `sacct -P` output instead")?;
            read?;
            self.bar.inc(1);
        }
        Ok(())
    }

    fn rows(&mut self, source: impl Read) -> Result<()> {
        let mut dump = Dump::open(source, self.config.timezone, self.conf.clone())?;
        let (mut batch, mut size) = (Vec::new(), 0);
        while let Some((line, row)) = dump.read()? {
            match row {
                Row::Run(run, _) if run.span.start > clock::wall() + Millis::DAY => {
                    self.fault(line, "it starts in the future")
                }
                Row::Run(run, damage) => {
                    damage.into_iter().for_each(|damage| {
                        self.fault(line, &format!("{damage}, so it is imported unmeasured"))
                    });
                    size += 1 + run.gpus.len();
                    batch.push(self.complete(*run));
                }
                Row::Other => self.counts.other += 1,
                Row::UnknownShare => self.counts.unknown_share += 1,
                Row::Bad(why) => self.fault(line, &why),
            }
            if size >= BATCH {
                // If storing has failed, its error is the one that is shown.
                self.batches.send(std::mem::take(&mut batch))?;
                size = 0;
            }
        }
        Ok(self.batches.send(batch)?)
    }

    fn fault(&mut self, line: u64, why: &str) {
        self.counts.bad += 1;
        if self.counts.bad <= MAX_NAMED {
            self.bar.suspend(|| tell(&format!("line {line}: {why}")));
        }
    }

    fn complete(&mut self, mut run: Import) -> Import {
        let (own, slurms) = (self.config.cluster.clone(), self.conf.cluster());
        // The config may give this cluster another name than Slurm's.
        let told = run.cluster.take().filter(|told| own.is_none() || Some(told) != slurms.as_ref());
        run.cluster = self.args.cluster.clone().or(told).or(own).or(slurms);
        // Privacy goes by uid.
        if let Some(user) = run.job.user.clone().filter(|_| run.job.uid.is_none()) {
            run.job.uid = *self.uids.entry(user).or_insert_with_key(|user| user_id(user));
        }
        run
    }
}
