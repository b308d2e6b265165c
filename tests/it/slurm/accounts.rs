//! slurmdbd's coordinators and its tree of accounts.

use std::fs;

use serde_json::{Value, json};

use super::rig::Rig;
use crate::support::*;

#[test]
fn a_coordinator_sees_the_account_and_those_under_it_until_slurmdbd_says_otherwise() {
    let rig = Rig::up(&[("RIG_DBD", "1"), ("RIG_CONF", "PrivateData=jobs,usage")]);
    rig.slurm("sacctmgr -i add account faces,deleted parent=vision");
    rig.slurm("sacctmgr -i add user bob account=faces");
    rig.slurm("sacctmgr -i add coordinator account=vision names=alice");
    let budgets = ["vision", "speech"].map(|account| {
        format!(
            "[[billing.budgets]]\naccount = '{account}'\ngpu_hours = 100\n\
             from = 2026-03-01\nuntil = 2026-04-01\n"
        )
    });
    rig.configure("dgx1", &format!("[slurm]\naccounts_interval = '1s'\n{}", budgets.concat()));
    let daemon = rig.daemon("dgx1");
    let dump = "JobID|User|UID|Account|Start|End|AllocTRES
1|bob|61002|faces|2026-03-01T00:00:00|2026-03-01T01:00:00|gres/gpu=1
2|bob|61002|deleted|2026-03-02T00:00:00|2026-03-02T02:00:00|gres/gpu=1
3|bob|61002|speech|2026-03-03T00:00:00|2026-03-03T04:00:00|gres/gpu=1
";
    fs::write(rig.path("dump"), dump).unwrap();
    rig.sgpu("dgx1", "root", "import sacct dump").ok();
    let jobs = |user: &str, flags: &str| -> Value {
        let history = rig.sgpu("dgx1", user, &format!("history -S 2026-01-01 --json {flags}"));
        each(&history.json()["jobs"], "job_id")
    };
    let used = |user: &str| {
        each(&rig.sgpu("dgx1", user, "budget --json").json()["budgets"], "used_gpu_hours")
    };

    wait_until("alice's right", || jobs("alice", "-a") == json!(["2", "1"]));
    assert_eq!(jobs("bob", "-A vision --sub-accounts"), json!(["2", "1"]));
    assert_eq!(["root", "alice", "bob"].map(used), [json!([4, 3]), json!([3]), json!([])]);

    // A part of an account is not enough to see its budget.
    rig.slurm("sacctmgr -i delete account deleted");
    rig.slurm("sacctmgr -i add coordinator account=faces names=bob");
    rig.slurm("sacctmgr -i add coordinator account=speech names=alice");
    wait_until("alice's second right", || used("alice") == json!([4, 3]));
    assert_eq!(used("bob"), json!([]));

    rig.slurm("sacctmgr -i delete coordinator account=vision names=alice");
    wait_until("the end of her first right", || jobs("alice", "-a") == json!(["3"]));

    rig.control("stop", "slurmdbd");
    wait_until("a failed read", || daemon.log().contains("cannot read the accounts from slurmdbd"));
    assert_eq!(jobs("alice", "-a"), json!(["3"]));
    let store = rusqlite::Connection::open(rig.run_file("dgx1", "sgpu-state/sgpu.db")).unwrap();
    store.execute_batch("UPDATE account_read SET read_ms = read_ms - 3600000").unwrap();
    assert_eq!(jobs("alice", "-a"), json!([]));
    says(&rig.sgpu("dgx1", "alice", "budget").ok().err, &["has not confirmed", "speech"]);
}
