//! Checks that the database is undamaged, and that its caches agree with the ledger.

use anyhow::Result;

use crate::model::UnixMs;
use crate::store::Store;
use crate::store::sql::row::{CAPACITY, FromRow, map_columns, sum_columns};
use crate::store::write::chunk;

const JOIN_DAY: &str =
    "JOIN day d ON d.start_ms = (SELECT MAX(start_ms) FROM day WHERE start_ms <= u.start_ms)";
const JOIN_RECORD: &str = "JOIN record r ON r.stream = u.stream AND r.id = u.record";

/// A cache, and the rows from which it is derived. The two must have the same sums for each key.
struct CacheComparison {
    /// What a message calls the things that differ.
    name: &'static str,
    sums: &'static str,
    cache: KeyedRows,
    source: KeyedRows,
}

struct KeyedRows {
    key: &'static str,
    /// What follows `FROM`. The table that has the sums is called `u`.
    from: String,
}

/// The ledger before `quarters_from` has expired, so nothing is compared with it.
fn comparisons(quarters_from: UnixMs) -> [CacheComparison; 6] {
    // A node that is catching up may have sent a record and not yet its quarter-hours.
    let settled = format!(
        "r.start_ms >= {quarters_from} \
         AND r.stream NOT IN (SELECT stream FROM contact WHERE behind = 1)"
    );
    let holds = |table: &str| KeyedRows {
        key: "u.stream, u.record, u.slot",
        from: format!("{table} u {JOIN_RECORD} WHERE {settled}"),
    };
    let days = |key, table: &str| KeyedRows {
        key,
        from: format!("{table} u WHERE u.start_ms >= {quarters_from}"),
    };
    let ledger = |key, table: &str| KeyedRows {
        key,
        from: format!("{table} u {JOIN_DAY} WHERE u.start_ms >= {quarters_from}"),
    };
    let rows = |key, from: &str| KeyedRows { key, from: from.to_owned() };
    let sums = sum_columns();
    [
        CacheComparison { name: "holds", sums, cache: holds("hold"), source: holds("usage") },
        CacheComparison {
            name: "runs",
            sums,
            cache: rows("u.id", "run u WHERE u.imported IS NULL"),
            source: rows("r.run", &format!("hold u {JOIN_RECORD}")),
        },
        CacheComparison {
            name: "imports",
            sums,
            cache: rows("u.cluster", "run u WHERE u.imported IS NOT NULL"),
            source: rows("o.cluster", "import_day u JOIN owner o ON o.id = u.owner"),
        },
        CacheComparison {
            name: "owners' days",
            sums,
            cache: days("u.start_ms, u.owner, u.model", "owner_day"),
            source: ledger("d.start_ms, u.owner, u.model", "usage"),
        },
        CacheComparison {
            name: "nodes' days",
            sums,
            cache: days("u.start_ms, u.stream, u.model", "node_day"),
            source: ledger("d.start_ms, u.stream, u.model", "usage"),
        },
        CacheComparison {
            name: "days of capacity",
            sums: CAPACITY,
            cache: days("u.start_ms, u.stream, u.model", "node_day"),
            source: ledger("d.start_ms, u.stream, u.model", "capacity"),
        },
    ]
}

impl Store {
    /// Runs both parts of the check.
    #[cfg(test)]
    pub fn check(&self) -> Result<Vec<String>> {
        let damage = self.file_damage()?;
        if damage.is_empty() { self.check_records() } else { Ok(damage) }
    }

    /// Returns one line for each kind of fault in the records. The file itself must be undamaged.
    pub fn check_records(&self) -> Result<Vec<String>> {
        let mut faults = Vec::new();
        for comparison in comparisons(self.quarters_from()?) {
            let count = self.count_differences(&comparison)?;
            if count > 0 {
                faults.push(format!(
                    "the sums of {count} {} differ from the ledger",
                    comparison.name
                ));
            }
        }

        let sql = "SELECT COUNT(*) FROM node_day WHERE allocated_ms + unavailable_ms > capacity_ms \
            OR busy_ms > measured_ms OR measured_ms > allocated_ms OR busy_ms < 0";
        let count: i64 = self.db.one(sql, &[])?.unwrap_or_default();
        if count > 0 {
            faults.push(format!("the totals of {count} nodes' days do not add up"));
        }

        let count = self.count_damaged_chunks()?;
        if count > 0 {
            faults.push(format!(
                "{count} chunks of samples cannot be read; the totals that were \
                computed from them are kept"
            ));
        }

        let sql = "SELECT s.node, COUNT(*), MAX(r.reason) FROM rejected r \
            JOIN stream s ON s.id = r.stream GROUP BY 1 LIMIT 20";
        for (node, count, reason) in self.db.all::<(String, i64, String)>(sql, &[])? {
            faults.push(format!(
                "{count} rows from {node} are set aside (see `sgpu admin rejected`): {reason}"
            ));
        }
        Ok(faults)
    }

    /// Returns what SQLite's own integrity check finds.
    pub fn file_damage(&self) -> Result<Vec<String>> {
        if !self.db.is_sqlite() {
            return Ok(Vec::new());
        }
        let mut lines: Vec<String> = self.db.all("PRAGMA integrity_check(10)", &[])?;
        lines.retain(|line| line != "ok");
        Ok(lines.iter().map(|line| format!("the file is damaged: {line}")).collect())
    }

    fn count_damaged_chunks(&self) -> Result<usize> {
        let mut count = 0;
        self.db.scan("SELECT start_ms, samples FROM chunk", |mut row| {
            let (start, bytes): (UnixMs, Vec<u8>) = FromRow::take(&mut row)?;
            if let Err(error) = chunk::decode(&bytes) {
                tracing::debug!("the chunk with start_ms {start} is damaged: {error:#}");
                count += 1;
            }
            Ok(())
        })?;
        Ok(count)
    }

    /// Counts the keys whose sums in the cache are not those of the source.
    fn count_differences(&self, comparison: &CacheComparison) -> Result<i64> {
        let CacheComparison { sums, cache, source, .. } = comparison;
        let named_key: Vec<String> =
            cache.key.split(", ").zip(1..).map(|(key, nth)| format!("{key} AS k{nth}")).collect();
        let key_names: Vec<String> = (1..=named_key.len()).map(|nth| format!("k{nth}")).collect();
        let added = format!(
            "SELECT {}, {} FROM {}",
            named_key.join(", "),
            map_columns(sums, "u.{}"),
            cache.from
        );
        let subtracted =
            format!("SELECT {}, {} FROM {}", source.key, map_columns(sums, "-u.{}"), source.from);
        let sql = format!(
            "SELECT COUNT(*) FROM (SELECT k1 FROM ({added} UNION ALL {subtracted}) sides \
             GROUP BY {} HAVING {}) unequal",
            key_names.join(", "),
            map_columns(sums, "SUM({}) <> 0").replace(", ", " OR "),
        );
        Ok(self.db.one(&sql, &[])?.unwrap_or_default())
    }
}
