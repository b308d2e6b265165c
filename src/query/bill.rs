//! The query behind `sgpu bill`.

use anyhow::Result;

use super::{Basis, Query, QueryContext};
use crate::model::bill::{BillQuery, BillableUsage, RunsByGroup};
use crate::wire::v1::routes;

impl Query for BillQuery {
    const ROUTE: &'static str = routes::BILL;
    type Answer = BillableUsage;

    fn answer(&self, context: &QueryContext, warnings: &mut Vec<String>) -> Result<BillableUsage> {
        let breakdown = self.usage.answer(context, warnings)?;
        let mut runs = RunsByGroup::new();
        if self.with_runs {
            runs = context.records.billed_runs(&self.usage, &breakdown)?;
        }
        let is_private = !context.records.shows_everything();
        Ok(BillableUsage { is_private, ..BillableUsage::new(breakdown, runs) })
    }

    fn basis(&self, _: &BillableUsage) -> Basis {
        Basis { scope: self.usage.scope.clone(), until: self.usage.window.end }
    }
}
