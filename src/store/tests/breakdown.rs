use std::collections::BTreeMap;

use fastrand::Rng;

use super::random_past::{PastGpu, PastRun, RandomPast};
use super::*;
use crate::accounting::billing::Pricing;
use crate::accounting::grouping;
use crate::model::breakdown::*;
use crate::model::names::NamesQuery;

on_both!(
    every_grouping_agrees_with_the_runs,
    days_without_detail_keep_their_total_and_guess_no_name,
    hidden_jobs_give_away_no_name,
);

const RATES: &str = "billing.rates = [
    { per_gpu_hour = 1.1 },
    { type = 'h100', per_gpu_hour = 2.5 },
    { qos = 'high', account = 'vision', from = '2026-03-31', per_gpu_hour = 7 },
    { partition = 'low', type = '2g.12gb', from = '2026-11-02', per_gpu_hour = 0.3 },
]";

fn labels(by: &[Dimension], run: &PastRun, gpu: &PastGpu) -> Labels {
    let name = |dimension| match dimension {
        Dimension::User => run.job.user.as_deref().unwrap(),
        Dimension::Account => run.job.account.as_deref().unwrap(),
        Dimension::Partition => run.job.partition.as_deref().unwrap(),
        Dimension::Qos => run.job.qos.as_deref().unwrap(),
        Dimension::Type => gpu.gpu_type,
        Dimension::Model => run.model(gpu),
        Dimension::Node => gpu.node,
        Dimension::Cluster => "lab",
    };
    Labels::new(by, |dimension| GroupKey::Named(name(dimension).to_owned()))
}

/// The name of each day, week or month with its span. This reads the clock at every quarter-hour,
/// and so shares no arithmetic with the code under test.
fn calendar(past: &RandomPast, unit: Option<CalendarUnit>) -> BTreeMap<String, Span> {
    let mut periods: BTreeMap<String, Span> = BTreeMap::new();
    for at in past.span.ticks(Millis::QUARTER) {
        let name = unit.map(|unit| unit.name(at, past.zone)).unwrap_or_default();
        periods.entry(name).or_insert(Span::new(at, at)).end = at + Millis::QUARTER;
    }
    periods
}

fn random_grouping(dice: &mut Rng) -> Grouping {
    let all: Vec<GroupingKey> = GroupingKey::all().collect();
    loop {
        let keys: Vec<GroupingKey> =
            (0..dice.u8(1..5)).map(|_| all[dice.usize(..all.len())]).collect();
        if let Ok(grouping) = Grouping::new(&keys) {
            return grouping;
        }
    }
}

fn every_grouping_agrees_with_the_runs(kind: Kind) {
    let seeds = if matches!(kind, Kind::Sqlite) { 0..3 } else { 3..4 };
    for seed in seeds {
        let (past, server) = (RandomPast::new(seed), Server::new(kind));
        let store = past.fill(&server);
        assert_sound(&store);
        let settings = format!("timezone = '{}'\n{RATES}", past.zone_name);
        let priced = Pricing::new(&toml::from_str(&settings).unwrap());
        let unpriced = Pricing::new(&toml::from_str("").unwrap());
        let mut dice = Rng::with_seed(seed);
        for round in 0..4 {
            let [a, b] = [(); 2].map(|()| past.moment(&mut dice));
            let window = if round == 0 { past.span } else { Span::new(a.min(b), a.max(b)) };
            let qos = if round == 1 { vec!["high".to_owned()] } else { Vec::new() };
            let mut costs = Vec::new();
            for with_prices in [true, false].repeat(4) {
                let grouping = random_grouping(&mut dice);
                let (by, unit) = (grouping.dimensions(), grouping.calendar_unit());
                let pricing = if with_prices { &priced } else { &unpriced };
                let mut query = BreakdownQuery::new(window, Scope::default(), &by);
                query.qos.clone_from(&qos);
                query.cuts.extend(unit.iter().flat_map(|unit| unit.boundaries(window, past.zone)));
                pricing.refine(&mut query);
                let breakdown = store.breakdown(&query, &Visibility::All).unwrap();
                let case = format!("seed {seed}, {grouping:?}, {window:?}");
                assert!(!breakdown.rounded, "{case}");

                let groups = grouping::groups(&breakdown, &grouping, pricing, past.zone);
                let mut found = BTreeMap::new();
                for group in &groups {
                    let name = unit.map(|unit| unit.name(group.period.start, past.zone));
                    let key = (name.unwrap_or_default(), group.labels.clone());
                    assert_eq!(found.insert(key, group.sums.usage.allocated), None, "{case}");
                }
                let mut expected = BTreeMap::new();
                for (name, period) in calendar(&past, unit) {
                    expected.extend(past.expected(period.within(window), |run, gpu| {
                        let is_wanted = qos.iter().all(|qos| run.job.qos.as_ref() == Some(qos));
                        is_wanted.then(|| (name.clone(), labels(&by, run, gpu)))
                    }));
                }
                assert_eq!(found, expected, "{case}");
                if qos.is_empty() {
                    let totals = totals_of(&store, window, GroupBy::User);
                    assert_eq!(breakdown.total(), totals.usage, "{case}");
                }
                if with_prices {
                    costs.push(groups.iter().filter_map(|group| group.sums.cost).sum::<Money>().0);
                }
            }
            let spread = costs.iter().max().unwrap() - costs.iter().min().unwrap();
            assert!(spread.round_dp(9).is_zero(), "seed {seed}: {costs:?}");
        }
    }
}

fn days_without_detail_keep_their_total_and_guess_no_name(kind: Kind) {
    let (mut past, server) = (RandomPast::new(1), Server::new(kind));
    let days = past.span.cut_at(CalendarUnit::Day.boundaries(past.span, past.zone));
    past.upgraded = days[3].start;
    let store = past.fill(&server);
    store.write(|| store.expire_quarters(days[4].start)).unwrap();

    let by = [Dimension::User, Dimension::Account, Dimension::Partition, Dimension::Qos];
    let mut query = BreakdownQuery::new(past.span, Scope::default(), &by);
    query.cuts = days.iter().map(|day| day.start).collect();
    let breakdown = store.breakdown(&query, &Visibility::All).unwrap();
    for day in &days {
        let rows = breakdown.rows.iter().filter(|row| row.period == *day);
        let found: BTreeMap<Labels, Millis> =
            rows.map(|row| (row.labels.clone(), row.usage.allocated)).collect();
        let expected = past.expected(*day, |run, gpu| {
            let own = labels(&by, run, gpu);
            let is_rival = |other: &PastRun| {
                let is_same_owner = labels(&by[..3], other, gpu) == own.only(&by[..3]);
                let is_in_day = !other.is_imported && !other.span.within(*day).is_empty();
                is_same_owner && is_in_day && other.job.qos != run.job.qos
            };
            let lacks_qos = !run.is_imported && day.start < past.upgraded;
            let is_in_doubt = lacks_qos && past.runs.iter().any(is_rival);
            Some(if is_in_doubt { own.only(&by[..3]) } else { own })
        });
        assert_eq!(found, expected, "{day:?}");
    }
    assert!(breakdown.rows.iter().any(|row| row.labels.qos == GroupKey::Unknown));

    // Each model has two types here, so the days before the upgrade cannot tell which it was.
    query.by = vec![Dimension::Type];
    query.cuts = vec![past.upgraded];
    let breakdown = store.breakdown(&query, &Visibility::All).unwrap();
    let rows = breakdown.rows.iter().filter(|row| row.period.end == past.upgraded);
    let found: BTreeMap<Option<&str>, Millis> =
        rows.map(|row| (row.labels.gpu_type.name(), row.usage.allocated)).collect();
    let before_upgrade = Span::new(past.span.start, past.upgraded);
    let expected =
        past.expected(before_upgrade, |run, gpu| Some(run.is_imported.then_some(gpu.gpu_type)));
    assert_eq!((found, breakdown.inferred_type), (expected, Millis::ZERO));

    // A cut within such a day is moved, and no time is lost or counted twice.
    query.cuts = past.span.ticks(Millis::seconds(7 * 3600 + 1)).collect();
    let cut_finely = store.breakdown(&query, &Visibility::All).unwrap();
    assert!(cut_finely.rounded);
    assert_eq!(cut_finely.total(), breakdown.total());
}

fn hidden_jobs_give_away_no_name(kind: Kind) {
    let (lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    lab.put_as(1, 5, 0, minutes(0, 100), |record| record.job.qos = Some("q5".into()));
    lab.put_as(2, 6, 1, minutes(0, 200), |record| record.job.qos = Some("q6".into()));
    lab.push(&central);
    let me = Visibility::Only(Uid(5), Vec::new());
    let [q5, q6] = ["q5", "q6"].map(str::to_owned);

    for window in [Span::ALWAYS, minutes(1, 4), minutes(15, 30)] {
        let keys = |qos: &[String]| {
            let query = BreakdownQuery::new(window, Scope::default(), &[Dimension::Qos]);
            let query = BreakdownQuery { qos: qos.to_vec(), ..query };
            let rows = central.breakdown(&query, &me).unwrap().rows;
            rows.into_iter().map(|row| row.labels.qos).collect::<Vec<GroupKey>>()
        };
        assert_eq!(keys(&[]), [GroupKey::Named(q5.clone()), GroupKey::Others]);
        assert_eq!(keys(&[q5.clone(), q6.clone()]), [GroupKey::Named(q5.clone())]);
    }

    let warnings = |visible: &Visibility, digit: u32| {
        let [users, accounts, qos] = ["u", "a", "q"].map(|kind| vec![format!("{kind}{digit}")]);
        let query = NamesQuery { qos: qos.clone(), ..NamesQuery::default() };
        let scope = Scope { users, accounts, ..Scope::default() };
        central.names(&query, visible).unwrap().filter_warnings(&scope, &qos).join("\n")
    };
    assert_eq!(warnings(&me, 5), "");
    assert_eq!(warnings(&Visibility::All, 6), "");
    assert!(warnings(&Visibility::All, 7).contains(r#"Did you mean "a5" or "a6"?"#));
    assert!(!warnings(&me, 7).contains('6'));
    assert_eq!(warnings(&me, 6).replace('6', "7"), warnings(&me, 7));
}
