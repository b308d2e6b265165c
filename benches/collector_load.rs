//! Plays a cluster of 8-GPU nodes against a real collector. `benches/collector` runs it.
//!
//! Each node has four running jobs of two GPUs and 25 past ones. It sends a batch every 20 s, which
//! allows for those at a job's start and end, and one batch in 15 ends a job and starts another.

#[path = "../src/api/auth/munge.rs"]
#[expect(dead_code)]
mod munge;
#[path = "../tests/it/support/wire.rs"]
#[expect(dead_code)]
mod wire;
mod model {
    pub struct Uid(#[expect(dead_code)] pub u32);
}

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

const SGPU: &str = env!("CARGO_BIN_EXE_sgpu");
const ADDRESS: &str = "127.0.0.1:19410";
const NEVER: i64 = 253_402_300_800_000;
const QUARTER: i64 = 900_000;
const SENDERS: usize = 40;
const PERIOD: Duration = Duration::from_secs(20);

fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).expect("a clock past 1970").as_millis() as i64
}

fn usage(time: i64) -> Value {
    let activities = [time, time / 2].repeat(8);
    json!([&[time, time / 10, 0, 0, 0][..], &activities].concat())
}

struct Node {
    number: usize,
    seq: i64,
    /// The id and the start of the record on each pair of GPUs.
    running: [(i64, i64); 4],
    last_id: i64,
}

impl Node {
    fn owner(&self, id: i64) -> Value {
        let user = (self.number as i64 * 7 + id * 13) % 500;
        json!({"uid": 2000 + user, "user": format!("user{user}"), "account": format!("group{}",
            user % 60), "partition": "gpu"})
    }

    fn record(&self, id: i64, pair: usize, start: i64, end: Option<i64>) -> Value {
        let mut job = self.owner(id);
        let state = if end.is_some() { "COMPLETED" } else { "RUNNING" };
        let more = json!({"raw_id": self.number as i64 * 10_000 + id, "restart": 0,
            "name": "train.sh", "qos": "normal", "state": state,
            "submit": start, "slurm_start": start, "time_limit": 86_400_000,
                "nodes": format!("n{}", self.number), "cpus": 16, "memory": 128_000, "gpus": 2});
        more.as_object().into_iter().flatten().for_each(|(key, value)| job[key] = value.clone());
        let holds = [2 * pair, 2 * pair + 1].map(|gpu| {
            json!({"grant": {"index": gpu},
            "device": gpu, "mapped_by": "gres.conf", "share": 1_000_000})
        });
        let booked =
            json!([{"memory": 40_000, "temperature": 70}, usage(end.unwrap_or(now()) - start)]);
        let edge = |at: i64| json!({"at": at, "by": "hook"});
        json!({"record": {"booked": [booked, booked], "record": {"id": id, "job": job,
            "start": edge(start), "end": end.map(edge),
            "confirmed": start, "holds": holds, "gpus": 2, "cpu_time": now() - start, "ram_peak": 30_000}}})
    }

    fn device(&self, gpu: usize) -> Value {
        json!({"id": gpu, "uuid": format!("GPU-{:032}-{gpu}", self.number), "index": gpu,
            "minor": gpu, "model": "NVIDIA H100 80GB HBM3",
            "memory": 81_559, "share": 1_000_000, "managed": true, "present": {"start": 0, "end": NEVER}})
    }

    fn process(&self, gpu: usize) -> Value {
        let (id, start) = self.running[gpu / 2];
        json!({"device": gpu, "pid": 1000 + id, "seen": {"start": start, "end": now()},
            "uid": 2000, "user": "user", "name": "python", "job": id, "memory_peak": 40_000})
    }

    fn rows(&mut self, born: i64) -> Vec<Value> {
        let (at, mut rows) = (now(), Vec::new());
        if self.seq == 0 {
            rows.extend((0..8).map(|gpu| json!({"device": self.device(gpu)})));
            rows.extend((5..30).map(|id| {
                self.record(id, 0, born - id * 4 * QUARTER, Some(born - id * 4 * QUARTER + QUARTER))
            }));
        } else if fastrand::usize(..15) == 0 {
            let pair = fastrand::usize(..4);
            rows.push(self.record(self.running[pair].0, pair, self.running[pair].1, Some(at)));
            self.last_id += 1;
            self.running[pair] = (self.last_id, at);
        }
        rows.extend(
            self.running
                .iter()
                .enumerate()
                .map(|(pair, (id, start))| self.record(*id, pair, *start, None)),
        );
        rows.extend((0..4).map(
            |pair| json!({"processes": [self.process(2 * pair), self.process(2 * pair + 1)]}),
        ));
        rows.push(json!({"uptime": {"span": {"start": born, "end": at}, "available": true}}));

        // Half a quarter-hour of samples, at 8 bytes each. The collector stores them unread.
        let start = at - at % QUARTER;
        let noise = || {
            BASE64_STANDARD
                .encode(std::iter::repeat_with(|| fastrand::u8(..)).take(360).collect::<Vec<u8>>())
        };
        let chunks: Vec<Value> = (0..8)
            .map(|gpu| json!({"series": {"device": gpu}, "start": start, "samples": noise()}))
            .collect();
        rows.push(json!({"samples": {"span": {"start": start, "end": start + QUARTER}, "chunks": chunks}}));
        let entry = |gpu: usize| {
            let id = self.running[gpu / 2].0;
            json!({"record": id, "slot": gpu % 2, "model": "H100", "owner": self.owner(id),
                "peaks": {"memory": 40_000}, "usage": usage(at - start)})
        };
        let capacity =
            json!([["H100", {"total": 8 * (at - start), "unavailable": 0, "outside": 0}]]);
        rows.push(json!({"quarter": {"span": {"start": start, "end": at},
            "held": (0..8).map(entry).collect::<Value>(), "capacity": capacity, "outside": []}}));
        rows
    }

    fn push(&mut self, munge: &munge::Munge, born: i64) {
        let gpu = |gpu: usize| {
            let (id, owner) = (self.running[gpu / 2].0, self.owner(self.running[gpu / 2].0));
            json!({"index": gpu, "uuid": self.device(gpu)["uuid"],
                "name": "NVIDIA H100 80GB HBM3", "utilization_percent": 50, "power_watts": 400,
                "memory_used": 40_000, "temperature": 70,
"is_held": true, "holders": [{"id": {"Plain": id}, "raw_id": id, "uid": owner["uid"],
                "user": owner["user"], "held_for": 1000, "devices": 2}],
"processes": [{"pid": 1000, "kind": "C", "name": "python", "memory": 40_000, "uid": owner["uid"],
                "user": owner["user"]}]})
        };
        let status = json!({"gpus": (0..8).map(gpu).collect::<Value>()});
        let (rows, cursor) = (self.rows(born), |seq: i64| json!({"life": "", "seq": seq}));
        let name = format!("n{}", self.number);
        let body = json!({"token": name, "cluster": "bench", "node": name, "start": born,
            "samples_from": 0, "interval": 30_000, "private": false,
            "status": status, "changes": {"from": cursor(self.seq), "to": cursor(self.seq + 1),
                "more": false, "rows": rows}})
        .to_string();
        let credential =
            munge.encode(wire::claim("/v1/push", body.as_bytes()).as_bytes()).expect("munged runs");
        let answer = wire::send(
            ADDRESS,
            &wire::request("/v1/push", &format!("Munge {credential}"), body.len(), &body),
        );
        self.seq += 1;
        assert!(
            answer.contains(&format!("\"seq\":{}}}", self.seq))
                && answer.contains("\"rejected\":[]"),
            "{answer}"
        );
    }
}

/// Sends a batch from every node in each round, spread over `period`. Gives batches a second.
fn rounds(nodes: &mut [Node], count: u32, period: Duration, born: i64) -> f64 {
    let (began, total) = (Instant::now(), nodes.len());
    let munge = &munge::Munge::load(std::env::var_os("MUNGE_SOCKET").as_deref().map(AsRef::as_ref))
        .expect("libmunge");
    let each = total.div_ceil(SENDERS);
    std::thread::scope(|threads| {
        for (sender, own) in nodes.chunks_mut(each).enumerate() {
            threads.spawn(move || {
                for (round, at) in (0..count).flat_map(|round| (0..each).map(move |at| (round, at)))
                {
                    let due = period * round
                        + period.mul_f64((at * SENDERS + sender) as f64 / total as f64);
                    std::thread::sleep(due.saturating_sub(began.elapsed()));
                    own.get_mut(at).into_iter().for_each(|node| node.push(munge, born));
                }
            });
        }
    });
    f64::from(count) * total as f64 / began.elapsed().as_secs_f64()
}

/// The sorted times of the whole command, until it is asked to stop.
fn time_history(stop: &AtomicBool) -> Vec<Duration> {
    let mut times = Vec::new();
    while !stop.load(Ordering::Relaxed) {
        let (user, began) = (format!("user{}", fastrand::usize(..500)), Instant::now());
        let answer =
            Command::new(SGPU).args(["history", "--user", &user]).output().expect("sgpu runs");
        times.push(began.elapsed());
        assert!(String::from_utf8_lossy(&answer.stdout).contains(&user), "{answer:?}");
        std::thread::sleep(Duration::from_millis(100));
    }
    times.sort();
    times
}

fn main() {
    let count: usize = std::env::var("NODES")
        .ok()
        .and_then(|text| text.parse().ok())
        .expect("run benches/collector");
    let mut collector =
        Command::new(SGPU).arg("collector").stderr(Stdio::null()).spawn().expect("sgpu runs");
    while std::net::TcpStream::connect(ADDRESS).is_err() {
        assert!(matches!(collector.try_wait(), Ok(None)), "the collector did not start");
        std::thread::sleep(Duration::from_millis(50));
    }
    let process = procfs::process::Process::new(collector.id().cast_signed()).expect("it runs");
    let cpu_seconds = || {
        process.stat().map(|stat| stat.utime + stat.stime).expect("it runs") as f64
            / procfs::ticks_per_second() as f64
    };
    let born = now();
    let mut nodes: Vec<Node> = (1..=count)
        .map(|number| Node {
            number,
            seq: 0,
            running: [1, 2, 3, 4].map(|id| (id, born)),
            last_id: 30,
        })
        .collect();
    rounds(&mut nodes, 1, Duration::ZERO, born);

    let (stop, before, began) = (AtomicBool::new(false), cpu_seconds(), Instant::now());
    let (rate, times) = std::thread::scope(|threads| {
        let asking = threads.spawn(|| time_history(&stop));
        let rate = rounds(&mut nodes, 3, PERIOD, born);
        stop.store(true, Ordering::Relaxed);
        (rate, asking.join().expect("history answers"))
    });
    let cores = (cpu_seconds() - before) / began.elapsed().as_secs_f64();
    println!(
        "  {count} nodes: {rate:.0} of {:.0} batches a second, on {cores:.2} of a core",
        count as f64 / PERIOD.as_secs_f64()
    );
    println!(
        "  history: median {:.0?}, 99th percentile {:.0?}, of {}",
        times[times.len() / 2],
        times[times.len() * 99 / 100],
        times.len()
    );
    println!("  ceiling: {:.0} batches a second", rounds(&mut nodes, 2, Duration::ZERO, born));
    println!(
        "  peak memory: {} MiB",
        process.status().ok().and_then(|status| status.vmhwm).expect("it runs") >> 10
    );
    collector.kill().and_then(|()| collector.wait()).expect("it ends");
}
