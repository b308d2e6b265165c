//! The flags that several commands share, spelt as Slurm's commands spell them.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use anstream::AutoStream;
use anyhow::Result;

use super::accounts::RollUp;
use super::{BadArgument, warn};
use crate::config::Config;
use crate::config::time_parse::{self, WindowBounds};
use crate::host::process::user_name;
use crate::model::accounts::SubAccountsQuery;
use crate::model::breakdown::CalendarUnit;
use crate::model::query::{RunFilter, Scope};
use crate::model::{Coverage, JobId, JobState, UnixMs, Zone};
use crate::query::Source;
use crate::render::{self, Format, Printer};
use crate::slurm::{Sluid, SlurmClient, hostlist, state_from_flag};
use crate::sys::whoami::current_uid;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Print one JSON object
    #[arg(long, conflicts_with_all = ["csv", "parsable2"])]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "parsable2")]
    csv: bool,
    /// Print fields separated by '|', as sacct does
    #[arg(short = 'P', long)]
    parsable2: bool,
    /// The separator for -P
    #[arg(long, value_name = "TEXT", requires = "parsable2")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    delimiter: Option<String>,
    /// Leave out the header and the totals
    #[arg(short, long)]
    noheader: bool,
}

pub type Stdout = AutoStream<Box<dyn Write>>;

impl Output {
    pub fn format(&self) -> Format {
        match self {
            Self { json: true, .. } => Format::Json,
            Self { csv: true, .. } => Format::Csv,
            Self { parsable2: true, .. } => {
                Format::Parsable(self.delimiter.clone().unwrap_or("|".to_owned()))
            }
            _ => Format::Table,
        }
    }

    pub fn is_for_programs(&self) -> bool {
        self.format() != Format::Table || self.noheader
    }

    pub fn print(
        &self,
        zone: Zone,
        coverage: &Coverage,
        view: impl FnOnce(&mut Printer<Stdout>) -> io::Result<()>,
    ) -> Result<()> {
        warn(render::missing_records_warning(coverage, zone));
        let stdout = io::stdout();
        let terminal = stdout
            .is_terminal()
            .then(terminal_size::terminal_size)
            .flatten()
            .map(|(width, _)| width.0.into());
        let width = std::env::var("COLUMNS")
            .ok()
            .and_then(|text| text.parse::<u16>().ok())
            .map(usize::from)
            .or(terminal);
        // Only tables have styles to strip.
        let colour = if self.format() == Format::Table {
            AutoStream::choice(&stdout)
        } else {
            anstream::ColorChoice::AlwaysAnsi
        };
        let out =
            AutoStream::new(Box::new(BufWriter::new(stdout.lock())) as Box<dyn Write>, colour);
        let mut printer = Printer {
            out,
            format: self.format(),
            zone,
            header: !self.noheader,
            width,
            coverage: coverage.clone(),
        };
        view(&mut printer)?;
        Ok(printer.out.flush()?)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters (each takes a comma-separated list)")]
pub struct Filters {
    /// Only these users, by name or uid
    #[arg(short, long, value_delimiter = ',', alias = "users", value_name = "USER")]
    user: Vec<String>,
    /// Only your own jobs
    #[arg(long)]
    me: bool,
    /// Only these accounts
    #[arg(short = 'A', long, value_delimiter = ',', alias = "accounts")]
    account: Vec<String>,
    /// With -A, also the accounts under them in Slurm's tree
    #[arg(long, requires = "account", alias = "subaccounts")]
    sub_accounts: bool,
    /// Only these partitions
    #[arg(short, long, short_alias = 'r', value_delimiter = ',')]
    partition: Vec<String>,
    /// Only these nodes, such as gpu[01-04]
    #[arg(short = 'w', long, short_alias = 'N', alias = "nodes", value_name = "NODES")]
    nodelist: Vec<String>,
    /// Only these clusters
    #[arg(short = 'M', long, value_delimiter = ',', alias = "cluster", value_name = "CLUSTER")]
    clusters: Vec<String>,
}

#[derive(clap::Args)]
pub struct JobFilters {
    /// Only these jobs
    #[arg(short, long, alias = "job", value_name = "ID", value_parser = job_ids)]
    jobs: Vec<JobIds>,
    /// Only these states, such as R, PD, CD, F, TO or OOM
    #[arg(short, long, visible_short_alias = 't', alias = "states")]
    #[arg(value_delimiter = ',', value_parser = state_from_flag)]
    state: Vec<JobState>,
    /// Only these qualities of service
    #[arg(short, long, value_delimiter = ',')]
    qos: Vec<String>,
    /// Only jobs with these names
    #[arg(long, value_delimiter = ',')]
    name: Vec<String>,
}

impl JobFilters {
    pub fn filter(&self, scope: Scope, config: &Config) -> anyhow::Result<RunFilter> {
        Ok(RunFilter {
            scope,
            jobs: all_ids(&self.jobs, config)?,
            names: self.name.clone(),
            qos: self.qos.clone(),
            states: self.state.clone(),
            ..RunFilter::default()
        })
    }

    pub fn names_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }
}

pub fn nodes(lists: &[String]) -> Result<Vec<String>, BadArgument> {
    hostlist::expand(&lists.join(",")).map_err(|error| BadArgument(error.to_string()))
}

pub fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .trim_end_matches('s')
        .parse()
        .ok()
        .filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("give a number of seconds from 0.1 to 86400, such as 2")
}

/// The caller's name, or their uid if they have none.
pub fn me() -> String {
    user_name(current_uid()).unwrap_or_else(|| current_uid().to_string())
}

impl Filters {
    /// `source` is asked only for `--sub-accounts`.
    pub fn scope(&self, source: &Source) -> Result<Scope> {
        let mut scope = self.as_typed()?;
        scope.users.extend(self.me.then(me));
        if self.sub_accounts {
            let query =
                SubAccountsQuery { accounts: scope.accounts, clusters: scope.clusters.clone() };
            scope.accounts = source.ask(&query)?.answer;
        }
        Ok(scope)
    }

    /// Warns of each name in the filters, and of each QOS, that no record has.
    pub fn warn_of_unknown_names(&self, source: &Source, qos: &[String]) {
        if let Ok(scope) = self.as_typed() {
            warn(source.unknown_name_warnings(&scope, qos));
        }
    }

    /// A parent's rolled-up figure looks whole, even if the filter has left its sub-accounts out.
    pub fn warn_of_left_out_sub_accounts(&self, roll_up: &RollUp) {
        if roll_up.depth.is_some() && !self.account.is_empty() && !self.sub_accounts {
            let warning = "--account selects only the accounts' own jobs, even with --roll-up. To \
                count the accounts under them too, add --sub-accounts";
            warn([warning.to_owned()]);
        }
    }

    /// The names that the user typed.
    fn as_typed(&self) -> Result<Scope> {
        Ok(Scope {
            users: self.user.clone(),
            accounts: self.account.clone(),
            partitions: self.partition.clone(),
            clusters: if self.every_cluster() { Vec::new() } else { self.clusters.clone() },
            nodes: nodes(&self.nodelist)?,
        })
    }

    pub fn every_cluster(&self) -> bool {
        self.clusters.iter().any(|cluster| cluster == "all")
    }
}

#[derive(clap::Args)]
#[command(
    next_help_heading = "Window (2026-03-01, 2026-03-01T14:00, 03/01, 14:00, today, now-7days, 7d)"
)]
pub struct Window {
    /// From this time on
    #[arg(short = 'S', long, visible_alias = "starttime", value_name = "TIME")]
    pub since: Option<String>,
    /// Up to this time
    #[arg(short = 'E', long, visible_alias = "endtime", value_name = "TIME")]
    pub until: Option<String>,
    /// One ISO week, such as 2026-W09. Without a value, this week so far
    #[arg(long, value_name = "YYYY-Www", conflicts_with_all = ["since", "until"])]
    week: Option<Option<String>>,
    /// One month, such as 2026-03. Without a value, this month so far
    #[arg(long, value_name = "YYYY-MM", conflicts_with_all = ["since", "until", "week"])]
    month: Option<Option<String>>,
}

impl Window {
    pub fn read(&self, now: UnixMs, zone: Zone) -> Result<WindowBounds, BadArgument> {
        let named = match (&self.week, &self.month) {
            (Some(Some(week)), _) => time_parse::week(week, zone)?,
            (Some(None), _) => CalendarUnit::Week.containing(now, zone),
            (_, Some(Some(month))) => time_parse::month(month, zone)?,
            (_, Some(None)) => CalendarUnit::Month.containing(now, zone),
            (None, None) => {
                let (since, until) = (self.since.as_deref(), self.until.as_deref());
                return time_parse::window_bounds(since, until, now, zone);
            }
        };
        Ok(named.into())
    }
}

#[derive(clap::Args)]
pub struct Database {
    /// Read this database file instead of asking the daemon
    #[arg(long, value_name = "FILE", help_heading = None::<&str>)]
    pub db: Option<PathBuf>,
}

impl Database {
    pub fn source<'a>(&self, config: &'a Config) -> Source<'a> {
        Source::new(self.db.clone(), config)
    }
}

const SLUID_DEADLINE: Duration = Duration::from_secs(4);

/// A job as a user names it on the command line.
#[derive(Clone)]
pub enum JobArgument {
    Id(JobId),
    Sluid(Sluid),
}

impl JobArgument {
    /// Records are kept by job id, so Slurm is asked which job a SLUID belongs to.
    pub fn id(&self, config: &Config) -> anyhow::Result<JobId> {
        match self {
            Self::Id(id) => Ok(*id),
            Self::Sluid(sluid) => {
                SlurmClient::new(&config.slurm, SLUID_DEADLINE).job_of_sluid(sluid)
            }
        }
    }
}

pub fn job_id(text: &str) -> Result<JobArgument, &'static str> {
    JobId::parse(text)
        .map(JobArgument::Id)
        .or_else(|| Sluid::parse(text).map(JobArgument::Sluid))
        .ok_or("give an id such as 123, 123_4 or 123+1, or a SLUID")
}

/// Job ids, with commas between them.
#[derive(Clone)]
pub struct JobIds(Vec<JobArgument>);

pub fn job_ids(text: &str) -> Result<JobIds, &'static str> {
    let ids = hostlist::expand(text)
        .ok()
        .and_then(|ids| ids.iter().map(|id| job_id(id.trim_end_matches("_*")).ok()).collect());
    ids.filter(|ids: &Vec<JobArgument>| !ids.is_empty())
        .map(JobIds)
        .ok_or("give an id such as 123, 123_4, 123_[1-8] or 123+1, or a SLUID")
}

pub fn all_ids(lists: &[JobIds], config: &Config) -> anyhow::Result<Vec<JobId>> {
    lists.iter().flat_map(|list| &list.0).map(|job| job.id(config)).collect()
}
