//! Fills a new collector's store with a synthetic past that ends now. `benches/speed` runs it, and
//! docs/performance.md describes the jobs and the samples.
//!
//! Arguments: FILE, `small` or `large`, days in all, hours with samples, and `disk` or `queries` to
//! print the samples for Prometheus.

#[path = "../src/store/write/chunk.rs"]
#[allow(dead_code, unused_imports)]
mod chunk;
#[cfg(test)]
#[path = "../src/fuzz/mutate.rs"]
#[allow(dead_code)]
mod fuzz;
#[path = "../src/model/mod.rs"]
#[allow(dead_code, unused_imports)]
mod model;

use std::collections::BTreeMap;
use std::io::{BufWriter, StdoutLock, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use fastrand::Rng;
use rusqlite::{Connection, params, params_from_iter};

use model::{
    Celsius, Integral, Mean, Metric, MetricScope, Mib, Millis, Sample, Span, UnixMs, Usage,
};

const MODELS: [&str; 3] = ["A100", "H100", "H200"];
const QOS: [&str; 2] = ["normal", "high"];
const TICK: Millis = Millis::seconds(10);
/// Older quarter-hours count as expired.
const LEDGER: Millis = Millis(21 * Millis::DAY.0);

/// The ledger books a job's time to an owner for each type of GPU. Its record has a plain owner.
fn ledger_owner(plain: i64, job: &Job, node: usize) -> i64 {
    plain + 10_000 * (1 + job.qos * MODELS.len() + node % MODELS.len()) as i64
}

struct Job {
    span: Span,
    gpus: std::ops::Range<usize>,
    user: i64,
    /// The position in `QOS`.
    qos: usize,
    /// None for a bursty job.
    level: Option<f64>,
    memory: i64,
}

fn normal(dice: &mut Rng) -> f64 {
    (-2.0 * (1.0 - dice.f64()).ln()).sqrt() * (std::f64::consts::TAU * dice.f64()).cos()
}

/// `pools` has the number of nodes for jobs of 1, 2, 4, ... GPUs.
fn jobs(pools: &[usize], past: Span, dice: &mut Rng) -> Vec<Job> {
    let sizes =
        pools.iter().zip(0..).flat_map(|(nodes, power)| vec![1 << power; (8 * nodes) >> power]);
    let (mut jobs, mut first) = (Vec::new(), 0);
    for size in sizes {
        let (mut at, mut user) = (past.start, 0);
        loop {
            let start = at + Millis((-720e3 * (1.0 - dice.f64()).ln()) as i64);
            at = start + Millis((600e3 * (2.2 * normal(dice)).exp()).clamp(5e3, 604_800e3) as i64);
            if start >= past.end {
                break;
            }
            if user == 0 || dice.f64() > 0.8 {
                user = 501_f64.powf(dice.f64()) as i64;
            }
            let level = match dice.f64() {
                ..0.15 => Some(0.0),
                ..0.65 => Some(0.7 + 0.3 * dice.f64()),
                _ => None,
            };
            let span = Span::new(start, at.min(past.end));
            jobs.push(Job {
                span,
                gpus: first..first + size,
                user,
                qos: usize::from(user % 5 == 0 && jobs.len() % 4 == 0),
                level,
                memory: dice.i64(2000..78_000),
            });
        }
        first += size;
    }
    jobs.sort_by_key(|job| job.span.start);
    jobs
}

#[derive(Clone, Default)]
struct Gpu {
    sampled: UnixMs,
    is_on: bool,
    degrees: f64,
    hour: Vec<Sample>,
}

struct Writer<'a> {
    db: &'a Connection,
    dice: Rng,
    gpus: Vec<Gpu>,
    ledger_from: UnixMs,
    samples_from: UnixMs,
    for_prometheus: String,
    out: BufWriter<StdoutLock<'static>>,
    owner_days: BTreeMap<(i64, i64, usize), Usage>,
    node_days: BTreeMap<(i64, usize), Usage>,
}

fn booked(sample: &Sample) -> Usage {
    let mut usage = Usage { allocated: sample.span.len(), zero: sample.zero, ..Usage::default() };
    for (sum, mean) in usage.metrics.0.iter_mut().zip(sample.means.0) {
        *sum = mean.map_or(*sum, |mean| Integral {
            over: mean.over,
            amount: mean.over.0 * mean.value / 1000,
        });
    }
    usage
}

/// `values` are SQL, in which each `?` takes one of `numbers`; the sums follow.
fn insert(
    db: &Connection,
    table: &str,
    columns: &str,
    values: &str,
    numbers: &[i64],
    mut usage: Usage,
) -> Result<()> {
    let sums = Usage::sum_names().collect::<Vec<&str>>().join(", ");
    let sql = format!(
        "INSERT INTO {table} ({columns}, {sums}) VALUES ({values}{})",
        ", ?".repeat(Usage::STORED_FIELDS)
    );
    db.prepare_cached(&sql)?.execute(params_from_iter(
        numbers.iter().copied().chain(usage.stored_sums_mut().map(|sum| *sum)),
    ))?;
    Ok(())
}

impl Writer<'_> {
    fn draw(&mut self, gpu: usize, span: Span, job: Option<&Job>) -> Sample {
        let (dice, state) = (&mut self.dice, &mut self.gpus[gpu]);
        state.is_on ^= dice.f64() < 0.2;
        let activity: f64 = match job.map_or(Some(0.0), |job| job.level) {
            Some(0.0) => 0.0,
            Some(_) if dice.f64() < 0.01 => dice.f64(),
            Some(level) => (level + 0.02 * normal(dice)).min(1.0),
            None if span.len() > TICK => 0.3,
            None => f64::from(state.is_on) * (0.2 + 0.8 * dice.f64()),
        };
        let is_tick = span.len() <= TICK;
        let mut noisy = |value: f64, noise: f64| {
            if is_tick { value * (1.0 + noise * normal(dice)) } else { value }
        };
        let watts = 70.0 + noisy(520.0 * activity, 0.05);
        state.degrees += 0.3 * (28.0 + watts / 12.0 - state.degrees);
        let throttled = ((watts - 600.0) * 10.0).clamp(0.0, 1000.0);
        // Over 10 s, the mean of the ring's whole percents has a tenth of a percent.
        let values = [
            1000.0 * activity,
            10.0 * watts,
            noisy(450.0 * activity, 0.06),
            noisy(950.0 * activity, 0.02),
            noisy(800.0 * activity, 0.02),
            noisy(400.0 * activity, 0.02),
            throttled,
            0.0,
        ];
        // The clock falls a little under load. Traffic follows the work, and varies far more.
        let clock = noisy(1.05 - 0.1 * activity, 0.01);
        let gpus = job.map_or(0, |job| job.gpus.len());
        let peer = if gpus > 1 { noisy(60_000.0 * activity, 0.1) } else { 0.0 };
        let network = if gpus > 8 { noisy(40_000.0 * activity, 0.1) } else { 0.0 };
        // An idle card still has a little PCIe traffic, and a node reads its files over InfiniBand.
        let pcie = noisy(1.0, 0.3) + noisy(800.0 * activity, 0.2) + network / 8.0;
        let later_values = [
            (Metric::Flops, values[Metric::Tensor as usize] * clock),
            (Metric::PeerTraffic, peer),
            (Metric::PcieTraffic, pcie),
            (Metric::InfinibandTraffic, noisy(300.0, 0.3) + network),
            (Metric::InfinibandErrors, 0.0),
        ];
        let mut sample = Sample { span, ..Sample::default() };
        if is_tick && dice.f64() < 0.0005 {
            return sample;
        }
        for (metric, value) in Metric::ALL.iter().copied().zip(values).chain(later_values) {
            let spec = metric.spec();
            if spec.scope != MetricScope::Node || gpu.is_multiple_of(8) {
                let value = spec.unit.round(value.max(0.0));
                sample.means[metric] = Some(Mean { over: span.len(), value });
            }
        }
        if gpu / 8 % 4 == 3 {
            [Metric::Graphics, Metric::Sm, Metric::Tensor, Metric::Flops, Metric::PcieTraffic]
                .into_iter()
                .for_each(|metric| sample.means[metric] = None);
        }
        sample.zero = if activity == 0.0 { span.len() } else { Millis::ZERO };
        sample.peaks.memory = Some(Mib(job.map_or(0, |job| job.memory)));
        sample.peaks.temperature = Some(Celsius(state.degrees as i64));
        sample
    }

    fn seal(&mut self, gpu: usize) -> Result<()> {
        let hour = std::mem::take(&mut self.gpus[gpu].hour);
        let Some(first) = hour.first() else { return Ok(()) };
        let sql =
            "INSERT INTO chunk (stream, start_ms, device, job, samples) VALUES (?, ?, ?, 0, ?)";
        let row =
            params![gpu as i64 / 8 + 1, first.span.start.0, gpu as i64 % 8, chunk::encode(&hour)?];
        Ok(self.db.prepare_cached(sql)?.execute(row).map(drop)?)
    }

    /// Gives the sums of the samples.
    fn sample_until(&mut self, gpu: usize, end: UnixMs, job: Option<(i64, &Job)>) -> Result<Usage> {
        let mut usage = Usage::default();
        while self.gpus[gpu].sampled < end {
            let start = self.gpus[gpu].sampled;
            let span = Span::new(start, (start.floor(TICK) + TICK).min(end));
            if start == start.floor(Millis::HOUR) {
                self.seal(gpu)?;
            }
            let sample = self.draw(gpu, span, job.map(|job| job.1));
            self.print(gpu, &sample, job)?;
            usage += booked(&sample);
            self.gpus[gpu].hour.push(sample);
            self.gpus[gpu].sampled = span.end;
        }
        Ok(usage)
    }

    /// As whole numbers at exact times, which is Prometheus's best case.
    fn print(&mut self, gpu: usize, sample: &Sample, job: Option<(i64, &Job)>) -> Result<()> {
        let (at, out) = (sample.span.end.0, &mut self.out);
        let Some(Mean { value: busy, .. }) = sample.means[Metric::Utilization] else {
            return Ok(());
        };
        match self.for_prometheus.as_str() {
            "disk" if at % 10_000 == 0 => {
                let means = sample.means.0.map(|mean| mean.map(|mean| mean.value));
                let peaks = [
                    sample.peaks.memory.map(|mib| mib.0),
                    sample.peaks.temperature.map(|degrees| degrees.0),
                ];
                for (nth, value) in means.into_iter().chain(peaks).enumerate() {
                    value.map_or(Ok(()), |value| {
                        writeln!(out, "m{nth}{{gpu=\"{gpu}\"}} {value} {}", at / 1000)
                    })?;
                }
            }
            // Jobstats scrapes every 30 s.
            "queries" if at % 30_000 == 0 => {
                let (at, busy, id) = (at / 1000, busy / 10, job.map_or(0, |job| job.0));
                writeln!(
                    out,
                    "util{{gpu=\"{gpu}\"}} {busy} {at}\njob_id{{gpu=\"{gpu}\"}} {id} {at}"
                )?;
                if let Some((_, job)) = job {
                    writeln!(
                        out,
                        "labelled{{gpu=\"{gpu}\",id=\"{id}\",user=\"user{}\"}} {busy} {at}",
                        job.user
                    )?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn hold(&mut self, id: i64, job: &Job, owner: i64, gpu: usize) -> Result<Usage> {
        let (node, slot) = (gpu / 8, ((gpu - job.gpus.start) % 8) as i64);
        let (stream, mut whole, mut at) = (node as i64 + 1, Usage::default(), job.span.start);
        let owner = ledger_owner(owner, job, node);
        self.sample_until(gpu, at, None)?;
        while at < job.span.end {
            let step = if at < self.ledger_from { Millis::DAY } else { Millis::QUARTER };
            let span = Span::new(at, (at.floor(step) + step).min(job.span.end));
            let usage = if at < self.samples_from {
                booked(&self.draw(gpu, span, Some(job)))
            } else {
                self.sample_until(gpu, span.end, Some((id, job)))?
            };
            if at >= self.ledger_from {
                let values = format!("?, ?, ?, ?, '{}', ?, ?", MODELS[node % 3]);
                let numbers = [at.floor(step).0, stream, id, slot, owner, job.memory];
                insert(
                    self.db,
                    "usage",
                    "start_ms, stream, record, slot, model, owner, memory_peak_mib",
                    &values,
                    &numbers,
                    usage,
                )?;
            }
            let day = at.floor(Millis::DAY).0;
            *self.owner_days.entry((day, owner, node % 3)).or_default() += usage;
            *self.node_days.entry((day, node)).or_default() += usage;
            whole += usage;
            at = span.end;
        }
        let columns = "stream, record, slot, device, mapped_by, share_ppm, memory_peak_mib";
        let numbers = [stream, id, slot, gpu as i64 % 8, job.memory];
        insert(self.db, "hold", columns, "?, ?, ?, ?, 'gres.conf', 1000000, ?", &numbers, whole)?;
        Ok(whole)
    }

    fn run(&mut self, id: i64, job: &Job) -> Result<()> {
        let (count, Span { start, end }) = (job.gpus.len() as i64, job.span);
        let partition = i64::from(count.ilog2().min(3));
        let owner = 4 * job.user + partition;
        let usage: Usage =
            job.gpus.clone().map(|gpu| self.hold(id, job, owner, gpu)).sum::<Result<Usage>>()?;
        let nodes = job.gpus.start / 8 + 1..=(job.gpus.end - 1) / 8 + 1;
        for node in nodes.clone() {
            let sql = "INSERT INTO record VALUES (?1, ?2, ?2, ?3, ?2, ?4, 'hook', ?5, 'hook', ?5, \
                ?6, ?5 - ?4, 9000, NULL)";
            self.db.prepare_cached(sql)?.execute([
                node as i64,
                id,
                owner,
                start.0,
                end.0,
                count.min(8),
            ])?;
        }
        let names = nodes.map(|node| format!("n{node:03}")).collect::<Vec<String>>().join(",");
        let qos = QOS[job.qos];
        let columns = "id, cluster, leader_id, raw_id, job_id, restart, name, uid, user_name, \
            account, partition_name, qos, state, \
            exit_code, submit_ms, slurm_start_ms, slurm_end_ms, time_limit_ms, nodes, cpus, \
                memory_mib, gpus, start_ms, start_by, \
            end_ms, end_by, recorded_nodes, recorded_gpus, cpu_ms, ram_peak_mib, memory_peak_mib";
        let values = format!(
            "?1, 'bench', ?1, ?1, ?1, 0, 'train.sh', 2000 + ?2, 'user' || ?2, 'group' || (?2 % \
                60), 'part' || ?3, '{qos}', 'COMPLETED', \
            '0:0', ?4 - ?7, ?4, ?5, 604800000, '{names}', 8 * ?6, 64000 * ?6, ?6, ?4, 'hook', ?5, \
                'hook', '{names}', ?6, ?5 - ?4, 9000, ?8"
        );
        let wait = 1000 * (60.0 * (2.0 * normal(&mut self.dice)).exp()) as i64;
        insert(
            self.db,
            "run",
            columns,
            &values,
            &[id, job.user, partition, start.0, end.0, count, wait, job.memory],
            usage,
        )
    }

    /// The nodes, the owners and the sums by day.
    fn finish(mut self, past: Span) -> Result<()> {
        for gpu in 0..self.gpus.len() {
            self.sample_until(gpu, past.end, None)?;
            self.seal(gpu)?;
        }
        let (start, end, never, nodes) = (past.start, past.end, UnixMs::NEVER, self.gpus.len() / 8);
        let (ledger, samples) = (self.ledger_from, self.samples_from);
        self.db.execute_batch(&format!(
            "CREATE TEMP TABLE n AS WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM \
                n WHERE i < 9999) SELECT i FROM n;
            CREATE TEMP TABLE node AS SELECT i + 1 AS id, '{models}' ->> (i % 3) AS model FROM n WHERE i < {nodes};
            INSERT INTO stream SELECT id, id, 'bench', printf('n%03d', id), {start}, {start}, \
                {end}, {samples} FROM node;
            INSERT INTO contact SELECT id, '', 0, 0, {never}, 0, {end}, {never}, 0, NULL, 0 FROM node;
            INSERT INTO uptime SELECT id, {start}, {end}, 1, NULL FROM node;
            INSERT INTO device (stream, id, uuid, gpu_index, minor, model, gpu_type, memory_mib, \
                share_ppm, managed, start_ms, end_ms) SELECT id, i, printf('GPU-%d-%d', id, i), \
                i, i, model, lower(model), 81559, 1000000, 1, {start}, {never} \
                FROM node, n WHERE i < 8;
            INSERT INTO owner SELECT i, 'bench', 2000 + i / 4, 'user' || (i / 4), 'group' || (i / \
                4 % 60), 'part' || (i % 4), '', '' FROM n WHERE i BETWEEN 4 AND 2003;
            INSERT INTO owner SELECT id + 10000 * (1 + i), cluster, uid, user_name, account, \
                partition_name, '{qos}' ->> (i / 3), lower('{models}' ->> (i % 3)) FROM owner, n \
                WHERE i < 3 OR (i < 6 AND uid % 5 = 0);
            INSERT INTO day SELECT {start} + i * 86400000 AS at, {start} + (i + 1) * 86400000 FROM n WHERE at < {end};
            INSERT INTO capacity SELECT {ledger} + i * 900000 AS at, id, model, 8 * 900000, 0, 0 \
                FROM n, node WHERE at < {end};
            INSERT INTO setting VALUES ('quarter_hours_from_ms', {ledger});",
            models = serde_json::to_string(&MODELS)?,
            qos = serde_json::to_string(&QOS)?,
        ))?;
        for ((day, owner, model), usage) in self.owner_days {
            insert(
                self.db,
                "owner_day",
                "start_ms, owner, model",
                &format!("?, ?, '{}'", MODELS[model]),
                &[day, owner],
                usage,
            )?;
        }
        for ((day, node), usage) in self.node_days {
            let columns = "start_ms, stream, model, capacity_ms, unavailable_ms, outside_ms";
            let capacity = 8 * (end.0 - day).min(Millis::DAY.0);
            insert(
                self.db,
                "node_day",
                columns,
                &format!("?, ?, '{}', ?, 0, 0", MODELS[node % 3]),
                &[day, node as i64 + 1, capacity],
                usage,
            )?;
        }
        Ok(writeln!(self.out, "# EOF")?)
    }
}

fn main() -> Result<()> {
    let word = |nth: usize| std::env::args().nth(nth).context("run benches/speed");
    let pools: &[usize] =
        if word(2)? == "small" { &[2, 1, 1, 2, 2] } else { &[38, 10, 20, 28, 8, 8, 16] };
    let (days, hours): (i64, i64) = (word(3)?.parse()?, word(4)?.parse()?);
    let now = UnixMs(SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as i64)
        .floor(Millis::HOUR);
    let past = Span::new((now - Millis(days * Millis::DAY.0)).floor(Millis::DAY), now);

    let db = Connection::open(word(1)?)?;
    db.set_prepared_statement_cache_capacity(512);
    db.execute_batch("PRAGMA journal_mode = OFF; PRAGMA cache_size = -2000000; BEGIN")?;
    let samples_from = now - Millis(hours * Millis::HOUR.0);
    let mut writer = Writer {
        db: &db,
        dice: Rng::with_seed(1),
        gpus: vec![
            Gpu { sampled: samples_from, degrees: 35.0, ..Gpu::default() };
            8 * pools.iter().sum::<usize>()
        ],
        ledger_from: (now - LEDGER).floor(Millis::DAY).max(past.start),
        samples_from,
        for_prometheus: word(5)?,
        out: BufWriter::new(std::io::stdout().lock()),
        owner_days: BTreeMap::new(),
        node_days: BTreeMap::new(),
    };
    let jobs = jobs(pools, past, &mut writer.dice);
    jobs.iter().zip(1..).try_for_each(|(job, id)| writer.run(id, job))?;
    writer.finish(past)?;
    Ok(db.execute_batch("COMMIT")?)
}
