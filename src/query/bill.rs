//! The query behind `sgpu bill`.

use anyhow::Result;

use super::missing_records::rejected_rows_warning;
use super::service::ONLY_OWN_RECORDS;
use super::{Basis, Query, QueryContext};
use crate::model::bill::{BillQuery, BillableUsage, RunsByGroup};
use crate::wire::v1::routes;

impl Query for BillQuery {
    const ROUTE: &'static str = routes::BILL;
    type Answer = BillableUsage;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<BillableUsage> {
        let breakdown = self.usage.answer(context, warnings)?;
        let QueryContext { records, config } = context;
        warnings.extend(rejected_rows_warning(context)?);
        // A daemon says this itself, with the reason why its collector did not answer.
        let is_file_of_one_node = records.are_of_one_node()? && !records.has_local_gpus();
        if is_file_of_one_node && !config.collector.urls().is_empty() {
            warnings.push(format!("{ONLY_OWN_RECORDS}: ask the collector, without --db"));
        }
        let mut runs = RunsByGroup::new();
        if self.with_runs {
            runs = records.billed_runs(&self.usage, &breakdown)?;
        }
        let is_private = !records.shows_everything();
        Ok(BillableUsage { is_private, ..BillableUsage::new(breakdown, runs) })
    }

    fn basis(&self, _: &BillableUsage) -> Basis {
        Basis { scope: self.usage.scope.clone(), until: self.usage.window.end }
    }
}
