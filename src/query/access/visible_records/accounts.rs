//! Slurm's accounts, as one caller may see them.

use std::collections::BTreeSet;

use anyhow::Result;

use super::VisibleRecords;
use crate::model::Visibility;
use crate::model::accounts::AccountTree;

impl VisibleRecords<'_> {
    /// The whole tree, for a query's own use. Slurm can keep it private, so an answer must name
    /// only the accounts of records that the caller may see, and the parents of those.
    pub fn account_tree(&self) -> Result<AccountTree> {
        self.store.account_tree()
    }

    /// Leaves out the accounts in which the caller can see no job.
    pub fn keep_visible_accounts(&self, accounts: &mut BTreeSet<String>) -> Result<()> {
        if let Visibility::Only(caller, coordinated) = &self.visibility {
            let own = self.store.accounts_with_records(Some(*caller))?;
            accounts.retain(|account| own.contains(account) || coordinated.contains(account));
        }
        Ok(())
    }
}
