//! The copy of slurmdbd's accounts and coordinators. No row of it expires with the records.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Store;
use super::sql::row::{params, read_columns};
use crate::model::accounts::{AccountLink, AccountTree, ClusterAccounts, CoordinatorRight};
use crate::model::{Uid, UnixMs};

read_columns!(AccountLink { cluster: String, account: String, parent: String });
read_columns!(CoordinatorRight { cluster: String, account: String, confirmed: UnixMs });

impl Store {
    pub fn account_tree(&self) -> Result<AccountTree> {
        let sql = "SELECT cluster, account, parent FROM account_parent";
        Ok(self.db.all::<AccountLink>(sql, &[])?.into_iter().collect())
    }

    /// Stores a read of slurmdbd. Other clusters are left alone, since another collector may read
    /// those from another slurmdbd. Usually nothing has changed, and only the time is written.
    pub fn put_accounts(&self, clusters: &[ClusterAccounts], read_at: UnixMs) -> Result<()> {
        self.write(|| {
            let tree = self.account_tree()?;
            for ClusterAccounts { cluster, parents, coordinators } in clusters {
                for (account, parent) in parents {
                    if tree.parent(cluster, account) != Some(parent) {
                        let row = params![cluster, account, parent];
                        let columns = "cluster, account, parent";
                        self.db.upsert("account_parent", "cluster, account", columns, &row)?;
                    }
                }
                self.replace_coordinators(cluster, coordinators)?;
                let row = params![cluster, read_at];
                self.db.upsert("account_read", "cluster", "cluster, read_ms", &row)?;
            }
            Ok(())
        })
    }

    fn replace_coordinators(&self, cluster: &str, listed: &BTreeSet<(Uid, String)>) -> Result<()> {
        let sql = "SELECT uid, account FROM account_coordinator WHERE cluster = ?";
        let stored: BTreeSet<(Uid, String)> =
            self.db.all(sql, &params![cluster])?.into_iter().collect();
        for (uid, account) in stored.difference(listed) {
            self.db.execute(
                "DELETE FROM account_coordinator WHERE uid = ? AND cluster = ? AND account = ?",
                &params![uid, cluster, account],
            )?;
        }
        let mut new_rows = Vec::new();
        for (uid, account) in listed.difference(&stored) {
            new_rows.extend(params![uid, cluster, account]);
        }
        self.db.append("account_coordinator", "uid, cluster, account", &new_rows)
    }

    /// A user's rights as a coordinator, however long ago they were confirmed.
    pub fn coordinator_rights(&self, uid: Uid) -> Result<Vec<CoordinatorRight>> {
        let sql = "SELECT c.cluster, c.account, r.read_ms FROM account_coordinator c \
            JOIN account_read r ON r.cluster = c.cluster WHERE c.uid = ?";
        self.db.all(sql, &params![uid])
    }

    /// Each cluster, with each account that has had records there.
    pub fn accounts_by_cluster(&self) -> Result<Vec<(String, String)>> {
        self.db.all("SELECT DISTINCT cluster, account FROM owner", &[])
    }

    /// False for a name that was corrected, and that only unused rows of `owner` still have.
    pub fn cluster_has_records(&self, cluster: &str) -> Result<bool> {
        let recorded = "SELECT id FROM stream WHERE cluster = ? LIMIT 1";
        let imported = "SELECT owner FROM import_day WHERE allocated_ms > 0 \
            AND owner IN (SELECT id FROM owner WHERE cluster = ?) LIMIT 1";
        for sql in [recorded, imported] {
            if self.db.one::<i64>(sql, &params![cluster])?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The accounts in which a user has records.
    pub fn accounts_used_by(&self, user: Uid) -> Result<BTreeSet<String>> {
        let sql = "SELECT DISTINCT account FROM owner WHERE uid = ?";
        Ok(self.db.all(sql, &params![user])?.into_iter().collect())
    }
}
