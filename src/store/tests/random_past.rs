//! Random pasts for property tests. Each has recorded and imported runs, over the end of a month
//! and a change of the clocks.
//!
//! All times are whole seconds and all shares are halves, so every sum is exact.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;
use crate::model::import::{Import, ImportedGpus};

/// Each past begins on one of these days, and the clocks change within its first four.
const BEGINNINGS: [(&str, &str); 3] = [
    ("Europe/Oslo", "2026-03-28"),
    ("Europe/Oslo", "2027-10-29"),
    // The clocks go back to midnight here, just as the month ends.
    ("America/Havana", "2026-10-29"),
];
const DAYS: u64 = 5;
const HALF: Share = Share(500_000);
const H100: &str = "NVIDIA H100 80GB HBM3";
const A30: &str = "NVIDIA A30";

/// Something that a job can hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PastGpu {
    pub node: &'static str,
    device: DeviceId,
    /// The card of a MIG instance.
    parent: Option<DeviceId>,
    model: &'static str,
    pub gpu_type: &'static str,
    pub share: Share,
}

const fn card(node: &'static str, id: i64, model: &'static str, gpu_type: &'static str) -> PastGpu {
    PastGpu { node, device: DeviceId(id), parent: None, model, gpu_type, share: Share::WHOLE }
}

const fn instance(id: i64) -> PastGpu {
    PastGpu { parent: Some(SPLIT_CARD.device), share: HALF, ..card("n3", id, A30, "2g.12gb") }
}

const SPLIT_CARD: PastGpu = card("n3", 1, A30, "a30");
/// The GPUs of each group are always held together. One model has two types, and one is also split.
const GROUPS: [&[PastGpu]; 5] = [
    &[card("n1", 0, H100, "h100"), card("n1", 1, H100, "h100")],
    &[card("n1", 2, H100, "h100"), card("n2", 0, H100, "debug")],
    &[card("n3", 0, A30, "a30")],
    &[instance(2)],
    &[instance(3)],
];

#[derive(Clone, Debug)]
pub struct PastRun {
    pub job: Job,
    pub span: Span,
    pub gpus: &'static [PastGpu],
    pub is_imported: bool,
}

pub struct RandomPast {
    pub zone_name: &'static str,
    pub zone: Zone,
    pub span: Span,
    pub runs: Vec<PastRun>,
    /// The ledger before this moment has neither types nor QOS, as that of the first release.
    pub upgraded: UnixMs,
}

impl RandomPast {
    pub fn new(seed: u64) -> Self {
        let mut dice = Rng::with_seed(seed);
        let (zone_name, first_day) = BEGINNINGS[seed as usize % BEGINNINGS.len()];
        let zone = Zone::named(zone_name).unwrap();
        let span = zone.days(first_day.parse().unwrap(), DAYS);
        let mut past = Self { zone_name, zone, span, runs: Vec::new(), upgraded: span.start };
        past.upgraded = past.moment(&mut dice).floor(Millis::QUARTER);
        for gpus in GROUPS {
            let cuts: Vec<UnixMs> = (0..12).map(|_| past.moment(&mut dice)).collect();
            for span in span.cut_at(cuts) {
                if dice.u8(..5) > 0 {
                    let job = job(past.runs.len() as u32 + 1, span, &mut dice);
                    past.runs.push(PastRun { job, span, gpus, is_imported: dice.u8(..3) == 0 });
                }
            }
        }
        past
    }

    /// Picks a whole second of this past, and often one at or near a midnight.
    pub fn moment(&self, dice: &mut Rng) -> UnixMs {
        let any = self.span.start + Millis::seconds(dice.i64(0..self.span.len().0 / 1000));
        let midnight = self.zone.days(self.zone.date(any), 1).start;
        match dice.u8(..4) {
            0 => midnight,
            1 => midnight + Millis::seconds(dice.i64(0..4 * 3600)),
            _ => any,
        }
    }

    /// Opens a collector's store, and has three nodes and an import send it this past.
    pub fn fill(&self, server: &Server) -> Store {
        let collector = Store::open(&server.location, self.zone).unwrap();
        for node in ["n1", "n2", "n3"] {
            self.record(node).push(&collector);
        }
        let imported = self.runs.iter().filter(|run| run.is_imported);
        let imports: Vec<Import> = imported.map(PastRun::as_import).collect();
        collector.write(|| collector.import(&imports)).unwrap();
        collector
    }

    /// Sums the GPU time in a span straight from the runs. `key` may leave a GPU out with None.
    pub fn expected<K: Ord>(
        &self,
        span: Span,
        key: impl Fn(&PastRun, &PastGpu) -> Option<K>,
    ) -> BTreeMap<K, Millis> {
        let mut sums: BTreeMap<K, Millis> = BTreeMap::new();
        for run in self.runs.iter().filter(|run| !run.span.within(span).is_empty()) {
            for gpu in run.gpus {
                let Some(key) = key(run, gpu) else { continue };
                let held = run.span.within(span).len();
                *sums.entry(key).or_default() += Millis(held.0 * gpu.share.0 / Share::WHOLE.0);
            }
        }
        sums
    }

    fn record(&self, node: &str) -> Lab {
        let server = Server::new(Kind::Sqlite);
        let mut store = server.open();
        store.start_journal().unwrap();
        let epoch = NodeEpoch::new("lab".into(), node.into(), self.span.start);
        let epoch = NodeEpoch { known: self.span, ..epoch };
        let gpus = GROUPS.into_iter().flatten().chain([&SPLIT_CARD]);
        let devices: Vec<Device> =
            gpus.filter(|gpu| gpu.node == node).map(PastGpu::as_device).collect();
        let records: Vec<Record> = self.runs.iter().filter_map(|run| run.as_record(node)).collect();
        let write = || {
            store.put_epoch(&epoch)?;
            store
                .put_uptime(epoch.id, &Uptime { span: self.span, available: true, reason: None })?;
            for device in &devices {
                store.put_device(epoch.id, &Device { gpu_type: None, ..device.clone() })?;
            }
            for record in &records {
                let job = Job { qos: None, ..record.job.clone() };
                store.put_record(&epoch, &Record { job, ..record.clone() }, None)?;
            }
            store.recompute_ledger(&epoch, &[Span::new(self.span.start, self.upgraded)])?;

            devices.iter().try_for_each(|device| store.put_device(epoch.id, device))?;
            records.iter().try_for_each(|record| store.put_record(&epoch, record, None))?;
            store.recompute_ledger(&epoch, &[Span::new(self.upgraded, self.span.end)])
        };
        store.write(write).unwrap();
        Lab { store, epoch, _server: server }
    }
}

fn job(id: u32, span: Span, dice: &mut Rng) -> Job {
    let uid = dice.u32(1..=3);
    let mut one_of = |names: [&str; 2]| dice.choice(names).map(str::to_owned);
    Job {
        raw_id: RawJobId(id),
        uid: Some(Uid(uid)),
        user: Some(format!("u{uid}")),
        account: one_of(["vision", "speech"]),
        partition: one_of(["main", "low"]),
        qos: one_of(["normal", "high"]),
        state: Some(JobState::Completed),
        slurm_start: Some(span.start),
        slurm_end: Some(span.end),
        ..Job::default()
    }
}

impl PastGpu {
    fn as_device(&self) -> Device {
        let model = match self.parent {
            Some(_) => format!("{} MIG {}", self.model, self.gpu_type),
            None => self.model.to_owned(),
        };
        Device {
            id: self.device,
            uuid: Some(GpuUuid(format!("{}-{}", self.node, self.device))),
            parent: self.parent,
            instance: None,
            index: None,
            vendor: None,
            minor: None,
            model: Some(model),
            gpu_type: (*self != SPLIT_CARD).then(|| self.gpu_type.to_owned()),
            memory: None,
            share: self.share,
            has_shared_power: false,
            managed: true,
            present: Span::ALWAYS,
        }
    }
}

impl PastRun {
    /// The model that reports show. sacct knows only the type.
    pub fn model(&self, gpu: &PastGpu) -> &'static str {
        if self.is_imported { gpu.gpu_type } else { gpu.model }
    }

    fn as_import(&self) -> Import {
        let imported = |gpu: &PastGpu| ImportedGpus {
            node: gpu.node.to_owned(),
            model: gpu.gpu_type.to_owned(),
            count: 1,
            share: gpu.share,
            held: self.span.len(),
            utilization_percent: Some(50.0),
            ..ImportedGpus::default()
        };
        Import {
            cluster: Some("lab".to_owned()),
            job: self.job.clone(),
            span: self.span,
            gpus: self.gpus.iter().map(imported).collect(),
            cpu_time: None,
            ram_peak: None,
        }
    }

    /// Returns None unless this node recorded a part of the run.
    fn as_record(&self, node: &str) -> Option<Record> {
        let hold = |gpu: &PastGpu| Hold {
            device: Some(gpu.device),
            share: Some(gpu.share),
            ..Hold::default()
        };
        let holds: Vec<Hold> = self.gpus.iter().filter(|gpu| gpu.node == node).map(hold).collect();
        let boundary = |at| Boundary { at, by: KnownBy::Hook };
        (!self.is_imported && !holds.is_empty()).then(|| Record {
            id: RecordId(self.job.raw_id.0.into()),
            job: self.job.clone(),
            start: boundary(self.span.start),
            end: Some(boundary(self.span.end)),
            confirmed: self.span.start,
            gpus: holds.len() as u32,
            holds,
            cpu_time: None,
            ram_peak: None,
            containers: Vec::new(),
        })
    }
}
