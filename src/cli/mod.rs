//! The command line. Only here is an error printed and the exit code chosen.

mod accounts;
mod admin;
mod bill;
mod budget;
mod compose;
mod containers;
mod demand;
mod doctor;
mod flags;
mod free;
mod gpus;
mod graph;
mod groups;
mod health;
mod history;
mod idle;
mod import;
mod job;
mod logging;
mod queue;
mod report;
mod serve;
mod setup;
mod stream;
mod web;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::config::{BadArgument, Config, PATH_VARIABLE};
use crate::daemon::hook;
use crate::gpu;
use crate::host::container;
use crate::model::Vendor;
use crate::query::cluster::snapshot;
use crate::render::escape_control;
use crate::slurm::LIVE_COMMAND;
use crate::sys::systemd;

const NVIDIA_READER: &str = gpu::child_command(Vendor::Nvidia);
const AMD_READER: &str = gpu::child_command(Vendor::Amd);

/// Per-job GPU accounting for Slurm. With no command, it shows the queue and the free GPUs.
#[derive(Parser)]
#[command(name = "sgpu", version)]
struct Cli {
    /// The settings file [default: /etc/sgpu/sgpu.toml]
    #[arg(long, global = true, value_name = "FILE", env = PATH_VARIABLE)]
    #[arg(hide_env_values = true, display_order = 900)]
    config: Option<OsString>,
    #[command(flatten)]
    queue: queue::Args,
    #[command(subcommand)]
    command: Option<Command>,
}

impl Cli {
    fn config_file(&self) -> Option<PathBuf> {
        self.config.as_ref().filter(|path| !path.is_empty()).map(PathBuf::from)
    }
}

#[derive(Subcommand)]
enum Command {
    /// Show where a job could start now, or how long it would wait
    Free(free::Args),
    /// Show each GPU now, with its processes; or read saved nvidia-smi output
    Gpus(gpus::Args),
    /// Plot each GPU live. Also called gpu-graph
    Graph(graph::Args),
    /// List containers with their owners, CPUs and GPUs. Also called container-inspect
    Containers(containers::Args),
    #[command(name = LIVE_COMMAND, hide = true)]
    LiveReadings,
    /// Show the GPU memory that a Compose file promises to vLLM, SGLang and TGI
    Compose(compose::Args),
    /// List past and running jobs with their GPU use, newest first
    History(history::Args),
    /// Show one job in full, with each of its GPUs
    Job(job::Args),
    /// Show how GPU time was used in a week, or in any other period
    Report(report::Args),
    /// Show what each account owes for a month, or write its statement
    Bill(bill::Args),
    /// Show how much of each account's budget is used, and when it will run out
    Budget(budget::Args),
    /// Show whether to buy GPUs or split them: how full each type was, the waits, and what fits MIG
    Demand(demand::Args),
    /// Show jobs that hold idle GPUs, or what the idle policy did or would have done
    Idle(idle::Args),
    /// Show the GPUs and nodes that need attention, or check this node before it gets jobs
    Health(health::Args),
    /// Print each GPU's readings as JSON lines, or send them to Telegraf or Fluentd
    Stream(stream::Args),
    /// Serve these views as web pages that only you can open
    Web(web::Args),
    /// Import jobs that ran before sgpu was installed
    #[command(subcommand)]
    Import(import::Command),
    /// Record this node's jobs and GPUs, in the foreground
    Daemon,
    /// Collect every node's records and answer queries about the cluster, in the foreground
    Collector,
    /// Show the change that adds sgpu's hook to slurm.conf, and make it with --apply
    Setup(setup::Args),
    /// Check the installation, from the driver to the mail, and say how to fix each fault
    Doctor(doctor::Args),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    /// Back up, check and repair the records, retire nodes, or release the GPUs
    #[command(subcommand)]
    Admin(admin::Command),

    /// Tell the daemon that a job starts or ends; for Slurm's Prolog and Epilog. Always exits 0
    Hook {
        #[arg(value_parser = ["prolog", "epilog"])]
        kind: String,
    },
}

/// The names under which a link to this program runs one command.
const ALIASES: [(&str, &str); 2] = [("gpu-graph", "graph"), ("container-inspect", "containers")];

pub fn main() -> ExitCode {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    let program =
        PathBuf::from(if arguments.is_empty() { OsString::new() } else { arguments.remove(0) });
    if let Some((_, command)) = ALIASES.iter().find(|(name, _)| program.ends_with(name)) {
        arguments.insert(0, command.into());
    }
    // The hook never goes through the parser, whose errors exit with 2 and would drain the node.
    let mut words = arguments.iter().map(|argument| argument.to_string_lossy());
    let command = match words.next() {
        Some(flag) if flag == "--config" => words.nth(1),
        Some(flag) if flag.starts_with("--config=") => words.next(),
        first => first,
    };
    match command.as_deref() {
        Some("hook") if !matches!(words.next().as_deref(), Some("-h" | "--help")) => {
            hook::run(arguments)
        }
        Some(NVIDIA_READER) => gpu::serve(Vendor::Nvidia),
        Some(AMD_READER) => gpu::serve(Vendor::Amd),
        Some(container::CHILD_COMMAND) => container::serve(&words.next().unwrap_or_default()),
        _ => {
            let cli = Cli::parse_from([&OsString::from("sgpu")].into_iter().chain(&arguments));
            if matches!(&cli.command, Some(Command::Health(args)) if args.check) {
                return health::check(cli.config_file());
            }
            if let Err(error) = run(cli, command.as_deref()) {
                return fail(&error);
            }
        }
    }
    ExitCode::SUCCESS
}

fn run(cli: Cli, first_word: Option<&str>) -> Result<()> {
    if cli.command.is_some()
        && let Some(flag) = first_word
        && flag.starts_with('-')
    {
        return Err(BadArgument(format!(
            "put {flag} after the command's name, as in `sgpu COMMAND {flag}`"
        ))
        .into());
    }
    match cli.command {
        Some(Command::Daemon | Command::Collector) => logging::start_for_service(),
        // This command is a child of another sgpu, which reads its output.
        Some(Command::LiveReadings) => {}
        _ => logging::start_if_requested(),
    }
    let mut config = Config::load(cli.config_file().as_deref());
    if matches!(cli.command, Some(Command::Daemon | Command::Collector)) {
        config = config.map_err(systemd::needs_admin);
    }
    let config = config?;
    match cli.command {
        None => queue::run(&cli.queue, &config),
        Some(Command::Free(args)) => free::run(&args, &config),
        Some(Command::Gpus(args)) => gpus::run(&args, &config),
        Some(Command::Graph(args)) => graph::run(&args, &config),
        Some(Command::Containers(args)) => containers::run(&args, &config),
        Some(Command::LiveReadings) => {
            Ok(serde_json::to_writer(io::stdout().lock(), &snapshot::local_live(&config)?)?)
        }
        Some(Command::Compose(args)) => compose::run(&args, &config),
        Some(Command::History(args)) => history::run(&args, &config),
        Some(Command::Job(args)) => job::run(&args, &config),
        Some(Command::Budget(args)) => budget::run(&args, &config),
        Some(Command::Idle(args)) => idle::run(&args, &config),
        Some(Command::Health(args)) => health::run(&args, &config),
        Some(Command::Import(command)) => import::run(&command, &config),
        Some(Command::Report(args)) => report::run(&args, &config),
        Some(Command::Bill(args)) => bill::run(&args, &config),
        Some(Command::Demand(args)) => demand::run(&args, &config),
        Some(Command::Stream(args)) => stream::run(&args, &config),
        Some(Command::Web(args)) => web::run(&args, config),
        Some(Command::Daemon) => serve::daemon(config),
        Some(Command::Collector) => serve::collector(config),
        Some(Command::Setup(args)) => setup::run(&args, &config),
        Some(Command::Doctor(args)) => doctor::run(&args, &config),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sgpu", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Some(Command::ManPages { folder }) => Ok(clap_mangen::generate_to(Cli::command(), folder)?),
        Some(Command::Admin(command)) => admin::run(&command, &config),
        Some(Command::Hook { .. }) => unreachable!("`main` runs the hook before it parses"),
    }
}

fn fail(error: &anyhow::Error) -> ExitCode {
    // The reader, such as `head`, has had all that it wants.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    print_message(&format!("{error:#}"));
    let usual = if error.is::<BadArgument>() { 2 } else { 1 };
    ExitCode::from(systemd::exit_code(error).unwrap_or(usual))
}

/// Prints a message on standard error. If that fails, there is nowhere left to report it.
fn print_message(message: &str) {
    let _ = writeln!(
        io::stderr(),
        "sgpu: {}",
        message.lines().map(escape_control).collect::<Vec<String>>().join("\n")
    );
}

fn warn(warnings: impl IntoIterator<Item = String>) {
    for warning in warnings {
        print_message(&format!("warning: {warning}"));
    }
}
