//! Findings, imports from a real sacct, scheduled reports and the idle policy.

mod amd;
mod dry_run;
mod sparing;
mod stalled_jobs;

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::cluster::cluster;
use super::rig::Rig;
use crate::support::*;

const MAIL: &str = "[mail]\nsmtp = 'smtp://127.0.0.1:2525'\ndomain = 'lab.test'";

/// A real SMTP server, on the rig's own loopback.
fn start_smtp_server(rig: &Rig) -> Service {
    let mut command = rig.command(
        "head",
        "root",
        &[
            "/usr/bin/python3",
            "-m",
            "aiosmtpd",
            "-n",
            "-l",
            "127.0.0.1:2525",
            "-c",
            "aiosmtpd.handlers.Mailbox",
        ],
    );
    Service::start(command.arg(rig.path("maildir")), rig.path("smtp.log"))
}

/// Returns each email's recipient and subject.
fn emails(rig: &Rig) -> Vec<String> {
    let read = |entry: std::io::Result<fs::DirEntry>| {
        let text = fs::read_to_string(entry.unwrap().path())
            .unwrap()
            .replace("\r", "")
            .replace("\n ", " ");
        let header =
            |name: &str| text.lines().find_map(|line| line.strip_prefix(name)).unwrap().to_owned();
        format!("{} {}", header("X-RcptTo: "), header("Subject: "))
    };
    let mut all: Vec<String> =
        fs::read_dir(rig.path("maildir/new")).into_iter().flatten().map(read).collect();
    all.sort();
    all
}

#[test]
fn each_finding_fires_on_a_scripted_job_and_none_on_a_healthy_one() {
    let rig = Rig::up(&[]);
    let jobs = [
        ("dgx1", "--gres=gpu:1", "gpu-work 14 90 40000 sm=70", json!([])),
        (
            "dgx1",
            "--gres=gpu:2",
            "GPUS=${SLURM_JOB_GPUS%,*} gpu-work 14 90 40000 sm=70",
            json!(["gpu_unused"]),
        ),
        (
            "dgx1",
            "--gres=gpu:1",
            "gpu-work 14 15 3000 sm=10",
            json!(["low_utilization", "smaller_gpu"]),
        ),
        ("dgx1", "--gres=gpu:1", "gpu-work 6 90 40000 sm=70; sleep 8", json!(["went_idle"])),
        (
            "dgx1",
            "--gres=gpu:2",
            "GPUS=${SLURM_JOB_GPUS%,*} gpu-work 14 95 40000 sm=70 & \
             GPUS=${SLURM_JOB_GPUS#*,} gpu-work 14 40 40000 sm=30; wait",
            json!(["lagging_gpu"]),
        ),
        (
            "dgx2",
            "--gres=gpu:1",
            "perl -e '1 while (times)[0] + (times)[1] < 1.5' & gpu-work 14 40 40000 sm=30",
            json!(["cpu_starved"]),
        ),
        ("dgx2", "--gres=gpu:1", "gpu-work 14 90 80000 sm=70", json!(["memory_nearly_full"])),
        ("dgx2", "--gres=gpu:1", "gpu-work 14 100 40000 sm=1", json!(["idle_sms"])),
        (
            "dgx2",
            "--gres=gpu:1",
            "gpu-work 14 90 40000 sm=70 thermal_violation=40",
            json!(["throttled"]),
        ),
        (
            "dgx2",
            "--gres=gpu:1",
            "gpu-work 7 90 40000 sm=70; gpu-work 7 90 40000 sm=70 ecc_uncorrected=1",
            json!(["gpu_fault"]),
        ),
        (
            "dgx2",
            "--gres=gpu:1 -t 600",
            "gpu-work 14 90 40000 sm=70",
            json!(["time_limit_too_long"]),
        ),
    ];
    let settings = "[sampling]\ninterval = '1s'\n[findings]\nleast_time = '5s'\nwent_idle = '5s'\n\
        measured_percent = 85\nstarved_cpu_percent = 6\n\
        [findings.partitions.low]\nleast_time = '1h'";
    let _daemons = ["dgx1", "dgx2"].map(|node| {
        rig.configure(node, settings);
        rig.daemon(node)
    });
    let spared = rig.submit("bob", "-w dgx2 -p low --gres=gpu:1", "sleep 14");
    let ids = jobs
        .each_ref()
        .map(|(node, flags, script, _)| rig.submit("alice", &format!("-w {node} {flags}"), script));
    for (id, (node, _, script, expected)) in ids.iter().zip(&jobs) {
        let findings = rig.ended(node, id)["findings"].take();
        assert_eq!(&each(&findings, "code"), expected, "{script}");
        assert!(
            findings
                .as_array()
                .unwrap()
                .iter()
                .all(|finding| finding["advice"].as_str().unwrap().contains("#SBATCH --"))
        );
    }
    assert_eq!(rig.ended("dgx2", &spared)["findings"], json!([]));
    says(
        &rig.sgpu("dgx1", "alice", &format!("job {}", ids[3])).ok().out,
        &["████", "____", "Findings:", "#SBATCH --time="],
    );
    let report = rig.report("dgx2");
    assert_eq!(
        [&report["sick_gpus"][0]["job_ids"], &report["waste"][0]["job_id"]],
        [&json!([ids[9]]), &json!(spared)]
    );

    // The email at a job's end is sent through a `mail` script that prints what it is given.
    fs::write(rig.path("draft"), "#!/bin/sh\necho \"$*\"; cat\n").unwrap();
    succeed(Command::new("install").arg(rig.path("draft")).arg(rig.path("mail")));
    succeed(Command::new("install").arg(repo("slurm/sgpu-mail")).arg(rig.path("")));
    for (kind, job, has_report) in
        [("Ended", &ids[1], true), ("Began", &ids[1], false), ("Ended", &"999".to_owned(), false)]
    {
        let mut mail = rig.command("dgx1", "root", &["sgpu-mail", "-s", "Slurm Job", "alice"]);
        let text = succeed(mail.env("SLURM_JOB_ID", job).env("SLURM_JOB_MAIL_TYPE", kind));
        assert_eq!(
            (text.starts_with("-s Slurm Job -- alice\n"), text.contains("#SBATCH --gres=gpu:1")),
            (true, has_report),
            "{text}"
        );
    }
}

#[test]
fn an_import_from_sacct_and_the_daemons_records_count_nothing_twice() {
    let rig =
        Rig::up(&[("RIG_DBD", "1"), ("RIG_PROLOG", "/bin/true"), ("RIG_EPILOG", "/bin/true")]);
    succeed(&mut rig.command(
        "head",
        "alice",
        &["sbatch", "-W", "-w", "dgx2", "--gres=gpu:2", "-J", "a|b\nc", "--wrap", "sleep 2"],
    ));
    let running = rig.submit("bob", "-w dgx1 --gres=gpu:3", "sleep 600");
    wait_until("sacct", || {
        rig.slurm("sacct -a -X -Pn -o State,ElapsedRaw")
            .lines()
            .any(|line| line.starts_with("RUNNING|") && !line.ends_with("|0"))
    });
    rig.sgpu("head", "alice", "import sacct --db mine.db").ok();
    let own_runs = rig.sgpu("head", "alice", "history --db mine.db --json").json();
    assert_eq!(each(&own_runs["jobs"], "name"), json!(["wrap", "a|b\nc"]));

    // The running job is imported first, and then adopted.
    fs::create_dir(rig.run_file("dgx1", "sgpu-state")).unwrap();
    rig.sgpu("dgx1", "root", "import sacct --db /run/sgpu-state/sgpu.db").ok();
    rig.set_gpus("dgx1", "gpu 0-7 util=50 mem=1000");
    let _daemon = rig.daemon("dgx1");
    rig.runs_when("dgx1", &running, "a reading", |runs| {
        runs.len() == 1 && runs[0]["memory_peak_mib"].is_number()
    });
    rig.slurm(&format!("scancel {running}"));
    let recorded = rig.ended("dgx1", &running);

    rig.sgpu("dgx1", "alice", "import sacct").fails(1, &["only root", "--db"]);
    says(
        &rig.sgpu("dgx1", "root", "import sacct").ok().out,
        &["0 new runs", "1 already imported", "1 already recorded"],
    );
    let report = rig.sgpu("dgx1", "root", "report -S yesterday --json").json();
    near(
        &report["total"]["gpu_seconds"],
        number(&recorded["gpu_seconds"]) + number(&own_runs["jobs"][1]["gpu_seconds"]),
        0.001,
    );
    rig.sgpu("dgx1", "root", "admin check").ok();

    // What --js1 writes, an import reads.
    let summary = rig.sgpu("dgx1", "bob", &format!("job {running} --js1")).ok().out;
    fs::write(
        rig.path("dump"),
        format!(
            "JobID|Start|ElapsedRaw|NodeList|AllocTRES|AdminComment\n\
             9|1798000000|60|dgx1|gres/gpu=3|{summary}"
        ),
    )
    .unwrap();
    rig.sgpu("head", "root", "import sacct dump --db round.db").ok();
    let devices =
        rig.sgpu("head", "root", "job 9 --db round.db --json").json()["runs"][0]["devices"].take();
    assert_eq!(
        [whole(&each(&devices, "utilization_percent")), each(&devices, "memory_peak_mib")],
        [json!([50, 50, 50]), json!([1000, 1000, 1000])]
    );
}

#[test]
fn an_idle_job_is_warned_and_then_cancelled_while_the_others_keep_running() {
    let rig = Rig::up(&[]);
    rig.set_gpus(
        "dgx2",
        "gpu 0-7\nfault all call=Samples error=not_supported\n\
         fault all call=Utilization error=not_supported",
    );
    let _smtp = start_smtp_server(&rig);
    let rules = "[idle]\nwarn_after = '6s'\ncancel_after = '14s'\ninterval = '2s'\n\
        most_cancellations = 1\nexempt_users = ['bob']";
    let _services = cluster(&rig, &format!("{rules}\n{MAIL}"));
    // The task whose raw id is the array's is the idle one, and the other task must keep running.
    let array = rig.submit(
        "alice",
        "-w dgx1 --gres=gpu:1 --array=1-2 -J <b>",
        "[ $SLURM_ARRAY_TASK_ID = 2 ] && sleep 600; gpu-work 600 60",
    );
    let [idle, exempt, unmeasured, half_measured] =
        [("alice", "-w dgx1"), ("bob", "-w dgx1"), ("alice", "-w dgx2"), ("alice", "-N2")]
            .map(|(user, flags)| rig.submit(user, &format!("{flags} --gres=gpu:1"), "sleep 600"));
    let on_other_gpu = rig.submit("alice", "-w dgx1 --gres=gpu:1", "GPUS=7 gpu-work 600 95");
    rig.submit("bob", "-w dgx1 --gres=gpu:8", "true");

    let actions = wait_for("the actions", || {
        Some(rig.sgpu("head", "root", "idle --acts --json").json()["acts"].take())
            .filter(|actions| actions[3]["outcome"] == "cancelled; mailed alice@lab.test")
    });
    let task = format!("{array}_2");
    assert_eq!(
        each(&actions, "act"),
        json!(["warning", "warning", "cancellation", "cancellation"])
    );
    assert!(seconds(&actions[3]["time"]) - seconds(&actions[2]["time"]) >= 2.0, "one a round");
    says(actions[2]["evidence"].as_str().unwrap(), &["dgx1 GPU", "at 0% for", "cancel after 14 s"]);
    let subjects = [
        format!("{task} (<b>) is not using"),
        format!("{task} (<b>) was cancelled"),
        format!("{idle} (wrap) is not using"),
        format!("{idle} (wrap) was cancelled"),
    ];
    assert!(
        emails(&rig).len() == 4
            && emails(&rig)
                .iter()
                .zip(&subjects)
                .all(|(mail, subject)| mail.starts_with(&format!("alice@lab.test Job {subject}"))),
        "{:?}",
        emails(&rig)
    );
    let mut still_running: Vec<String> =
        rig.slurm("squeue -h -t R -o %i").lines().map(str::to_owned).collect();
    still_running.sort();
    assert_eq!(
        still_running,
        [format!("{array}_1"), exempt.clone(), unmeasured, half_measured, on_other_gpu]
    );

    rig.ended("head", &idle);
    rig.ended("head", &task);
    let now = rig.sgpu("head", "root", "idle --json -u bob").json()["jobs"].take();
    assert_eq!(
        json!([each(&now, "job_id"), each(&now, "exempt"), each(&now, "jobs_waiting")]),
        json!([[exempt], [true], [1]])
    );
    let replayed = rig
        .sgpu("head", "root", "idle --replay --warn-after 3s --cancel-after 6s --json")
        .json()["acts"]
        .take();
    let mut cancelled: Vec<&Value> = replayed
        .as_array()
        .unwrap()
        .iter()
        .filter(|action| action["act"] == "cancellation")
        .map(|action| &action["job_id"])
        .collect();
    cancelled.sort_by_key(|id| id.to_string());
    assert_eq!(cancelled, [&json!(task), &json!(idle)]);
}

#[test]
fn time_that_a_job_was_suspended_is_not_idle() {
    let rig = Rig::up(&[]);
    rig.configure("dgx1", "[slurm]\ninterval = '1s'");
    let _daemon = rig.daemon("dgx1");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 600");
    let zero_for =
        || rig.sgpu("dgx1", "alice", "--json").json()["jobs"][0]["zero_for_seconds"].as_f64();
    wait_until("some idle time", || zero_for() > Some(3.0));
    rig.slurm(&format!("scontrol suspend {job}"));
    wait_until("the suspension", || zero_for() == Some(0.0));
    let resumed = now();
    rig.slurm(&format!("scontrol resume {job}"));
    let idle = wait_for("idle time again", || zero_for().filter(|time| *time > 0.0));
    assert!(idle <= now() - resumed, "{idle}");
}

#[test]
fn missed_reports_are_caught_up_once_by_two_collectors_and_failed_mail_is_retried() {
    let (rig, server) = (Rig::up(&[]), Postgres::up(&[]));
    let start = |port: u16| {
        let report = format!(
            "[report]\nschedule = '0 0 * * *'\nfolder = {:?}\n\
             mail_to = 'admin@lab.test'\naccounts.vision = ['pi@lab.test']",
            rig.path("reports")
        );
        rig.configure(
            "head",
            &format!(
                "timezone = 'UTC'\n[collector]\nlisten = 'head:{port}'\n\
                 database = {:?}\n{report}\n{MAIL}",
                server.url()
            ),
        );
        let collector = Service::start(
            &mut rig.command("head", "root", &["sgpu", "collector"]),
            rig.path(&format!("{port}-{}.log", now())),
        );
        wait_until("the collector", || collector.log().contains("answering at"));
        collector
    };
    let sql = |statement: &str| {
        succeed(Command::new("psql").args([&server.url(), "-Atc", statement])).trim().to_owned()
    };
    let first = start(9410);
    let two_days_ago = now() as i64 / 86_400 * 86_400 - 2 * 86_400;
    fs::write(
        rig.path("dump"),
        format!(
            "JobID|User|Account|Start|ElapsedRaw|AllocTRES\n\
             1|alice|vision|{two_days_ago}|3600|gres/gpu=2\n\
             2|bob|speech|{two_days_ago}|60|gres/gpu=1\n"
        ),
    )
    .unwrap();
    rig.sgpu("head", "root", "import sacct dump").ok();
    wait_until("its first look at the schedule", || {
        sql("SELECT COUNT(*) FROM setting WHERE name = 'reported_until_ms'") == "1"
    });
    first.stop(Signal::SIGKILL);
    sql(&format!(
        "UPDATE setting SET value = '{two_days_ago}000' WHERE name = 'reported_until_ms'"
    ));

    let collectors = [start(9410), start(9411)];
    wait_until("the failures", || sql("SELECT COUNT(failure) FROM outbox") == "4");
    let _smtp = start_smtp_server(&rig);
    wait_until("the mail", || sql("SELECT COUNT(sent_ms) FROM outbox") == "4");
    drop(collectors);
    let _again = start(9410);
    rig.sgpu("head", "root", "admin check").ok();
    let recipients: Vec<String> =
        emails(&rig).iter().map(|mail| mail.split(" from ").next().unwrap().to_owned()).collect();
    assert_eq!(
        recipients,
        [
            "admin@lab.test GPU time",
            "admin@lab.test GPU time",
            "pi@lab.test GPU time of vision",
            "pi@lab.test GPU time of vision"
        ]
    );

    let day = chrono::DateTime::from_timestamp(two_days_ago, 0).unwrap().date_naive();
    let saved = |name: String| fs::read_to_string(rig.path("reports").join(name)).unwrap();
    says(&saved(format!("gpu-{day}.html")), &["alice", "bob"]);
    let account_csv = saved(format!("gpu-{day}-vision.csv"));
    assert!(account_csv.contains("alice,7200,") && !account_csv.contains("bob"), "{account_csv}");
    assert_eq!(fs::read_dir(rig.path("reports")).unwrap().count(), 12);
}
