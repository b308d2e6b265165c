//! The answer to `sgpu report --by`: one table of groups, and their trend if they are by time.

mod columns;
mod notes;
mod trend;

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

pub use columns::{Line, of_groups as columns};

use super::report::page::{Page, Part};
use super::report::{Sink, Table};
use super::{Cell, Column, Format, Layout, Printer, SortDirection, escape_control};
use crate::accounting::billing::{CostedUsage, Pricing};
use crate::accounting::grouping::{self, CostedGroup};
use crate::config::Config;
use crate::model::breakdown::{Breakdown, BreakdownQuery, Grouping, GroupingKey, Labels};
use crate::model::report::GroupKey;
use crate::model::{Capacity, Coverage, Metric, Span, Usage, Zone};
use crate::slurm::hostlist;
use trend::Trend;

pub struct GroupedReport {
    grouping: Grouping,
    title: String,
    window: Span,
    rounded: bool,
    /// The period with which the groups are compared.
    before: Option<Span>,
    lines: Vec<Line>,
    /// The number of groups that are over the limit, and their sum.
    rest: Option<(usize, Line)>,
    total: Line,
    trend: Option<Trend>,
    /// Sentences about what limits the accuracy of the figures.
    notes: Vec<String>,
    /// The columns by which the user has sorted, which the table must show.
    sort_columns: Vec<&'static str>,
    currency: Option<String>,
    zone: Zone,
}

impl GroupedReport {
    /// `pricing` must have refined the query that gave `breakdown`. `before` is the breakdown of the
    /// previous period, if the groups are to be compared with it.
    pub fn new(
        grouping: &Grouping,
        query: &BreakdownQuery,
        breakdown: &Breakdown,
        before: Option<&Breakdown>,
        pricing: &Pricing,
        config: &Config,
    ) -> Self {
        let zone = config.timezone;
        let groups = grouping::groups(breakdown, grouping, pricing, zone);
        let earlier: Option<BTreeMap<Labels, Usage>> = before.map(|before| {
            let groups = grouping::groups(before, grouping, pricing, zone).into_iter();
            groups.map(|group| (group.labels, group.sums.usage)).collect()
        });
        let co2_kg_per_kwh = config.report.co2_kg_per_kwh;
        let is_by_time_alone = grouping.dimensions().is_empty();
        let line = |group: &CostedGroup| Line {
            keys: grouping.keys().iter().map(|key| (*key, key_value(*key, group, zone))).collect(),
            period: Some(group.period),
            sums: group.sums,
            // A group that the previous period does not list held no GPU in it.
            before: earlier.as_ref().map(|all| all.get(&group.labels).copied().unwrap_or_default()),
            capacity: is_by_time_alone.then(|| capacity(breakdown, group.period)).flatten(),
            co2_kg_per_kwh,
        };
        let total = Line {
            keys: vec![(grouping.keys()[0], Some("(total)".to_owned()))],
            period: Some(breakdown.window),
            sums: groups.iter().map(|group| group.sums).sum(),
            before: before.map(Breakdown::total),
            capacity: capacity(breakdown, breakdown.window),
            co2_kg_per_kwh,
        };
        Self {
            grouping: grouping.clone(),
            title: title(grouping, query, breakdown.window, zone),
            window: breakdown.window,
            rounded: breakdown.rounded,
            before: before.map(|before| before.window),
            lines: groups.iter().map(line).collect(),
            rest: None,
            trend: Trend::new(grouping, &groups, breakdown, zone),
            notes: notes::all(grouping, &groups, breakdown, before, config),
            total,
            sort_columns: Vec::new(),
            currency: config.currency().map(str::to_owned),
            zone,
        }
    }

    /// Sorts by one column. Groups that are equal in it keep their order.
    pub fn sort(&mut self, column: Column<Line>, direction: SortDirection) {
        let lines = std::mem::take(&mut self.lines).into_iter();
        let mut keyed: Vec<(Option<Cell>, Line)> =
            lines.map(|line| ((column.cell)(&line), line)).collect();
        keyed.sort_by(|(a, _), (b, _)| Cell::order(a.as_ref(), b.as_ref(), direction));
        self.lines = keyed.into_iter().map(|(_, line)| line).collect();
        self.sort_columns.push(column.key);
    }

    /// Keeps the first groups, and sums the others in one line.
    pub fn limit(&mut self, count: usize) {
        if self.lines.len() <= count {
            return;
        }
        let others = self.lines.split_off(count);
        let sum = Line {
            keys: vec![(self.grouping.keys()[0], Some(format!("({} more)", others.len())))],
            sums: others.iter().map(|line| line.sums).sum::<CostedUsage>(),
            before: others.iter().map(|line| line.before).sum(),
            capacity: sum_of_capacities(others.iter().map(|line| line.capacity)),
            co2_kg_per_kwh: self.total.co2_kg_per_kwh,
            period: None,
        };
        self.rest = Some((others.len(), sum));
    }

    /// The groups, and then the sum of those over the limit.
    fn rows(&self) -> impl Iterator<Item = &Line> {
        self.lines.iter().chain(self.rest.iter().map(|(_, sum)| sum))
    }

    fn rows_with_total(&self) -> Vec<Line> {
        let total = (self.rows().count() > 1).then_some(&self.total);
        self.rows().chain(total).cloned().collect()
    }

    fn layout(&self) -> String {
        let usual = columns::layout(&self.grouping, &self.total);
        let mut layout: Vec<&str> = usual.split_whitespace().collect();
        for key in &self.sort_columns {
            match layout.iter_mut().find(|word| word.split('?').next() == Some(key)) {
                Some(word) => *word = key,
                None => layout.push(key),
            }
        }
        layout.join(" ")
    }

    fn document(&self, printer: &Printer<impl Write>) -> Value {
        let instant = |at| Cell::Instant(at).json(self.zone);
        let sum = |line: &Line| Value::Object(printer.object(&columns::of_sum(), line));
        let rest = self.rest.as_ref().map(|(count, line)| {
            let mut rest = sum(line);
            rest["groups"] = json!(count);
            rest
        });
        let before =
            self.before.map(|span| json!({ "from": instant(span.start), "to": instant(span.end) }));
        json!({
            "from": instant(self.window.start),
            "to": instant(self.window.end),
            "rounded": self.rounded,
            "total": sum(&self.total),
            "by": self.grouping.to_text(","),
            "currency": self.currency,
            "before": before,
            "groups": printer.objects(&columns(&self.grouping), &self.lines),
            "rest": rest,
            "notes": self.notes,
        })
    }

    pub fn print(&self, printer: &mut Printer<impl Write>) -> io::Result<()> {
        let columns = columns(&self.grouping);
        let layout = Layout::of(&columns, &self.layout());
        match printer.format {
            Format::Json => printer.json(self.document(printer)),
            Format::Csv | Format::Parsable(_) => printer.separated(&columns, self.rows()),
            Format::Table if !printer.header => {
                printer.table(&layout, &self.rows().cloned().collect::<Vec<Line>>())
            }
            Format::Table => {
                printer.heading(&self.title)?;
                if !self.rows_with_total().is_empty() {
                    writeln!(printer.out)?;
                    printer.table(&layout, &self.rows_with_total())?;
                }
                if let Some(trend) = &self.trend {
                    trend.print(printer)?;
                }
                if !self.notes.is_empty() {
                    writeln!(printer.out)?;
                }
                self.notes.iter().try_for_each(|note| printer.paragraph(note))
            }
        }
    }

    /// The report as one file that needs nothing else.
    pub fn html(&self, coverage: &Coverage) -> anyhow::Result<String> {
        let mut page = Page::for_file(self.zone);
        page.title.clone_from(&self.title);
        if let Some(warning) = super::missing_records_warning(coverage, self.zone) {
            page.parts.push(Part::Warning(format!("This report is incomplete: {warning}.")));
        }
        if self.rows().next().is_some() {
            page.parts.push(Part::Figures(self.figures()));
        }
        if let Some(trend) = &self.trend {
            page.parts.extend(trend.pictures().into_iter().map(Part::Picture));
        }
        page.table(Table {
            json_key: None,
            title: &format!("By {}", self.grouping.to_text(" and ")),
            columns: &columns(&self.grouping),
            layout: &self.layout(),
            rows: &self.rows_with_total(),
            max_rows: usize::MAX,
        })?;
        page.parts.extend(self.notes.iter().cloned().map(Part::Note));
        page.html()
    }

    fn figures(&self) -> Vec<(String, &'static str)> {
        let usage = self.total.sums.usage;
        let mut figures = vec![(Cell::gpu_hours(usage.allocated), "of GPU time held")];
        if let Some(percent) = usage.percent(Metric::Utilization) {
            figures.push((Cell::Percent(percent).human(self.zone), "utilized, where measured"));
        }
        if let Some(cost) = self.total.cost() {
            let currency = self.currency.as_deref().unwrap_or_default();
            figures.push((format!("{} {currency}", cost.human(self.zone)), "in cost"));
        }
        figures
    }
}

fn key_value(key: GroupingKey, group: &CostedGroup, zone: Zone) -> Option<String> {
    match key {
        GroupingKey::Time(unit) => Some(unit.name(group.period.start, zone)),
        GroupingKey::Name(dimension) => label_text(group.labels.get(dimension)),
    }
}

fn label_text(label: &GroupKey) -> Option<String> {
    match label {
        GroupKey::Named(name) => Some(name.clone()),
        GroupKey::Others => Some("(others)".to_owned()),
        GroupKey::Unknown => None,
    }
}

/// Sums the capacity of the periods in a span.
fn capacity(breakdown: &Breakdown, span: Span) -> Option<Capacity> {
    let first = breakdown.periods.partition_point(|period| period.span.start < span.start);
    let later = breakdown.periods[first..].iter();
    let periods = later.take_while(|period| period.span.start < span.end);
    sum_of_capacities(periods.map(|period| period.capacity))
}

/// Returns None unless there are some, and all of them are known.
fn sum_of_capacities(mut capacities: impl Iterator<Item = Option<Capacity>>) -> Option<Capacity> {
    let mut sum = capacities.next()??;
    for capacity in capacities {
        sum += capacity?;
    }
    Some(sum)
}

fn title(grouping: &Grouping, query: &BreakdownQuery, window: Span, zone: Zone) -> String {
    let scope = &query.scope;
    let mut selected =
        [&scope.accounts[..], &scope.users, &scope.partitions, &query.qos, &scope.clusters]
            .concat();
    if !scope.nodes.is_empty() {
        selected.push(hostlist::compress(&scope.nodes));
    }
    let subject = match selected.len() {
        0 => String::new(),
        1..=4 => format!(" of {}", escape_control(&selected.join(", "))),
        _ => " of the selected jobs".to_owned(),
    };
    let [from, to] = [window.start, window.end].map(|at| Cell::Instant(at).human(zone));
    let offset = zone.local(window.end).format("%:z");
    format!("GPU time{subject} by {}, {from} to {to} (UTC{offset})", grouping.to_text(" and "))
}
