//! Finds the QOS and the type of days whose sums were stored without them, as all those of the
//! first release were.
//!
//! If all the runs of an owner in a day had one QOS, and all cards of a model had one type, the
//! day's sums have those. Otherwise the day is read from the ledger, where each row names its run
//! and its hold. If the ledger has expired too, what is in doubt stays unknown.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::Result;

use super::cells::{Cells, Table};
use super::{Booking, Tally};
use crate::accounting::gpu_types::{GpuTypes, only};
use crate::accounting::totals::ModelName;
use crate::model::query::{RunFilter, Scope};
use crate::model::replication::Owner;
use crate::model::{Millis, OwnerId, Span, UnixMs, Visibility};
use crate::store::read::imports::OWNER_OF_RUN;
use crate::store::sql::row::params;

/// For each cluster and owner, and for the start of each day: the QOS of the runs in that day.
/// The owner has no QOS and no type.
pub(super) type QosByDay = HashMap<(String, Owner), BTreeMap<UnixMs, BTreeSet<String>>>;

impl Tally<'_> {
    pub(super) fn load_types(&mut self) -> Result<&GpuTypes> {
        let types = match self.types.take() {
            Some(types) => types,
            None => self.store.gpu_types()?,
        };
        Ok(self.types.insert(types))
    }

    /// Returns the stored days that overlap the window, by their starts.
    fn days(&self) -> Result<BTreeMap<UnixMs, Span>> {
        let sql = "SELECT start_ms, end_ms FROM day WHERE end_ms > ? AND start_ms <= ?";
        // A node's clock may be a little ahead, so the last day may begin after the present.
        let window = Span::new(self.window.start, self.window.end + Millis::DAY);
        let days: Vec<Span> = self.store.db.all(sql, &params![window])?;
        Ok(days.into_iter().map(|day| (day.start, day)).collect())
    }

    fn read_qos_by_day(&self, days: &BTreeMap<UnixMs, Span>) -> Result<QosByDay> {
        let mut qos_by_day = QosByDay::new();
        let Some((first, last)) = days.values().next().zip(days.values().next_back()) else {
            return Ok(qos_by_day);
        };
        let filter = RunFilter {
            window: Some(Span::new(first.start, last.end)),
            scope: Scope { nodes: Vec::new(), ..self.selection.scope.clone() },
            ..RunFilter::default()
        };
        let runs = self.store.conditions(&filter, &Visibility::All)?;
        let sql = format!(
            "SELECT cluster, {OWNER_OF_RUN}, start_ms, end_ms FROM run \
             WHERE {} AND imported IS NULL",
            runs.sql()
        );
        self.store.db.each(&sql, &runs.params, |row: (String, Owner, Span)| {
            let (cluster, mut owner, run) = row;
            let qos = std::mem::take(&mut owner.qos);
            let of_owner = qos_by_day.entry((cluster, owner)).or_default();
            let until_end = days.range(..run.end).rev().map(|(_, day)| day);
            for day in until_end.take_while(|day| day.end > run.start) {
                of_owner.entry(day.start).or_default().insert(qos.clone());
            }
            Ok(())
        })?;
        Ok(qos_by_day)
    }

    /// Takes the cells that lack a QOS or a type out of `cells`, and counts them.
    pub(super) fn count_days_that_lack_labels(&mut self, cells: &mut Cells) -> Result<()> {
        let lacking: Cells = cells.extract_if(|cell, _| cell.day.is_some()).collect();
        if lacking.is_empty() {
            return Ok(());
        }
        self.load_owners(&lacking)?;
        let days = self.days()?;
        let owners = || lacking.keys().filter_map(|cell| self.owners.get(&cell.owner));
        let lacks_qos = self.needs_qos() && owners().any(|(_, owner)| owner.qos.is_empty());
        if lacks_qos && self.qos_by_day.is_none() {
            self.qos_by_day = Some(self.read_qos_by_day(&days)?);
        }
        if self.needs_type() {
            self.load_types()?;
        }

        let ledger_from = self.store.quarters_from()?;
        let mut in_doubt: BTreeMap<UnixMs, HashSet<(OwnerId, ModelName)>> = BTreeMap::new();
        let nobody = Default::default();
        for (cell, usage) in lacking {
            let start = cell.day.unwrap_or_default();
            let day = days.get(&start).copied().unwrap_or(Span::new(start, start));
            let (cluster, owner) = self.owners.get(&cell.owner).unwrap_or(&nobody);
            let found_qos = self.qos_by_day.as_ref().and_then(|qos_by_day| {
                let owner = Owner { gpu_type: String::new(), ..owner.clone() };
                only(qos_by_day.get(&(cluster.clone(), owner))?.get(&start)?).map(String::as_str)
            });
            let found_type = (self.types.as_ref())
                .and_then(|types| only(types.of_model(cluster, &cell.model, day)));
            let is_in_doubt = (self.needs_qos() && owner.qos.is_empty() && found_qos.is_none())
                || (self.needs_type() && owner.gpu_type.is_empty() && found_type.is_none());
            if is_in_doubt && start >= ledger_from && !day.is_empty() {
                in_doubt.entry(start).or_default().insert((cell.owner, cell.model));
                continue;
            }
            let model = &cell.model;
            let booking = Booking { cluster, node: "", model, owner, found_qos, found_type };
            self.sums.count(self.selection, self.groupings, booking, usage);
        }

        for (start, wanted) in in_doubt {
            let owners: Vec<OwnerId> = wanted.iter().map(|(owner, _)| *owner).collect();
            let mut cells = self.gather(Table::Ledger, days[&start], &owners)?;
            cells.retain(|cell, _| wanted.contains(&(cell.owner, cell.model.clone())));
            self.count_cells(cells, days[&start])?;
        }
        Ok(())
    }
}
