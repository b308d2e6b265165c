//! `sgpu health`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::flags::{self, Database, Filters, Output, Window};
use super::warn;
use crate::api::client;
use crate::config::Config;
use crate::config::time_parse::WindowBounds;
use crate::model::health::{AcknowledgeRequest, HealthDetail, HealthQuery, ProblemId};
use crate::model::{Coverage, GpuUuid, Span, UnixMs};
use crate::render::escape_control;
use crate::render::views::health::{self, Rows};
use crate::sys::clock;

/// This leaves time for the program to start and to end within a second.
const CHECK_TIMEOUT: Duration = Duration::from_millis(800);
const MAX_NOTE_CHARS: usize = 500;
/// The flags that choose what to list.
const SELECTION: [&str; 8] =
    ["subject", "db", "user", "me", "account", "partition", "nodelist", "clusters"];

#[derive(clap::Args)]
pub struct Args {
    /// Also show the history of these nodes, or of the GPU with this UUID
    #[arg(value_name = "NODES|UUID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    subject: Option<String>,
    /// Exit 1 with one line if this node has a critical problem now; for HealthCheckProgram and NHC
    #[arg(long, conflicts_with_all = SELECTION)]
    #[arg(conflicts_with_all = ["ack", "since", "until", "week", "month"])]
    #[arg(conflicts_with_all = ["json", "csv", "parsable2"])]
    pub check: bool,
    /// Stop listing these problems until they occur again. Only root may
    #[arg(long, value_name = "ID", value_delimiter = ',', alias = "acknowledge")]
    #[arg(conflicts_with_all = SELECTION, conflicts_with = "until")]
    ack: Vec<ProblemId>,
    /// With --ack, a note for the node's history
    #[arg(long, value_name = "TEXT", requires = "ack", value_parser = note)]
    note: Option<String>,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    output: Output,
}

fn note(text: &str) -> Result<String, String> {
    if text.chars().count() > MAX_NOTE_CHARS {
        return Err(format!("write at most {MAX_NOTE_CHARS} characters"));
    }
    Ok(text.to_owned())
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let now = clock::wall();
    let WindowBounds { since, until } = args.window.read(now, config.timezone)?;
    let gpu = args.subject.clone().filter(|subject| is_uuid(subject)).map(GpuUuid);
    // A card's history is short, and its earlier nodes are what it is asked for.
    let usual_start = if gpu.is_some() {
        UnixMs::EPOCH
    } else {
        until.unwrap_or(now) - HealthQuery::DEFAULT_LENGTH
    };
    let window = Span::new(since.unwrap_or(usual_start), until.unwrap_or(UnixMs::NEVER));
    if !args.ack.is_empty() {
        let request = AcknowledgeRequest { ids: args.ack.clone(), note: args.note.clone(), window };
        let problems = client::acknowledge(config, &request)?;
        return args.output.print(config.timezone, &Coverage::default(), |printer| {
            health::print_acknowledged(printer, &problems)
        });
    }

    let mut scope = args.filters.scope(&args.database.source(config))?;
    if gpu.is_none() {
        scope.nodes.extend(flags::nodes(args.subject.as_slice())?);
    }
    let rows = match (&args.subject, &scope.nodes[..]) {
        (Some(_), _) => Rows::History,
        (None, [_]) => Rows::ProblemsThenHistory,
        (None, _) => Rows::Problems,
    };
    let detail = if rows == Rows::Problems {
        HealthDetail::Problems
    } else {
        HealthDetail::ProblemsAndHistory
    };
    let reply = args.database.source(config).ask(&HealthQuery { scope, window, gpu, detail })?;
    args.filters.warn_of_unknown_names(&args.database.source(config), &[]);
    warn(reply.warnings);
    args.output.print(config.timezone, &reply.coverage, |printer| {
        health::print(printer, &reply.answer, rows)
    })
}

/// A node may be called `GPU-01`, so the length counts too.
fn is_uuid(subject: &str) -> bool {
    subject.strip_prefix("GPU-").is_some_and(|rest| {
        rest.len() >= 16 && rest.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
    })
}

/// A site drains the node when this exits with 1. So no failure of its own may do that, and even a
/// settings file on a disk that hangs must not hold it up.
pub fn check(config_file: Option<PathBuf>) -> ExitCode {
    let (sender, answer) = mpsc::channel();
    let ask = move || {
        let config = Config::load(config_file.as_deref());
        sender.send(config.and_then(|config| client::check_node(&config, CHECK_TIMEOUT)))
    };
    let reason = std::thread::Builder::new().spawn(ask).map_err(Into::into).and_then(|_| {
        let answer = answer.recv_timeout(CHECK_TIMEOUT);
        answer.unwrap_or_else(|_| Err(anyhow!("the daemon gave no answer in time")))
    });
    match reason {
        Ok(Some(reason)) => {
            // The exit code counts even if the line cannot be written.
            let _ = writeln!(io::stdout(), "{}", escape_control(&reason));
            ExitCode::FAILURE
        }
        Ok(None) => ExitCode::SUCCESS,
        Err(error) => {
            warn([format!("this node was not checked: {error:#}")]);
            ExitCode::SUCCESS
        }
    }
}
