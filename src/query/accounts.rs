//! The query behind `--sub-accounts`.

use anyhow::{Result, ensure};

use super::{Basis, Query, QueryContext};
use crate::model::UnixMs;
use crate::model::accounts::{NO_TREE, SubAccountsQuery};
use crate::model::query::Scope;
use crate::wire::v1::routes;

impl Query for SubAccountsQuery {
    const ROUTE: &'static str = routes::SUB_ACCOUNTS;
    type Answer = Vec<String>;

    fn answer(&self, context: &QueryContext, _: &mut Vec<String>) -> Result<Vec<String>> {
        let tree = context.records.account_tree()?;
        ensure!(!tree.is_empty(), "cannot use --sub-accounts: {NO_TREE}");
        let mut accounts = tree.with_sub_accounts(&self.accounts, &self.clusters);
        context.records.keep_visible_accounts(&mut accounts)?;
        // The given accounts always stay, since a filter with no account would match every job.
        accounts.retain(|account| !self.accounts.contains(account));
        Ok(self.accounts.iter().cloned().chain(accounts).collect())
    }

    fn basis(&self, _: &Vec<String>) -> Basis {
        Basis { scope: Scope::default(), until: UnixMs::EPOCH }
    }
}
