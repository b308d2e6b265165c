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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::accounts::ClusterAccounts;
    use crate::model::import::{Import, ImportedGpus};
    use crate::model::{Job, Millis, RawJobId, Share, Span, Zone};
    use crate::store::DbLocation;

    #[test]
    fn a_right_must_be_current_on_every_cluster_where_the_account_has_records() {
        let folder = tempfile::tempdir().unwrap();
        let location = DbLocation::File(folder.path().join("db"));
        let store = Store::open(&location, Zone::named("UTC").unwrap()).unwrap();
        let start = UnixMs::from_seconds(1_800_000_000);
        let import = |id: u32, cluster: &str, account: &str| Import {
            cluster: Some(cluster.into()),
            job: Job { raw_id: RawJobId(id), account: Some(account.into()), ..Job::default() },
            span: Span::new(start, start + Millis::HOUR),
            gpus: vec![ImportedGpus {
                count: 1,
                share: Share::WHOLE,
                held: Millis::HOUR,
                ..ImportedGpus::default()
            }],
            cpu_time: None,
            ram_peak: None,
        };
        let runs =
            [import(1, "lab", "speech"), import(2, "lab", "vision"), import(3, "far", "vision")];
        store.import(&runs).unwrap();

        let confirm = |cluster: &str, at: UnixMs| {
            let listed = ClusterAccounts {
                cluster: cluster.into(),
                coordinators: ["speech", "vision"].map(|name| (Uid(7), name.to_owned())).into(),
                ..ClusterAccounts::default()
            };
            store.put_accounts(&[listed], at).unwrap();
        };
        let after = |minutes: i64| start + Millis::seconds(60 * minutes);
        let granted = |uid: u32, minutes: i64| {
            Vec::from_iter(
                CoordinatedAccounts::of(Uid(uid), &store, after(minutes)).unwrap().granted,
            )
        };
        confirm("lab", after(30));
        assert_eq!(granted(7, 30), ["speech"]);
        confirm("far", after(0));
        assert_eq!(granted(7, 59), ["speech", "vision"]);
        assert_eq!(granted(7, 60), ["speech"]);
        assert!([granted(8, 30), granted(7, 90), granted(7, -60)].iter().all(Vec::is_empty));
    }
}
