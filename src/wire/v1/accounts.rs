//! The JSON form of the queries about accounts and their budgets.

use serde::{Deserialize, Serialize};

use super::encode;
use crate::model::accounts::SubAccountsQuery;

#[derive(Serialize, Deserialize)]
#[serde(remote = "SubAccountsQuery")]
struct SubAccountsQueryV1 {
    accounts: Vec<String>,
    clusters: Vec<String>,
}
encode!(SubAccountsQuery as SubAccountsQueryV1);
