use serde_json::json;

use super::*;

on_both!(
    retried_rows_give_the_nodes_totals_and_a_second_retry_adds_nothing,
    a_row_that_fails_again_stays_with_its_reason,
);

const END: UnixMs = UnixMs(T0.0 + MINUTES * MINUTE);

fn set_aside(central: &Store, content: &str) {
    let row = params![central.epochs().unwrap()[0].id, END, "an earlier fault", content];
    central
        .write(|| central.db.append("rejected", "stream, seen_ms, reason, content", &row))
        .unwrap();
}

/// Sends what is new, as if the collector could take only the devices.
fn push_in_vain(lab: &Lab, central: &Store) {
    loop {
        let ack = send(central, &lab.batch(None), END);
        let mut batch = lab.batch(Some((ack.cursor.unwrap(), ack.floor)));
        let changes = batch.changes.as_mut().unwrap();
        for row in changes.rows.extract_if(.., |row| !row.get().starts_with("{\"device\"")) {
            set_aside(central, row.get());
        }
        let more = changes.more;
        send(central, &batch, END);
        if !more {
            return;
        }
    }
}

fn retry_all(central: &Store) -> Vec<Retried> {
    let outcomes = central.retry_rejected(&central.rejected().unwrap()).unwrap();
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

#[track_caller]
fn assert_agrees(central: &Store, lab: &Lab) {
    let of = |store: &Store| {
        let runs = runs(store).into_iter().map(|run| (run.job.raw_id, run.end, run.usage));
        (totals_of(store, Span::ALWAYS, GroupBy::User), runs.collect::<Vec<_>>())
    };
    assert_eq!(of(central), of(&lab.store));
}

#[test]
fn a_recomputed_quarter_hour_stays_since_nothing_shows_which_is_newer() {
    let (lab, server) = (lab("n1"), Server::new(Kind::Sqlite));
    let central = server.open();
    lab.push(&central);
    lab.put(1, 5, 0, minutes(0, 20));
    push_in_vain(&lab, &central);
    let outcomes = retry_all(&central);
    assert!(!outcomes.is_empty());
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Retried::Kept(_))), "{outcomes:?}");
    assert_eq!(runs(&central), []);
}

fn retried_rows_give_the_nodes_totals_and_a_second_retry_adds_nothing(kind: Kind) {
    let (lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    lab.put(1, 5, 0, minutes(0, 20));
    push_in_vain(&lab, &central);
    lab.put(1, 5, 0, minutes(0, 50));
    push_in_vain(&lab, &central);
    let contents: Vec<String> = central.db.all("SELECT content FROM rejected", &[]).unwrap();
    assert!(retry_all(&central).contains(&Retried::Stored));
    assert_agrees(&central, &lab);
    assert_sound(&central);

    contents.iter().for_each(|content| set_aside(&central, content));
    assert!(!retry_all(&central).contains(&Retried::Stored));
    assert_agrees(&central, &lab);
}

#[test]
fn an_older_row_never_replaces_what_came_later() {
    // The run grew, was cut back, or changed hands.
    for (uid, end) in [(5, 70), (5, 10), (6, 40)] {
        let (lab, server) = (lab("n1"), Server::new(Kind::Sqlite));
        let central = server.open();
        lab.push(&central);
        lab.put(1, 5, 0, minutes(0, 40));
        push_in_vain(&lab, &central);
        lab.put(1, uid, 0, minutes(0, end));
        lab.push(&central);
        assert_agrees(&central, &lab);
        assert!(!retry_all(&central).contains(&Retried::Stored), "{uid}, {end}");
        assert_agrees(&central, &lab);
    }
}

#[test]
fn a_withdrawn_run_does_not_come_back() {
    let (lab, server) = (lab("n1"), Server::new(Kind::Sqlite));
    let central = server.open();
    lab.push(&central);
    lab.put(1, 5, 0, minutes(0, 40));
    push_in_vain(&lab, &central);
    let withdraw = || {
        lab.store.remove_record(lab.epoch.id, RecordId(1))?;
        lab.store.recompute_ledger(&lab.epoch, &[minutes(0, 40)])
    };
    lab.store.write(withdraw).unwrap();
    lab.push(&central);
    retry_all(&central);
    assert_eq!(runs(&central), []);
    assert_agrees(&central, &lab);
}

#[test]
fn time_that_a_new_epoch_counts_is_not_counted_again() {
    let (server, [before, after]) = (Server::new(Kind::Sqlite), ["n1", "n1"].map(lab));
    let central = server.open();
    before.put(1, 5, 0, minutes(0, 40));
    push_in_vain(&before, &central);
    after.put(1, 5, 0, minutes(0, 40));
    after.push(&central);
    let counted = totals_of(&central, Span::ALWAYS, GroupBy::User);
    retry_all(&central);
    assert_eq!(totals_of(&central, Span::ALWAYS, GroupBy::User), counted);
    assert_eq!(in_minutes(&runs(&central).iter().map(|run| run.usage).sum())[0], 40);
}

fn a_row_that_fails_again_stays_with_its_reason(kind: Kind) {
    let (lab, server) = (lab("n1"), Server::new(kind));
    let central = server.open();
    lab.push(&central);
    set_aside(&central, &json!({"novelty": 1}).to_string());
    set_aside(&central, "not JSON");
    assert!(retry_all(&central).iter().all(|outcome| matches!(outcome, Retried::Kept(_))));
    let rows = central.rejected().unwrap();
    assert_eq!(
        rows.iter().map(|row| row.kind.as_deref()).collect::<Vec<_>>(),
        [Some("novelty"), None]
    );
    assert!(rows[0].reason.contains("unknown variant `novelty`"), "{rows:?}");
    central.delete_rejected(&rows[..1]).unwrap();
    assert_eq!(central.rejected().unwrap(), rows[1..]);
}
