//! One suite, on a collector's store of each kind, fed by a node's.

mod accounts;
mod bill;
mod breakdown;
mod demand;
mod health;
mod random_past;
mod rejected;
mod replication;
mod run_pages;
mod stalls;
mod totals;

use std::process::Command;

use super::*;

use crate::model::query::*;
use crate::model::replication::*;
use crate::model::report::*;
use crate::model::*;

/// Midnight in Kolkata, which is half past the hour in UTC.
const T0: UnixMs = UnixMs(1_799_951_400_000);
const MINUTE: i64 = 60_000;
const MINUTES: i64 = 3 * 24 * 60;

fn minutes(start: i64, end: i64) -> Span {
    Span::new(T0 + Millis(start * MINUTE), T0 + Millis(end * MINUTE))
}

#[derive(Clone, Copy)]
enum Kind {
    Sqlite,
    #[cfg_attr(not(feature = "rig"), expect(dead_code))]
    Postgres,
}

/// Makes a test of each function for each kind of store.
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {
        mod sqlite {
            $(#[test] fn $name() { super::$name(super::Kind::Sqlite) })*
        }
        #[cfg(feature = "rig")]
        mod postgres {
            $(#[test] fn $name() { super::$name(super::Kind::Postgres) })*
        }
    };
}
use on_both;

struct Server {
    location: DbLocation,
    dir: tempfile::TempDir,
}

fn zone() -> Zone {
    Zone::named("Asia/Kolkata").unwrap()
}

impl Server {
    fn new(kind: Kind) -> Self {
        let dir = tempfile::tempdir_in("/tmp").unwrap();
        let mut server = Self { location: DbLocation::File(dir.path().join(COLLECTOR_FILE)), dir };
        if matches!(kind, Kind::Postgres) {
            assert!(server.postgres("up"));
            let url = format!("postgres://sgpu@/postgres?host={}", server.dir.path().display());
            server.location =
                DbLocation::Postgres(Box::new(postgres::Address::new(&url, None).unwrap()));
        }
        server
    }

    fn postgres(&self, verb: &str) -> bool {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rig/postgres"));
        script.arg(verb).arg(self.dir.path()).args(["-c", "fsync=off"]).status().unwrap().success()
    }

    fn open(&self) -> Store {
        Store::open(&self.location, zone()).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if matches!(self.location, DbLocation::Postgres(_)) {
            self.postgres("down");
        }
    }
}

/// A node's store.
struct Lab {
    store: Store,
    epoch: NodeEpoch,
    _server: Server,
}

/// Three days of one node with two cards. Card 0 is at 40% on the even hours, and else idle.
fn lab(node: &str) -> Lab {
    let server = Server::new(Kind::Sqlite);
    let mut store = server.open();
    store.start_journal().unwrap();
    let epoch =
        NodeEpoch { known: minutes(0, MINUTES), ..NodeEpoch::new("lab".into(), node.into(), T0) };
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
        uuid: Some(GpuUuid(format!("{node}-{id}"))),
        parent: None,
        instance: None,
        index: None,
        vendor: None,
        minor: None,
        model: Some(format!("m{id}")),
        memory: None,
        share: Share::WHOLE,
        gpu_type: None,
        has_shared_power: false,
        managed: true,
        present: Span::ALWAYS,
    };
    store
        .write(|| {
            store.put_epoch(&epoch)?;
            (0..2).try_for_each(|id| store.put_device(epoch.id, &device(id)))?;
            store.put_uptime(
                epoch.id,
                &Uptime { span: minutes(0, MINUTES - 100), available: true, reason: None },
            )?;
            store.put_samples(
                T0,
                &[(DeviceId(0).into(), (0..MINUTES).step_by(5).map(sample).collect())].into(),
            )?;
            store.seal(epoch.id, T0 + Millis((MINUTES - 200) * MINUTE))?;
            store.recompute_ledger(&epoch, &[epoch.known])
        })
        .unwrap();
    Lab { store, epoch, _server: server }
}

impl Lab {
    fn put(&self, id: i64, uid: u32, device: i64, span: Span) {
        self.put_as(id, uid, device, span, |_| {});
    }

    fn put_as(&self, id: i64, uid: u32, device: i64, span: Span, alter: impl FnOnce(&mut Record)) {
        let boundary = |at| Boundary { at, by: KnownBy::Hook };
        let mut record = Record {
            id: RecordId(id),
            job: Job {
                raw_id: RawJobId(id as u32),
                uid: Some(Uid(uid)),
                user: Some(format!("u{uid}")),
                account: Some(format!("a{uid}")),
                ..Job::default()
            },
            start: boundary(span.start),
            end: Some(boundary(span.end)).filter(|end| end.at < UnixMs::NEVER),
            confirmed: span.start,
            containers: vec![],
            holds: vec![Hold {
                device: Some(DeviceId(device)),
                share: Some(Share::WHOLE),
                ..Hold::default()
            }],
            gpus: 1,
            cpu_time: None,
            ram_peak: None,
        };
        alter(&mut record);
        let old = self.store.record(self.epoch.id, record.id).unwrap();
        let spans: Vec<_> = old.map(|(old, _)| old.span()).into_iter().chain([span]).collect();
        self.store
            .write(|| {
                self.store
                    .put_record(&self.epoch, &record, None)
                    .and_then(|()| self.store.recompute_ledger(&self.epoch, &spans))
            })
            .unwrap();
    }

    fn batch(&self, position: Option<(Cursor, UnixMs)>) -> Batch {
        Batch {
            version: BatchVersion::CURRENT,
            token: self.epoch.token.clone(),
            cluster: self.epoch.cluster.clone(),
            node: self.epoch.node.clone(),
            boot_id: None,
            cards: Vec::new(),
            start: self.epoch.known.start,
            samples_from: self.epoch.samples_from,
            interval: Millis::seconds(30),
            private: Some(false),
            is_former_name: false,
            changes: position
                .map(|(cursor, floor)| self.store.changes(&self.epoch, cursor, floor).unwrap()),
            status: serde_json::value::to_raw_value(&NodeStatus::default()).unwrap(),
        }
    }

    /// Sends all that the collector lacks, as a daemon does, and gives the batches.
    fn push(&self, to: &Store) -> Vec<Batch> {
        let mut sent = vec![self.batch(None)];
        loop {
            let last = sent.last().unwrap();
            let ack = send(to, last, self.epoch.known.end);
            assert_eq!(ack.rejected, [""; 0]);
            if last.changes.as_ref().is_some_and(|changes| !changes.more) {
                return sent;
            }
            sent.push(self.batch(Some((ack.cursor.unwrap(), ack.floor))));
        }
    }
}

fn send(to: &Store, batch: &Batch, now: UnixMs) -> Ack {
    to.ingest(std::slice::from_ref(batch), now).unwrap().remove(0).unwrap()
}

fn runs(store: &Store) -> Vec<Run> {
    store.runs(&RunFilter::default(), &Visibility::All).unwrap()
}

fn totals_of(store: &Store, window: Span, by: GroupBy) -> UsageTotals {
    store.totals(&TotalsQuery { window, by, scope: Scope::default() }, &Visibility::All).unwrap()
}

#[track_caller]
fn assert_sound(store: &Store) {
    assert_eq!(store.read(Duration::from_secs(60), None, || store.check()).unwrap(), [""; 0]);
}

fn in_minutes(usage: &Usage) -> [i64; 3] {
    [usage.allocated, usage.measured(), usage.busy()].map(|time| time.0 / MINUTE)
}
