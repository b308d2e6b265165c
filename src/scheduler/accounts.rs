//! Copies the accounts and their coordinators from slurmdbd into the store. It has a thread of its
//! own, so that a slow slurmdbd or directory service holds up no other task.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;

use super::{Service, TICK, Tasks, Thread};
use crate::host::process::user_id;
use crate::model::accounts::{AccountLink, AccountTree, ClusterAccounts};
use crate::model::{BootMs, Uid};
use crate::slurm::conf::SlurmConf;
use crate::slurm::{AccountListing, SlurmClient};
use crate::sys::clock;

const SACCTMGR_TIMEOUT: Duration = Duration::from_secs(60);

/// Starts the thread once slurm.conf names slurmdbd, so a site without one has no such thread. A
/// configless host may get its slurm.conf late.
pub(super) struct PendingReader {
    service: Service,
    /// This is None once the thread runs.
    next_look: Option<BootMs>,
}

impl PendingReader {
    pub fn new(service: Service) -> Self {
        Self { service, next_look: Some(clock::boot()) }
    }

    pub fn start_if_needed(&mut self, tasks: &Tasks) -> Result<()> {
        if self.next_look.is_none_or(|at| clock::boot() < at) {
            return Ok(());
        }
        self.next_look = Some(clock::boot() + tasks.config.slurm.accounts_interval);
        if tasks.slurm_conf().is_some_and(|conf| conf.uses_slurmdbd()) {
            start(&self.service)?;
            self.next_look = None;
        }
        Ok(())
    }
}

fn start(service: &Service) -> Result<()> {
    let interval = service.config.slurm.accounts_interval;
    let mut next_read = clock::boot();
    let thread = Thread { name: "accounts", tick: TICK.min(interval), work: "update the accounts" };
    service.repeat(thread, move |tasks, errors| {
        if clock::boot() >= next_read {
            errors.log_failure("read the accounts from slurmdbd", tasks.copy_accounts());
            next_read = clock::boot() + interval;
        }
    })
}

impl Tasks<'_> {
    fn copy_accounts(&self) -> Result<()> {
        let Some(conf) = self.slurm_conf().filter(SlurmConf::uses_slurmdbd) else { return Ok(()) };
        // Queries compare this with the wall clock, which they have even while it is not trusted.
        let read_at = clock::wall();
        let mut listing = SlurmClient::new(&self.config.slurm, SACCTMGR_TIMEOUT).accounts()?;
        if let Some((slurms_name, our_name)) = conf.cluster().zip(self.config.cluster.as_ref()) {
            for link in listing.links.iter_mut().filter(|link| link.cluster == slurms_name) {
                link.cluster.clone_from(our_name);
            }
        }
        let names: BTreeSet<&String> = listing.coordinators.values().flatten().collect();
        let uids = names.into_iter().filter_map(|name| Some((name.as_str(), user_id(name)?)));
        let clusters = by_cluster(&listing, self.store.account_tree()?, &uids.collect());
        self.store.put_accounts(&clusters, read_at)
    }
}

/// Works out who may see which account on each cluster that slurmdbd knows. `tree` is the stored
/// one, which also has the deleted accounts that slurmdbd has forgotten.
fn by_cluster(
    listing: &AccountListing,
    mut tree: AccountTree,
    uids: &BTreeMap<&str, Uid>,
) -> Vec<ClusterAccounts> {
    let links = || listing.links.iter().filter(|link| !link.parent.is_empty());
    tree.extend(links().cloned());
    let clusters: BTreeSet<&String> = listing.links.iter().map(|link| &link.cluster).collect();

    let mut all = Vec::new();
    for cluster in clusters {
        let mut found = ClusterAccounts { cluster: cluster.clone(), ..ClusterAccounts::default() };
        for AccountLink { account, parent, .. } in links().filter(|link| link.cluster == *cluster) {
            found.parents.insert(account.clone(), parent.clone());
        }
        let live_accounts = listing.coordinators.keys().map(String::as_str);
        for account in live_accounts.chain(tree.accounts_of(cluster)) {
            // A deleted account has no coordinators, so its past goes to those of its parent.
            let path = tree.path_to_root(cluster, account);
            let names = path.into_iter().find_map(|name| listing.coordinators.get(name));
            let known = names.into_iter().flatten().filter_map(|name| uids.get(name.as_str()));
            found.coordinators.extend(known.map(|uid| (*uid, account.to_owned())));
        }
        all.push(found);
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deleted_account_goes_to_its_parents_coordinators_and_an_unknown_user_gets_nothing() {
        let link = |account: &str, parent: &str| AccountLink {
            cluster: "lab".into(),
            account: account.into(),
            parent: parent.into(),
        };
        let listing = AccountListing {
            links: vec![
                link("root", ""),
                link("vision", "root"),
                link("deleted", "vision"),
                link("moved", "root"),
            ],
            coordinators: [("root", vec![]), ("vision", vec!["alice", "gone"]), ("moved", vec![])]
                .map(|(account, names)| {
                    (account.to_owned(), names.into_iter().map(str::to_owned).collect())
                })
                .into(),
        };
        let stored = AccountTree::of_words("lab:purged>deleted lab:moved>vision far:other>vision");
        let [lab] = &by_cluster(&listing, stored, &[("alice", Uid(7))].into())[..] else {
            panic!("slurmdbd knows one cluster");
        };
        let expected = ["deleted", "purged", "vision"].map(|account| (Uid(7), account.to_owned()));
        assert_eq!(lab.coordinators, expected.into());
        assert_eq!(Vec::from_iter(lab.parents.keys()), ["deleted", "moved", "vision"]);
    }
}
