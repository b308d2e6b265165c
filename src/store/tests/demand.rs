//! The waits by reason, and what `sgpu demand` reads of runs and nodes.

use super::random_past::RandomPast;
use super::*;
use crate::accounting::queue_waits::UnsavedWaits;
use crate::model::demand::RunDemand;
use crate::model::waiting::{WaitKey, WaitingJobs};

on_both!(
    collectors_that_overlap_count_each_second_of_waiting_once,
    waits_obey_filters_privacy_and_retention,
    runs_are_clipped_to_the_window_as_the_totals_are,
);

/// A listing each minute, in which users 1 and 2 each wait for as many GPUs.
fn listings(from: i64, to: i64) -> UnsavedWaits {
    let waiting = |uid: u32| {
        let key = WaitKey {
            uid: Some(Uid(uid)),
            user: format!("u{uid}"),
            account: format!("a{uid}"),
            partitions: format!("all,p{uid}"),
            gpu_type: String::new(),
            reason: "Priority".to_owned(),
        };
        (key, WaitingJobs { jobs: 1, gpus: Share(i64::from(uid) * Share::WHOLE.0) })
    };
    let mut waits = UnsavedWaits::new(Millis(MINUTE));
    for minute in from..=to {
        let at = Clocks { wall: minutes(minute, minute).start, boot: BootMs(minute * MINUTE) };
        waits.add(at, [1, 2].map(waiting).into());
    }
    waits
}

fn save(store: &Store, cluster: &str, waits: &UnsavedWaits) {
    store.write(|| store.add_queue_waits(cluster, waits)).unwrap();
}

fn gpu_minutes(store: &Store, scope: &Scope, window: Span, visible: &Visibility) -> i64 {
    let rows = store.queue_waits(scope, window, visible).unwrap().rows;
    rows.iter().map(|(_, _, time)| time.gpu_time.0).sum::<i64>() / MINUTE
}

fn collectors_that_overlap_count_each_second_of_waiting_once(kind: Kind) {
    let server = Server::new(kind);
    let [first, second] = [(); 2].map(|()| server.open());
    // The day ends at minute 1440.
    save(&first, "lab", &listings(1435, 1438));
    save(&second, "lab", &listings(1430, 1445));
    save(&first, "lab", &listings(1438, 1450));
    save(&first, "lab", &listings(1438, 1450));
    save(&second, "lab", &listings(1460, 1465));
    save(&second, "other", &listings(1430, 1431));

    let scope = Scope { clusters: vec!["lab".to_owned()], ..Scope::default() };
    let stored = first.queue_waits(&scope, Span::ALWAYS, &Visibility::All).unwrap();
    let watched = vec![minutes(1430, 1450), minutes(1460, 1465)];
    assert_eq!(stored.watched, [("lab".to_owned(), watched)].into());
    let sum = |scope: &Scope, window| gpu_minutes(&first, scope, window, &Visibility::All);
    assert_eq!(sum(&scope, minutes(0, 1440)), 3 * 10);
    assert_eq!(sum(&scope, minutes(1440, 2880)), 3 * 15);
    assert_eq!(sum(&Scope::default(), Span::ALWAYS), 3 * 26);

    // A collector that has only watched the queue is still empty enough to be copied into.
    let copy = Server::new(Kind::Sqlite);
    let copy = copy.open();
    save(&copy, "lab", &listings(1430, 1431));
    copy.fill_from(&first).unwrap();
    assert_eq!(copy.queue_waits(&scope, Span::ALWAYS, &Visibility::All).unwrap(), stored);
}

fn waits_obey_filters_privacy_and_retention(kind: Kind) {
    let server = Server::new(kind);
    let store = server.open();
    save(&store, "lab", &listings(1430, 1450));
    let list = |name: &str| Vec::from_iter(name.split_whitespace().map(str::to_owned));
    let only_user_1 = Visibility::Only(Uid(1), Vec::new());
    for (users, accounts, partitions, visible, gpus) in [
        ("", "", "", &only_user_1, 3),
        ("u2", "", "", &Visibility::All, 2),
        ("u2", "", "", &only_user_1, 0),
        ("", "a1 a2", "", &only_user_1, 1),
        ("", "", "p2", &only_user_1, 2),
        ("", "", "all", &Visibility::All, 3),
        ("", "", "p", &Visibility::All, 0),
    ] {
        let [users, accounts, partitions] = [users, accounts, partitions].map(list);
        let scope = Scope { users, accounts, partitions, ..Scope::default() };
        assert_eq!(gpu_minutes(&store, &scope, Span::ALWAYS, visible), gpus * 20, "{scope:?}");
    }

    store.write(|| store.expire_quarters(minutes(0, 1445).end)).unwrap();
    let scope = Scope::default();
    assert_eq!(gpu_minutes(&store, &scope, Span::ALWAYS, &Visibility::All), 3 * 10);
    let stored = store.queue_waits(&scope, Span::ALWAYS, &Visibility::All).unwrap();
    assert_eq!(stored.watched["lab"], [minutes(1440, 1450)]);
}

fn runs_are_clipped_to_the_window_as_the_totals_are(kind: Kind) {
    let server = Server::new(kind);
    let store = server.open();
    for (node, first_id) in [("n1", 10), ("n2", 20)] {
        let lab = lab(node);
        lab.put(first_id, 1, 0, minutes(7, 200));
        lab.put(first_id + 1, 2, 1, minutes(100, 1500));
        lab.put(first_id + 2, 2, 0, Span::new(minutes(0, 3000).end, UnixMs::NEVER));
        lab.push(&store);
    }
    let minutes_held = |scope: &Scope, window: Span, visible: &Visibility| {
        let mut sum = 0;
        let add = |run: &RunDemand| {
            sum += run.held.iter().map(|held| held.in_window.0).sum::<i64>();
        };
        store.each_run_demand(scope, window, visible, add).unwrap();
        sum / MINUTE
    };
    let only_user_1 = Visibility::Only(Uid(1), Vec::new());
    for window in [minutes(0, MINUTES), minutes(120, 1440), minutes(3500, 3600)] {
        let total = totals_of(&store, window, GroupBy::User).usage.allocated.0 / MINUTE;
        assert_eq!(minutes_held(&Scope::default(), window, &only_user_1), total);
        let one_node = Scope { nodes: vec!["n2".to_owned()], ..Scope::default() };
        assert_eq!(minutes_held(&one_node, window, &Visibility::All), total / 2);
    }
    let both_users = Scope { users: vec!["u1".to_owned(), "u2".to_owned()], ..Scope::default() };
    assert_eq!(minutes_held(&both_users, Span::ALWAYS, &only_user_1), 2 * 193);

    let supplies = store.node_supplies(&Scope::default(), minutes(0, MINUTES)).unwrap();
    assert_eq!(supplies.len(), 2);
    assert_eq!(supplies[0].available, [minutes(0, MINUTES - 100)]);
    assert_eq!(supplies[0].gpus.len(), 2);
}

#[test]
fn each_type_has_the_gpu_time_of_its_runs_whether_recorded_or_imported() {
    let past = RandomPast::new(0);
    let server = Server::new(Kind::Sqlite);
    let store = past.fill(&server);
    let mut dice = fastrand::Rng::with_seed(0);
    for _ in 0..40 {
        let [a, b] = [(); 2].map(|()| past.moment(&mut dice));
        let window = Span::new(a.min(b), a.max(b));
        let mut found: BTreeMap<String, Millis> = BTreeMap::new();
        let add = |run: &RunDemand| {
            for held in run.held.iter().filter(|held| held.in_window > Millis::ZERO) {
                *found.entry(held.kind.gpu_type.clone().unwrap()).or_default() += held.in_window;
            }
        };
        store.each_run_demand(&Scope::default(), window, &Visibility::All, add).unwrap();
        let expected = past.expected(window, |_, gpu| Some(gpu.gpu_type.to_owned()));
        assert_eq!(found, expected, "{window:?}");
    }

    // A card that is split offers its instances in place of itself.
    let supplies = store.node_supplies(&Scope::default(), past.span).unwrap();
    let types = supplies[2].gpus.iter().map(|gpu| gpu.gpu_type.as_deref().unwrap());
    assert_eq!(Vec::from_iter(types), ["a30", "2g.12gb", "2g.12gb"]);
}
