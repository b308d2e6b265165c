//! Bills of random pasts, against sums that are made straight from the runs in whole numbers.

use std::collections::BTreeMap;

use chrono::Days;
use fastrand::Rng;

use super::random_past::{PastGpu, PastRun, RandomPast};
use super::*;
use crate::accounting::billing::{self, Line, Rates, Total};
use crate::model::bill::BillableUsage;

on_both!(a_bill_equals_a_sum_over_the_runs);

/// A price in millionths of the currency, for each GPU-hour.
type MicroPrice = i128;
/// A line's account, type, month and price.
type LineKey = (String, String, String, Option<MicroPrice>);
/// For each line, the GPU time of each of its jobs.
type Expected = BTreeMap<LineKey, BTreeMap<JobId, Millis>>;

struct Rule {
    /// The type, partition, QOS and account that the rule asks for.
    names: [Option<&'static str>; 4],
    /// A local date, as `2026-03-29`.
    from: Option<String>,
    price: MicroPrice,
}

fn random_rules(past: &RandomPast, dice: &mut Rng) -> Vec<Rule> {
    let choices: [&[&str]; 4] =
        [&["h100", "a30", "2g.12gb"], &["main", "low"], &["normal", "high"], &["vision", "speech"]];
    let rule = |_| {
        let day = past.zone.date(past.span.start) + Days::new(dice.u64(0..5));
        Rule {
            names: choices.map(|names| dice.choice(names).copied().filter(|_| dice.u8(..3) == 0)),
            from: dice.bool().then(|| day.to_string()),
            // Round prices often give exactly half a cent.
            price: if dice.bool() { dice.i128(0..9_000_000) } else { 5000 * dice.i128(0..900) },
        }
    };
    (0..5).map(rule).collect()
}

fn settings(past: &RandomPast, rules: &[Rule]) -> Config {
    let mut text = format!("timezone = '{}'\n", past.zone_name);
    for Rule { names, from, price } in rules {
        let (whole, millionths) = (price / 1_000_000, price % 1_000_000);
        text += &format!("[[billing.rates]]\nper_gpu_hour = {whole}.{millionths:06}\n");
        let values = names.iter().copied().chain([from.as_deref()]);
        for (key, value) in ["type", "partition", "qos", "account", "from"].iter().zip(values) {
            text.extend(value.map(|value| format!("{key} = '{value}'\n")));
        }
    }
    toml::from_str(&text).unwrap()
}

/// This reads the local date at every quarter-hour, and so shares no calendar with the bill.
fn expected(past: &RandomPast, rules: &[Rule], window: Span, visible: &Visibility) -> Expected {
    let mut lines = Expected::new();
    for start in past.span.ticks(Millis::QUARTER) {
        let date = past.zone.date(start).to_string();
        let key = |run: &PastRun, gpu: &PastGpu| {
            let Job { partition, qos, account, uid, .. } = &run.job;
            let own =
                [Some(gpu.gpu_type), partition.as_deref(), qos.as_deref(), account.as_deref()];
            let matches = |rule: &&Rule| {
                rule.from.iter().all(|from| *from <= date)
                    && rule.names.iter().zip(own).all(|(name, own)| name.is_none() || *name == own)
            };
            let price = rules.iter().rev().find(matches).map(|rule| rule.price);
            let line = (account.clone()?, gpu.gpu_type.to_owned(), date[..7].to_owned(), price);
            visible.shows(*uid, account.as_deref()).then(|| (line, run.job.shown_id()))
        };
        let quarter = Span::new(start, start + Millis::QUARTER).within(window);
        for ((line, job), time) in past.expected(quarter, key) {
            *lines.entry(line).or_default().entry(job).or_default() += time;
        }
    }
    lines
}

fn bill(store: &Store, config: &Config, window: Span, visible: &Visibility) -> Vec<Line> {
    let rates = Rates::new(config);
    let query = billing::bill_query(window, Scope::default(), &rates, config.timezone).usage;
    let breakdown = store.breakdown(&query, visible).unwrap();
    let runs = store.billed_runs(&query, &breakdown, visible).unwrap();
    let usage = BillableUsage::new(breakdown, runs);
    assert!(!usage.rounded);
    billing::lines(usage.groups, window, &rates, config.timezone)
}

fn cents(amount: Option<Money>) -> Option<i128> {
    amount.map(|amount| amount.0.to_string().replace('.', "").parse().unwrap())
}

#[track_caller]
fn assert_lines(lines: &[Line], mut expected: Expected, zone: Zone, case: &str) {
    let mut total = 0;
    for line in lines {
        let price = line.price.map(|price| {
            let mut price = price.per_gpu_hour();
            price.rescale(6);
            price.mantissa()
        });
        let month = zone.date(line.period.start).format("%Y-%m").to_string();
        let key = (line.account.clone().unwrap(), line.gpu_type.clone().unwrap(), month, price);
        let jobs = expected.remove(&key).unwrap_or_else(|| panic!("{case}: {key:?} is too much"));
        let milliseconds: i64 = jobs.values().map(|time| time.0).sum();
        assert_eq!(line.gpu_time, Millis(milliseconds), "{case}: {key:?}");
        // This many millisecond-millionths make a cent.
        const CENT: i128 = 3_600_000 * 10_000;
        let cost = price.map(|price| (i128::from(milliseconds) * price + CENT / 2) / CENT);
        assert_eq!(cents(line.cost()), cost, "{case}: {key:?}");
        total += cost.unwrap_or_default();

        let items = line.items.iter().map(|item| (item.run.job_id, item.gpu_time));
        assert_eq!(items.collect::<BTreeMap<JobId, Millis>>(), jobs, "{case}: {key:?}");
        let of_items: Option<i128> = line.items.iter().map(|item| cents(item.cost)).sum();
        assert_eq!(of_items, cost, "{case}: {key:?}");
    }
    assert_eq!(expected, Expected::new(), "{case}: these lines are missing");
    assert_eq!(cents(Total::of(lines).cost).unwrap_or_default(), total, "{case}");
}

fn a_bill_equals_a_sum_over_the_runs(kind: Kind) {
    let seeds = if matches!(kind, Kind::Sqlite) { 9..12 } else { 12..13 };
    for seed in seeds {
        let (past, server) = (RandomPast::new(seed), Server::new(kind));
        let store = past.fill(&server);
        let mut dice = Rng::with_seed(seed);
        let mut check = |window: Span, visible: &Visibility| {
            let rules = random_rules(&past, &mut dice);
            let config = settings(&past, &rules);
            let lines = bill(&store, &config, window, visible);
            let case = format!("seed {seed}, {window:?}, {visible:?}");
            assert_lines(&lines, expected(&past, &rules, window, visible), past.zone, &case);
            (config, lines)
        };

        let (config, both_months) = check(past.span, &Visibility::All);
        let month_end = both_months
            .iter()
            .map(|line| line.period.start)
            .find(|start| past.zone.date(*start).to_string().ends_with("-01"));
        let months = past.span.cut_at(month_end);
        assert_eq!(months.len(), 2, "seed {seed}");
        let cost = |lines: &[Line]| cents(Total::of(lines).cost).unwrap_or_default();
        let of_month = |month: &Span| cost(&bill(&store, &config, *month, &Visibility::All));
        assert_eq!(months.iter().map(of_month).sum::<i128>(), cost(&both_months), "seed {seed}");

        let mut moments = Rng::with_seed(seed + 1000);
        for visible in [Visibility::All, Visibility::Only(Uid(1), vec!["speech".to_owned()])] {
            for _ in 0..2 {
                let [a, b] = [(); 2].map(|()| past.moment(&mut moments));
                check(Span::new(a.min(b), a.max(b)), &visible);
            }
        }

        // Days from before the upgrade need the ledger for their types, so those must not be billed.
        store.write(|| store.expire_quarters(past.span.end - Millis::DAY)).unwrap();
        let start = past.zone.days(past.zone.date(past.upgraded), 1).end;
        check(Span::new(start, past.span.end), &Visibility::All);
    }
}
