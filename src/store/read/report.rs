//! What a report has beside the books: waste, waits, peak memory and sick GPUs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use anyhow::Result;

use crate::accounting::spread;
use crate::model::query::{RunFilter, Scope};
use crate::model::report::{FaultyGpu, MemoryBand, Waits};
use crate::model::{
    DeviceId, EpochId, HardwareEventKind, Job, Mib, Millis, RecordId, Run, RunId, Span, UnixMs,
    Usage, Visibility,
};
use crate::store::Store;
use crate::store::sql::row::{Where, params};

const MAX_WASTE: usize = 10;
const MAX_CANDIDATES: usize = 2000;
const BANDS_GIB: [i64; 5] = [5, 10, 20, 40, 80];
const MAX_JOBS_HIT: usize = 5;

type Bands = [u32; BANDS_GIB.len() + 1];

fn quantiles((partition, mut all): (Option<String>, Vec<Millis>)) -> Waits {
    let runs = all.len();
    let [median, ninth_decile, longest] =
        [5, 9, 10].map(|tenths| *all.select_nth_unstable((runs * tenths).div_ceil(10) - 1).1);
    Waits { partition, runs: runs as u32, median, ninth_decile, longest }
}

fn memory_bands(bands: Bands) -> Vec<MemoryBand> {
    let of = bands.iter().sum();
    let band = |(runs, at): (u32, usize)| MemoryBand {
        up_to: BANDS_GIB.get(at).map(|gib| Mib(gib << 10)),
        runs,
        of,
    };
    bands.into_iter().zip(0..).filter(|_| of > 0).map(band).collect()
}

impl Store {
    /// In one pass over a window's runs: those with most idle time, the waits of those that started
    /// in it, and the peak memory of all.
    pub fn run_statistics(
        &self,
        scope: &Scope,
        window: Span,
        visible: &Visibility,
    ) -> Result<(Vec<Run>, Vec<Waits>, Vec<MemoryBand>)> {
        let filter =
            RunFilter { scope: scope.clone(), window: Some(window), ..RunFilter::default() };
        // Waits and bands name nobody, unless the question does.
        let is_anonymous = scope.users.is_empty() && scope.accounts.is_empty();
        let all =
            self.conditions(&filter, if is_anonymous { &Visibility::All } else { visible })?;
        let mut shown = Where::default();
        shown.visible("run", visible);
        let sql = format!(
            "SELECT id, CASE WHEN {} THEN measured_ms - busy_ms END, partition_name, \
             CASE WHEN start_ms >= ? THEN slurm_start_ms - COALESCE(eligible_ms, submit_ms) END, memory_peak_mib FROM run WHERE {}",
            shown.sql(),
            all.sql()
        );
        let mut idlest: BinaryHeap<Reverse<(Millis, Reverse<RunId>)>> = BinaryHeap::new();
        let (mut waits, mut bands): (BTreeMap<Option<String>, Vec<Millis>>, Bands) =
            Default::default();
        type Row = (RunId, Option<Millis>, Option<String>, Option<Millis>, Option<Mib>);
        self.db.each(
            &sql,
            &[shown.params, params![window.start], all.params].concat(),
            |(id, idle, partition, wait, peak): Row| {
                let least = idlest
                    .peek()
                    .filter(|_| idlest.len() == MAX_CANDIDATES)
                    .map_or(Millis::ZERO, |last| last.0.0);
                if let Some(idle) = idle.filter(|idle| *idle > least) {
                    idlest.push(Reverse((idle, Reverse(id))));
                    (idlest.len() > MAX_CANDIDATES).then(|| idlest.pop());
                }
                if let Some(wait) = wait {
                    waits.entry(partition).or_default().push(wait.max(Millis::ZERO));
                }
                if let Some(peak) = peak {
                    bands[BANDS_GIB.partition_point(|gib| gib << 10 < peak.0)] += 1;
                }
                Ok(())
            },
        )?;
        let idlest =
            idlest.into_sorted_vec().into_iter().map(|Reverse((idle, Reverse(id)))| (id, idle));
        Ok((
            self.waste(idlest, window)?,
            waits.into_iter().map(quantiles).collect(),
            memory_bands(bands),
        ))
    }

    /// The runs with most idle time in a window, with their usage clipped to it.
    fn waste(
        &self,
        idlest: impl Iterator<Item = (RunId, Millis)>,
        window: Span,
    ) -> Result<Vec<Run>> {
        let mut worst: Vec<Run> = Vec::new();
        // A run's whole idle time is the most that it can have in the window.
        for (id, most) in idlest {
            if worst.len() == MAX_WASTE
                && worst.last().is_some_and(|last| last.usage.idle() >= most)
            {
                break;
            }
            let Some(mut run) = self.run(id)? else { continue };
            run.usage = self.usage_within(&run, window)?;
            worst.extend(Some(run).filter(|run| run.usage.idle() > Millis::ZERO));
            worst.sort_by_key(|run| Reverse(run.usage.idle()));
            worst.truncate(MAX_WASTE);
        }
        Ok(worst)
    }

    fn usage_within(&self, run: &Run, window: Span) -> Result<Usage> {
        let span = Span::new(run.start.at, run.start.at + run.elapsed);
        let inside = span.within(window);
        if inside == span {
            return Ok(run.usage);
        }
        if run.usage.imported > Millis::ZERO {
            let gpus = self.imported_gpus(run.id)?;
            return Ok(gpus.iter().map(|gpus| spread::part(gpus, span, window)).sum());
        }
        if 2 * inside.len().0 < span.len().0 || span.start < self.quarters_from()? {
            return self.booked_within(run, window);
        }
        // There are fewer pages outside it.
        let mut usage = run.usage;
        usage += -self.booked_within(run, Span::new(UnixMs::EPOCH, window.start))?;
        usage += -self.booked_within(run, Span::new(window.end, UnixMs::NEVER))?;
        Ok(usage)
    }

    /// A quarter-hour that the window cuts is split evenly.
    fn booked_within(&self, run: &Run, window: Span) -> Result<Usage> {
        let mut usage = Usage::default();
        let sql = "SELECT r.stream, r.id, r.start_ms, CASE WHEN r.end_ms < s.end_ms THEN r.end_ms ELSE s.end_ms END FROM record r JOIN stream s ON s.id = r.stream WHERE r.run = ?";
        for (epoch, record, held) in
            self.db.all::<(EpochId, RecordId, Span)>(sql, &params![run.id])?
        {
            for (start, _, _, mut page) in self.pages(epoch, record, held.within(window))? {
                let whole = Span::new(start, start + Millis::QUARTER).within(held);
                page.sums_mut().for_each(|sum| {
                    *sum = *sum * whole.within(window).len().0 / whole.len().0.max(1)
                });
                usage += page;
            }
        }
        Ok(usage)
    }

    pub fn faulty_gpus(
        &self,
        scope: &Scope,
        window: Span,
        visible: &Visibility,
    ) -> Result<Vec<FaultyGpu>> {
        let mut filter = Where::default();
        filter.on_nodes(scope).and("e.end_ms >= ? AND e.end_ms < ?", params![window]);
        let sql = format!(
            "SELECT e.stream, e.device, s.node, e.kind, CASE WHEN e.kind = 'xid' THEN e.value ELSE CAST(0 AS BIGINT) END, \
             CAST(SUM(e.value) AS BIGINT), MIN(e.start_ms), MAX(e.end_ms) FROM event e JOIN stream s ON s.id = e.stream WHERE {} GROUP BY 1, 2, 3, 4, 5",
            filter.sql()
        );
        let mut sick: BTreeMap<(String, EpochId, DeviceId), FaultyGpu> = BTreeMap::new();
        for ((epoch, id, node), kind, code, sum, when) in
            self.db.all::<((EpochId, DeviceId, String), HardwareEventKind, i64, i64, Span)>(
                &sql,
                &filter.params,
            )?
        {
            let devices = self.devices(epoch)?;
            let find = |id: DeviceId| devices.iter().find(|device| device.id == id);
            let Some(card) = find(id).and_then(|device| find(device.card())) else { continue };
            let gpu = sick.entry((node.clone(), epoch, card.id)).or_insert(FaultyGpu {
                node,
                device: card.clone(),
                was_lost: false,
                xids: Vec::new(),
                ecc_corrected: 0,
                ecc_uncorrected: 0,
                jobs: Vec::new(),
            });
            match kind {
                HardwareEventKind::Xid => gpu.xids.extend(u32::try_from(code).ok()),
                HardwareEventKind::GpuLost => gpu.was_lost = true,
                HardwareEventKind::EccCorrected => gpu.ecc_corrected += sum,
                HardwareEventKind::EccUncorrected => gpu.ecc_uncorrected += sum,
            }
            let sql = "SELECT r.run FROM record r JOIN hold h ON h.stream = r.stream AND h.record = r.id \
                JOIN device d ON d.stream = h.stream AND d.id = h.device WHERE r.stream = ? AND ? IN (d.id, d.parent) \
                AND r.end_ms >= ? AND r.start_ms <= ? AND EXISTS (SELECT 1 FROM event e WHERE e.stream = r.stream AND e.device = ? \
                AND e.end_ms >= r.start_ms AND e.start_ms >= r.start_ms AND e.start_ms < r.end_ms) LIMIT 20";
            for run in self.db.all(sql, &params![epoch, id, when, id])? {
                let is_new = |job: &Job| {
                    visible.shows(job.uid, job.account.as_deref())
                        && !gpu.jobs.contains(&job.shown_id())
                };
                let job = self.run(run)?.map(|run| run.job).filter(is_new);
                gpu.jobs.extend(job.map(|job| job.shown_id()));
            }
            gpu.jobs.truncate(MAX_JOBS_HIT);
            gpu.xids.sort_unstable();
            gpu.xids.dedup();
        }
        Ok(sick.into_values().collect())
    }
}
