//! The query behind `sgpu budget`, and behind the emails about budgets.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::missing_records::import_gap_warning;
use super::{Basis, Query, QueryContext};
use crate::accounting::budget::{self, DailyUse};
use crate::model::accounts::AccountTree;
use crate::model::breakdown::{BreakdownQuery, CalendarUnit, Dimension};
use crate::model::budget::{BudgetGrant, BudgetQuery, Budgets};
use crate::model::names::{NamesQuery, did_you_mean};
use crate::model::query::Scope;
use crate::model::{Span, UnixMs};
use crate::wire::v1::routes;

impl Query for BudgetQuery {
    const ROUTE: &'static str = routes::BUDGETS;
    type Answer = Budgets;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<Budgets> {
        let QueryContext { records, config } = context;
        ensure!(
            config.collector.urls().is_empty() || !records.are_of_one_node()?,
            "budgets need the collector's records, and these are one node's, which have only a \
             part of each account's use. If the collector does not answer, run `sgpu doctor`"
        );
        let tree = records.account_tree()?;
        let grants = self.selected_grants(context, &tree, warnings);
        let unknown_accounts = report_unknown_accounts(&grants, context, &tree, warnings)?;

        let mut recorded = records.recorded_span()?;
        if let Some(span) = &mut recorded {
            span.end = span.end.min(self.until.unwrap_or(UnixMs::NEVER));
        }
        let periods = grants.iter().map(|grant| budget::period(grant, config.timezone));
        let counted = periods.map(|period| period.within(recorded.unwrap_or_default()));
        warnings.extend(import_gap_warning(counted, context)?);
        let daily = daily_use(&grants, recorded.unwrap_or_default(), context, &tree, warnings)?;
        let status = |(grant, daily): (&&BudgetGrant, &DailyUse)| match recorded {
            Some(recorded) if !unknown_accounts.contains(&grant.account) => {
                budget::status(grant, daily, recorded, config.timezone)
            }
            _ => budget::unknown(grant),
        };
        Ok(Budgets { recorded, budgets: grants.iter().zip(&daily).map(status).collect() })
    }

    fn basis(&self, _: &Budgets) -> Basis {
        Basis { scope: Scope::default(), until: self.until.unwrap_or(UnixMs::NEVER) }
    }
}

impl BudgetQuery {
    /// The budgets that are asked for, and whose accounts the caller may see whole.
    fn selected_grants<'a>(
        &self,
        context: &QueryContext<'a>,
        tree: &AccountTree,
        warnings: &mut Vec<String>,
    ) -> Vec<&'a BudgetGrant> {
        let all = context.config.billing.budgets.iter().map(|budget| &budget.grant);
        let mut grants: Vec<&BudgetGrant> =
            all.filter(|grant| context.records.shows_whole_account(&grant.account, tree)).collect();

        if !self.accounts.is_empty() {
            let visible: BTreeSet<&String> = grants.iter().map(|grant| &grant.account).collect();
            let mut selected = BTreeSet::new();
            for account in &self.accounts {
                let mut accounts = BTreeSet::from([account.clone()]);
                if self.with_sub_accounts {
                    accounts = tree.with_sub_accounts(std::slice::from_ref(account), &[]);
                }
                if !accounts.iter().any(|name| visible.contains(name)) {
                    warnings.push(format!(
                        "the account {account:?} has no budget that you may see.{}",
                        did_you_mean(account, visible.iter().copied())
                    ));
                }
                selected.extend(accounts);
            }
            grants.retain(|grant| selected.contains(&grant.account));
        }
        grants.retain(|grant| {
            let period = budget::period(grant, context.config.timezone);
            self.since.is_none_or(|since| period.end > since)
                && self.until.is_none_or(|until| period.start < until)
        });
        grants.sort_by_key(|grant| (&grant.account, grant.from));
        grants
    }
}

/// Warns of the accounts that neither slurmdbd nor any record names, and returns them.
fn report_unknown_accounts(
    grants: &[&BudgetGrant],
    context: &QueryContext,
    tree: &AccountTree,
    warnings: &mut Vec<String>,
) -> Result<BTreeSet<String>> {
    let known = context.records.names(&NamesQuery::default())?.accounts;
    let mut unknown: BTreeSet<String> = grants.iter().map(|grant| grant.account.clone()).collect();
    unknown.retain(|account| !known.contains(account));
    let cause = if tree.is_empty() {
        "has no recorded job, and sgpu has no list of accounts from slurmdbd"
    } else {
        "is not in slurmdbd and has no recorded job"
    };
    for account in &unknown {
        warnings.push(format!(
            "[[billing.budgets]] names the account {account:?}, which {cause}.{}",
            did_you_mean(account, &known)
        ));
    }
    Ok(unknown)
}

/// Sums the use that counts against each grant. The records are read once for all grants, and a
/// month at a time, so that years of many accounts need little memory.
fn daily_use(
    grants: &[&BudgetGrant],
    recorded: Span,
    context: &QueryContext,
    tree: &AccountTree,
    warnings: &mut Vec<String>,
) -> Result<Vec<DailyUse>> {
    let zone = context.config.timezone;
    let periods: Vec<Span> = grants.iter().map(|grant| budget::period(grant, zone)).collect();
    let start = periods.iter().map(|period| period.start).min().unwrap_or_default();
    let end = periods.iter().map(|period| period.end).max().unwrap_or_default();
    // The window begins at a midnight, so that its first day comes from the day caches too.
    let first_day = CalendarUnit::Day.containing(recorded.start, zone);
    let whole = Span::new(start, end).within(Span::new(first_day.start, recorded.end));

    let mut daily = vec![DailyUse::new(); grants.len()];
    let mut is_rounded = false;
    for month in whole.cut_at(CalendarUnit::Month.boundaries(whole, zone)) {
        let mut positions: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        for (position, grant) in grants.iter().enumerate() {
            if !periods[position].within(month).is_empty() {
                positions.entry(&grant.account).or_default().push(position);
            }
        }
        if positions.is_empty() {
            continue;
        }
        let by = [Dimension::Cluster, Dimension::Account];
        let mut query = BreakdownQuery::new(month, Scope::default(), &by);
        query.cuts.extend(CalendarUnit::Day.boundaries(month, zone));
        let breakdown = context.records.breakdown(&query)?;
        is_rounded |= breakdown.rounded;
        for row in breakdown.rows {
            let Some(account) = row.labels.account.name() else { continue };
            let cluster = row.labels.cluster.name().unwrap_or_default();
            let at = row.period.start.max(month.start);
            let path = tree.path_to_root(cluster, account);
            for &position in path.iter().filter_map(|name| positions.get(name)).flatten() {
                if periods[position].contains(at) {
                    *daily[position].entry(zone.date(at)).or_default() += row.usage.allocated;
                }
            }
        }
    }
    if is_rounded {
        warnings.push(
            "the detail to cut some old records exactly has expired, so a budget's use may be off \
             by a part of a day"
                .to_owned(),
        );
    }
    Ok(daily)
}
