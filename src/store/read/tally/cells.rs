//! Reads sums from the ledger and the day caches, by the ids under which they are stored.

use std::collections::HashMap;

use anyhow::Result;

use super::{Booking, Tally};
use crate::accounting::totals::ModelName;
use crate::model::replication::Owner;
use crate::model::{DeviceId, EpochId, OwnerId, Span, UnixMs, Usage};
use crate::store::sql::row::{OWNER, Where, params, read_columns, sum_columns, summed};

const NO_ID: &str = "CAST(0 AS BIGINT)";
const NO_NUMBER: &str = "CAST(NULL AS BIGINT)";
const NO_TEXT: &str = "CAST(NULL AS TEXT)";
const LACKS_QOS: &str = "owner IN (SELECT id FROM owner WHERE qos = '')";
const LACKS_TYPE: &str = "owner IN (SELECT id FROM owner WHERE gpu_type = '')";
const QOS_OF_RUN: &str = "(SELECT j.qos FROM record r JOIN run j ON j.id = r.run \
    WHERE r.stream = u.stream AND r.id = u.record)";
const DEVICE_OF_HOLD: &str = "(SELECT h.device FROM hold h \
    WHERE h.stream = u.stream AND h.record = u.record AND h.slot = u.slot)";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Table {
    Ledger,
    OwnerDay,
    NodeDay,
    ImportDay,
}

/// The key of some stored sums. An id that the query does not need is 0.
///
/// The last three fields help to find a QOS or a type that the owner lacks. They are None if
/// nothing that the query needs is lacking.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::store::read) struct Cell {
    pub(super) owner: OwnerId,
    epoch: EpochId,
    pub(super) model: ModelName,
    /// For sums of the ledger, this is the QOS of their run.
    qos: Option<String>,
    /// For sums of the ledger, this is the device of their hold.
    device: Option<DeviceId>,
    /// For sums of `owner_day`, this is the start of their day.
    pub(super) day: Option<UnixMs>,
}
read_columns!(Cell {
    owner: OwnerId, epoch: EpochId, model: ModelName, qos: Option<String>,
    device: Option<DeviceId>, day: Option<UnixMs>,
});

pub(super) type Cells = HashMap<Cell, Usage>;

impl Tally<'_> {
    /// Sums the rows that start in a span. If `only_owners` is not empty, other rows are left out.
    pub(super) fn gather(
        &self,
        table: Table,
        span: Span,
        only_owners: &[OwnerId],
    ) -> Result<Cells> {
        let mut conditions = Where::default();
        conditions.and("start_ms >= ? AND start_ms < ?", params![span]);
        if table != Table::NodeDay {
            conditions.among("owner", "owner o", self.owners()).one_of("owner", only_owners);
        }
        if matches!(table, Table::NodeDay | Table::Ledger) {
            conditions.among("stream", "stream s", self.nodes());
        }
        // SQLite groups by sorting, which takes longer than reading the rows and adding them here.
        let (sums, group_by) = if self.store.db.is_sqlite() {
            (sum_columns().to_owned(), "")
        } else {
            (summed(sum_columns()), " GROUP BY 1, 2, 3, 4, 5, 6")
        };
        let (name, key) = self.name_and_key(table);
        let sql =
            format!("SELECT {key}, {sums} FROM {name} u WHERE {}{group_by}", conditions.sql());
        let mut cells = Cells::new();
        self.store.db.each(&sql, &conditions.params, |(cell, usage): (Cell, Usage)| {
            *cells.entry(cell).or_default() += usage;
            Ok(())
        })?;
        Ok(cells)
    }

    /// Returns a table's name, and the SQL for the fields of its [`Cell`].
    fn name_and_key(&self, table: Table) -> (&'static str, String) {
        let lacks_qos = self.needs_qos().then_some(LACKS_QOS);
        let lacks_type = self.needs_type().then_some(LACKS_TYPE);
        let when = |conditions: &[Option<&str>], value: &str, null: &str| {
            let conditions: Vec<&str> = conditions.iter().flatten().copied().collect();
            if conditions.is_empty() {
                return null.to_owned();
            }
            format!("CASE WHEN {} THEN {value} END", conditions.join(" OR "))
        };
        let no_hold = format!("{NO_TEXT}, {NO_NUMBER}");
        match table {
            Table::Ledger => {
                let epoch = if self.needs_node() || self.needs_type() { "stream" } else { NO_ID };
                let qos = when(&[lacks_qos], QOS_OF_RUN, NO_TEXT);
                let device = when(&[lacks_type], DEVICE_OF_HOLD, NO_NUMBER);
                ("usage", format!("owner, {epoch}, model, {qos}, {device}, {NO_NUMBER}"))
            }
            Table::OwnerDay => {
                let day = when(&[lacks_qos, lacks_type], "start_ms", NO_NUMBER);
                ("owner_day", format!("owner, {NO_ID}, model, {no_hold}, {day}"))
            }
            Table::NodeDay => {
                ("node_day", format!("{NO_ID}, stream, model, {no_hold}, {NO_NUMBER}"))
            }
            Table::ImportDay => {
                ("import_day", format!("owner, {NO_ID}, model, {no_hold}, {NO_NUMBER}"))
            }
        }
    }

    /// Reads the owners of these cells, unless they have been read before.
    pub(super) fn load_owners(&mut self, cells: &Cells) -> Result<()> {
        let new = || cells.keys().map(|cell| cell.owner).filter(|id| !self.owners.contains_key(id));
        let Some((first, last)) = new().min().zip(new().max()) else { return Ok(()) };
        let sql = format!("SELECT id, cluster, {OWNER} FROM owner o WHERE id BETWEEN ? AND ?");
        self.store.db.each(&sql, &params![first, last], |(id, owner)| {
            self.owners.insert(id, owner);
            Ok(())
        })
    }

    /// Counts sums that were recorded within a span.
    pub(super) fn count_cells(&mut self, cells: Cells, span: Span) -> Result<()> {
        self.load_owners(&cells)?;
        let lacks_type = |cell: &Cell| {
            self.owners.get(&cell.owner).is_some_and(|(_, owner)| owner.gpu_type.is_empty())
        };
        if self.needs_type() && cells.keys().any(lacks_type) {
            self.load_types()?;
        }
        let nobody = Default::default();
        for (cell, usage) in cells {
            let (cluster, owner) = self.owners.get(&cell.owner).unwrap_or(&nobody);
            let position = self.epochs.binary_search_by_key(&cell.epoch, |epoch| epoch.id);
            let epoch = position.ok().map(|position| &self.epochs[position]);
            let booking = Booking {
                cluster: epoch.map_or(cluster, |epoch| &epoch.cluster),
                node: epoch.map_or("", |epoch| &epoch.node),
                model: &cell.model,
                owner,
                found_qos: cell.qos.as_deref(),
                found_type: (self.types.as_ref())
                    .and_then(|types| types.of_hold(cell.epoch, cell.device, &cell.model, span)),
            };
            self.sums.count(self.selection, self.groupings, booking, usage);
        }
        Ok(())
    }

    /// Counts sums of `import_day`, whose model is the type that sacct gave.
    pub(super) fn count_imported_cells(&mut self, cells: Cells) -> Result<()> {
        self.load_owners(&cells)?;
        let nobody = Default::default();
        for (cell, usage) in cells {
            let (cluster, owner) = self.owners.get(&cell.owner).unwrap_or(&nobody);
            let booking = Booking {
                cluster,
                node: "",
                model: &cell.model,
                owner: &Owner { gpu_type: cell.model.clone(), ..owner.clone() },
                found_qos: None,
                found_type: None,
            };
            self.sums.count(self.selection, self.groupings, booking, usage);
        }
        Ok(())
    }
}
