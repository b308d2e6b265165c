//! Faults of the daemon, its files and the GPUs, with the totals checked after each.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

const FAST: &str = "[sampling]\ninterval = '1s'";

#[track_caller]
fn assert_consistent(node: &Node) {
    assert_balanced(&node.sgpu(&["report", "--since", "yesterday", "--json"]).json());
    node.sgpu(&["admin", "check"]).ok();
}

/// Waits until a figure of each of job 1's devices has reached its minimum.
fn wait_for_devices(node: &Node, key: &str, minimums: &[f64]) -> Value {
    let has = |run: &Value| {
        minimums
            .iter()
            .enumerate()
            .all(|(index, min)| run["devices"][index][key].as_f64().unwrap_or_default() >= *min)
    };
    node.run_when(1, &format!("{key} of {minimums:?}"), has)["devices"].take()
}

fn wait_for_more_readings(node: &Node) -> Value {
    let so_far = each(&wait_for_devices(node, "gpu_seconds", &[]), "measured_gpu_seconds");
    wait_for_devices(
        node,
        "measured_gpu_seconds",
        &so_far.as_array().unwrap().iter().map(|time| number(time) + 2.0).collect::<Vec<_>>(),
    )
}

fn all_runs(node: &Node) -> Vec<Value> {
    node.sgpu(&["history", "-a", "--json"]).json()["jobs"].as_array().unwrap().clone()
}

/// A shorter time gives no exact mean, since sums are kept in milliseconds.
const MIN_MEASURED_SECONDS: f64 = 0.2;

fn measured_runs(runs: &[Value]) -> usize {
    let ended = runs.iter().filter(|run| run["end"].is_string());
    ended.filter(|run| number(&run["measured_gpu_seconds"]) >= MIN_MEASURED_SECONDS).count()
}

/// Ends the threads that watch a flag, also when the test fails.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// A hook gives up after this long, so that it never delays a job.
const HOOK_TIMEOUT: Duration = Duration::from_millis(500);

/// Runs a hook until it has certainly written its file. On an overloaded machine a hook may give
/// up, and this node has no Slurm from which the daemon could get what the hook did not report.
fn deliver_hook(node: &Node, kind: &str, job: u32, gpu: u32) {
    wait_until("a hook that ends before its timeout", || {
        let started = Instant::now();
        node.hook(kind, job, &gpu.to_string());
        let took = started.elapsed();
        if took >= HOOK_TIMEOUT {
            eprintln!("the {kind} of job {job} took {took:?}, so it is run again");
        }
        took < HOOK_TIMEOUT
    });
}

fn pause(dice: &mut fastrand::Rng, max_ms: u64) {
    std::thread::sleep(Duration::from_millis(dice.u64(..max_ms)));
}

/// A job whose hooks have run, with the bounds of its true duration.
struct FinishedJob {
    id: u32,
    min_seconds: f64,
    max_seconds: f64,
}

/// Runs one short job after another on one of three GPUs.
fn run_jobs(node: &Node, gpu: u32, is_over: &AtomicBool) -> Vec<FinishedJob> {
    let mut dice = fastrand::Rng::with_seed(gpu.into());
    let mut jobs = Vec::new();
    for id in (gpu + 1..).step_by(3) {
        if is_over.load(Ordering::Relaxed) {
            break;
        }
        let before_prolog = now();
        deliver_hook(node, "prolog", id, gpu);
        let after_prolog = now();
        pause(&mut dice, 1500);
        let min_seconds = now() - after_prolog;
        deliver_hook(node, "epilog", id, gpu);
        jobs.push(FinishedJob { id, min_seconds, max_seconds: now() - before_prolog });
    }
    jobs
}

/// Waits until every job has a run and every run has ended. A failure names those that do not.
fn wait_for_every_end(node: &Node, jobs: &[FinishedJob]) -> Vec<Value> {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        let runs = all_runs(node);
        let has_run = |id: &u32| runs.iter().any(|run| run["raw_id"] == *id);
        let missing: Vec<u32> = jobs.iter().map(|job| job.id).filter(|id| !has_run(id)).collect();
        let open: Vec<&Value> = runs.iter().filter(|run| !run["end"].is_string()).collect();
        if missing.is_empty() && open.is_empty() {
            return runs;
        }
        assert!(
            Instant::now() < deadline,
            "these jobs have no run: {missing:?}; these runs have no end: {}",
            json!(open)
        );
        std::thread::sleep(Duration::from_millis(200));
    }
}

#[test]
fn two_hundred_kills_lose_no_job_and_double_none() {
    let node = Node::new("gpu 0-2 util=50", FAST);
    let is_over = AtomicBool::new(false);
    let mut measured_so_far = 0;
    let jobs: Vec<FinishedJob> = std::thread::scope(|threads| {
        let node = &node;
        let is_over = &is_over;
        let workers = [0, 1, 2].map(|gpu| threads.spawn(move || run_jobs(node, gpu, is_over)));
        let stop_jobs = SetOnDrop(is_over);
        let mut dice = fastrand::Rng::with_seed(9);
        for nth in 0..200 {
            // Half of the daemons are killed while they start, and half while they record.
            let daemon = if nth % 2 == 0 {
                Service::start(&mut node.command(&["daemon"]), node.path("log"))
            } else {
                node.start()
            };
            // A few run until they have measured a whole job, so that there are readings to lose.
            if nth % 50 == 49 {
                let before = measured_runs(&all_runs(node));
                measured_so_far = wait_for("a measured job", || {
                    Some(measured_runs(&all_runs(node))).filter(|count| *count > before)
                });
            }
            pause(&mut dice, 300);
            daemon.stop(Signal::SIGKILL);
        }
        drop(stop_jobs);
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });

    let _daemon = node.start();
    let runs = wait_for_every_end(&node, &jobs);
    assert_eq!(runs.len(), jobs.len());
    assert!(measured_runs(&runs) >= measured_so_far.max(4), "readings were lost");
    for FinishedJob { id, min_seconds, max_seconds } in jobs {
        let run = runs.iter().find(|run| run["raw_id"] == id).unwrap();
        assert!(
            (min_seconds - 0.01..=max_seconds + 0.01).contains(&number(&run["gpu_seconds"])),
            "{min_seconds} to {max_seconds}: {run}"
        );
        assert!(
            number(&run["measured_gpu_seconds"]) < MIN_MEASURED_SECONDS
                || whole(&run["utilization_percent"]) == 50,
            "{run}"
        );
    }
    assert_consistent(&node);
}

#[test]
fn spool_files_that_outlive_their_commit_double_no_job_whose_epilog_ran_twice() {
    let node = Node::new("gpu 0 util=50", FAST);
    for kind in ["prolog", "epilog", "epilog"] {
        deliver_hook(&node, kind, 1, 0);
        std::thread::sleep(Duration::from_millis(50));
    }
    let spool = || fs::read_dir(node.path("state/spool")).unwrap().map(|file| file.unwrap().path());
    let files: Vec<_> = spool().map(|path| (fs::read(&path).unwrap(), path)).collect();
    let record_spool = || {
        let daemon = node.start();
        wait_until("an empty spool", || spool().next().is_none());
        let seconds: Vec<f64> =
            all_runs(&node).iter().map(|run| number(&run["gpu_seconds"])).collect();
        daemon.stop(Signal::SIGKILL);
        seconds
    };
    let before = record_spool();
    assert_eq!(before.len(), 1);

    for (content, path) in &files {
        fs::write(path, content).unwrap();
    }
    assert_eq!(record_spool(), before);
}

#[test]
fn a_damaged_database_is_set_aside_whole_and_the_recording_goes_on() {
    for (from, is_running) in [(0, false), (8192, false), (8192, true)] {
        let node = Node::new("gpu 0 util=50", FAST);
        let daemon = node.start();
        node.hold(1, "0", 1.0);
        daemon.stop(Signal::SIGTERM);
        let running = is_running.then(|| node.start());
        let file = fs::File::options().write(true).open(node.path("state/sgpu.db")).unwrap();
        file.write_all_at(&vec![0xa5; (file.metadata().unwrap().len() - from) as usize], from)
            .unwrap();
        let damaged = fs::read(node.path("state/sgpu.db")).unwrap();
        let _daemon = running.unwrap_or_else(|| node.start());
        let kept = wait_for("the warning", || {
            let warnings = node.sgpu(&["report", "--week"]).err;
            let (_, rest) = warnings.split_once("set aside as ")?;
            Some(rest.split(',').next()?.to_owned())
        });
        assert!(is_running || fs::read(kept).unwrap() == damaged);
        node.hook("prolog", 2, "0");
        node.run_when(2, "a reading", |run| whole(&run["utilization_percent"]) == 50);
        assert_consistent(&node);
    }
}

#[test]
fn a_stopped_daemons_one_file_is_whole_and_a_bad_header_field_is_damage() {
    let node = Node::new("gpu 0 util=50", FAST);
    let daemon = node.start();
    node.hold(1, "0", 1.0);
    daemon.stop(Signal::SIGTERM);
    let copy = node.path("copy.db");
    fs::copy(node.path("state/sgpu.db"), &copy).unwrap();
    says(&node.sgpu(&["job", "1", "--db", copy.to_str().unwrap()]).ok().out, &["alice"]);

    let file = fs::File::options().write(true).open(node.path("state/sgpu.db")).unwrap();
    file.write_all_at(&[0xa5; 4], 44).unwrap();
    let _daemon = node.start();
    wait_until("the warning", || node.sgpu(&["report", "--week"]).err.contains("set aside as"));
}

#[test]
fn a_damaged_spool_file_or_chunk_spoils_nothing_else() {
    let node = Node::new("gpu 0 util=50", FAST);
    let daemon = node.start();
    let before = node.hold(1, "0", 2.0);
    daemon.stop(Signal::SIGTERM);
    let chunk = format!(
        "INSERT INTO chunk VALUES (99, 1, {}, 1, 0, x'0102'); \
         INSERT INTO head VALUES ({}, 7, 0, x'0102')",
        (now() as i64 / 3600 - 2) * 3_600_000,
        now() as i64 * 1000
    );
    rusqlite::Connection::open(node.path("state/sgpu.db")).unwrap().execute_batch(&chunk).unwrap();
    node.hook("prolog", 2, "0");
    let spooled = fs::read_dir(node.path("state/spool")).unwrap().next().unwrap().unwrap().path();
    fs::write(&spooled, &fs::read(&spooled).unwrap()[..30]).unwrap();

    let daemon = node.start();
    let after = node.hold(3, "0", 2.0);
    assert_eq!(whole(&after["utilization_percent"]), 50);
    assert_eq!(
        node.run_when(1, "the old run", |_| true)["busy_gpu_seconds"],
        before["busy_gpu_seconds"]
    );
    says(&daemon.log(), &["is not a valid hook file", ".bad"]);
    assert_balanced(&node.sgpu(&["report", "--since", "yesterday", "--json"]).json());
    let check = node.sgpu(&["admin", "check"]);
    assert_eq!((check.code, check.out.lines().count()), (Some(1), 1), "{}", check.out);
    says(&check.out, &["1 chunks of samples cannot be read"]);
}

#[test]
fn a_lost_or_hung_gpu_costs_only_its_own_readings() {
    let node = Node::new("gpu 0-2 util=50", FAST);
    let _daemon = node.start();
    node.hook("prolog", 1, "0,1,2");
    wait_for_more_readings(&node);
    node.script("fault 1 error=gpu_lost\nfault 2 hang=1");
    wait_for_devices(&node, "unmeasured_gpu_seconds", &[0.0, 5.0, 5.0]);
    wait_until("the hang", || {
        node.sgpu(&["gpus"]).err.contains("GPU 2: its driver calls do not return")
    });
    says(&node.sgpu(&["gpus"]).err, &["GPU 1: the driver has lost this GPU"]);
    let devices = node.finish(1, "0,1,2")["devices"].take();
    assert_eq!(whole(&each(&devices, "utilization_percent")), json!([50, 50, 50]));
    near(&devices[0]["unmeasured_gpu_seconds"], 0.0, 1.0);
    assert_consistent(&node);
}

#[test]
fn a_hung_or_upgraded_driver_leaves_holds_recorded_and_invents_no_reading() {
    for (fault, words) in [("hang=1", "do not return"), ("error=version_mismatch", "GPU")] {
        let node = Node::new("gpu 0-1 util=50", FAST);
        let _daemon = node.start();
        node.hook("prolog", 1, "0");
        wait_for_more_readings(&node);
        node.script(&format!("fault all {fault}"));
        wait_until(words, || node.sgpu(&["history"]).err.contains(words));
        assert!(node.hold(2, "1", 1.0)["utilization_percent"].is_null());

        node.script("end fault all\ndriver version=590.1\ngpu 0 energy=0");
        let device = wait_for_more_readings(&node)[0].take();
        assert_eq!(whole(&device["utilization_percent"]), 50);
        near(&device["power_watts"], 70.0, 4.0);
        assert_consistent(&node);
    }
}

#[test]
fn an_energy_counter_that_is_reset_leaves_that_time_unknown() {
    let node = Node::new("gpu 0 power=300 energy=9000000", FAST);
    let _daemon = node.start();
    node.hook("prolog", 1, "0");
    wait_for_more_readings(&node);
    node.script("gpu 0 energy=0");
    wait_for_more_readings(&node);
    let run = node.finish(1, "0");
    near(&run["power_watts"], 300.0, 15.0);
    assert!(
        number(&run["energy_measured_gpu_seconds"]) < number(&run["gpu_seconds"]) - 0.1,
        "{run}"
    );
    assert_consistent(&node);
}

#[test]
fn released_gpus_can_be_repartitioned_while_holds_are_recorded() {
    let node = Node::new("gpu 0-1 util=50\nmig 1 0 uuid=MIG-old graphics=30", FAST);
    let is_open = || fs::File::open(node.path("gpus.open")).unwrap().try_lock().is_err();
    let daemon = node.start();
    node.hook("prolog", 1, "0");
    wait_for_more_readings(&node);
    node.sgpu(&["admin", "release"]).ok();
    assert!(!is_open());
    daemon.stop(Signal::SIGKILL);
    let _daemon = node.start();
    wait_for_devices(&node, "unmeasured_gpu_seconds", &[2.0]);
    says(&node.sgpu(&["gpus"]).err, &["sgpu admin resume"]);
    assert!(!is_open());

    node.script("end mig 1 0\nmig 1 0 uuid=MIG-new profile=3g.40gb graphics=80");
    node.sgpu(&["admin", "resume"]).ok();
    wait_for_more_readings(&node);
    succeed(node.hook_command("prolog", 2, "1").env("CUDA_VISIBLE_DEVICES", "MIG-new"));
    let run = node.run_when(2, "a reading", |run| number(&run["measured_gpu_seconds"]) > 0.5);
    assert_eq!(whole(&run["utilization_percent"]), 80);
    near(&run["devices"][0]["share"], 3.0 / 7.0, 0.001);
    assert_consistent(&node);
}

#[test]
fn a_user_who_floods_the_socket_or_stalls_on_it_disturbs_no_recording() {
    let node = Node::new("gpu 0 util=50", FAST);
    let is_over = AtomicBool::new(false);
    let _daemon = node.start();
    let flood = |text: &str| {
        let mut open = std::collections::VecDeque::new();
        while !is_over.load(Ordering::Relaxed) {
            open.extend(
                UnixStream::connect(node.path("socket"))
                    .and_then(|mut socket| socket.write_all(text.as_bytes()).map(|()| socket)),
            );
            open.drain(..open.len().saturating_sub(100));
            std::thread::sleep(Duration::from_millis(2));
        }
    };
    let run = std::thread::scope(|threads| {
        threads.spawn(|| flood("POST /v1/runs HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}"));
        threads.spawn(|| flood("POST /v1/runs HTTP/1.1\r\nContent-Length: 9000\r\n\r\n{"));
        // The file is read, since the socket is rightly closed to this user.
        let stored = |test: fn(&Value) -> bool| {
            wait_for("the run", || Some(node.own(&["job", "1"])["runs"][0].clone()).filter(test))
        };
        let outcome = std::panic::catch_unwind(|| {
            node.hook("prolog", 1, "0");
            stored(|run| run["gpu_seconds"].as_f64() > Some(4.0));
            node.hook("epilog", 1, "0");
            stored(|run| run["end"].is_string())
        });
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap()
    });
    near(&run["unmeasured_gpu_seconds"], 0.0, 0.5);
    assert_eq!(whole(&run["utilization_percent"]), 50);
    wait_until("the socket to clear", || node.sgpu(&["history"]).code == Some(0));
    assert_consistent(&node);
}

#[cfg(feature = "rig")]
#[test]
fn a_step_of_the_wall_clock_either_way_makes_and_loses_no_time() {
    for step in ["+1h", "-1h"] {
        let node = Node::new("gpu 0 util=50", FAST);
        let library =
            succeed(std::process::Command::new("faketime").args(["now", "printenv", "LD_PRELOAD"]));
        let faked = |mut command: std::process::Command| {
            command
                .env("LD_PRELOAD", library.trim())
                .env("FAKETIME_TIMESTAMP_FILE", node.path("time"));
            command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
            command
        };
        fs::write(node.path("time"), "+0").unwrap();
        let _daemon = Service::start(&mut faked(node.command(&["daemon"])), node.path("log"));
        wait_until("the daemon", || node.sgpu(&["history"]).code == Some(0));
        let began = now();
        succeed(&mut faked(node.hook_command("prolog", 1, "0")));
        wait_for_more_readings(&node);
        fs::write(node.path("next"), step).unwrap();
        fs::rename(node.path("next"), node.path("time")).unwrap();
        wait_for_more_readings(&node);
        says(&node.sgpu(&["doctor"]).out, &["FAULT clock", "has stepped"]);
        succeed(&mut faked(node.hook_command("epilog", 1, "0")));
        let lasted = now() - began;

        let run = node.run_when(1, "its end", |run| run["end"].is_string());
        near(&run["gpu_seconds"], lasted, 1.5);
        assert_eq!(whole(&run["utilization_percent"]), 50);
        assert_consistent(&node);
    }
}
