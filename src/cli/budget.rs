//! `sgpu budget`.

use anyhow::Result;

use super::flags::{Database, Output, Window};
use super::warn;
use crate::config::Config;
use crate::config::time_parse::WindowBounds;
use crate::model::budget::BudgetQuery;
use crate::render::views::budget;
use crate::sys::clock;

#[derive(clap::Args)]
#[command(after_help = "--since leaves out the budgets that had ended by then, and --until shows \
    the budgets as they stood then. A budget is always for a whole account, so there are no \
    filters by user, partition or node.")]
pub struct Args {
    /// Only the budgets of these accounts
    #[arg(short = 'A', long, value_delimiter = ',', alias = "accounts")]
    account: Vec<String>,
    /// With -A, also those of the accounts under them in Slurm's tree
    #[arg(long, requires = "account", alias = "subaccounts")]
    sub_accounts: bool,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let zone = config.timezone;
    let WindowBounds { since, until } = args.window.read(clock::wall(), zone)?;
    let query = BudgetQuery {
        accounts: args.account.clone(),
        with_sub_accounts: args.sub_accounts,
        since,
        until,
    };
    let reply = args.database.source(config).ask(&query)?;
    warn(reply.warnings);
    warn(budget::uncounted_use_warning(&reply.answer, zone));
    args.output.print(zone, &reply.coverage, |printer| budget::print(printer, &reply.answer))
}
