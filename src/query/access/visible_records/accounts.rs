//! Slurm's accounts, as one caller may see them.

use std::collections::BTreeSet;

use anyhow::Result;

use super::VisibleRecords;
use crate::model::accounts::AccountTree;
use crate::model::{Span, Visibility};

impl VisibleRecords<'_> {
    /// The whole tree, for a query's own use. Slurm can keep it private, so an answer must name
    /// only the accounts of records that the caller may see, and the parents of those.
    pub fn account_tree(&self) -> Result<AccountTree> {
        self.store.account_tree()
    }

    /// Leaves out the accounts in which the caller can see no job.
    pub fn keep_visible_accounts(&self, accounts: &mut BTreeSet<String>) -> Result<()> {
        if let Visibility::Only(caller, coordinated) = &self.visibility {
            let own = self.store.accounts_used_by(*caller)?;
            accounts.retain(|account| own.contains(account) || coordinated.contains(account));
        }
        Ok(())
    }

    /// True if the caller may see every job of an account and of all the accounts under it.
    pub fn shows_whole_account(&self, account: &str, tree: &AccountTree) -> bool {
        let shows = |name: &str| self.visibility.shows(None, Some(name));
        let with_sub_accounts = || tree.with_sub_accounts(&[account.to_owned()], &[]);
        self.shows_everything()
            || (shows(account) && with_sub_accounts().iter().all(|name| shows(name)))
    }

    // The methods below describe the store, and name no job and no user.

    /// The time from the first record to the present, or in a file to its last record.
    pub fn recorded_span(&self) -> Result<Option<Span>> {
        let now = self.store.now()?;
        Ok(self.store.first_record()?.map(|first| Span::new(first, now)))
    }

    /// The time after the last imported run in which no daemon recorded yet. It may be empty.
    pub fn gap_after_imports(&self) -> Result<Span> {
        let Some(imports) = self.store.imports_span()? else { return Ok(Span::default()) };
        let first_recorded = self.store.epochs()?.iter().map(|epoch| epoch.known.start).min();
        Ok(Span::new(imports.end, first_recorded.unwrap_or(self.store.now()?)))
    }

    pub fn are_of_one_node(&self) -> Result<bool> {
        self.store.is_node_store()
    }
}
