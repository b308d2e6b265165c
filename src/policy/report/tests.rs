use super::examples::*;
use super::*;
use crate::config::Thresholds;
use crate::model::Capacity;
use crate::model::health::Severity;
use crate::model::query::{GroupBy, Scope};
use crate::model::report::ReportData;

/// Each recommendation as its kind, its subject and its GPU-hours.
fn listed(data: &ReportData, scope: &Scope) -> Vec<String> {
    let describe = |found: Recommendation| {
        let what = match found.concern {
            Concern::IdleUser { user, .. } => format!("idle {user}"),
            Concern::IdleJob(run) => format!("job {}", run.job.raw_id),
            Concern::StalledJobs { user } => format!("stalled {user}"),
            Concern::Hardware(problems) => return format!("hardware {}", problems[0].node),
            Concern::Unavailable { nodes } => format!("unavailable {nodes:?}"),
            Concern::Unmeasured { nodes } => format!("unmeasured {nodes:?}"),
            Concern::OutsideSlurm { .. } => "outside".to_owned(),
        };
        format!("{what} {}", found.gpu_time.unwrap().0 / Millis::HOUR.0)
    };
    let found = recommendations(data, GroupBy::User, scope, &Thresholds::default());
    found.into_iter().map(describe).collect()
}

#[test]
fn a_job_is_counted_with_its_owner_or_alone_and_never_with_both() {
    let mut data =
        week_of(&[("ann", usage(1000, 50)), ("bo", usage(2000, 90)), ("cy", usage(50, 95))]);
    data.most_idle_runs = vec![run(1, "ann", usage(200, 0)), run(2, "bo", usage(100, 10))];
    assert_eq!(listed(&data, &Scope::default()), ["idle ann 500", "job 2 90"]);

    data.totals.groups.truncate(1);
    let of_ann = Scope { users: vec!["ann".to_owned()], ..Scope::default() };
    assert_eq!(listed(&data, &of_ann), ["job 1 200", "idle ann 300"]);
}

#[test]
fn idle_users_leave_room_for_other_kinds_that_are_not_trivial() {
    let users = ["a", "b", "c", "d", "e", "f"].into_iter().zip([1000, 900, 800, 700, 600, 500]);
    let mut data = week_of(&users.map(|(user, idle)| (user, usage(idle, 0))).collect::<Vec<_>>());
    let idle = ["idle a 1000", "idle b 900", "idle c 800", "idle d 700", "idle e 600"];
    data.totals.capacity =
        Some(Capacity { total: hours(9000), unavailable: hours(19), outside: hours(0) });
    assert_eq!(listed(&data, &Scope::default()), idle);

    data.totals.capacity =
        Some(Capacity { total: hours(9000), unavailable: hours(90), outside: hours(40) });
    let by_node = [("n1", 30), ("n2", 60)].map(|(node, time)| (node.to_owned(), hours(time)));
    data.overview.as_mut().unwrap().unavailable_by_node = by_node.into();
    let others = [r#"unavailable ["n2"] 90"#, "outside 40"];
    assert_eq!(listed(&data, &Scope::default()), [&idle[..3], &others].concat());

    for (severity, place) in [(Severity::Critical, 1), (Severity::Warning, 4)] {
        data.overview.as_mut().unwrap().problems = vec![problem("n7", severity)];
        let found = listed(&data, &Scope::default());
        assert_eq!((found.len(), &*found[0], &*found[place]), (5, idle[0], "hardware n7"));
    }
}

#[test]
fn unmeasured_time_is_not_idle_and_is_listed_only_where_a_daemon_could_measure() {
    let unmeasured = |time| Usage { allocated: hours(time), ..Usage::default() };
    let stalled = Usage { stalled: hours(30), ..usage(100, 100) };
    let mut data = week_of(&[("ann", unmeasured(500)), ("bo", stalled)]);
    let imported = Usage { imported: hours(400), ..unmeasured(400) };
    data.other_groupings =
        vec![(GroupBy::Node, groups(&[("old", imported), ("n1", unmeasured(100))]))];
    assert_eq!(listed(&data, &Scope::default()), [r#"unmeasured ["n1"] 100"#, "stalled bo 30"]);

    let of_account = Scope { accounts: vec!["lab".to_owned()], ..Scope::default() };
    assert_eq!(listed(&data, &of_account), ["stalled bo 30"]);
}

#[test]
fn changes_are_of_the_pace_and_the_largest_comes_first() {
    let found = |data: &ReportData| {
        let describe = |change: Change| {
            let subject = change.subject.unwrap_or_default();
            format!("{} {subject} {:.0} to {:.0}", change.kind.word(), change.before, change.now)
        };
        let changes = changes(data, GroupBy::User, &Scope::default())?;
        Some(changes.into_iter().map(describe).collect::<Vec<String>>())
    };
    let gpus = |count: i64, percent| usage(168 * count, percent);
    let before = totals(1, &[("ann", gpus(10, 50)), ("bo", gpus(30, 50))]);

    let mut data = week_of(&[("ann", gpus(5, 51)), ("bo", gpus(15, 51))]);
    assert_eq!(found(&data), None);
    data.before = Some(before.clone());
    data.totals.window.end = data.totals.window.start + hours(84);
    assert_eq!(found(&data), Some(Vec::new()), "half the hours in half a week");

    data.totals = totals(0, &[("ann", gpus(40, 30)), ("cy", gpus(2, 30))]);
    assert_eq!(
        found(&data).unwrap(),
        [
            "user_gpus_held ann 10 to 40",
            "user_gpus_held bo 30 to 0",
            "utilization_percent  50 to 30"
        ]
    );
    data.before =
        Some(UsageTotals { first_record: Some(before.window.end - Millis::DAY), ..before });
    assert_eq!(found(&data), None, "one day is no week to compare with");
}

#[test]
fn a_user_is_written_to_only_about_real_waste() {
    for (case, usage, expected) in [
        ("ordinary jobs", usage(1000, 60), false),
        ("low utilization", usage(30, 10), true),
        ("too little of it", usage(25, 10), false),
        ("GPUs left unused", Usage { zero: hours(30), ..usage(100, 60) }, true),
        ("a job that hung", Usage { stalled: hours(24), ..usage(100, 99) }, true),
        ("nothing measured", Usage { allocated: hours(900), ..Usage::default() }, false),
    ] {
        assert_eq!(
            deserves_own_report(&usage, hours(24), &Thresholds::default()),
            expected,
            "{case}"
        );
    }
}
