//! Turns GPU time into the lines of a bill.
//!
//! A line is one account's time on one type of GPU, at one price, in one calendar month. Only a
//! line's cost is rounded, and every total is a sum of lines. No line reaches across the end of a
//! month, so a quarter has exactly the lines of its three months.

use std::collections::{BTreeMap, BTreeSet};

use rust_decimal::Decimal;

use super::items::{self, Item};
use super::{Purchase, Rates};
use crate::model::bill::{BillQuery, BillableGroup};
use crate::model::breakdown::{BreakdownQuery, CalendarUnit, Dimension};
use crate::model::query::Scope;
use crate::model::{Millis, Money, Price, Span, UnixMs, Zone};

#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    /// The line's position in the bill, from 1 on.
    pub number: u32,
    /// The account that pays. It differs from `account` only where accounts are rolled up.
    pub payer: Option<String>,
    /// The account that the jobs ran under.
    pub account: Option<String>,
    pub gpu_type: Option<String>,
    /// The part of the month in which the price applied.
    pub period: Span,
    /// This is empty unless some rate names a partition. The same holds for `qos`.
    pub partitions: BTreeSet<String>,
    pub qos: BTreeSet<String>,
    pub gpu_time: Millis,
    /// This is None if no rate covers the line.
    pub price: Option<Price>,
    pub items: Vec<Item>,
}

impl Line {
    pub fn cost(&self) -> Option<Money> {
        self.price.map(|price| price.cost(self.gpu_time).to_cents())
    }
}

/// The sums of some lines.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Total {
    pub gpu_hours: Decimal,
    /// The part of `gpu_hours` that no rate covers.
    pub unpriced_gpu_hours: Decimal,
    /// This is None if there are lines, and none of them has a price.
    pub cost: Option<Money>,
}

impl Total {
    pub fn of(lines: &[Line]) -> Self {
        let hours = |line: &Line| line.gpu_time.to_hours();
        let unpriced = lines.iter().filter(|line| line.price.is_none());
        let is_known = lines.is_empty() || lines.iter().any(|line| line.price.is_some());
        Self {
            gpu_hours: lines.iter().map(hours).sum(),
            unpriced_gpu_hours: unpriced.map(hours).sum(),
            cost: is_known.then(|| lines.iter().filter_map(Line::cost).sum::<Money>().to_cents()),
        }
    }
}

/// What the groups of one line have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LineKey {
    payer: Option<String>,
    account: Option<String>,
    month_start: UnixMs,
    gpu_type: Option<String>,
    price: Option<Price>,
}

/// Returns the query for usage in groups so fine that each has one month and one price. The window
/// must have an end.
pub fn bill_query(window: Span, scope: Scope, rates: &Rates, zone: Zone) -> BillQuery {
    let mut by = BTreeSet::from([Dimension::Cluster, Dimension::Account, Dimension::Type]);
    by.extend(rates.dimensions());
    let mut usage = BreakdownQuery::new(window, scope, &Vec::from_iter(by));
    let month_ends = CalendarUnit::Month.boundaries(window, zone);
    // One cut too many is enough for the query to be refused.
    usage.cuts = month_ends.chain(rates.changes()).take(BreakdownQuery::MAX_CUTS + 1).collect();
    BillQuery { usage, with_runs: false }
}

/// Makes the lines of a bill for `window`, from the answer to [`bill_query`]. The lines of each
/// payer are next to each other.
pub fn lines(groups: Vec<BillableGroup>, window: Span, rates: &Rates, zone: Zone) -> Vec<Line> {
    let mut months: BTreeMap<UnixMs, Span> = BTreeMap::new();
    let mut by_line: BTreeMap<LineKey, Vec<BillableGroup>> = BTreeMap::new();
    for group in groups {
        let start = group.period.start;
        let month =
            months.entry(start).or_insert_with(|| CalendarUnit::Month.containing(start, zone));
        let key = LineKey {
            payer: group.payer.clone(),
            account: group.labels.account.name().map(str::to_owned),
            month_start: month.start,
            gpu_type: group.labels.gpu_type.name().map(str::to_owned),
            price: rates.price(Purchase::from(&group.labels), start),
        };
        by_line.entry(key).or_default().push(group);
    }

    let mut lines = Vec::new();
    for (key, groups) in by_line {
        let month = months[&groups[0].period.start].within(window);
        let partitions = groups.iter().filter_map(|group| group.labels.partition.name());
        let qos = groups.iter().filter_map(|group| group.labels.qos.name());
        lines.push(Line {
            number: 0,
            payer: key.payer,
            account: key.account,
            gpu_type: key.gpu_type,
            period: period_of_price(key.price, &groups, month, rates),
            partitions: partitions.map(str::to_owned).collect(),
            qos: qos.map(str::to_owned).collect(),
            gpu_time: Millis(groups.iter().map(|group| group.gpu_time.0).sum()),
            price: key.price,
            items: items::of_line(groups, key.price),
        });
    }
    lines.sort_by(|a, b| reading_order(a).cmp(&reading_order(b)));
    for (line, number) in lines.iter_mut().zip(1..) {
        line.number = number;
    }
    lines
}

fn reading_order(line: &Line) -> impl Ord {
    (&line.payer, &line.account, &line.gpu_type, line.period.start, line.price)
}

/// Returns the part of a month in which some groups had a price, whether or not they had usage all
/// that time. So a change of somebody else's rate does not show on this line.
fn period_of_price(
    price: Option<Price>,
    groups: &[BillableGroup],
    month: Span,
    rates: &Rates,
) -> Span {
    let mut pieces = month.cut_at(rates.changes());
    pieces.retain(|piece| {
        groups.iter().any(|group| rates.price(Purchase::from(&group.labels), piece.start) == price)
    });
    match (pieces.first(), pieces.last()) {
        (Some(first), Some(last)) => Span::new(first.start, last.end),
        _ => month,
    }
}
