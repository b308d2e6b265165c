use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::accounting::books;
use crate::model::*;

/// Midnight in Kolkata, which is half past the hour in UTC.
const T0: UnixMs = UnixMs(1_799_951_400_000);
const MINUTE: i64 = 60_000;
const MINUTES: i64 = 3 * 24 * 60;

fn minutes(start: i64, end: i64) -> Span {
    Span::new(T0 + Millis(start * MINUTE), T0 + Millis(end * MINUTE))
}

struct Lab {
    store: Store,
    stream: Stream,
    _dir: tempfile::TempDir,
}

/// Three days of one node with two cards. Card 0 is at 40% on the even hours, and else idle.
fn lab() -> Lab {
    let dir = tempfile::tempdir().unwrap();
    let store =
        Store::open(&dir.path().join(FILE_NAME), Zone::named("Asia/Kolkata").unwrap()).unwrap();
    let stream =
        Stream { known: minutes(0, MINUTES), ..Stream::new("lab".into(), "n1".into(), T0) };
    let sample = |minute: i64| {
        let (span, busy) = (minutes(minute, minute + 5), minute / 60 % 2 == 0);
        let mut sample = Sample {
            span,
            zero: if busy { Millis::ZERO } else { span.len() },
            ..Sample::default()
        };
        sample.means[Metric::Utilization] =
            Some(Mean { over: span.len(), value: if busy { 400 } else { 0 } });
        sample.peaks.memory = Some(Mib(minute));
        sample
    };
    let device = |id| Device {
        id: DeviceId(id),
        uuid: None,
        parent: None,
        instance: None,
        index: None,
        minor: None,
        model: Some(format!("m{id}")),
        memory: None,
        share: Share::WHOLE,
        managed: true,
        present: Span::ALWAYS,
    };
    store
        .write(|| {
            store.put_stream(&stream)?;
            (0..2).try_for_each(|id| store.put_device(stream.id, &device(id)))?;
            store.put_uptime(
                stream.id,
                &Uptime { span: minutes(0, MINUTES - 100), available: true },
            )?;
            store.put_samples(
                T0,
                &[(DeviceId(0).into(), (0..MINUTES).step_by(5).map(sample).collect())].into(),
            )?;
            store.seal(stream.id, T0 + Millis((MINUTES - 200) * MINUTE))?;
            store.rebook(&stream, &[stream.known])
        })
        .unwrap();
    Lab { store, stream, _dir: dir }
}

impl Lab {
    fn put(&self, id: i64, uid: u32, device: i64, span: Span) {
        let edge = |at| Edge { at, by: KnownBy::Hook };
        let record = Record {
            id: RecordId(id),
            job: Job {
                raw_id: RawJobId(id as u32),
                uid: Some(Uid(uid)),
                user: Some(format!("u{uid}")),
                ..Job::default()
            },
            start: edge(span.start),
            end: Some(edge(span.end)),
            confirmed: span.start,
            holds: vec![Hold {
                device: Some(DeviceId(device)),
                share: Some(Share::WHOLE),
                ..Hold::default()
            }],
            gpus: 1,
            cpu_time: None,
            ram_peak: None,
        };
        let old = self.runs().into_iter().filter(|run| run.job.raw_id == record.job.raw_id);
        let spans: Vec<_> =
            old.map(|run| Span::new(run.start.at, run.end.unwrap().at)).chain([span]).collect();
        self.store
            .write(|| {
                self.store
                    .put_record(&self.stream, &record)
                    .and_then(|()| self.store.rebook(&self.stream, &spans))
            })
            .unwrap();
    }

    fn runs(&self) -> Vec<Run> {
        self.store.runs(&RunFilter::default(), Visible::All).unwrap()
    }

    fn books(&self, window: Span, by: GroupBy) -> Books {
        self.store.books(&BooksQuery { window, by, scope: Scope::default() }, Visible::All).unwrap()
    }
}

fn in_minutes(usage: &Usage) -> [i64; 3] {
    [usage.allocated, usage.measured(), usage.busy()].map(|time| time.0 / MINUTE)
}

#[test]
fn a_correction_takes_back_time_and_peaks_from_every_cache() {
    let lab = lab();
    lab.put(1, 5, 0, minutes(30, 3000));
    lab.put(1, 6, 0, minutes(30, 150));
    let run = lab.runs().remove(0);
    assert_eq!((in_minutes(&run.usage), run.peaks.memory), ([120, 120, 24], Some(Mib(145))));
    let books = lab.books(Span::ALWAYS, GroupBy::User);
    assert_eq!(books.groups, [Group { key: GroupKey::Named("u6".into()), usage: run.usage }]);
}

#[test]
fn old_detail_expires_and_the_totals_stay() {
    let mut lab = lab();
    lab.put(1, 5, 0, minutes(0, 3000));
    let (all, odd) = (lab.books(Span::ALWAYS, GroupBy::User), minutes(7, 52));
    assert_eq!(lab.books(odd, GroupBy::User).window, odd);

    lab.store.expire_samples(&mut lab.stream, T0 + Millis(2000 * MINUTE)).unwrap();
    let books = lab.books(odd, GroupBy::User);
    assert_eq!(
        (books.rounded, books.window, in_minutes(&books.usage)),
        (true, minutes(0, 60), [60, 60, 24])
    );

    lab.store.expire_quarters(T0 + Millis(2000 * MINUTE)).unwrap();
    let books = lab.books(odd, GroupBy::Node);
    assert_eq!(
        (books.rounded, books.window, in_minutes(&books.usage)),
        (true, minutes(0, 1440), [1440, 1440, 288])
    );

    lab.put(1, 5, 0, minutes(0, 3000));
    assert_eq!(
        lab.books(Span::ALWAYS, GroupBy::User),
        all,
        "booking again without samples must not erase"
    );
    assert_eq!(lab.runs()[0].usage, all.usage);
}

#[test]
fn damaged_samples_leave_what_was_booked() {
    let lab = lab();
    lab.put(1, 5, 0, minutes(0, 100));
    let before = lab.runs();
    lab.store.db.execute("UPDATE chunk SET samples = x'01020304'", &[]).unwrap();
    lab.put(1, 5, 0, minutes(0, 100));
    assert_eq!(lab.runs(), before);
}

#[test]
fn others_are_anonymous_however_they_are_asked_for() {
    let lab = lab();
    lab.put(1, 5, 0, minutes(0, 100));
    lab.put(2, 6, 1, minutes(0, 200));
    let me = Visible::Only(Uid(5));
    let keys = |users: &[&str], window| {
        let scope = Scope {
            users: users.iter().map(|user| user.to_string()).collect(),
            ..Scope::default()
        };
        let books = lab.store.books(&BooksQuery { window, by: GroupBy::User, scope }, me).unwrap();
        books.groups.into_iter().map(|group| group.key).collect::<std::collections::BTreeSet<_>>()
    };
    for window in [Span::ALWAYS, minutes(1, 4), minutes(15, 30)] {
        assert_eq!(keys(&[], window), [GroupKey::Others, GroupKey::Named("u5".into())].into());
        assert_eq!(keys(&["u6", "6"], window), [].into());
    }
    assert_eq!(lab.store.runs(&RunFilter::default(), me).unwrap().len(), 1);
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

proptest! {
    #![proptest_config(Config { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// Records are corrected in any order, and the caches must say what one fresh booking says.
    #[test]
    fn any_window_agrees_with_the_samples(
        changes in prop::collection::vec((1..4i64, 1..3u32, 0..2i64, span()), 1..6),
        windows in prop::collection::vec(span(), 6),
    ) {
        let lab = lab();
        changes.into_iter().for_each(|(id, uid, device, span)| lab.put(id, uid, device, span));
        for (window, by) in windows.into_iter().zip(GroupBy::ALL.iter().cycle()) {
            let page = books::book(&lab.store.node(&lab.stream, window).unwrap().unwrap(), window);
            let expected: Usage = page.held.values().map(|row| row.0).sum();
            let books = lab.books(window, *by);
            let capacity = books.capacity.unwrap();
            prop_assert_eq!((books.window, books.usage.allocated), (window, expected.allocated));
            prop_assert!((books.usage.busy() - expected.busy()).0.abs() <= 8);
            prop_assert_eq!(capacity.total.0, 2 * window.len().0);
            prop_assert_eq!(capacity.unavailable.0, page.capacity.values().map(|each| each.unavailable.0).sum::<i64>());
            prop_assert!(capacity.unallocated(books.usage.allocated) >= capacity.outside);
        }
        let by_run: Usage = lab.runs().iter().map(|run| run.usage).sum();
        prop_assert_eq!(by_run, lab.books(Span::ALWAYS, GroupBy::Node).usage);
    }
}
