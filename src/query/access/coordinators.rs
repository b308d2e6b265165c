//! The accounts that a caller may see because slurmdbd lists them as a coordinator.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::model::{Uid, UnixMs};
use crate::store::Store;

#[derive(Debug, Default, PartialEq)]
pub struct CoordinatedAccounts {
    pub granted: BTreeSet<String>,
    /// The accounts that slurmdbd has listed for the caller, but that they may not see now.
    pub withheld: BTreeSet<String>,
}

impl CoordinatedAccounts {
    /// The privacy rule knows an account only by its name. On a cluster with another slurmdbd that
    /// name may be another group's, so the right must hold wherever the account has records.
    pub fn of(caller: Uid, store: &Store, now: UnixMs) -> Result<Self> {
        let rights = store.coordinator_rights(caller)?;
        if rights.is_empty() {
            return Ok(Self::default());
        }
        let current: BTreeSet<(&String, &String)> = rights
            .iter()
            .filter(|right| right.is_current(now))
            .map(|right| (&right.cluster, &right.account))
            .collect();
        let mut granted: BTreeSet<String> =
            current.iter().map(|(_, account)| (*account).clone()).collect();
        for (cluster, account) in store.accounts_by_cluster()? {
            if granted.contains(&account)
                && !current.contains(&(&cluster, &account))
                && store.cluster_has_records(&cluster)?
            {
                granted.remove(&account);
            }
        }
        let listed = rights.iter().map(|right| right.account.clone());
        Ok(Self { withheld: listed.filter(|name| !granted.contains(name)).collect(), granted })
    }
}
