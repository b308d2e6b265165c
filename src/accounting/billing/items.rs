//! Traces a line of a bill to its runs.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rust_decimal::Decimal;

use crate::model::bill::{BillableGroup, BilledRun};
use crate::model::{Millis, Money, Price, RunId, UnixMs};

/// One run's part of one line.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub run: BilledRun,
    pub gpu_time: Millis,
    pub cost: Option<Money>,
}

/// Lists the runs of the groups that make up a line, oldest first.
pub(super) fn of_line(groups: Vec<BillableGroup>, price: Option<Price>) -> Vec<Item> {
    let mut by_run: BTreeMap<(UnixMs, RunId), Item> = BTreeMap::new();
    for (run, gpu_time) in groups.into_iter().flat_map(|group| group.runs) {
        let entry = by_run.entry((run.start, run.id));
        entry.or_insert(Item { run, gpu_time: Millis::ZERO, cost: None }).gpu_time += gpu_time;
    }
    let mut items: Vec<Item> = by_run.into_values().collect();
    if let Some(price) = price {
        let times: Vec<Millis> = items.iter().map(|item| item.gpu_time).collect();
        for (item, cost) in items.iter_mut().zip(share_out_cents(&times, price)) {
            item.cost = Some(cost);
        }
    }
    items
}

/// Gives each time its cost in whole cents, so that the costs add up to the rounded cost of all the
/// time. Each is rounded down, and the cents that are left go to the largest remainders.
fn share_out_cents(times: &[Millis], price: Price) -> Vec<Money> {
    let cent = Decimal::new(1, Money::DECIMALS);
    let exact: Vec<Decimal> = times.iter().map(|time| price.cost(*time).0).collect();
    let mut costs: Vec<Decimal> =
        exact.iter().map(|cost| cost.trunc_with_scale(Money::DECIMALS)).collect();
    let whole = price.cost(Millis(times.iter().map(|time| time.0).sum())).to_cents();
    let mut left = whole.0 - costs.iter().sum::<Decimal>();

    let mut by_remainder: Vec<usize> = (0..times.len()).collect();
    by_remainder.sort_by_cached_key(|index| Reverse(exact[*index] - costs[*index]));
    for index in by_remainder {
        if left < cent {
            break;
        }
        costs[index] += cent;
        left -= cent;
    }
    costs.into_iter().map(|cost| Money(cost).to_cents()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runs_of_a_line_add_up_to_its_cost() {
        // At this price, a second costs a tenth of a cent.
        let price = Price::parse("3.60").unwrap();
        for (case, seconds, expected) in [
            ("each alone rounds to 0", [4, 4, 4], ["0.01", "0.00", "0.00"]),
            ("each alone rounds up", [15, 16, 17], ["0.01", "0.02", "0.02"]),
            ("plain rounding adds up", [12, 1000, 19], ["0.01", "1.00", "0.02"]),
        ] {
            let costs = share_out_cents(&seconds.map(Millis::seconds), price);
            let costs: Vec<String> = costs.iter().map(|cost| cost.0.to_string()).collect();
            assert_eq!(costs, expected, "{case}");
        }
    }
}
