//! Slurm's tree of accounts, and their coordinators, as slurmdbd has them.

use std::collections::{BTreeMap, BTreeSet};

use super::{Millis, Uid, UnixMs, number};

/// The warning or error for a request that needs the tree, when there is none.
pub const NO_TREE: &str = "sgpu does not know which accounts are under which. The collector, or a \
    daemon that has none, reads that from slurmdbd with sacctmgr";
/// The account at the top of every tree.
const ROOT: &str = "root";

number! {
    /// How far down the tree an account is. The accounts just under `root` are at depth 1.
    AccountDepth(u32)
}

/// The parent of each account. Slurm has one tree for each cluster, and they may differ.
///
/// A deleted account stays where it last was, since its past use still belongs to its parent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AccountTree {
    /// The keys are the cluster, and then the account.
    parents: BTreeMap<String, BTreeMap<String, String>>,
}

/// One account's place in the tree of one cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct AccountLink {
    pub cluster: String,
    pub account: String,
    pub parent: String,
}

/// A later link replaces an earlier one of the same account and cluster.
impl Extend<AccountLink> for AccountTree {
    fn extend<I: IntoIterator<Item = AccountLink>>(&mut self, links: I) {
        for AccountLink { cluster, account, parent } in links {
            self.parents.entry(cluster).or_default().insert(account, parent);
        }
    }
}

impl FromIterator<AccountLink> for AccountTree {
    fn from_iter<I: IntoIterator<Item = AccountLink>>(links: I) -> Self {
        let mut tree = Self::default();
        tree.extend(links);
        tree
    }
}

impl AccountTree {
    pub fn is_empty(&self) -> bool {
        self.parents.is_empty()
    }

    pub fn parent(&self, cluster: &str, account: &str) -> Option<&str> {
        self.parents.get(cluster)?.get(account).map(String::as_str)
    }

    /// The accounts of all clusters, `root` included.
    pub fn names(&self) -> BTreeSet<&str> {
        let links = self.parents.values().flatten();
        links.flat_map(|(account, parent)| [account.as_str(), parent.as_str()]).collect()
    }

    /// The accounts that have sub-accounts on some cluster.
    pub fn parent_names(&self) -> BTreeSet<&str> {
        self.parents.values().flat_map(BTreeMap::values).map(String::as_str).collect()
    }

    /// The accounts of one cluster, without `root`.
    pub fn accounts_of(&self, cluster: &str) -> impl Iterator<Item = &str> {
        self.parents.get(cluster).into_iter().flat_map(BTreeMap::keys).map(String::as_str)
    }

    /// Lists an account, its parent, and so on up to the top.
    pub fn path_to_root<'a>(&'a self, cluster: &str, account: &'a str) -> Vec<&'a str> {
        let mut path = vec![account];
        let mut current = account;
        // The last places of deleted accounts are from different times, so they can form a loop.
        while let Some(parent) = self.parent(cluster, current)
            && !path.contains(&parent)
        {
            path.push(parent);
            current = parent;
        }
        path
    }

    /// The account at `depth` that an account is under. An account that is not deeper than that,
    /// or that the tree lacks, stays itself.
    pub fn rolled_up<'a>(
        &'a self,
        cluster: &str,
        account: &'a str,
        depth: AccountDepth,
    ) -> &'a str {
        let path = self.path_to_root(cluster, account);
        let mut from_the_top = path.into_iter().rev().skip_while(|name| *name == ROOT);
        from_the_top.nth(depth.0.saturating_sub(1) as usize).unwrap_or(account)
    }

    /// The given accounts, and those under them on any of `clusters`. No clusters means all.
    pub fn with_sub_accounts(&self, accounts: &[String], clusters: &[String]) -> BTreeSet<String> {
        let mut all: BTreeSet<String> = accounts.iter().cloned().collect();
        for cluster in self.parents.keys() {
            if !clusters.is_empty() && !clusters.contains(cluster) {
                continue;
            }
            for account in self.accounts_of(cluster) {
                let path = self.path_to_root(cluster, account);
                if accounts.iter().any(|given| path.contains(&given.as_str())) {
                    all.insert(account.to_owned());
                }
            }
        }
        all
    }
}

/// What one read of slurmdbd says about one cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterAccounts {
    pub cluster: String,
    /// The parent of each account. Accounts that are left out keep the parent that is stored.
    pub parents: BTreeMap<String, String>,
    /// Each coordinator, with each account that they may see.
    pub coordinators: BTreeSet<(Uid, String)>,
}

/// A coordinator's right to see an account on one cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct CoordinatorRight {
    pub cluster: String,
    pub account: String,
    /// The wall clock's time when slurmdbd last listed the right.
    pub confirmed: UnixMs,
}

impl CoordinatorRight {
    /// While slurmdbd does not answer, a right lasts this long.
    pub const LIFETIME: Millis = Millis::HOUR;

    /// A time far in the future does not count either, since it comes from a wrong clock.
    pub fn is_current(&self, now: UnixMs) -> bool {
        (now - self.confirmed).abs() < Self::LIFETIME
    }
}

/// The query for some accounts and all that are under them.
#[derive(Clone, Debug)]
pub struct SubAccountsQuery {
    pub accounts: Vec<String>,
    pub clusters: Vec<String>,
}

#[cfg(test)]
impl AccountTree {
    /// Takes words such as `lab:vision>science`, which puts `vision` under `science` on `lab`.
    pub fn of_words(words: &str) -> Self {
        let link = |word: &str| {
            let parts: Vec<String> = word.split([':', '>']).map(str::to_owned).collect();
            let [cluster, account, parent] = parts.try_into().unwrap();
            AccountLink { cluster, account, parent }
        };
        words.split_whitespace().map(link).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree() -> AccountTree {
        AccountTree::of_words(
            "a:science>root a:vision>science a:faces>vision a:speech>root \
             b:science>root b:speech>science b:one>two b:two>one",
        )
    }

    #[test]
    fn an_account_rolls_up_along_the_tree_of_its_own_cluster() {
        for (cluster, account, depth, expected) in [
            ("a", "faces", 1, "science"),
            ("a", "faces", 2, "vision"),
            ("a", "faces", 9, "faces"),
            ("a", "science", 2, "science"),
            ("a", "root", 1, "root"),
            ("a", "speech", 1, "speech"),
            ("b", "speech", 1, "science"),
            ("a", "unlisted", 1, "unlisted"),
            ("c", "faces", 1, "faces"),
            ("b", "one", 1, "two"),
        ] {
            let depth = AccountDepth(depth);
            assert_eq!(tree().rolled_up(cluster, account, depth), expected, "{cluster} {account}");
        }
    }

    #[test]
    fn sub_accounts_come_from_the_given_clusters() {
        let words = |text: &str| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>();
        for (accounts, clusters, expected) in [
            ("science", "", "faces science speech vision"),
            ("science", "a", "faces science vision"),
            ("vision unlisted", "", "faces unlisted vision"),
        ] {
            let found = tree().with_sub_accounts(&words(accounts), &words(clusters));
            assert_eq!(Vec::from_iter(found), words(expected));
        }
    }
}
