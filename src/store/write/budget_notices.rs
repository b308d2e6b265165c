//! Which thresholds the owners of each budget have been told of. It is kept in the database, so
//! that neither a restart nor a second collector tells them again.

use anyhow::Result;

use crate::model::UnixMs;
use crate::model::budget::BudgetGrant;
use crate::model::email::Email;
use crate::store::Store;
use crate::store::sql::row::params;

/// A budget whose amount or period has changed is a new budget.
fn key(grant: &BudgetGrant) -> String {
    let BudgetGrant { account, granted, from, until } = grant;
    format!("{from} {until} {granted} {account}")
}

impl Store {
    /// Queues the emails about a threshold, unless it or a higher one has had its emails.
    pub fn notify_of_budget_once(
        &self,
        grant: &BudgetGrant,
        percent: u32,
        emails: &[Email],
        now: UnixMs,
    ) -> Result<()> {
        let key = key(grant);
        let is_new = || {
            let sql = "SELECT percent FROM budget_notice WHERE budget = ?";
            anyhow::Ok(self.db.one::<u32>(sql, &params![key])? < Some(percent))
        };
        // Usually there is nothing new, and a look does not need the write lock.
        if !is_new()? {
            return Ok(());
        }
        self.write(|| {
            if !is_new()? {
                return Ok(());
            }
            for email in emails {
                self.add_to_outbox(email, now)?;
            }
            self.db.upsert("budget_notice", "budget", "budget, percent", &params![key, percent])
        })
    }
}
