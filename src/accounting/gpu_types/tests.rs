use super::*;
use crate::accounting::inventory::Inventory;
use crate::accounting::inventory::tests::cards;
use crate::model::{CardsRead, DeviceFile, GresConf, SlurmGpu, UnixMs};

const A100: &str = "NVIDIA A100-SXM4-40GB";
const H100: &str = "NVIDIA H100 80GB HBM3";

/// Each card is given as its model and the profiles of its MIG instances.
fn devices(specs: &[(&str, &[&str])]) -> Vec<Device> {
    let names = ["a", "b", "c", "d"].into_iter().zip(0..).zip(specs);
    let layout: Vec<_> =
        names.map(|((name, minor), (_, parts))| (name, minor, parts.len() as u32)).collect();
    let mut readings = cards(&layout);
    for (reading, (model, profiles)) in readings.iter_mut().zip(specs) {
        reading.card.identity.model = Some((*model).to_owned());
        for (instance, profile) in reading.instances.iter_mut().flatten().zip(*profiles) {
            instance.identity.model = Some(format!("{model} MIG {profile}"));
        }
    }
    let mut inventory = Inventory::default();
    inventory.observe(&readings, CardsRead::All, &GresConf::default(), UnixMs(1));
    inventory.devices
}

/// Reads entries such as `h100` or `h100@2`, which is the card with minor number 2.
fn conf(entries: &str) -> GresConf {
    let gpu = |entry: &str| {
        let (kind, minor) = entry.split_once('@').unwrap_or((entry, "none"));
        SlurmGpu {
            kind: known(kind).map(str::to_owned),
            file: DeviceFile::parse(&format!("/dev/nvidia{minor}")),
            instance: None,
        }
    };
    GresConf { gpus: entries.split_whitespace().map(gpu).collect(), ..GresConf::default() }
}

#[test]
fn a_device_has_the_type_of_the_entry_that_stands_for_it() {
    let twins = devices(&[(H100, &[]), (H100, &[])]);
    let mixed = devices(&[(H100, &[]), (A100, &[])]);
    let split = devices(&[(A100, &["3g.20gb", "1g.5gb"]), (A100, &[])]);
    for (case, devices, entries, expected) in [
        ("one type", &twins, "H100 H100", "h100,h100"),
        ("a name of the admin's own", &twins, "hopper hopper", "hopper,hopper"),
        ("two types of one model", &twins, "debug@1 h100@0", "h100,debug"),
        ("MIG beside a long name", &split, "nvidia_a100 1g.5gb 3g.20gb", {
            "?,3g.20gb,1g.5gb,nvidia_a100"
        }),
        ("no type", &twins, "@0 @1", ","),
        ("no config", &twins, "", "?,?"),
        ("detected in another order", &mixed, "a100 h100", "h100,a100"),
        ("names that tell nothing", &mixed, "fast slow", "?,?"),
        ("MIG", &split, "a100 1g.5gb nvidia_a100-sxm4-40gb_3g.20gb", {
            "?,nvidia_a100-sxm4-40gb_3g.20gb,1g.5gb,a100"
        }),
    ] {
        let mut devices = devices.clone();
        assign(&mut devices, &conf(entries));
        let types: Vec<&str> =
            devices.iter().map(|device| device.gpu_type.as_deref().unwrap_or("?")).collect();
        assert_eq!(types.join(","), expected, "{case}");
    }
}

fn node(id: i64, mut devices: Vec<Device>, entries: &str) -> NodeDevices {
    assign(&mut devices, &conf(entries));
    let (cluster, node) = ("lab".to_owned(), format!("n{id}"));
    NodeDevices { epoch: EpochId(id), cluster, node, known: Span::ALWAYS, devices }
}

#[test]
fn a_device_without_a_type_gets_one_only_if_the_evidence_allows_no_other() {
    let h100 = || devices(&[(H100, &[])]);
    for (case, others, in_imports, expected) in [
        ("no evidence", vec![], vec![], None),
        ("the same model elsewhere", vec!["h100", "h100"], vec![], Some("h100")),
        ("two types of that model", vec!["h100", "debug"], vec![], None),
        ("that model is also untyped", vec!["h100", "@0"], vec![], None),
        ("runs imported from the node", vec!["h100"], vec!["debug"], Some("debug")),
        ("imported runs of two types", vec![], vec!["h100", "1g.10gb"], None),
    ] {
        let mut nodes = vec![node(1, h100(), "")];
        nodes.extend(others.into_iter().zip(2..).map(|(entry, id)| node(id, h100(), entry)));
        let in_imports = in_imports.into_iter().map(str::to_owned).collect();
        let types = GpuTypes::new(&nodes, &[(("lab".into(), "n1".into()), in_imports)].into());
        assert_eq!(types.of_device(EpochId(1), DeviceId(0)), expected, "{case}");
    }
}

#[test]
fn imported_gpus_without_a_type_have_their_nodes_if_it_has_only_one() {
    let nodes = [
        node(1, devices(&[(H100, &[])]), "h100"),
        node(2, devices(&[(H100, &[]), (A100, &[])]), "h100 a100"),
    ];
    let types = GpuTypes::new(&nodes, &ImportedTypes::new());
    for (cluster, node, named, expected) in [
        ("lab", "n1", "", Some("h100")),
        ("lab", "n1", "v100", Some("v100")),
        ("lab", "n2", "", None),
        ("other", "n1", "", None),
    ] {
        let gpus = ImportedGpus { node: node.into(), model: named.into(), ..Default::default() };
        assert_eq!(types.of_imported(cluster, &gpus), expected, "{cluster} {node} {named}");
    }
}
