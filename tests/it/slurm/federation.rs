//! Two clusters in one federation, each of which has a node called dgx1.

use std::fs;

use super::rig::Rig;
use crate::support::*;

/// Starts a second controller on the head node. Its only node is called dgx1, runs on the rig's
/// other machine, and has no hooks.
fn start_sibling(rig: &Rig) -> [Service; 2] {
    let folder = rig.path("sibling");
    for name in ["state", "spool"] {
        fs::create_dir_all(folder.join(name)).unwrap();
    }
    let own = fs::read_to_string(rig.path("rig/slurm.conf")).unwrap();
    let differs = [
        "ClusterName",
        "StateSave",
        "Slurmd",
        "SlurmctldPid",
        "SlurmctldLog",
        "NodeName=dgx",
        "Prolog",
        "Epilog",
    ];
    let shared: Vec<&str> =
        own.lines().filter(|line| !differs.iter().any(|key| line.starts_with(key))).collect();
    let conf = format!(
        "{shared}\nClusterName=sibling\nSlurmctldPort=7010\nStateSaveLocation={folder}/state\n\
         SlurmctldPidFile={folder}/slurmctld.pid\nSlurmdPidFile={folder}/slurmd.pid\n\
         SlurmdSpoolDir={folder}/spool\nSlurmdParameters=config_overrides\n\
         NodeName=dgx1 NodeHostname=dgx2 Port=7011 Gres=gpu:h100:8\n",
        shared = shared.join("\n"),
        folder = folder.display(),
    );
    fs::write(folder.join("slurm.conf"), conf).unwrap();
    fs::write(folder.join("gres.conf"), "Name=gpu Type=h100 File=/dev/nvidia[0-7]\n").unwrap();
    fs::copy(rig.path("rig/cgroup.conf"), folder.join("cgroup.conf")).unwrap();

    rig.slurm("sacctmgr -i add cluster sibling");
    let start = |host: &str, words: &[&str]| {
        let mut command = rig.command(host, "root", words);
        command.env("SLURM_CONF", folder.join("slurm.conf"));
        Service::start(&mut command, folder.join(format!("{}.log", words[0])))
    };
    let controller = start("head", &["slurmctld", "-D", "-i"]);
    wait_until("the sibling's controller", || controller.log().contains("Running as primary"));
    [controller, start("dgx2", &["slurmd", "-D", "-N", "dgx1"])]
}

#[test]
fn in_a_federation_a_siblings_job_is_not_booked_here() {
    let rig = Rig::up(&[("RIG_DBD", "1"), ("RIG_CONF", "FederationParameters=fed_display")]);
    let _sibling = start_sibling(&rig);
    rig.slurm("sacctmgr -i add federation labs clusters=rig,sibling");
    wait_until("the federation", || rig.slurm("scontrol show federation").contains("Synced:Yes"));
    rig.configure("dgx1", "[slurm]\ninterval = '1s'");
    let _daemon = rig.daemon("dgx1");

    // The sibling starts both. The first was submitted here, so this controller keeps a row for it.
    rig.slurm("scontrol update node=dgx1 state=drain reason=test");
    rig.submit("bob", "-w dgx1 --gres=gpu:4", "sleep 600");
    rig.submit("bob", "-M sibling --gres=gpu:4", "sleep 600");
    wait_until("the sibling's jobs", || {
        rig.slurm("squeue -M sibling -h -o %T").matches("RUNNING").count() == 2
    });
    rig.slurm("scontrol update node=dgx1 state=resume");

    let ours = rig.submit("alice", "-w dgx1 --gres=gpu:1", "sleep 600");
    rig.running("dgx1", &ours, 3.0);
    let recorded = rig.sgpu("dgx1", "root", "history -a -Pn -o jobid").ok().out;
    assert_eq!(recorded, format!("{ours}\n"));
    let queue = rig.sgpu("dgx1", "root", "--json").json();
    assert_eq!(each(&queue["jobs"], "job_id"), serde_json::json!([ours]));
}
