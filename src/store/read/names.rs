//! Reads the names that occur in the records.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::model::Visibility;
use crate::model::names::{NamesQuery, RecordedNames};
use crate::store::Store;
use crate::store::sql::row::Where;

/// Most names are found among this many of the newest runs.
const NEWEST_RUNS: u32 = 5000;

impl Store {
    pub fn names(&self, query: &NamesQuery, visible: &Visibility) -> Result<RecordedNames> {
        let all = Where::default();
        let mut shown = Where::default();
        shown.visible("o", visible);

        let mut qos = self.distinct("qos", "owner", &shown)?;
        self.add_names_of_runs("qos", &shown, &query.qos, &mut qos)?;
        let mut nodes = self.distinct("node", "stream", &all)?;
        let mut types = self.distinct("gpu_type", "owner", &all)?;
        types.extend(self.distinct("gpu_type", "device", &all)?);
        if self.imports_span()?.is_some() {
            self.add_names_of_runs("recorded_nodes", &all, &query.nodes, &mut nodes)?;
            types.extend(self.distinct("model", "import_day", &all)?);
        }
        let mut clusters = self.distinct("cluster", "stream", &all)?;
        clusters.extend(self.distinct("cluster", "owner", &all)?);
        Ok(RecordedNames {
            users: self.distinct("user_name", "owner", &shown)?,
            uids: self.distinct("CAST(NULLIF(uid, -1) AS TEXT)", "owner", &shown)?,
            accounts: self.distinct("account", "owner", &shown)?,
            parents_without_jobs: BTreeSet::new(),
            qos,
            partitions: self.distinct("partition_name", "owner", &all)?,
            types,
            nodes,
            clusters,
            is_private: *visible != Visibility::All,
        })
    }

    /// Returns the values of a column that are not empty. In `conditions`, the table is called `o`.
    fn distinct(&self, column: &str, table: &str, conditions: &Where) -> Result<BTreeSet<String>> {
        let sql = format!(
            "SELECT DISTINCT {column} FROM {table} o WHERE {column} <> '' AND {}",
            conditions.sql()
        );
        Ok(self.db.all(&sql, &conditions.params)?.into_iter().collect())
    }

    /// Adds the names in a column of the newest runs, and of all runs if a wanted one is missing.
    /// The column may hold several names, with commas between them.
    fn add_names_of_runs(
        &self,
        column: &str,
        conditions: &Where,
        wanted: &[String],
        names: &mut BTreeSet<String>,
    ) -> Result<()> {
        let newest = format!(
            "(SELECT uid, account, {column} FROM run ORDER BY id DESC LIMIT {NEWEST_RUNS})"
        );
        for runs in [&newest, "run"] {
            let lists = self.distinct(column, runs, conditions)?;
            names.extend(lists.iter().flat_map(|list| list.split(',')).map(str::to_owned));
            if wanted.iter().all(|name| names.contains(name)) {
                break;
            }
        }
        Ok(())
    }
}
