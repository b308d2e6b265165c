//! The idle policy's dry run, and what happens when an admin turns it off.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{MAIL, Rig, emails, start_smtp_server};
use crate::support::*;

const RULES: &str = "[idle]\nwarn_after = '2s'\ncancel_after = '6s'\ninterval = '1s'\n\
    warning_text = 'Ask the help desk; room 4.'";

fn actions(rig: &Rig) -> Value {
    rig.sgpu("dgx1", "root", "idle --acts --json").json()["acts"].take()
}

/// The actions that dgx1's daemon gives to a client of the first release.
pub fn actions_for_released_client(rig: &Rig) -> Value {
    let request = json!({"window": {"start": 0, "end": 253_402_300_800_000_i64}}).to_string();
    let socket = rig.run_file("dgx1", "sgpu/sgpu.sock");
    let socket = socket.to_str().unwrap();
    let reply = rig.curl(&["--unix-socket", socket, "--json", &request, "http://sgpu/v1/acts"]);
    serde_json::from_str::<Value>(&reply).expect(&reply)["answer"].take()
}

pub fn email_texts(rig: &Rig) -> String {
    let files = fs::read_dir(rig.path("maildir/new")).unwrap();
    let text: String =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    text.replace('\r', "").replace("=\n", "")
}

#[test]
fn a_dry_run_does_nothing_and_its_warning_permits_no_real_cancellation() {
    let rig = Rig::up(&[]);
    let _smtp = start_smtp_server(&rig);
    rig.configure("dgx1", &format!("{RULES}\ndry_run = true\n{MAIL}"));
    let daemon = rig.daemon("dgx1");
    let job = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 600");
    wait_until("the dry run's cancellation", || actions(&rig)[1].is_object());

    // Rounds follow one another, so several more are over once a later job is warned.
    let later = rig.submit("bob", "-w dgx1 --gres=gpu:1", "sleep 600");
    wait_until("a later warning", || actions(&rig)[2].is_object());
    assert_eq!(rig.slurm(&format!("squeue -h -j {job} -o %T")).trim(), "RUNNING");
    // A job that its owner cancels must not be taken for one that the policy cancelled.
    wait_until("its dry cancellation", || actions(&rig)[3].is_object());
    rig.slurm(&format!("scancel {later}"));
    assert_eq!(rig.ended("dgx1", &later)["findings"], json!([]));
    let recorded = actions(&rig);
    assert_eq!(each(&recorded, "job_id"), json!([job, job, later, later]));
    assert_eq!(each(&recorded, "dry_run"), json!([true, true, true, true]));
    says(
        &rig.sgpu("dgx1", "root", "idle --acts --csv").ok().out,
        &["dry run: would have mailed alice@lab.test", "dry run: would have been cancelled"],
    );
    assert_eq!(actions_for_released_client(&rig), json!([]));
    assert_eq!(emails(&rig), [""; 0]);

    daemon.stop(Signal::SIGTERM);
    rig.configure("dgx1", &format!("{RULES}\n{MAIL}"));
    let _daemon = rig.daemon("dgx1");
    wait_until("the real cancellation", || {
        let actions = actions(&rig);
        let last = actions.as_array().unwrap().last().unwrap();
        last["outcome"] == "cancelled; mailed alice@lab.test"
    });
    let real = actions_for_released_client(&rig);
    assert_eq!(each(&real, "kind"), json!(["warning", "cancellation"]));
    assert!(number(&real[1]["at"]) - number(&real[0]["at"]) >= 4000.0, "{real}");
    let sent = emails(&rig);
    assert!(sent.len() == 2 && sent.iter().all(|mail| mail.starts_with("alice")), "{sent:?}");
    assert_eq!(email_texts(&rig).matches("Ask the help desk; room 4.").count(), 1);
    assert_eq!(each(&rig.ended("dgx1", &job)["findings"], "code"), json!(["cancelled_as_idle"]));
}
