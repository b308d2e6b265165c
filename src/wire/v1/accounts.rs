//! The JSON form of the queries about accounts and their budgets.

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};

use super::encode;
use crate::model::accounts::SubAccountsQuery;
use crate::model::budget::{BudgetGrant, BudgetQuery, BudgetState, BudgetStatus, Budgets};
use crate::model::{Millis, Span, UnixMs};

#[derive(Serialize, Deserialize)]
#[serde(remote = "SubAccountsQuery")]
struct SubAccountsQueryV1 {
    accounts: Vec<String>,
    clusters: Vec<String>,
}
encode!(SubAccountsQuery as SubAccountsQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "BudgetQuery")]
struct BudgetQueryV1 {
    accounts: Vec<String>,
    with_sub_accounts: bool,
    since: Option<UnixMs>,
    until: Option<UnixMs>,
}
encode!(BudgetQuery as BudgetQueryV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Budgets")]
struct BudgetsV1 {
    recorded: Option<Span>,
    budgets: Vec<BudgetStatus>,
}
encode!(Budgets as BudgetsV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "BudgetStatus")]
struct BudgetStatusV1 {
    #[serde(with = "BudgetGrantV1")]
    grant: BudgetGrant,
    state: Option<BudgetState>,
    used: Option<Millis>,
    counted_from: Option<UnixMs>,
    pace: Option<Millis>,
    runs_out: Option<NaiveDate>,
}
encode!(BudgetStatus as BudgetStatusV1);

#[derive(Serialize, Deserialize)]
#[serde(remote = "BudgetGrant")]
struct BudgetGrantV1 {
    account: String,
    granted: Millis,
    from: NaiveDate,
    until: NaiveDate,
}
