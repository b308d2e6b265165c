mod amd;

use serde_json::{Value, json};

use super::hints::{BindMount, HostLookups};
use super::inspect::Inspect;
use super::*;
use crate::model::amd_access::AmdDeviceAliases;
use crate::model::*;

const START: UnixMs = UnixMs(1_000_000);

/// The minor numbers are in the reverse order of the indexes, and the last card has MIG instances.
fn cards() -> Vec<GpuStatus> {
    let card = |index: u32| GpuStatus {
        index: GpuIndex(index),
        minor: Some(Minor(3 - index)),
        uuid: Some(GpuUuid(format!("GPU-{index}"))),
        processes: Some(vec![]),
        ..GpuStatus::default()
    };
    let instance = |gpu: u32| GpuStatus {
        instance: Some(MigInstance { gpu, compute: 0 }),
        uuid: Some(GpuUuid(format!("MIG-{gpu}"))),
        ..card(3)
    };
    vec![
        card(0),
        card(1),
        card(2),
        GpuStatus { instances: vec![instance(5), instance(9)], ..card(3) },
    ]
}

fn found(host: Value, config: Value) -> FoundContainer {
    found_with(host, config, &AmdDeviceAliases::new())
}

fn found_with(host: Value, config: Value, aliases: &AmdDeviceAliases) -> FoundContainer {
    let state =
        json!({"Pid": 50, "StartedAt": "1970-01-01T00:16:40Z", "Status": "some later state"});
    let inspect: Inspect = serde_json::from_value(
        json!({"Id": "ab", "State": state, "HostConfig": host, "Config": config, "Mounts": null}),
    )
    .unwrap();
    inspect.read(ContainerEngine::Docker, aliases).unwrap().0
}

fn list(found: FoundContainer, cards: &[GpuStatus], jobs: &[LocalJob]) -> Container {
    let mut registry = ContainerRegistry::default();
    registry.update(
        ContainerScan { found: vec![found], ..ContainerScan::default() },
        START + Millis::HOUR,
        cards,
        jobs,
    );
    registry.measure(cards).remove(0)
}

fn labels(names: Option<Vec<GpuName>>) -> Option<String> {
    names.map(|names| names.into_iter().map(|name| name.label).collect::<Vec<_>>().join(" "))
}

#[test]
fn every_way_to_be_given_a_gpu() {
    let request = |request: Value| json!({"DeviceRequests": [request]});
    let visible = |list: &str| json!({"Env": [format!("NVIDIA_VISIBLE_DEVICES={list}")]});
    let nothing = json!({});
    let runtime = json!({"Runtime": "nvidia"});
    let podman = json!({
        "Cmd": ["train", "--gpus", "3"],
        "CreateCommand": [
            "podman", "run", "--device", "nvidia.com/gpu=1", "--device=/dev/nvidia3:/dev/x",
            "image", "train", "--gpus", "3",
        ],
    });
    for (host, config, expected) in [
        (json!({"DeviceRequests": null}), visible("all"), ""),
        (request(json!({"Count": -1})), nothing.clone(), "0 1 2 3"),
        (request(json!({"Driver": "nvidia", "Count": 2})), nothing.clone(), "0 1"),
        (request(json!({"Count": 0})), nothing.clone(), ""),
        (request(json!({"Driver": "tpu", "Count": -1})), nothing.clone(), ""),
        (
            request(json!({"DeviceIDs": ["2", "GPU-1", "MIG-9", "3:0", "GPU-x"]})),
            nothing.clone(),
            "GPU-x 1 2 3.5 3.9",
        ),
        (
            request(json!({"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=2", "other.org/nic=0"]})),
            nothing.clone(),
            "2",
        ),
        (
            request(json!({"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]})),
            nothing.clone(),
            "0 1 2 3",
        ),
        (runtime.clone(), visible("2,GPU-0"), "0 2"),
        (runtime.clone(), visible("void"), ""),
        (
            json!({"Runtime": "nvidia", "DeviceRequests": [{"DeviceIDs": ["1"]}]}),
            visible("all"),
            "1",
        ),
        (
            json!({"Devices": [
                {"PathOnHost": "/dev/nvidia1"},
                {"PathOnHost": "/dev/nvidiactl"},
                {"PathOnHost": "/dev/nvidia-uvm"},
            ]}),
            nothing.clone(),
            "2",
        ),
        (json!({"Privileged": true, "DeviceRequests": [{"Count": 1}]}), nothing.clone(), "0 1 2 3"),
        (nothing.clone(), podman, "0 1"),
    ] {
        assert_eq!(
            labels(list(found(host.clone(), config), &cards(), &[]).given).unwrap(),
            expected,
            "{host}"
        );
    }
    let unread = list(found(request(json!({"Count": -1})), nothing), &[], &[]);
    assert_eq!((unread.given, unread.used, unread.memory), (None, None, None));
}

#[test]
fn the_lowest_cpu_limit_applies_and_no_limit_is_not_zero() {
    for (host, expected) in [
        (json!({"CpusetCpus": "", "NanoCpus": 0, "CpuQuota": -1}), None),
        (json!({"CpusetCpus": "0-3,8"}), Some(5.0)),
        (json!({"CpusetCpus": "0-3", "NanoCpus": 1_500_000_000}), Some(1.5)),
        (json!({"CpuQuota": 100_000, "CpuPeriod": 50_000}), Some(2.0)),
    ] {
        assert_eq!(found(host, json!({})).cpus, expected);
    }
}

#[test]
fn a_container_belongs_to_a_job_only_with_evidence() {
    let person = |uid: u32| Person { uid: Some(Uid(uid)), name: None };
    let job = |id: u32, gpu: usize, start: i64, end: UnixMs| LocalJob {
        holder: Holder {
            id: JobId::Plain(RawJobId(id)),
            raw_id: RawJobId(id),
            uid: Some(Uid(id)),
            user: None,
            account: None,
            partition: None,
            held_for: Millis::ZERO,
            devices: 1,
            running_for: Millis::ZERO,
            is_in_doubt: false,
        },
        span: Span::new(START + Millis::seconds(start), end),
        gpus: vec![cards()[gpu].name()],
    };
    let jobs = [
        job(1, 0, -9, UnixMs::NEVER),
        job(2, 1, 9, UnixMs::NEVER),
        job(3, 1, -9, START + Millis::SECOND),
        job(4, 3, -9, UnixMs::NEVER),
    ];
    let hint = |uid: u32| (OwnerEvidence::Mount, person(uid));
    use OwnerEvidence::*;
    for (case, given, used, hints, rootless, expected) in [
        (
            "the holder beats a hint",
            "0",
            vec![],
            vec![hint(7)],
            None,
            (Some(1), Some(1), Some(Job), false, 0),
        ),
        (
            "it outlived 3, and is older than 2",
            "1",
            vec![1_usize],
            vec![],
            None,
            (Some(3), Some(3), Some(Job), true, 0),
        ),
        ("given all, and using none", "all", vec![], vec![], None, (None, None, None, false, 0)),
        (
            "using more than the job has",
            "all",
            vec![0, 2],
            vec![],
            None,
            (Some(1), Some(1), Some(Use), false, 1),
        ),
        (
            "someone else's on the job's GPU",
            "all",
            vec![0],
            vec![hint(7)],
            None,
            (None, Some(7), Some(Mount), false, 0),
        ),
        (
            "job 4 names itself, and takes the GPU of job 1",
            "0",
            vec![0],
            vec![hint(4)],
            None,
            (Some(4), Some(4), Some(Variable), false, 1),
        ),
        (
            "hints disagree",
            "2",
            vec![],
            vec![hint(7), hint(8)],
            None,
            (None, None, Some(Conflict), false, 0),
        ),
        (
            "another user's own engine",
            "0",
            vec![],
            vec![],
            Some(7),
            (None, Some(7), Some(Rootless), false, 0),
        ),
    ] {
        let mut cards = cards();
        let origin = ProcessOrigin {
            lineage: vec![(Pid(51), Uid::ROOT), (Pid(50), Uid::ROOT)],
            ..ProcessOrigin::default()
        };
        for gpu in used {
            cards[gpu].processes =
                Some(vec![LiveProcess { origin: origin.clone(), ..LiveProcess::default() }]);
        }
        let found = FoundContainer {
            named_job: case.starts_with("job 4").then_some(RawJobId(4)),
            hints,
            owner: rootless.map(|uid| (Rootless, person(uid))),
            ..found(json!({"DeviceRequests": [{"DeviceIDs": [given]}]}), json!({}))
        };
        let seen = list(found, &cards, &jobs);
        assert_eq!(
            (
                seen.raw_id.map(|id| id.0),
                seen.owner.uid.map(|uid| uid.0),
                seen.evidence,
                seen.identity.outlived_job,
                seen.not_held.len()
            ),
            expected,
            "{case}"
        );
    }
}

#[test]
fn nobody_can_claim_anothers_process_or_hide_in_anothers_container() {
    let process = |uid: u32, slice_of: Option<Uid>| ProcessOrigin {
        cgroup_id: Some("ab".into()),
        slice_of,
        mount_namespace: None,
        lineage: vec![(Pid(60), Uid(uid))],
    };
    let rootless_owner = Some((OwnerEvidence::Rootless, Person { uid: Some(Uid(7)), name: None }));
    for (owner, process, expected) in [
        (None, process(0, None), true),
        (None, process(7, Some(Uid(7))), false),
        (rootless_owner.clone(), process(100_007, Some(Uid(7))), true),
        (rootless_owner, process(8, None), false),
    ] {
        let mut registry = ContainerRegistry::default();
        registry.update(
            ContainerScan {
                found: vec![FoundContainer { owner, ..found(json!({}), json!({})) }],
                ..ContainerScan::default()
            },
            START,
            &[],
            &[],
        );
        assert_eq!(registry.container_of(&process).is_some(), expected, "{process:?}");
    }
}

#[test]
fn a_workspace_names_its_user() {
    let patterns = ["/cluster/home/NAME", "/scratch/u-NAME/work"].map(String::from);
    for (path, expected) in [
        ("/cluster/home/ann", Some("ann")),
        ("/cluster/home/ann/src", Some("ann")),
        ("/cluster/home", None),
        ("/cluster/home/../x", None),
        ("/scratch/u-bo/work/x", Some("bo")),
        ("/scratch/u-bo/workshop", None),
    ] {
        let hints = HostLookups {
            binds: vec![BindMount { source: path.into(), is_writable: true }],
            ..HostLookups::default()
        }
        .hints(&patterns);
        assert_eq!(
            hints.first().and_then(|(_, person)| person.name.as_deref()),
            expected,
            "{path}"
        );
    }
}
