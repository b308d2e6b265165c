//! Whether the database is sound, and its caches equal the ledger.

use anyhow::Result;

use crate::model::{Millis, UnixMs};
use crate::store::Store;
use crate::store::sql::row::{CAPACITY, FromRow, each, params, sum_columns};
use crate::store::write::chunk;

const DAY: &str =
    "JOIN day d ON d.start_ms = (SELECT MAX(start_ms) FROM day WHERE start_ms <= u.start_ms)";
const RECORD: &str = "JOIN record r ON r.stream = u.stream AND r.id = u.record";

impl Store {
    /// Describes each kind of fault that it finds.
    pub fn check(&self) -> Result<Vec<String>> {
        let mut faults: Vec<String> = Vec::new();
        if self.db.is_sqlite() {
            let lines: Vec<String> = self.db.all("PRAGMA integrity_check(10)", &[])?;
            faults.extend(
                lines
                    .iter()
                    .filter(|line| *line != "ok")
                    .map(|line| format!("the file is damaged: {line}")),
            );
            if !faults.is_empty() {
                return Ok(faults);
            }
        }
        let from = self.quarters_from()?;
        // A node that is catching up may have sent a record and not yet its pages.
        let settled = format!(
            "r.start_ms >= {from} AND r.stream NOT IN (SELECT stream FROM contact WHERE behind = 1)"
        );
        let recent = format!("u.start_ms >= {from}");
        for (what, sums, cache, source) in [
            (
                "holds",
                sum_columns(),
                ("u.stream, u.record, u.slot", format!("hold u {RECORD} WHERE {settled}")),
                ("u.stream, u.record, u.slot", format!("usage u {RECORD} WHERE {settled}")),
            ),
            (
                "runs",
                sum_columns(),
                ("u.id", "run u WHERE u.imported IS NULL".to_owned()),
                ("r.run", format!("hold u {RECORD}")),
            ),
            (
                "imports",
                sum_columns(),
                ("u.cluster", "run u WHERE u.imported IS NOT NULL".to_owned()),
                ("o.cluster", "import_day u JOIN owner o ON o.id = u.owner".to_owned()),
            ),
            (
                "owners' days",
                sum_columns(),
                ("u.start_ms, u.owner, u.model", format!("owner_day u WHERE {recent}")),
                ("d.start_ms, u.owner, u.model", format!("usage u {DAY} WHERE {recent}")),
            ),
            (
                "nodes' days",
                sum_columns(),
                ("u.start_ms, u.stream, u.model", format!("node_day u WHERE {recent}")),
                ("d.start_ms, u.stream, u.model", format!("usage u {DAY} WHERE {recent}")),
            ),
            (
                "days of capacity",
                CAPACITY,
                ("u.start_ms, u.stream, u.model", format!("node_day u WHERE {recent}")),
                ("d.start_ms, u.stream, u.model", format!("capacity u {DAY} WHERE {recent}")),
            ),
        ] {
            let count = self.differences(sums, cache, source)?;
            faults.extend(
                (count > 0).then(|| format!("the sums of {count} {what} differ from the ledger")),
            );
        }
        let sql = "SELECT COUNT(*) FROM node_day WHERE allocated_ms + unavailable_ms > capacity_ms \
            OR busy_ms > measured_ms OR measured_ms > allocated_ms OR busy_ms < 0";
        let count: i64 = self.db.one(sql, &[])?.unwrap_or_default();
        faults.extend(
            (count > 0).then(|| format!("the books of {count} nodes' days do not balance")),
        );

        let mut damaged: Vec<UnixMs> = Vec::new();
        self.db.scan("SELECT start_ms, samples FROM chunk", |mut row| {
            let (start, bytes): (UnixMs, Vec<u8>) = FromRow::take(&mut row)?;
            damaged.extend(chunk::decode(&bytes).err().map(|_| start.floor(Millis::HOUR)));
            Ok(())
        })?;
        faults.extend((!damaged.is_empty()).then(|| {
            format!(
                "{} chunks of samples cannot be read; the sums booked from them stand",
                damaged.len()
            )
        }));

        let sql = "SELECT s.node, COUNT(*), MAX(r.reason) FROM rejected r JOIN stream s ON s.id = r.stream GROUP BY 1 LIMIT ?";
        let rejected: Vec<(String, i64, String)> = self.db.all(sql, &params![20_i64])?;
        faults.extend(rejected.iter().map(|(node, count, reason)| {
            format!("{count} rows from {node} are set aside (see `sgpu admin rejected`): {reason}")
        }));
        Ok(faults)
    }

    /// How many keys have other sums on one side than on the other. A side is its key and its rows.
    fn differences(
        &self,
        sums: &str,
        cache: (&str, String),
        source: (&str, String),
    ) -> Result<i64> {
        let keys: Vec<String> =
            cache.0.split(", ").zip(1..).map(|(key, nth)| format!("{key} AS k{nth}")).collect();
        let groups: Vec<String> = (1..=keys.len()).map(|nth| format!("k{nth}")).collect();
        let sql = format!(
            "SELECT COUNT(*) FROM (SELECT k1 FROM (SELECT {}, {} FROM {} UNION ALL SELECT {}, {} FROM {}) sides GROUP BY {} HAVING {}) unequal",
            keys.join(", "),
            each(sums, "u.{}"),
            cache.1,
            source.0,
            each(sums, "-u.{}"),
            source.1,
            groups.join(", "),
            each(sums, "SUM({}) <> 0").replace(", ", " OR "),
        );
        Ok(self.db.one(&sql, &[])?.unwrap_or_default())
    }
}
