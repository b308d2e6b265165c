//! Jobs that look idle and that the policy must not cancel, each beside one that it must.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::{MAIL, Rig, cluster, emails, start_smtp_server};
use crate::support::*;

pub const RULES: &str =
    "[idle]\nwarn_after = '5s'\ncancel_after = '12s'\ninterval = '1s'\nmost_cancellations = 20";

/// Puts a script ahead of the real program in every host's PATH.
fn install_script(rig: &Rig, name: &str, body: &str) {
    fs::write(rig.path("draft"), format!("#!/bin/sh\n{body}\n")).unwrap();
    succeed(Command::new("install").arg(rig.path("draft")).arg(rig.path(name)));
}

/// Runs the next program of this script's name in the PATH.
const REAL: &str = r#"PATH=${PATH#*:} "${0##*/}" "$@""#;

fn actions_of(rig: &Rig, host: &str, job: &str) -> Vec<Value> {
    let actions = rig.sgpu(host, "root", "idle --acts --json").json()["acts"].take();
    actions.as_array().unwrap().iter().filter(|action| action["job_id"] == job).cloned().collect()
}

/// Returns why `sgpu idle` says that each job is spared, or that it is exempt.
fn reasons(rig: &Rig, host: &str) -> BTreeMap<String, String> {
    let jobs = rig.sgpu(host, "root", "idle --json").json()["jobs"].take();
    let pair = |job: &Value| {
        let reason = if job["exempt"] == true { "exempt" } else { job["reason"].as_str()? };
        Some((job["job_id"].as_str()?.to_owned(), reason.to_owned()))
    };
    jobs.as_array().unwrap().iter().filter_map(pair).collect()
}

fn is_cancelled(rig: &Rig, job: &str) -> bool {
    let state = rig.slurm(&format!("squeue -h -t all -j {job} -o %T"));
    ["CANCELLED", "COMPLETING"].contains(&state.trim())
}

/// Waits until each job is spared for its reason, or is cancelled. Fails on any that is cancelled.
#[track_caller]
pub fn assert_spared(rig: &Rig, host: &str, jobs: &[(&str, &String)]) {
    wait_until("the reasons", || {
        let known = reasons(rig, host);
        jobs.iter().all(|(reason, job)| {
            known.get(*job).is_some_and(|known| known == reason) || is_cancelled(rig, job)
        })
    });
    let cancelled: Vec<_> = jobs.iter().filter(|(_, job)| is_cancelled(rig, job)).collect();
    assert!(cancelled.is_empty(), "wrongly cancelled: {cancelled:?}");
}

#[test]
fn a_job_is_spared_on_any_sign_of_work_and_the_admin_sees_why() {
    let rig = Rig::up(&[]);
    rig.set_gpus("dgx2", "gpu 0-7\nfault 0 call=Samples error=not_supported");
    let _smtp = start_smtp_server(&rig);
    // A cancellation takes effect, but its answer is lost.
    let timed_out = "echo 'scancel: error: Socket timed out on send/recv operation' >&2; exit 1";
    install_script(&rig, "scancel", &format!("{REAL}\n[ $# = 1 ] || exit 0\n{timed_out}"));
    let exempt = "exempt_accounts = ['Vision', 'visoin']";
    let _services = cluster(&rig, &format!("{RULES}\n{exempt}\n{MAIL}"));
    let submit = |node: &str, script: &str| {
        let job = rig.submit("alice", &format!("-w {node} -A speech --gres=gpu:1"), script);
        rig.await_state(&job, "RUNNING");
        job
    };

    let no_ring = submit("dgx2", "sleep 600");
    let on_other_gpu = submit("dgx2", "while :; do GPUS=5 gpu-work 3 95; sleep 2; done");
    // A job is RUNNING before its script has begun, and a signal that comes then is dropped.
    let stopped = submit("dgx1", "touch begun; sleep 600");
    wait_until("the script", || rig.path("rig/home/alice/begun").exists());
    rig.slurm(&format!("scancel --signal=STOP {stopped}"));
    rig.await_state(&stopped, "STOPPED");
    let sms = submit("dgx1", "gpu-work 600 0 2000 sm=85");
    let power = submit("dgx1", "gpu-work 600 0 2000 power=651");
    let exempt = rig.submit("alice", "-w dgx1 -A Vision --gres=gpu:1", "sleep 600");
    // A hook makes the node believe that this job holds a GPU, but Slurm gave it none.
    let cpu_only = rig.submit("alice", "-w dgx1 -A speech", "sleep 600");
    rig.await_state(&cpu_only, "RUNNING");
    let mut prolog = rig.command("dgx1", "root", &["sgpu", "hook", "prolog"]);
    succeed(prolog.env("SLURM_JOB_ID", &cpu_only).env("SLURM_JOB_GPUS", "6"));
    let idle = submit("dgx1", "sleep 600");
    let no_account = rig.submit("bob", "-w dgx1 --gres=gpu:1", "sleep 600");

    rig.await_state(&idle, "CANCELLED");
    let spared = [
        ("instant_readings", &no_ring),
        ("process_on_other_gpu", &on_other_gpu),
        ("not_running", &stopped),
        ("activity", &sms),
        ("power", &power),
        ("exempt", &exempt),
        ("no_gpu_in_slurm", &cpu_only),
    ];
    assert_spared(&rig, "head", &spared);
    rig.await_state(&no_account, "CANCELLED");
    assert!(!is_cancelled(&rig, &exempt));
    let view = rig.sgpu("head", "root", "idle").ok();
    says(&view.out, &[&format!("Job {power} is spared: dgx1 GPU"), "only up to 280 W"]);
    says(&view.err, &["`exempt_accounts` under [idle] names visoin, which"]);

    let actions = wait_for("the owner's mail", || {
        let actions = actions_of(&rig, "head", &idle);
        (actions.last()?["outcome"] == "cancelled; mailed alice@lab.test").then_some(actions)
    });
    assert_eq!(
        emails(&rig)
            .iter()
            .filter(|mail| mail.contains("was cancelled") && mail.starts_with("alice"))
            .count(),
        1
    );
    // The GPU was at 0% before this job had it.
    let quoted = actions[0]["evidence"].as_str().unwrap().split("at 0% for ").nth(1).unwrap();
    let quoted: f64 = quoted.split(' ').next().unwrap().parse().unwrap();
    let age = seconds(&actions[0]["time"]) - seconds(&rig.ended("head", &idle)["start"]);
    assert!(quoted <= age + 1.5, "{quoted} s of a job {age} s old");

    let all = rig.sgpu("head", "root", "idle --acts --spared --json").json()["acts"].take();
    let rows = all.as_array().unwrap().iter().filter(|action| action["job_id"] == power.as_str());
    assert_eq!(
        rows.filter(|action| action["reason"] == "power").count(),
        1,
        "not one in every round"
    );
    let replay = "idle --replay --warn-after 2s --cancel-after 4s --json";
    let replayed = each(&rig.sgpu("head", "root", replay).json()["acts"], "job_id");
    for job in [&no_ring, &on_other_gpu, &sms, &power, &exempt] {
        assert!(!replayed.as_array().unwrap().contains(&json!(job)), "{job} in {replayed}");
    }
}

#[test]
fn a_job_that_goes_back_to_work_as_it_is_about_to_be_cancelled_keeps_running() {
    let rig = Rig::up(&[]);
    let _smtp = start_smtp_server(&rig);
    // The other tests run the policy's queries on SQLite, so this one uses PostgreSQL.
    let server = Postgres::up(&[]);
    let settings = format!(
        "database = {:?}\n{RULES}\n[idle.partitions.low]\nexempt_qos = ['vip']\n{MAIL}",
        server.url()
    );
    let _services = cluster(&rig, &settings);
    let job = rig.submit("alice", "-N2 --gres=gpu:1", "sleep 600");
    // Once the warning is mailed, the policy next asks Slurm about the job to cancel it.
    let state = rig.run_file("dgx2", "gpus/state");
    let [mailbox, resumed] = ["maildir/new", "resumed"].map(|name| rig.path(name));
    let resume = format!(
        r#"case "$(hostname) $*" in head*--job*)
            if [ -n "$(ls {mailbox:?})" ] && mkdir {resumed:?} 2>/dev/null; then
                printf 'at %s\ngpu 0-7 util=100\n' "$(date +%s.%N)" >>{state:?}
            fi
        esac
        {REAL}"#
    );
    install_script(&rig, "squeue", &resume);
    wait_until("the decision", || resumed.exists());

    // Rounds follow one another, so the first decision is over once a later job is warned.
    let later = rig.submit("bob", "-w dgx1 --gres=gpu:1", "sleep 600");
    wait_until("a later warning", || !actions_of(&rig, "head", &later).is_empty());
    assert_eq!(each(&json!(actions_of(&rig, "head", &job)), "act"), json!(["warning"]));
    assert!(!is_cancelled(&rig, &job));
}

#[test]
fn a_lone_daemon_cancels_only_once_its_warning_has_left_the_mail_queue() {
    let rig = Rig::up(&[]);
    let queue = rig.path("queue");
    fs::write(&queue, "2m 612 1vYx2a <sgpu@lab.test>\n  alice@lab.test\n").unwrap();
    let sendmail = format!("if [ \"$1\" = -bp ]; then cat {queue:?}; else cat >/dev/null; fi");
    install_script(&rig, "sendmail", &sendmail);
    let mail = format!("[mail]\ndomain = 'lab.test'\nsendmail = {:?}", rig.path("sendmail"));
    rig.configure("dgx2", &format!("{RULES}\n{mail}"));
    let _daemon = rig.daemon("dgx2");
    let unwarned = rig.submit("alice", "-w dgx2 --gres=gpu:1", "sleep 600");
    let warned = rig.submit("bob", "-w dgx2 --gres=gpu:1", "sleep 600");
    rig.submit("bob", "-w dgx2 --gres=shard:1", "gpu-work 600 60");
    let idle_shard = rig.submit("bob", "-w dgx2 --gres=shard:1", "sleep 600");

    rig.await_state(&warned, "CANCELLED");
    // The live policy sees the neighbour's work on the shard's GPU, and so must a replay.
    let replay = "idle --replay --warn-after 4s --cancel-after 8s --json";
    let replayed = each(&rig.sgpu("dgx2", "root", replay).json()["acts"], "job_id");
    let is_replayed = |job: &String| replayed.as_array().unwrap().contains(&json!(job));
    assert!(is_replayed(&warned) && !is_replayed(&idle_shard), "{replayed}");
    assert_spared(&rig, "dgx2", &[("warning_not_sent", &unwarned)]);
    let outcome = actions_of(&rig, "dgx2", &unwarned)[0]["outcome"].to_string();
    says(&outcome, &["not yet mailed", "mail queue"]);
    assert!(!is_cancelled(&rig, &idle_shard));

    // This is how processes look that are too short for any poll to see.
    script_gpus(&rig.run_file("dgx2", "gpus/state"), "gpu 5 util=100:0.1,0:0.4");
    assert_spared(&rig, "dgx2", &[("unexplained_work", &unwarned)]);
}

#[test]
fn nodes_that_report_seldom_are_asked_for_fresh_readings() {
    let rig = Rig::up(&[]);
    let _smtp = start_smtp_server(&rig);
    let (_collector, daemons) = cluster(&rig, &format!("{RULES}\n{MAIL}"));
    drop(daemons);
    let _daemons = ["dgx1", "dgx2"].map(|node| {
        rig.configure(node, "[collector]\nurl = 'http://head:9410'\ninterval = '15s'");
        rig.daemon(node)
    });
    let job = rig.submit("alice", "-N2 --gres=gpu:1", "sleep 600");
    rig.await_state(&job, "CANCELLED");
    let actions = actions_of(&rig, "head", &job);
    let evidence = actions.last().unwrap()["evidence"].as_str().unwrap();
    let age = |text: &str| text.split(' ').next().unwrap().parse::<u32>().unwrap();
    let readings = evidence.split("in a reading ").skip(1);
    let ages: Vec<u32> = readings.map(|text| age(text.trim_start_matches("under "))).collect();
    assert!(ages.len() == 2 && ages.iter().all(|age| *age <= 5), "{evidence}");
}
