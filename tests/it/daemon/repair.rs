//! `sgpu admin check` on stores that a wrong clock damaged under the first release. Each has three
//! jobs of about 6 s on one GPU, and the clock went wrong between the first and the second.

use std::fs;

use serde_json::Value;

use crate::support::*;

/// A little after the stores were made.
const THEN: f64 = 1_798_279_900.0;

struct Damaged {
    host: Node,
    clock: FakeClock,
}

impl Damaged {
    fn open(name: &str, file: &str) -> Self {
        let host = Node::new("gpu 0 util=50", "node = 'n1'");
        fs::create_dir(host.path("state")).unwrap();
        let packed =
            fs::File::open(repo(&format!("tests/released/wrong-clocks/{name}.db.gz"))).unwrap();
        let mut unpacked = fs::File::create(host.path("state").join(file)).unwrap();
        std::io::copy(&mut flate2::read::GzDecoder::new(packed), &mut unpacked).unwrap();
        let clock = FakeClock::new(host.path("time"), &format!("{:+.0}", THEN - now()));
        Self { host, clock }
    }

    fn sgpu(&self, line: &str) -> Ran {
        run(&mut self.clock.apply(self.host.command(&line.split(' ').collect::<Vec<_>>())))
    }

    /// Gives the jobs, newest first, and the total of all time.
    fn repair(&self, file: &str, finding: &str) -> (Value, Value) {
        let found = self.sgpu("admin check");
        found.fails(1, &["damaged by a wrong clock", "--repair"]);
        says(&found.out, &[finding]);
        let repaired = self.sgpu("admin check --repair").ok().out;
        says(&repaired, &["Repaired", "is sound"]);

        let backup = repaired.split_once(" to ").unwrap().1.split_once(".\n").unwrap().0;
        says(&self.sgpu(&format!("admin check --db {backup}")).out, &[finding]);
        let all =
            format!("-S 2020-01-01 --json --db {}", self.host.path("state").join(file).display());
        let history = self.sgpu(&format!("history -a {all}")).json();
        let report = self.sgpu(&format!("report {all}")).json();
        assert_balanced(&report);
        assert_eq!(report["total"]["gpu_seconds"], history["total"]["gpu_seconds"]);
        near(&report["total"]["gpu_seconds"], 18.05, 0.03);
        assert_eq!(whole(&report["total"]["utilization_percent"]), 50);
        (history["jobs"].clone(), report["total"].clone())
    }
}

#[test]
fn jobs_that_were_dated_a_month_ahead_go_back_to_slurms_times() {
    let store = Damaged::open("ahead", "sgpu.db");
    let (jobs, total) = store.repair("sgpu.db", "up to 30 days ahead");
    for (job, start) in
        jobs.as_array().unwrap().iter().zip([1_798_279_820.0, 1_798_279_787.0, 1_798_279_761.0])
    {
        assert!((seconds(&job["start"]) - start).abs() < 1.0, "{job}");
        near(&job["measured_gpu_seconds"], 6.0, 0.2);
    }
    near(&total["capacity_gpu_seconds"], 75.0, 5.0);

    let _daemon = store.host.start();
    let began = now();
    assert!((seconds(&store.host.hold(4, "0", 0.5)["start"]) - began).abs() < 30.0);
}

#[test]
fn capacity_from_before_the_node_existed_is_taken_out() {
    let (_, total) = Damaged::open("behind", "sgpu.db").repair("sgpu.db", "40 days of capacity");
    // The quarter-hours at the two ends of the gap stay whole.
    assert!(number(&total["capacity_gpu_seconds"]) < 1900.0, "{total}");
}

#[test]
fn a_day_that_the_collector_counted_twice_is_counted_once() {
    let store = Damaged::open("collector", "collector.db");
    let (_, total) = store.repair("collector.db", "no longer equal the sums of the runs");
    near(&total["capacity_gpu_seconds"], 75.0, 5.0);
}

#[test]
fn a_running_daemons_store_is_not_repaired() {
    let store = Damaged::open("behind", "sgpu.db");
    let _daemon = store.host.start();
    store.host.sgpu(&["admin", "check", "--repair"]).fails(1, &["systemctl stop sgpu"]);
}
