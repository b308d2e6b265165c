//! The flag that sums accounts along Slurm's tree.

use crate::model::accounts::AccountDepth;

#[derive(clap::Args)]
pub struct RollUp {
    /// Count sub-accounts as their parent at this depth of Slurm's tree. Depth 1, the default, is
    /// the accounts just under root
    #[arg(long = "roll-up", alias = "rollup", value_name = "DEPTH", value_parser = depth)]
    #[arg(num_args = 0..=1, default_missing_value = "1")]
    pub depth: Option<AccountDepth>,
}

fn depth(text: &str) -> Result<AccountDepth, &'static str> {
    let depth = text.parse().ok().filter(|depth| *depth > AccountDepth(0));
    depth.ok_or("give a depth of 1 or more, where 1 is the accounts just under root")
}
