use super::*;
use crate::accounting::inventory::tests::{amd_cards, cards};
use crate::model::{CardReading, CardsRead, Minor, UnixMs};

fn nvidia(minor: u32) -> DeviceFile {
    DeviceFile { vendor: Vendor::Nvidia, minor: Minor(minor) }
}

fn files(minors: &[u32]) -> Vec<SlurmGpu> {
    minors
        .iter()
        .map(|minor| SlurmGpu { file: Some(nvidia(*minor)), ..SlurmGpu::default() })
        .collect()
}

fn grant(index: u32, visible_as: Option<&str>) -> Grant {
    Grant { index: Some(SlurmIndex(index)), visible_as: visible_as.map(str::to_owned) }
}

fn inventory(seen: &[(&str, u32, u32)]) -> Inventory {
    let mut inventory = Inventory::default();
    inventory.observe(&cards(seen), CardsRead::All, &GresConf::default(), UnixMs(1));
    inventory
}

fn uuid(map: &GpuMap, grant: Grant) -> String {
    map.device(&grant)
        .map_or("-".into(), |(device, _)| device.uuid.clone().unwrap().0[4..].to_owned())
}

#[test]
fn an_index_is_a_position_in_slurmds_list() {
    let inventory = inventory(&[("a", 2, 0), ("b", 3, 0), ("c", 0, 0), ("d", 1, 0)]);
    let fileless = |count| vec![SlurmGpu::default(); count];
    for (case, gpus, detect, setting, expected) in [
        ("files in minor order", files(&[0, 1, 2, 3]), None, vec![], "cdab"),
        ("files in line order", files(&[3, 0, 1]), None, vec![], "bcd-"),
        ("detected by NVML", fileless(4), Some(DetectionOrder::ByIndex), vec![], "abcd"),
        ("detected without NVML", fileless(4), Some(DetectionOrder::ByMinor), vec![], "cdab"),
        ("detected, some files", files(&[0, 3]), Some(DetectionOrder::ByIndex), vec![], "bc--"),
        ("detected, fewer configured", fileless(3), Some(DetectionOrder::ByIndex), vec![], "acd-"),
        ("no config", vec![], None, vec![], "abcd"),
        (
            "a setting",
            files(&[0, 1]),
            None,
            vec!["GPU-d".to_owned(), "/dev/nvidia2".to_owned()],
            "da--",
        ),
    ] {
        let conf = GresConf { gpus, detect, ..GresConf::default() };
        let map = GpuMap {
            inventory: &inventory,
            conf: &conf,
            setting: &setting,
            mig_interleaved: false,
        };
        let found: String = (0..4).map(|index| uuid(&map, grant(index, None))).collect();
        assert_eq!(found, expected, "{case}");
        assert_eq!(uuid(&map, grant(0, Some("GPU-d"))), "d", "{case}");
    }
}

#[test]
fn a_mig_instance_is_mapped_only_by_its_name() {
    let inventory = inventory(&[("a", 0, 2), ("b", 1, 0), ("c", 2, 0)]);
    let conf = GresConf { detect: Some(DetectionOrder::ByIndex), ..GresConf::default() };
    for (mig_interleaved, index, visible_as, expected) in [
        (false, 2, Some("MIG-a0"), "a0"),
        (false, 3, Some("MIG-GPU-a/2/0"), "a1"),
        (false, 0, Some("0"), "b"),
        (true, 2, Some("2"), "b"),
        (true, 3, Some("3"), "c"),
        (true, 2, None, "-"),
    ] {
        let map = GpuMap { inventory: &inventory, conf: &conf, setting: &[], mig_interleaved };
        assert_eq!(uuid(&map, grant(index, visible_as)), expected, "{index} {visible_as:?}");
    }
}

#[test]
fn a_share_follows_from_what_was_asked_for() {
    let inventory = inventory(&[("a", 0, 0), ("b", 1, 0)]);
    let conf = GresConf {
        gpus: files(&[0, 1]),
        detect: None,
        shards: GresPool::ByFile([(nvidia(1), 4)].into()),
        mps: GresPool::Spread(401),
    };
    let map = GpuMap { inventory: &inventory, conf: &conf, setting: &[], mig_interleaved: false };
    for (index, portion, expected) in [
        (0, None, Some(1_000_000)),
        (1, None, None),
        (1, Some(Portion::Whole), Some(1_000_000)),
        (1, Some(Portion::Shards(3)), Some(750_000)),
        (0, Some(Portion::MpsPercent(30)), Some(300_000)),
        (0, Some(Portion::MpsUnits(50)), Some(250_000)),
        (1, Some(Portion::MpsUnits(201)), Some(1_000_000)),
    ] {
        let grant = grant(index, None);
        let device = map.device(&grant).map(|(device, _)| device);
        assert_eq!(
            map.share(&grant, device, portion, 1),
            expected.map(Share),
            "{index} {portion:?}"
        );
    }
}

/// Lists the device at each of Slurm's numbers. A `?` follows one that is only assumed.
fn numbering(readings: &[CardReading], files: &[&str], detect: Option<DetectionOrder>) -> String {
    let gpu = |file: &&str| SlurmGpu { file: DeviceFile::parse(file), ..SlurmGpu::default() };
    let conf = GresConf { gpus: files.iter().map(gpu).collect(), detect, ..GresConf::default() };
    let mut inventory = Inventory::default();
    inventory.observe(readings, CardsRead::All, &conf, UnixMs(1));
    let map = GpuMap { inventory: &inventory, conf: &conf, setting: &[], mig_interleaved: false };
    let names: Vec<String> = (0..)
        .map_while(|index| map.at(SlurmIndex(index)))
        .map(|(device, mapped_by)| {
            let doubt = if mapped_by == MappedBy::Assumed { "?" } else { "" };
            format!("{}{doubt}", &device.uuid.as_ref().unwrap().0[4..])
        })
        .collect();
    names.join(" ")
}

#[test]
fn an_amd_card_is_certain_only_where_the_order_of_slurmds_list_is_known() {
    use DetectionOrder::{AnyVendor, Rsmi};

    // The first two cards have their numbers the other way round, and the minors have gaps.
    let readings = amd_cards(&[("a", 130, 2, 0), ("b", 128, 1, 0), ("c", 144, 3, 0)]);
    let files = ["/dev/dri/renderD144", "/dev/dri/renderD128", "/dev/dri/renderD130"];
    assert_eq!(numbering(&readings, &files, None), "c b a");
    assert_eq!(numbering(&readings, &[], None), "a? b? c?");
    assert_eq!(numbering(&readings, &[], Some(Rsmi(None))), "a? b? c");
    assert_eq!(numbering(&readings, &[], Some(AnyVendor)), "a? b? c");
    assert_eq!(numbering(&readings, &files[..2], Some(Rsmi(None))), "b c");
    assert_eq!(numbering(&readings, &[], Some(Rsmi(Some(RsmiOrder::PciAddress)))), "a b c");
    assert_eq!(numbering(&readings, &[], Some(Rsmi(Some(RsmiOrder::CardNumber)))), "b a c");
}

#[test]
fn the_file_of_a_partitioned_card_means_its_first_partition() {
    let readings = amd_cards(&[("a", 128, 1, 2), ("b", 136, 2, 0)]);
    let files = ["/dev/dri/renderD128", "/dev/dri/renderD129", "/dev/dri/renderD136"];
    assert_eq!(numbering(&readings, &files, None), "a0 a1 b");
    assert_eq!(numbering(&readings, &[], Some(DetectionOrder::Rsmi(None))), "a0? a1? b?");
}

#[test]
fn a_learnt_order_is_only_assumed_once_the_partitions_have_changed() {
    let mut inventory = Inventory::default();
    let readings = amd_cards(&[("a", 128, 1, 2), ("b", 136, 2, 0)]);
    inventory.observe(&readings, CardsRead::All, &GresConf::default(), UnixMs(1));
    for (listed, expected) in
        [(3, MappedBy::GresConf), (2, MappedBy::Assumed), (4, MappedBy::Assumed)]
    {
        let conf = GresConf {
            gpus: vec![SlurmGpu::default(); listed],
            detect: Some(DetectionOrder::Rsmi(Some(RsmiOrder::PciAddress))),
            ..GresConf::default()
        };
        let map =
            GpuMap { inventory: &inventory, conf: &conf, setting: &[], mig_interleaved: false };
        assert_eq!(map.at(SlurmIndex(1)).unwrap().1, expected, "{listed}");
    }
}

#[test]
fn a_node_with_both_makes_is_numbered_by_what_slurm_uses() {
    let mut readings = [cards(&[("n", 0, 0)]), amd_cards(&[("a", 128, 0, 0)])].concat();
    readings[1].index = GpuIndex(1);
    assert_eq!(numbering(&readings, &["/dev/dri/renderD128", "/dev/nvidia0"], None), "a n");
    assert_eq!(numbering(&readings, &[], Some(DetectionOrder::ByIndex)), "n");
    assert_eq!(numbering(&readings, &[], Some(DetectionOrder::Rsmi(None))), "a");
    assert_eq!(numbering(&readings, &[], Some(DetectionOrder::AnyVendor)), "n?");
}
