//! Emails the owners of a budget when its use reaches a threshold.

use anyhow::Result;
use lettre::message::Mailbox;

use super::Tasks;
use crate::config::Config;
use crate::model::budget::{BudgetGrant, BudgetQuery};
use crate::model::email::Email;
use crate::model::{BootMs, Millis};
use crate::render::views::budget::BudgetEmail;
use crate::sys::clock;

const CHECK_INTERVAL: Millis = Millis::QUARTER;

/// What the scheduler keeps from one check of the budgets to the next.
#[derive(Default)]
pub(super) struct BudgetChecks {
    /// This is None until the first check.
    last_check: Option<BootMs>,
    logged_warnings: Vec<String>,
}

impl BudgetChecks {
    pub fn is_due(&self, config: &Config) -> bool {
        !config.billing.budgets.is_empty()
            && self.last_check.is_none_or(|at| clock::boot() - at >= CHECK_INTERVAL)
    }

    pub fn check(&mut self, tasks: &Tasks) -> Result<()> {
        let is_first = self.last_check.replace(clock::boot()).is_none();
        let warnings = tasks.email_budget_owners()?;
        // At the first check slurmdbd may not have been read, so an account may only seem unknown.
        if !is_first && warnings != self.logged_warnings {
            for warning in &warnings {
                tracing::warn!("{warning}");
            }
            self.logged_warnings = warnings;
        }
        Ok(())
    }
}

impl Tasks<'_> {
    /// Returns the warnings about budgets whose owners cannot be told anything.
    fn email_budget_owners(&self) -> Result<Vec<String>> {
        let mut reply = self.query(&BudgetQuery {
            accounts: Vec::new(),
            with_sub_accounts: false,
            since: Some(self.now()),
            until: None,
        })?;
        for budget in &reply.answer.budgets {
            let Some(percent) = budget.highest_reached(&self.config.billing.budget_thresholds.0)
            else {
                continue;
            };
            let owners = owners(&budget.grant, self.config);
            if owners.is_empty() {
                reply.warnings.push(format!(
                    "the account {:?} has used {percent}% of its budget, and there is nobody to \
                     tell: set `mail_to` in its [[billing.budgets]]",
                    budget.grant.account
                ));
                continue;
            }
            let BudgetEmail { subject, text } =
                BudgetEmail::new(budget, percent, &reply.coverage, self.config.timezone);
            let emails = owners.iter().map(|to| self.mailer.write(to, &subject, &text, &[]));
            let emails = emails.collect::<Result<Vec<Email>>>()?;
            self.store.notify_of_budget_once(&budget.grant, percent, &emails, self.now())?;
        }
        Ok(reply.warnings)
    }
}

/// The budget's own recipients or, if it has none, those of its account's reports and statements.
fn owners<'a>(grant: &BudgetGrant, config: &'a Config) -> Vec<&'a Mailbox> {
    let entries = config.billing.budgets.iter().filter(|budget| budget.grant == *grant);
    let mut owners: Vec<&Mailbox> = entries.flat_map(|budget| &budget.mail_to).collect();
    if owners.is_empty() {
        for by_account in [&config.report.accounts, &config.billing.accounts] {
            owners.extend(by_account.get(&grant.account).into_iter().flat_map(|to| &to.0));
        }
    }
    owners.sort_by_key(|owner| &owner.email);
    owners.dedup_by_key(|owner| &owner.email);
    owners
}
