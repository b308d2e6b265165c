//! A bill against Slurm's own accounting.

use std::collections::BTreeMap;

use super::rig::Rig;
use crate::support::*;

/// The GPU-seconds of each account, as `sreport` has them.
fn sreport(rig: &Rig) -> BTreeMap<String, f64> {
    // sreport reads sums of whole hours. slurmdbd makes them on request, for this hour too.
    rig.slurm("sacctmgr -i rollup now-2hours now+3hours");
    let report = rig.slurm(
        "sreport -nP -t seconds -T gres/gpu cluster AccountUtilizationByUser start=now-2hours \
         end=now+2hours format=Account,Login,Used",
    );
    let mut seconds = BTreeMap::new();
    for row in report.lines() {
        // The other rows are the accounts' own totals.
        if let [account, "alice" | "bob", used] = row.split('|').collect::<Vec<_>>()[..] {
            seconds.insert(account.trim().to_owned(), used.parse().unwrap());
        }
    }
    seconds
}

#[test]
fn billed_gpu_hours_agree_with_sreport() {
    let rig = Rig::up(&[("RIG_DBD", "1")]);
    // At this rate a GPU-second costs 1.
    rig.configure("dgx1", "billing.rates = [{ type = 'h100', per_gpu_hour = 3600 }]");
    let _daemon = rig.daemon("dgx1");
    let single = rig.submit("alice", "-w dgx1 --gpus=3", "sleep 8");
    let array = rig.submit("bob", "-w dgx1 --gres=gpu:h100:2 --array=1-2", "sleep 8");
    rig.ended("dgx1", &single);
    rig.ended_runs("dgx1", &array, 2);
    wait_until("slurmdbd", || rig.slurm("sacct -aXnP -o State").matches("COMPLETED").count() == 3);

    let theirs = sreport(&rig);
    let bill = rig.sgpu("dgx1", "root", "bill --since yesterday --items --json").json();
    assert_eq!(each(&bill["accounts"], "account"), serde_json::json!(["speech", "vision"]));
    for (account, gpus) in bill["accounts"].as_array().unwrap().iter().zip([4.0, 3.0]) {
        let seconds = theirs[account["account"].as_str().unwrap()];
        assert!(seconds >= 7.0 * gpus, "{theirs:?}");
        // docs/numbers.md allows 2 s for each GPU.
        near(&account["gpu_hours"], seconds / 3600.0, 2.0 * gpus / 3600.0);
        near(&account["cost"], number(&account["gpu_hours"]) * 3600.0, 0.02);
    }
    let traced = bill["items"].as_array().unwrap().iter().map(|item| number(&item["gpu_hours"]));
    near(&bill["total"]["gpu_hours"], traced.sum(), 1e-5);
}
