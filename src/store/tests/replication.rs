use serde_json::json;
use serde_json::value::to_raw_value;

use super::*;

on_both!(
    a_jobs_nodes_are_one_run_and_clusters_stay_apart,
    batches_repeated_and_out_of_order_change_nothing,
    a_bad_row_is_set_aside_and_blocks_nothing,
    what_an_older_collector_took_is_sent_again_after_its_upgrade,
    a_new_epoch_counts_from_the_end_of_the_last,
    a_silent_node_is_unavailable_until_it_is_retired,
);

const END: UnixMs = UnixMs(T0.0 + MINUTES * MINUTE);

fn a_jobs_nodes_are_one_run_and_clusters_stay_apart(kind: Kind) {
    let (server, [a, b, mut foreign]) = (Server::new(kind), ["n1", "n2", "n1"].map(lab));
    let central = server.open();
    foreign.epoch.cluster = "other".into();
    let attempt = |restart, start: Option<i64>| {
        move |record: &mut Record| {
            record.job.raw_id = RawJobId(7);
            (record.job.restart, record.job.slurm_start) =
                (Some(restart), start.map(|at| minutes(at, at).start));
        }
    };
    // The second attempt starts on one node before a slow Epilog has ended the first on the other.
    a.put_as(1, 5, 0, minutes(0, 60), attempt(0, None));
    b.put_as(1, 5, 0, minutes(1, 62), attempt(0, Some(0)));
    a.put_as(2, 5, 0, minutes(61, 70), attempt(1, None));
    b.put_as(2, 5, 0, minutes(71, 80), attempt(1, None));
    foreign.put_as(1, 5, 0, minutes(0, 60), attempt(0, Some(0)));
    let shapes = || {
        [&a, &b, &foreign].iter().for_each(|lab| drop(lab.push(&central)));
        let shape = |run: Run| {
            (
                run.cluster,
                run.recorded_nodes.join(","),
                in_minutes(&run.usage)[0],
                run.job.gpus.unwrap(),
            )
        };
        let mut shapes: Vec<_> = runs(&central).into_iter().map(shape).collect();
        shapes.sort();
        json!(shapes)
    };
    assert_eq!(
        shapes(),
        json!([
            ["lab", "n1", 9, 1],
            ["lab", "n1,n2", 121, 2],
            ["lab", "n2", 9, 1],
            ["other", "n1", 60, 1]
        ])
    );

    a.put_as(2, 5, 0, minutes(61, 70), attempt(1, Some(61)));
    b.put_as(2, 5, 0, minutes(71, 80), attempt(1, Some(61)));
    assert_eq!(
        shapes(),
        json!([["lab", "n1,n2", 18, 2], ["lab", "n1,n2", 121, 2], ["other", "n1", 60, 1]])
    );
    assert_sound(&central);
}

fn batches_repeated_and_out_of_order_change_nothing(kind: Kind) {
    let (lab, [calm, rough]) = (lab("n1"), [Server::new(Kind::Sqlite), Server::new(kind)]);
    let (calm, rough, mut batches) = (calm.open(), rough.open(), Vec::new());
    for end in [100, 2000, 50, 700] {
        lab.put(1, 5, 0, minutes(0, end));
        lab.put(end, 6, 1, minutes(end, end + 20));
        batches.extend(lab.push(&calm));
    }
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..batches.len() {
        random.shuffle(&mut batches);
        rough.ingest(&batches, END).unwrap().into_iter().for_each(|ack| drop(ack.unwrap()));
    }
    let unnumbered =
        |store| runs(store).into_iter().map(|run| Run { id: RunId(0), ..run }).collect::<Vec<_>>();
    assert_eq!(unnumbered(&rough), unnumbered(&calm));
    assert_eq!(
        totals_of(&rough, Span::ALWAYS, GroupBy::User),
        totals_of(&lab.store, Span::ALWAYS, GroupBy::User)
    );
    assert_sound(&rough);
}

fn a_bad_row_is_set_aside_and_blocks_nothing(kind: Kind) {
    let (lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    let cursor = lab.push(&central).pop().unwrap().changes.unwrap().to;
    lab.put_as(1, 5, 0, minutes(0, 15), |record| record.job.name = Some("nul\0".into()));
    let mut batch = lab.batch(Some((cursor, UnixMs::EPOCH)));
    let rows = &mut batch.changes.as_mut().unwrap().rows;

    let mut page: serde_json::Value = rows
        .iter()
        .map(|row| serde_json::from_str(row.get()).unwrap())
        .find(|row: &serde_json::Value| row["quarter"].is_object())
        .unwrap();
    let (mut twice, mut negative) = (page.clone(), page.clone());
    negative["quarter"]["held"][0]["usage"][0] = json!(-1);
    twice["quarter"]["held"] = json!([page["quarter"]["held"][0], page["quarter"]["held"][0]]);
    // A sum that this release does not know would be lost, so its row is set aside whole.
    let mut unknown_sum = page.clone();
    unknown_sum["quarter"]["held"][0]["usage"].as_array_mut().unwrap().push(json!(5));
    // An unknown field is ignored, and so is an unknown sum that is zero.
    page["quarter"]["colour"] = json!("green");
    page["quarter"]["held"][0]["usage"].as_array_mut().unwrap().push(json!(0));
    rows.splice(
        ..0,
        [json!({"novelty": 1}), json!({"device": 3}), negative, twice, unknown_sum, page]
            .map(|row| to_raw_value(&row).unwrap()),
    );

    let ack = send(&central, &batch, END);
    assert_eq!(
        (ack.rejected.len(), ack.cursor),
        (5, batch.changes.map(|changes| changes.to)),
        "{:?}",
        ack.rejected
    );
    assert_eq!(
        totals_of(&central, Span::ALWAYS, GroupBy::User),
        totals_of(&lab.store, Span::ALWAYS, GroupBy::User)
    );
    assert_eq!(runs(&central).len(), 1);
    let faults = central.read(Duration::from_secs(60), None, || central.check()).unwrap();
    assert!(faults.len() == 1 && faults[0].starts_with("5 rows from n1"), "{faults:?}");
}

fn a_new_epoch_counts_from_the_end_of_the_last(kind: Kind) {
    let (server, [mut before, after]) = (Server::new(kind), ["n1", "n1"].map(lab));
    let central = server.open();
    // The first life ends within a quarter-hour, with its job running.
    before.epoch.known.end = minutes(0, 127).end;
    before
        .store
        .db
        .script(&format!(
            "DELETE FROM change WHERE kind = 'quarter' AND which > {}",
            before.epoch.known.end
        ))
        .unwrap();
    before.put(1, 5, 0, Span::new(T0, UnixMs::NEVER));
    before.push(&central);
    after.put(1, 5, 0, minutes(0, 400));
    after.push(&central);

    let (run, whole) = (runs(&central).remove(0), runs(&after.store).remove(0));
    assert_eq!(
        (runs(&central).len(), run.usage, run.end, run.job.gpus),
        (1, whole.usage, whole.end, Some(1))
    );
    assert_eq!(
        central.detail(run).unwrap().holds.iter().map(|hold| hold.usage).collect::<Vec<_>>(),
        [whole.usage]
    );
    for window in [Span::ALWAYS, minutes(121, 133)] {
        assert_eq!(
            totals_of(&central, window, GroupBy::User),
            totals_of(&after.store, window, GroupBy::User)
        );
    }
    assert_sound(&central);
    assert_eq!(send(&central, &before.batch(None), END).cursor, None, "the old life is over");

    let other_machine = Batch {
        token: "other_machine".into(),
        cards: vec![GpuUuid("other".into())],
        ..after.batch(None)
    };
    assert!(
        central
            .ingest(&[other_machine], END + Millis::DAY)
            .unwrap()
            .remove(0)
            .unwrap_err()
            .is::<NameTaken>(),
        "silence frees no name"
    );
    let twin = Batch { token: "twin".into(), boot_id: Some("another".into()), ..after.batch(None) };
    assert!(central.ingest(&[twin], END).unwrap().remove(0).unwrap_err().is::<NameTaken>());
}

#[test]
fn a_node_knows_when_it_has_been_restored() {
    let (lab, [central, copy]) = (lab("n1"), [Kind::Sqlite; 2].map(Server::new));
    let DbLocation::File(file) = &copy.location else { unreachable!() };
    lab.store.backup(file).unwrap();
    lab.put(1, 5, 0, minutes(0, 15));
    let cursor = lab.push(&central.open()).pop().unwrap().changes.unwrap().to;
    assert!(lab.store.has_issued_cursor(&cursor).unwrap());

    let mut store = copy.open();
    store.start_journal().unwrap();
    let restored = Lab { store, epoch: lab.epoch.clone(), _server: copy };
    restored.put(1, 5, 0, minutes(0, 1000));
    assert!(
        !restored.store.has_issued_cursor(&cursor).unwrap(),
        "though its numbers have passed the cursor"
    );
}

#[test]
fn records_dated_ahead_of_the_clock_hide_nothing_that_comes_after() {
    let (server, [ahead, wiped]) = (Server::new(Kind::Sqlite), ["n1", "n1"].map(lab));
    let (central, now) = (server.open(), minutes(0, 60).end);
    ahead.push(&central);
    let capacity = central.read(Duration::from_secs(60), Some(now), || {
        Ok(totals_of(&central, Span::ALWAYS, GroupBy::Node).capacity)
    });
    assert_eq!(capacity.unwrap().unwrap().total.0, 2 * 60 * MINUTE);
    assert_eq!(send(&central, &wiped.batch(None), now).floor, now);
}

fn a_silent_node_is_unavailable_until_it_is_retired(kind: Kind) {
    let (lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    lab.put(1, 5, 0, Span::new(T0, UnixMs::NEVER));
    lab.push(&central);
    let later = |minutes: i64| END + Millis(minutes * MINUTE);
    let seen = |now| {
        let read = || {
            let capacity =
                totals_of(&central, Span::new(END, UnixMs::NEVER), GroupBy::Node).capacity.unwrap();
            let by_node = central.unavailable_by_node(&Scope::default(), Span::new(END, now))?;
            let on_n1 = by_node.iter().find(|(node, _)| node == "n1").map(|(_, time)| *time);
            assert_eq!(on_n1.unwrap_or_default(), capacity.unavailable);
            let missing_nodes =
                central.coverage(&Scope::default(), UnixMs::NEVER)?.missing_nodes.len();
            Ok((capacity.total.0 / MINUTE, capacity.unavailable.0 / MINUTE, missing_nodes))
        };
        central.read(Duration::from_secs(60), Some(now), read).unwrap()
    };
    let retire = |node, now| central.write(|| central.retire(node, None, now, now));
    assert_eq!(seen(later(1)), (0, 0, 0), "the next batch is not yet overdue");
    assert!(retire("n1", later(1)).is_err() && retire("n9", later(60)).is_err());
    assert_eq!(seen(later(60)), (120, 120, 1));

    retire("n1", later(60)).unwrap();
    assert_eq!(seen(later(600)), (120, 120, 0));
    assert_eq!(runs(&central)[0].end, Some(Boundary { at: END, by: KnownBy::LastSeen }));
}

fn what_an_older_collector_took_is_sent_again_after_its_upgrade(kind: Kind) {
    let server = Server::new(kind);
    let central = server.open();
    let node = lab("n1");
    let records_in = |batches: Vec<Batch>| {
        let rows = batches.into_iter().filter_map(|batch| batch.changes).flat_map(|each| each.rows);
        rows.filter(|row| row.get().starts_with(r#"{"record":"#)).count()
    };
    node.put_as(1, 5, 0, minutes(0, 10), |_| {});
    let before_downgrade = node.push(&central).pop().unwrap().changes.unwrap().to.seq;

    assert!(!node.store.note_collector_version(BatchVersion::FIRST, before_downgrade).unwrap());
    node.put_as(2, 5, 0, minutes(40, 50), |_| {});
    assert_eq!(records_in(node.push(&central)), 1);
    assert!(!node.store.note_collector_version(BatchVersion::FIRST, i64::MAX).unwrap());
    let totals = totals_of(&central, minutes(0, MINUTES), GroupBy::User);

    assert!(node.store.note_collector_version(BatchVersion::CURRENT, i64::MAX).unwrap());
    assert_eq!(records_in(node.push(&central)), 1);
    assert!(!node.store.note_collector_version(BatchVersion::CURRENT, i64::MAX).unwrap());
    assert_eq!(records_in(node.push(&central)), 0);
    assert_eq!(totals_of(&central, minutes(0, MINUTES), GroupBy::User), totals);
    assert_sound(&central);
}
