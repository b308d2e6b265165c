//! The copy of slurmdbd's accounts, the rights that come from it, and the notices about budgets.

use super::*;
use crate::model::accounts::{AccountTree, ClusterAccounts, CoordinatorRight};
use crate::model::budget::BudgetGrant;
use crate::model::email::Email;

on_both!(a_read_replaces_the_rights_of_its_own_clusters, two_collectors_email_a_threshold_once);

fn a_read_replaces_the_rights_of_its_own_clusters(kind: Kind) {
    let server = Server::new(kind);
    let store = server.open();
    let read = |cluster: &str, account: &str, parent: &str, at: UnixMs| {
        let listed = ClusterAccounts {
            cluster: cluster.into(),
            parents: [(account.to_owned(), parent.to_owned())].into(),
            coordinators: [(Uid(7), account.to_owned())].into(),
        };
        store.put_accounts(&[listed], at).unwrap();
    };
    let later = T0 + Millis::HOUR;
    read("lab", "deleted", "root", T0);
    read("far", "speech", "root", T0);
    read("lab", "vision", "root", T0);
    read("lab", "vision", "science", later);

    let expected = "lab:deleted>root lab:vision>science far:speech>root";
    assert_eq!(store.account_tree().unwrap(), AccountTree::of_words(expected));
    let mut rights = store.coordinator_rights(Uid(7)).unwrap();
    rights.sort_by_key(|right| right.confirmed);
    let right = |cluster: &str, account: &str, confirmed| CoordinatorRight {
        cluster: cluster.into(),
        account: account.into(),
        confirmed,
    };
    assert_eq!(rights, [right("far", "speech", T0), right("lab", "vision", later)]);
    assert_eq!(store.coordinator_rights(Uid(8)).unwrap(), []);
    assert_eq!(store.accounts_by_cluster().unwrap(), []);
    assert!(store.accounts_used_by(Uid(7)).unwrap().is_empty());
    assert!(!store.cluster_has_records("lab").unwrap());
}

fn two_collectors_email_a_threshold_once(kind: Kind) {
    let server = Server::new(kind);
    let stores = [server.open(), server.open()];
    for (granted, percent, expected_emails) in
        [(1, 75, 1), (1, 75, 0), (1, 100, 1), (1, 90, 0), (2, 75, 1), (1, 100, 0)]
    {
        let grant = BudgetGrant {
            account: "vision".into(),
            granted: Millis(granted),
            from: "2026-10-01".parse().unwrap(),
            until: "2027-04-01".parse().unwrap(),
        };
        for store in &stores {
            let email = Email { to: "pi@lab.test".into(), content: b"text".to_vec() };
            store.notify_of_budget_once(&grant, percent, &[email], T0).unwrap();
        }
        let queued = std::iter::from_fn(|| stores[0].take_email(T0).unwrap());
        assert_eq!(queued.count(), expected_emails, "{granted} {percent}");
    }
}
