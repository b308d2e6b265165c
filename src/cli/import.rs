//! `sgpu import sacct` loads past jobs from Slurm's accounting.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use super::flags::Window;
use super::{print_message, warn};
use crate::api::client;
use crate::config::Config;
use crate::config::time_parse::WindowBounds;
use crate::host::process::user_id;
use crate::model::import::{Import, Imported};
use crate::model::{Millis, Span, Uid};
use crate::slurm::SlurmClient;
use crate::slurm::conf::SlurmConf;
use crate::slurm::dump::{DumpReader, DumpRow, DumpRun, Place};
use crate::store::{DbLocation, Store};
use crate::sys::clock;
use crate::sys::exec::joined;

/// The size of a batch, counting both runs and their GPUs. Each batch is one commit, and a running
/// daemon must wait for it.
const BATCH_SIZE: usize = 6000;
/// Bad rows after this many are counted, but not printed.
const MAX_ERRORS_SHOWN: u64 = 20;
const DEFAULT_PERIOD: Millis = Millis(365 * Millis::DAY.0);
/// slurmdbd holds a whole answer in memory, so it is asked for this much at a time.
const PERIOD_PER_CALL: Millis = Millis(30 * Millis::DAY.0);
const SACCT_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Import past jobs from sacct, or from its saved output. It is safe to run again
    Sacct(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// Saved sacct output (-P, fixed-width or --json), or - for stdin [default: run sacct for the last year]
    #[arg(conflicts_with_all = ["since", "until", "week", "month"])]
    file: Option<PathBuf>,
    /// The cluster that these jobs ran on [default: the file's, else this one]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Write to this database file, and create it if needed. This needs neither a daemon nor root
    #[arg(long, value_name = "FILE")]
    db: Option<PathBuf>,
    #[command(flatten)]
    window: Window,
}

/// How many rows were left out or had errors, by reason.
#[derive(Default)]
struct RowCounts {
    other: u64,
    bad: u64,
}

/// Reads sacct's rows, and sends them in batches to the thread that stores them.
struct SacctReader<'a> {
    args: &'a Args,
    config: &'a Config,
    conf: SlurmConf,
    counts: RowCounts,
    uids: HashMap<String, Option<Uid>>,
    batches: mpsc::SyncSender<Vec<Import>>,
    bar: ProgressBar,
}

pub fn run(Command::Sacct(args): &Command, config: &Config) -> Result<()> {
    let (batches, incoming) = mpsc::sync_channel::<Vec<Import>>(2);
    let conf = SlurmConf::of(&config.slurm).unwrap_or_else(|error| {
        tracing::debug!("importing without slurm.conf: {error:#}");
        SlurmConf::default()
    });
    let mut dumps = DumpReader::new(config.timezone, conf.clone());
    let mut reader = SacctReader {
        args,
        config,
        conf,
        counts: RowCounts::default(),
        uids: HashMap::new(),
        batches,
        bar: ProgressBar::no_length(),
    };
    let (stored, read, counts) = std::thread::scope(|threads| {
        let storing = threads.spawn(move || store(args, config, incoming));
        let read = reader.read_all(&mut dumps);
        reader.bar.finish_and_clear();
        let SacctReader { counts, batches, .. } = reader;
        // Closing the channel ends the storing thread.
        drop(batches);
        (joined(storing), read, counts)
    });
    let imported = stored?;
    read?;
    print_summary(&imported, &counts)?;
    warn(dumps.warnings().into_iter().chain(retimed_warning(&imported)));
    ensure!(
        counts.bad == 0,
        "{} of the rows could not be imported: correct those named above, and import again",
        counts.bad
    );
    Ok(())
}

fn print_summary(imported: &Imported, counts: &RowCounts) -> io::Result<()> {
    let plural = if imported.new == 1 { "" } else { "s" };
    let mut summary = format!("Imported {} new run{plural}", imported.new);
    for (count, what) in [
        (imported.again, "already imported"),
        (imported.recorded, "already recorded"),
        (counts.other, "left out as a step, or a job that held no GPU"),
    ] {
        if count > 0 {
            summary += &format!("; {count} {what}");
        }
    }
    writeln!(io::stdout(), "{summary}.")
}

fn retimed_warning(imported: &Imported) -> Option<String> {
    let runs = imported.retimed;
    (runs > 0).then(|| {
        format!("{runs} runs had been imported in another time zone, and now have these times")
    })
}

fn store(args: &Args, config: &Config, batches: mpsc::Receiver<Vec<Import>>) -> Result<Imported> {
    let mut total = Imported::default();
    let mut opened: Option<Store> = None;
    for batch in batches {
        let imported = match &args.db {
            Some(path) => {
                // Opening it at the first batch means that bad input leaves no empty database.
                let store: &Store = match &mut opened {
                    Some(store) => store,
                    None => opened
                        .insert(Store::open(&DbLocation::File(path.clone()), config.timezone)?),
                };
                store
                    .write(|| store.import(&batch))
                    .with_context(|| format!("cannot write to {}", path.display()))?
            }
            None => client::import(config, &batch)?,
        };
        total.new += imported.new;
        total.again += imported.again;
        total.recorded += imported.recorded;
        total.retimed += imported.retimed;
    }
    Ok(total)
}

impl SacctReader<'_> {
    fn read_all(&mut self, dumps: &mut DumpReader) -> Result<()> {
        let Some(path) = &self.args.file else { return self.read_from_sacct(dumps) };
        self.read_file(dumps, path).with_context(|| format!("cannot import {}", path.display()))
    }

    fn read_file(&mut self, dumps: &mut DumpReader, path: &Path) -> Result<()> {
        let file =
            File::open(if path.as_os_str() == "-" { Path::new("/dev/stdin") } else { path })?;
        let length = file.metadata()?.len();
        let template =
            if length > 0 { "{wide_bar} {percent}%, {eta} left" } else { "{spinner} {bytes}" };
        self.bar.set_style(ProgressStyle::with_template(template)?);
        self.bar.set_length(length);
        self.read_rows(dumps, self.bar.wrap_read(file))
    }

    fn read_from_sacct(&mut self, dumps: &mut DumpReader) -> Result<()> {
        let now = clock::wall();
        let zone = self.config.timezone;
        let WindowBounds { since, until } = self.args.window.read(now, zone)?;
        let latest = now + Millis::SECOND;
        let window =
            Span::new(since.unwrap_or(now - DEFAULT_PERIOD), until.unwrap_or(latest).min(latest));
        let parts = window.cut_at(window.ticks(PERIOD_PER_CALL));
        self.bar.set_length(parts.len() as u64);
        let slurm = SlurmClient::new(&self.config.slurm, SACCT_TIMEOUT);
        for part in parts {
            slurm.sacct(part, zone, |output| self.read_rows(dumps, output))?;
            self.bar.inc(1);
        }
        Ok(())
    }

    fn read_rows(&mut self, dumps: &mut DumpReader, source: impl Read) -> Result<()> {
        let mut batch = Vec::new();
        let mut size = 0;
        dumps.read(source, |place, row| {
            match row {
                DumpRow::Run(run) => {
                    if let Some(run) = self.accept(place, *run) {
                        size += 1 + run.gpus.len();
                        batch.push(run);
                    }
                }
                DumpRow::Step | DumpRow::NotStarted | DumpRow::NoGpu => self.counts.other += 1,
                DumpRow::UnknownShare => {}
                DumpRow::Bad(reason) => self.report_bad_row(place, &reason),
            }
            if size >= BATCH_SIZE {
                // If storing has failed, its error is the one that is shown.
                self.batches.send(std::mem::take(&mut batch))?;
                size = 0;
            }
            Ok(())
        })?;
        Ok(self.batches.send(batch)?)
    }

    /// Returns the run that is to be stored, and reports what is wrong with it.
    fn accept(&mut self, place: Place, run: DumpRun) -> Option<Import> {
        if run.import.span.start > clock::wall() + Millis::DAY {
            self.report_bad_row(place, "it starts in the future");
            return None;
        }
        if run.has_cut_cluster && self.args.cluster.is_none() {
            self.report_bad_row(place, "its Cluster is cut short: give the name with --cluster");
            return None;
        }
        if let Some(error) = run.summary_error {
            self.report_bad_row(place, &format!("{error}, so it is imported without measurements"));
        }
        Some(self.with_cluster_and_uid(run.import))
    }

    fn report_bad_row(&mut self, place: Place, reason: &str) {
        self.counts.bad += 1;
        if self.counts.bad <= MAX_ERRORS_SHOWN {
            self.bar.suspend(|| print_message(&format!("{place}: {reason}")));
        }
    }

    fn with_cluster_and_uid(&mut self, mut run: Import) -> Import {
        let configured = self.config.cluster.clone();
        let in_slurm_conf = self.conf.cluster();
        let mut in_row = run.cluster.take();
        // sgpu's config may give this cluster a different name from Slurm's.
        if configured.is_some() && in_row == in_slurm_conf {
            in_row = None;
        }
        run.cluster = self.args.cluster.clone().or(in_row).or(configured).or(in_slurm_conf);
        // The privacy rule compares uids, so a row that has only a user's name needs one.
        if run.job.uid.is_none()
            && let Some(user) = run.job.user.clone()
        {
            run.job.uid = *self.uids.entry(user).or_insert_with_key(|user| user_id(user));
        }
        run
    }
}
