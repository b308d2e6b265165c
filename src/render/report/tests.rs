use super::*;
use crate::model::health::Severity;
use crate::model::{Capacity, Integral, Metric, MissingNode, Usage};
use crate::policy::report::examples::*;
use crate::render::{Format, Printer};

const RATES: &str = "report = { cost_per_gpu_hour = 1.2, cost_per_kwh = 0.15, currency = 'EUR', \
    co2_kg_per_kwh = 0.3 }";

fn report_of(data: ReportData, coverage: &Coverage, settings: &str) -> Report {
    let config = toml::from_str(&format!("timezone = 'UTC'\n{settings}")).unwrap();
    let query =
        TotalsQuery { window: totals(0, &[]).window, by: GroupBy::User, scope: Scope::default() };
    Report::new(&query, data, coverage, &config)
}

fn printed(report: &Report, format: Format) -> String {
    let mut printer = Printer {
        out: Vec::new(),
        format,
        zone: report.zone,
        header: true,
        width: Some(78),
        coverage: Coverage::default(),
    };
    print(&mut printer, report).unwrap();
    anstream::adapter::strip_str(&String::from_utf8(printer.out).unwrap()).to_string()
}

fn with_energy(mut usage: Usage, gpu_hours: i64, kwh: i64) -> Usage {
    usage.metrics[Metric::Power] = Integral { over: hours(gpu_hours), amount: kwh * 36_000_000 };
    usage
}

/// A week of 1,024 GPUs and 500 users in which everything that takes a line has happened.
fn worst_week() -> Report {
    let names: Vec<String> = (0..500).map(|number| format!("user{number}")).collect();
    let period = |weeks_ago: i64, percent: i64| {
        let mut users: Vec<(&str, Usage)> =
            names.iter().map(|name| (&**name, usage(300, percent))).collect();
        users[0].1 = with_energy(Usage { stalled: hours(400), ..usage(2000, 90) }, 2000, 900);
        users[1].1.allocated += hours(3000);
        // This user is far down the table by GPU time.
        users[400].1 = usage(1500, 0);
        let capacity =
            Capacity { total: hours(1024 * 168), unavailable: hours(1200), outside: hours(700) };
        let nodes = (1..=128).map(|number| format!("gpu{number:03}")).collect();
        UsageTotals { capacity: Some(capacity), nodes, ..totals(weeks_ago, &users) }
    };
    let accounts = |first: i64| {
        let sized = names.iter().take(60).zip(first..);
        groups(
            &sized.map(|(name, size)| (&**name, usage(90 * (size % 60), 50))).collect::<Vec<_>>(),
        )
    };
    let mut data =
        ReportData { totals: period(0, 60), before: Some(period(1, 70)), ..week_of(&[]) };
    data.other_groupings = vec![(GroupBy::Account, accounts(0))];
    data.most_idle_runs = vec![run(12_345_678, "user400", usage(1000, 0))];
    let overview = data.overview.as_mut().unwrap();
    overview.earlier = vec![period(2, 70), period(3, 70)];
    overview.accounts_before = Some(accounts(30));
    overview.problems =
        vec![problem("gpu007", Severity::Critical), problem("gpu009", Severity::Warning)];
    overview.unavailable_by_node = vec![("gpu007".to_owned(), hours(1200))];
    data.totals.first_record = Some(overview.earlier[1].window.start + Millis::DAY);
    let since = data.totals.window.end - Millis::DAY;
    let missing = MissingNode { cluster: "lab".to_owned(), node: "gpu100".to_owned(), since };
    report_of(data, &Coverage { age: None, missing_nodes: vec![missing] }, RATES)
}

#[test]
fn a_large_cluster_fits_80_lines_with_the_largest_waste_in_the_first_25() {
    let mut report = worst_week();
    let text = printed(&report, Format::Table);
    let lines: Vec<&str> = text.lines().collect();
    assert!(lines.len() <= 80, "{} lines:\n{text}", lines.len());
    let first_screen = lines[..25].join("\n");
    for expected in [
        "1. Ask user400 about idle GPUs: 1,500 GPU-hours, 1,800 EUR",
        "sgpu report -u user400 -S 2026-03-02 -E 2026-03-09",
    ] {
        assert!(first_screen.contains(expected), "{text}");
    }
    assert!(
        text.contains("\n5. ") && !text.contains("\n6. ") && text.contains("(495 more)"),
        "{text}"
    );

    report.is_full = true;
    assert!(printed(&report, Format::Table).contains("\nuser499 "));
}

#[test]
fn the_text_the_page_and_the_email_have_one_order() {
    let report = worst_week();
    let email = html_for_mail(&report, None).unwrap();
    assert!(
        !email.contains("<svg") && !email.contains("<style") && !email.contains("class="),
        "{email}"
    );
    for form in [printed(&report, Format::Table), html(&report).unwrap(), email] {
        let parts = ["incomplete", "2026-02-16", "What changed", "What to do", "By user", "more)"];
        let positions = parts.map(|part| form.find(part).expect(part));
        assert!(positions.is_sorted(), "{form}");
    }
}

#[test]
fn energy_for_a_part_of_the_time_is_no_total_and_the_costs_still_add_up() {
    let users = [("ann", usage(249, 90)), ("bo", with_energy(usage(1, 90), 1, 2))];
    let report = report_of(week_of(&users), &Coverage::default(), RATES);
    let text = printed(&report, Format::Table).replace("\n  ", " ").replace('\n', " ");
    for expected in [
        "cost at least 300.30 EUR",
        " 298.80 ",
        " 1.50 ",
        "measured for only 0.4% of the GPU time. That part drew 2.0kWh, or 0.6 kg of CO2.",
    ] {
        assert!(text.contains(expected), "{expected}: {text}");
    }
    assert!(!text.contains("ENERGY") && !text.contains("CO2-KG"), "{text}");
    let labels: Vec<&str> =
        periods::headlines(&report).into_iter().map(|(_, label)| label).collect();
    assert_eq!(labels, ["of GPU time held", "utilized", "or more in cost"]);
}

#[test]
fn the_cents_of_a_table_add_up_to_its_total() {
    let users = ["a", "b", "c"].map(|name| (name, usage(1, 90)));
    let report =
        report_of(week_of(&users), &Coverage::default(), "report.cost_per_gpu_hour = 0.334");
    let text = printed(&report, Format::Table);
    let rows = text.lines().skip_while(|line| !line.starts_with("USER")).skip(1).take(3);
    let costs: Vec<&str> = rows.filter_map(|line| line.split(' ').next_back()).collect();
    assert_eq!(costs, ["0.33", "0.34", "0.33"]);
    assert!(text.contains("They cost 1.00."), "{text}");
}

#[test]
fn with_no_rates_no_money_is_shown() {
    let report = report_of(
        week_of(&[("ann", usage(100, 10))]),
        &Coverage::default(),
        "report.currency = 'EUR'",
    );
    let text = printed(&report, Format::Table);
    assert!(text.contains("idle GPUs: 90.0 GPU-hours\n"), "{text}");
    assert!(!text.contains("EUR") && !text.to_lowercase().contains("cost"), "{text}");
}

#[test]
fn a_period_with_no_records_has_no_figures() {
    let mut data = week_of(&[]);
    data.totals.window.end = data.totals.window.start;
    let report = report_of(data, &Coverage::default(), RATES);
    assert_eq!(
        printed(&report, Format::Table).replace('\n', " "),
        "GPU time from 2026-03-02 00:00 to 2026-03-09 00:00 (UTC+00:00) There are no records for \
         this period, so its figures are unknown. The records end before it. "
    );

    let data = ReportData { before: Some(totals(1, &[])), ..week_of(&[("ann", usage(9, 90))]) };
    let text = printed(&report_of(data, &Coverage::default(), RATES), Format::Table);
    assert!(!text.contains("PREVIOUS") && !text.contains("What changed"), "{text}");
}

#[test]
fn finding_nothing_says_how_little_was_measured() {
    let unmeasured = Usage { allocated: hours(5000), ..Usage::default() };
    let data = week_of(&[("ann", unmeasured), ("bo", usage(1, 90))]);
    let text = printed(&report_of(data, &Coverage::default(), ""), Format::Table);
    assert!(text.contains("nothing that needs action, but only <0.1% of the GPU time"), "{text}");
}
