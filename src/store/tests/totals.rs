use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;
use crate::accounting::totals::compute;

on_both!(
    a_correction_takes_back_time_and_peaks_from_every_cache,
    old_detail_expires_and_the_totals_stay,
    others_are_anonymous_however_they_are_asked_for,
    any_window_agrees_with_the_samples,
    check_finds_a_cache_that_is_off,
    a_report_has_the_waste_clipped_and_the_chart_adds_up,
    a_backup_moves_into_another_store_and_goes_on,
);

fn a_correction_takes_back_time_and_peaks_from_every_cache(kind: Kind) {
    let (lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    lab.put(1, 5, 0, minutes(30, 3000));
    lab.push(&central);
    lab.put(1, 6, 0, minutes(30, 150));
    lab.push(&central);
    for store in [&lab.store, &central] {
        let run = runs(store).remove(0);
        assert_eq!((in_minutes(&run.usage), run.peaks.memory), ([120, 120, 24], Some(Mib(145))));
        let groups = totals_of(store, Span::ALWAYS, GroupBy::User).groups;
        assert_eq!(groups, [Group { key: GroupKey::Named("u6".into()), usage: run.usage }]);
        assert_eq!(store.detail(run.clone()).unwrap().holds[0].usage, run.usage);
        assert_sound(store);
    }
}

fn old_detail_expires_and_the_totals_stay(kind: Kind) {
    let (mut lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    lab.put(1, 5, 0, minutes(0, 3000));
    lab.push(&central);
    let (all, odd) = (totals_of(&central, Span::ALWAYS, GroupBy::User), minutes(7, 52));
    let (cutoff, mut theirs) = (T0 + Millis(2000 * MINUTE), central.epochs().unwrap().remove(0));
    for (store, epoch) in [(&lab.store, &mut lab.epoch), (&central, &mut theirs)] {
        let seen = |by| {
            let totals = totals_of(store, odd, by);
            (totals.rounded, totals.window, in_minutes(&totals.usage))
        };
        assert_eq!(seen(GroupBy::User), (false, odd, [45, 45, 18]));
        store.write(|| store.expire_samples(epoch, cutoff)).unwrap();
        assert_eq!(seen(GroupBy::User), (true, minutes(0, 60), [60, 60, 24]));
        store.write(|| store.expire_quarters(cutoff)).unwrap();
        assert_eq!(seen(GroupBy::Node), (true, minutes(0, 1440), [1440, 1440, 288]));
    }

    lab.put(1, 5, 0, minutes(0, 3000));
    lab.push(&central);
    for store in [&lab.store, &central] {
        assert_eq!(
            totals_of(store, Span::ALWAYS, GroupBy::User),
            all,
            "booking again without samples must not erase"
        );
        assert_eq!(runs(store)[0].usage, all.usage);
        assert_sound(store);
    }
}

#[test]
fn damaged_samples_leave_the_totals_as_they_are() {
    let lab = lab("n1");
    lab.put(1, 5, 0, minutes(0, 100));
    let before = runs(&lab.store);
    lab.store.db.execute("UPDATE chunk SET samples = x'01020304'", &[]).unwrap();
    lab.put(1, 5, 0, minutes(0, 100));
    assert_eq!(runs(&lab.store), before);
    assert!(lab.store.check().unwrap()[0].contains("samples cannot be read"));
}

fn others_are_anonymous_however_they_are_asked_for(kind: Kind) {
    let (lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    lab.put(1, 5, 0, minutes(0, 100));
    lab.put(2, 6, 1, minutes(0, 200));
    lab.push(&central);
    let named = |name: &str| GroupKey::Named(name.into());
    let (me, coordinator) =
        (Visibility::Only(Uid(5), vec![]), Visibility::Only(Uid(7), vec!["a6".into()]));
    let keys = |visible, users: &[&str], window| {
        let scope = Scope {
            users: users.iter().map(|user| user.to_string()).collect(),
            ..Scope::default()
        };
        let totals =
            central.totals(&TotalsQuery { window, by: GroupBy::User, scope }, visible).unwrap();
        totals.groups.into_iter().map(|group| group.key).collect::<std::collections::BTreeSet<_>>()
    };
    for window in [Span::ALWAYS, minutes(1, 4), minutes(15, 30)] {
        assert_eq!(keys(&me, &[], window), [GroupKey::Others, named("u5")].into());
        assert_eq!(keys(&me, &["u6", "6"], window), [].into());
        assert_eq!(keys(&coordinator, &[], window), [GroupKey::Others, named("u6")].into());
    }
    for (visible, uid) in [(&me, 5), (&coordinator, 6)] {
        let seen = central.runs(&RunFilter::default(), visible).unwrap();
        assert_eq!(seen.iter().map(|run| run.job.uid).collect::<Vec<_>>(), [Some(Uid(uid))]);
    }
}

fn span() -> impl Strategy<Value = Span> {
    let moment = || {
        prop_oneof![
            0..MINUTES * MINUTE,
            (0..=3i64).prop_map(|day| day * Millis::DAY.0),
            0..20 * MINUTE
        ]
    };
    (moment(), moment()).prop_map(|(a, b)| Span::new(T0 + Millis(a.min(b)), T0 + Millis(a.max(b))))
}

/// Records are corrected in any order, and the caches must say what one fresh booking says.
fn any_window_agrees_with_the_samples(kind: Kind) {
    let (lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    let config = Config {
        cases: 12,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let changes = prop::collection::vec((1..4i64, 1..3u32, 0..2i64, span()), 1..4);
    let test = |(changes, windows): (Vec<_>, Vec<Span>)| {
        changes.into_iter().for_each(|(id, uid, device, span)| lab.put(id, uid, device, span));
        lab.push(&central);
        for (window, by) in windows.into_iter().zip(GroupBy::ALL.iter().cycle()) {
            let page = compute(&lab.store.node_facts(&lab.epoch, window).unwrap().unwrap(), window);
            let expected: Usage = page.held.values().map(|row| row.usage).sum();
            let own = totals_of(&lab.store, window, *by);
            let capacity = own.capacity.unwrap();
            prop_assert_eq!((own.window, own.usage.allocated), (window, expected.allocated));
            prop_assert!((own.usage.busy() - expected.busy()).0.abs() <= 8);
            prop_assert_eq!(
                capacity.unavailable.0,
                page.capacity.values().map(|each| each.unavailable.0).sum::<i64>()
            );
            prop_assert_eq!(capacity.total, window.len() + window.len());
            prop_assert!(capacity.unallocated(own.usage.allocated) >= capacity.outside);
            prop_assert_eq!(totals_of(&central, window, *by), own);
        }
        let by_run: Usage = runs(&central).iter().map(|run| run.usage).sum();
        prop_assert_eq!(by_run, totals_of(&central, Span::ALWAYS, GroupBy::Node).usage);
        Ok(())
    };
    TestRunner::new(config).run(&(changes, prop::collection::vec(span(), 6)), test).unwrap();
    let unavailable =
        totals_of(&central, Span::ALWAYS, GroupBy::Node).capacity.unwrap().unavailable;
    let by_node = central.unavailable_by_node(&Scope::default(), Span::ALWAYS).unwrap();
    assert_eq!(by_node, [("n1".to_owned(), unavailable)]);
    assert_sound(&lab.store);
    assert_sound(&central);
}

fn a_report_has_the_waste_clipped_and_the_chart_adds_up(kind: Kind) {
    let (lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    let waited = |wait: i64| {
        move |record: &mut Record| {
            (record.job.submit, record.job.slurm_start) =
                (Some(record.start.at - Millis(wait)), Some(record.start.at))
        }
    };
    lab.put_as(1, 5, 0, minutes(0, 3000), waited(9));
    lab.put_as(2, 6, 0, minutes(3000, 3120), waited(7));
    let event = HardwareEvent {
        device: DeviceId(0),
        between: minutes(3001, 3002),
        kind: HardwareEventKind::Xid,
        value: 79,
        count: 1,
    };
    lab.store.put_event(lab.epoch.id, &event).unwrap();
    lab.push(&central);

    let (scope, window, all) = (Scope::default(), minutes(2940, 3300), &Visibility::All);
    let RunStatistics { most_idle_runs, waits, memory } =
        central.run_statistics(&scope, window, all).unwrap();
    assert_eq!(
        most_idle_runs
            .iter()
            .map(|run| (run.job.raw_id.0, run.usage.idle().0 / MINUTE))
            .collect::<Vec<_>>(),
        [(2, 96), (1, 60)]
    );

    // Most of the first run is inside, and both its ends are cut off.
    let wide = minutes(20, 2985);
    let statistics = central.run_statistics(&scope, wide, all).unwrap();
    assert_eq!(statistics.most_idle_runs[0].usage.allocated, wide.len());
    assert_eq!((waits[0].runs, waits[0].median, memory[0].runs), (1, Millis(7), 2));
    let faulty_gpus = central.faulty_gpus(&scope, window, all).unwrap().remove(0);
    assert_eq!((faulty_gpus.xids, faulty_gpus.jobs), (vec![79], vec![JobId::Plain(RawJobId(2))]));
    for window in [window, Span::new(T0, T0 + Millis(40 * Millis::DAY.0))] {
        let mut sum = ChartUsage::default();
        central
            .chart(&scope, window, all)
            .unwrap()
            .steps
            .into_iter()
            .for_each(|step| sum += step.1);
        assert_eq!(sum, totals_of(&central, window, GroupBy::User).usage.into());
    }
}

fn check_finds_a_cache_that_is_off(kind: Kind) {
    let (lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    lab.put(1, 5, 0, minutes(0, 100));
    lab.push(&central);
    for (table, column, what) in [
        ("run", "busy_ms", "1 runs"),
        ("hold", "sm_ms", "1 holds"),
        ("owner_day", "zero_ms", "owners' days"),
        ("node_day", "outside_ms", "days of capacity"),
    ] {
        central.db.script(&format!("UPDATE {table} SET {column} = {column} + 1")).unwrap();
        let faults = central.read(Duration::from_secs(60), None, || central.check()).unwrap();
        assert!(faults.iter().any(|fault| fault.contains(what)), "{faults:?}");
    }
}

fn a_backup_moves_into_another_store_and_goes_on(kind: Kind) {
    let (lab, [first, second]) = (lab("n1"), [Server::new(kind), Server::new(kind)]);
    let (old, new) = (first.open(), second.open());
    lab.put(1, 5, 0, minutes(0, 100));
    lab.push(&old);
    let file = first.dir.path().join("backup");
    old.backup(&file).unwrap();
    assert!(old.backup(&file).is_err());

    let backup = Store::open_read_only(&DbLocation::File(file)).unwrap();
    new.fill_from(&backup).unwrap();
    assert_eq!(runs(&new), runs(&old));
    assert!(new.fill_from(&backup).unwrap_err().to_string().contains("has records already"));
    lab.put(2, 6, 1, minutes(50, 100));
    assert_eq!(lab.push(&new).len(), 2, "only what is new is sent");
    assert_eq!(
        totals_of(&new, minutes(3, 2000), GroupBy::User),
        totals_of(&lab.store, minutes(3, 2000), GroupBy::User)
    );
    assert_sound(&new);
}
