//! `/metrics`, the job map, DCGM as a source, and `sgpu stream`, with no Slurm.

use std::fs;
use std::net::{TcpListener, UdpSocket};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::wire::get;
use crate::support::*;

pub fn scrape(daemon: &Service) -> String {
    let address = wait_for("the metrics", || {
        Some(daemon.log().split_once("serving metrics at http://")?.1.split_once('/')?.0.to_owned())
    });
    get(&address, "/metrics", "")
}

/// The values of the series that have a name and some text among their labels.
pub fn values(text: &str, name: &str, label: &str) -> Vec<f64> {
    let lines =
        text.lines().filter(|line| line.starts_with(&format!("{name}{{")) && line.contains(label));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn a_card_counts_once_and_what_is_unknown_is_absent() {
    let gpus = "gpu 0-3 power=100\ngpu 1 arch=ampere gpm=0\nmig 2 0 mem=500 graphics=40\n\
        mig 2 1 mem=700\nfault 3 error=gpu_lost";
    let node = Node::new(gpus, "");
    let settings =
        format!("[metrics]\nlisten = '127.0.0.1:0'\njob_map_dir = {:?}", node.path("map"));
    node.configure(&format!("private_data = false\n{settings}"));
    let daemon = node.start();
    succeed(node.hook_command("prolog", 7, "0").env("SLURM_JOB_ACCOUNT", "a\"\n\\b"));
    let text = wait_for("the job", || {
        Some(scrape(&daemon)).filter(|text| text.contains("hpc_job") && text.contains("SM_ACTIVE"))
    });

    assert_eq!(values(&text, "DCGM_FI_DEV_POWER_USAGE", ""), [100.0; 3]);
    assert_eq!(values(&text, "DCGM_FI_DEV_FB_USED", "gpu=\"2\""), [500.0, 700.0]);
    assert_eq!(
        values(&text, "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "GPU_I_PROFILE=\"1g.10gb\",GPU_I_ID=\"1\""),
        [0.4]
    );
    assert!(
        values(&text, "DCGM_FI_PROF_SM_ACTIVE", "gpu=\"1\"").is_empty()
            && !text.lines().any(|line| line.starts_with("DCGM") && line.contains("gpu=\"3\""))
    );
    assert_eq!(values(&text, "sgpu_gpu_lost", "gpu=\"3\""), [1.0]);
    assert_eq!(
        values(&text, "DCGM_FI_DEV_GPU_UTIL", r#"hpc_job="7",namespace="a\"\n\\b",pod="7""#),
        [0.0]
    );
    wait_until("the map", || {
        fs::read_to_string(node.path("map/0")).is_ok_and(|jobs| jobs == "7\n")
    });

    daemon.stop(Signal::SIGTERM);
    fs::remove_file(node.path("log")).unwrap();
    node.configure(&format!("private_data = true\n{settings}"));
    let daemon = node.start();
    let text = scrape(&daemon);
    assert!(!text.contains("hpc_job") && !text.contains("namespace"), "{text}");
    assert_eq!(values(&text, "sgpu_gpus_allocated", ""), [1.0]);
    wait_until("an empty map", || !node.path("map/0").exists());
    node.script("fault 0 hang=1");
    wait_until("the hung GPU to go", || !scrape(&daemon).contains("gpu=\"0\""));
}

#[test]
fn a_port_in_use_stops_no_recording_and_is_taken_when_it_is_free() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let node = Node::new(
        "gpu 0 util=30",
        &format!("[metrics]\nlisten = '{}'", taken.local_addr().unwrap()),
    );
    let daemon = node.start();
    near(&node.hold(1, "0", 1.0)["utilization_percent"], 30.0, 1.0);
    says(&daemon.log(), &["cannot serve metrics", "another `listen`"]);
    run(node.command(&["web", "--port"]).arg(taken.local_addr().unwrap().port().to_string()))
        .fails(1, &["--port"]);
    drop(taken);
    assert_eq!(values(&scrape(&daemon), "DCGM_FI_DEV_GPU_UTIL", ""), [30.0]);
}

/// The script prints what DCGM 4.6's source does. Its ids are not NVML's.
#[test]
fn dcgm_gives_activity_to_cards_and_instances_that_have_none() {
    let node = Node::new(
        "gpu 0-1 arch=ampere gpm=0\ngpu 0 uuid=GPU-aa\ngpu 1 uuid=GPU-bb\nmig 1 0 gi=5 uuid=MIG-cc\n\
         mig 1 1 gi=6 uuid=MIG-dd\nmig 1 2 gi=7 uuid=MIG-ee profile=2g.20gb ci_slices=1",
        "",
    );
    let script = r#"#!/bin/sh
echo "$*" >>"$0.calls"
[ "$1" = dmon ] || exec /bin/cat <<END
+-------------------+--------------------------------------------------------------------+
| Instance Hierarchy                                                                     |
+===================+====================================================================+
| GPU 1             | GPU GPU-bb (EntityID: 0)                                           |
| -> I 1/5          | GPU Instance (EntityID: 9)                                         |
|    -> CI 1/5/0    | Compute Instance (EntityID: 2)                                     |
| -> I 1/6          | GPU Instance (EntityID: 10)                                        |
| -> I 1/7          | GPU Instance (EntityID: 11)                                        |
END
echo '#Entity   GRACT  SMACT  TENSO  DRAMA  UUID#'
while echo 'GPU 1     0.900  0.600  N/A    0.100  GPU-aa
GPU-I 10  1.150  0.250  0.125  0.100  N/A
GPU-I 11  0.500  0.250  0.125  0.100  N/A
GPU-I 9   0.500  0.250  0.125  0.100  N/A'; do /bin/sleep 1; done
"#;
    fs::write(node.path("draft"), script).unwrap();
    succeed(Command::new("install").arg(node.path("draft")).arg(node.path("dcgmi")));
    node.configure("[dcgm]\nhost = 'localhost:5555'");
    let _daemon = node.start();
    succeed(
        node.hook_command("prolog", 1, "0,1,2,3")
            .env("CUDA_VISIBLE_DEVICES", "GPU-aa,MIG-cc,MIG-dd,MIG-ee"),
    );
    let run = node.run_when(1, "activity", |run| {
        number(&run["gpu_seconds"]) > 4.0 && run["tensor_percent"].is_number()
    });
    let devices = |key: &str| whole(&each(&run["devices"], key));
    assert_eq!(
        [devices("sm_percent"), devices("utilization_percent")],
        [json!([60, 25, 25, null]), json!([0, 50, 100, null])]
    );
    assert!(run["devices"][0]["tensor_percent"].is_null());
    let calls = fs::read_to_string(node.path("dcgmi.calls")).unwrap();
    assert_eq!(
        calls
            .lines()
            .filter(|call| call.starts_with("dmon") && call.contains("--host localhost:5555"))
            .count(),
        1,
        "{calls}"
    );

    let lacking = Node::new("gpu 0", "[dcgm]\nhost = 'localhost'");
    let _daemon = lacking.start();
    wait_until("the warning", || {
        lacking.sgpu(&["gpus"]).err.contains("no activity from DCGM: cannot run dcgmi")
    });
}

#[test]
fn the_stream_prints_or_sends_and_ends_cleanly() {
    let node =
        Node::new("gpu 0-1 util=70 power=250 uuid=GPU-x\ngpu 1 uuid=GPU-y", "private_data = false");
    let first = |text: &str| serde_json::from_str::<Value>(text.lines().next().unwrap()).unwrap();
    let alone = node.sgpu(&["stream", "-c", "2", "-i", "0.2", "--field-ids", "203,155"]).ok().out;
    assert_eq!(alone.lines().count(), 4);
    assert_eq!(
        ["gpu_uuid", "gpu_utilization", "power_usage", "gpu_temp"]
            .map(|key| first(&alone)[key].clone()),
        [json!("GPU-x"), json!(70), json!(250.0), Value::Null]
    );
    node.sgpu(&["stream", "-f", "203,9999"]).fails(2, &["9999", "155 (power_usage)"]);

    let _daemon = node.start();
    node.hook("prolog", 5, "0");
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let receiver = UdpSocket::bind("127.0.0.1:0").unwrap();
        let port = receiver.local_addr().unwrap().port().to_string();
        let stream = Service::start(
            &mut node.command(&["stream", "-i", "0.2", "--publish-port", &port]),
            node.path(&port),
        );
        receiver.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        let object = wait_for("the job", || {
            let mut bytes = [0; 2048];
            let length = receiver.recv(&mut bytes).unwrap();
            Some(first(str::from_utf8(&bytes[..length]).unwrap()))
                .filter(|object| object["job_id"] == "5")
        });
        assert_eq!([&object["account"], &object["gpu_temp"]], [&json!("vision"), &json!(35)]);
        drop(receiver);
        wait_until("the warning", || stream.log().contains("nothing receives the readings"));
        assert_eq!(stream.stop(signal), Some(0));
    }
}
