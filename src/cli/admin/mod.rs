//! `sgpu admin`.

pub mod check;
pub mod rejected;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::flags;
use crate::api::client::{self, CollectorClient};
use crate::config::{Config, time_parse};
use crate::model::query::GpusQuery;
use crate::query::Source;
use crate::render::escape_control;
use crate::sys::{clock, exec};
use crate::wire::v1::Retirement;
use crate::wire::v1::routes::RETIRE;

use crate::store::{DbLocation, Store};
use crate::sys::state_dir::COLLECTOR_FILE;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Stop reading this node's GPUs, for a reset or a MIG change. Jobs are still recorded
    Release,
    /// Start reading the GPUs again after `sgpu admin release`
    Resume,
    /// Stop counting nodes that are gone for good as capacity. Their records stay
    Retire {
        /// A node, or a list such as gpu[01-04]
        nodes: String,
        /// The nodes' cluster, if several clusters have nodes with these names
        #[arg(short = 'M', long, alias = "clusters")]
        cluster: Option<String>,
        /// When the nodes were removed [default: now]
        #[arg(short = 'S', long, value_name = "TIME")]
        since: Option<String>,
    },
    /// Write a copy of the store to a new SQLite file, while it is in use
    Backup {
        /// The file to create
        file: PathBuf,
        #[command(flatten)]
        store: StoreArgs,
    },
    /// Check the store for corruption, for wrong sums and for damage by a wrong clock
    Check {
        /// Repair what a wrong clock has done, after making a backup. Stop a node's daemon first
        #[arg(long)]
        repair: bool,
        #[command(flatten)]
        store: StoreArgs,
    },
    /// List the rows that the collector could not store, and retry or delete them
    Rejected(rejected::Args),
    /// Copy a collector's SQLite store, or a backup, into the empty PostgreSQL that `database` names
    Move {
        /// The SQLite file to copy [default: collector.db in the state folder]
        file: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct StoreArgs {
    /// The database file [default: the collector's if this host has one, else the daemon's]
    #[arg(long, value_name = "FILE")]
    db: Option<PathBuf>,
}

impl StoreArgs {
    fn location(&self, config: &Config) -> Result<DbLocation> {
        let file = config.state_dir.join(COLLECTOR_FILE);
        match &self.db {
            Some(file) => Ok(DbLocation::File(file.clone())),
            None if config.collector.database.is_some() || file.exists() => {
                DbLocation::of_collector(config)
            }
            None => Ok(DbLocation::of_node(config)),
        }
    }
}

fn print_line(text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", escape_control(text))?)
}

pub fn run(command: &Command, config: &Config) -> Result<()> {
    match command {
        Command::Release => {
            client::release_gpus(config)?;
            print_line(
                "The daemon has let go of the GPUs, and jobs' time is unmeasured until \
                 `sgpu admin resume`.",
            )
        }
        Command::Resume => {
            client::resume_gpus(config)?;
            let problems = Source::Service(config).ask(&GpusQuery { scope: None })?.warnings;
            super::warn(problems);
            print_line("The daemon asks the driver for readings again.")
        }
        Command::Retire { nodes, cluster, since } => {
            retire(nodes, cluster.as_ref(), since.as_deref(), config)
        }
        Command::Backup { file, store } => {
            let location = store.location(config)?;
            Store::open_read_only(&location)?.backup(file)?;
            print_line(&format!("Copied {location} to {}.", file.display()))
        }
        Command::Check { store, repair: false } => check::check(&store.location(config)?),
        Command::Check { store, repair: true } => check::repair(&store.location(config)?, config),
        Command::Rejected(args) => rejected::run(args, config),
        Command::Move { file } => {
            move_store(&file.clone().unwrap_or(config.state_dir.join(COLLECTOR_FILE)), config)
        }
    }
}

fn retire(
    nodes: &str,
    cluster: Option<&String>,
    since: Option<&str>,
    config: &Config,
) -> Result<()> {
    let at = time_parse::instant(since.unwrap_or("now"), clock::wall(), config.timezone)?;
    let collector = CollectorClient::new(&config.collector)?
        .context("only a collector has nodes to retire: set `url` under [collector]")?;
    for node in flags::nodes(&[nodes.to_owned()])? {
        let retirement = Retirement { node, cluster: cluster.cloned(), at };
        exec::block_on(collector.post::<()>(RETIRE, &retirement, None, Duration::from_secs(30)))?;
        print_line(&format!("{} is retired.", retirement.node))?;
    }
    Ok(())
}

fn move_store(file: &Path, config: &Config) -> Result<()> {
    ensure!(
        config.collector.database.is_some(),
        "the config names no PostgreSQL database to move to: set `database = \"postgres://...\"` under [collector]"
    );
    let source = Store::open_read_only(&DbLocation::File(file.to_owned()))?;
    let location = DbLocation::of_collector(config)?;
    Store::open(&location, config.timezone)?.fill_from(&source)?;
    print_line(&format!(
        "Copied {} into {location}. Start the collector; the file was left as it is.",
        file.display()
    ))
}
