//! Checks sgpu's numbering of the GPUs against slurmd's own, and records slurmd's.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::print_lines;
use crate::accounting::inventory::Inventory;
use crate::accounting::mapping::GpuMap;
use crate::config::Config;
use crate::gpu::GpuReader;
use crate::model::{
    DetectionOrder, Device, DeviceFile, GresConf, MappedBy, RsmiOrder, SlurmIndex, Uid, UnixMs,
    Vendor,
};
use crate::query::cluster::snapshot::slurm_node;
use crate::slurm::conf::SlurmConf;
use crate::slurm::hook_config::PlannedFile;
use crate::slurm::slurmd_gres::{self, MapCorrection, RecordedGpuMap};
use crate::sys::state_dir::GPU_MAP_FILE;
use crate::sys::whoami::current_uid;

/// Returns the record to write. There is none on a host without GPUs, or on one with MIG instances,
/// which are identified by UUID.
pub fn plan(path: &Path, config: &Config) -> Result<Option<PlannedFile>> {
    let conf = SlurmConf::of(&config.slurm)?;
    let node = slurm_node(config, &conf)?;
    let Some(gres) = node.map(|node| conf.gres(&node, None)).filter(|gres| !gres.gpus.is_empty())
    else {
        return Ok(None);
    };
    ensure!(current_uid() == Uid::ROOT, "only root can run `slurmd -G`: use sudo");
    let Some(files) = slurmd_gres::device_files(config.slurm.bin_dir.as_deref(), path)? else {
        return Ok(None);
    };

    let correction = find_correction(&files, &gres, config)?;
    let verdict = match correction {
        MapCorrection::NoneNeeded => "sgpu agrees",
        MapCorrection::FollowFiles => {
            "sgpu gets a different order from gres.conf, and will follow slurmd"
        }
        MapCorrection::FollowOrder(RsmiOrder::PciAddress) => {
            "that is by PCI address, and sgpu will do the same"
        }
        MapCorrection::FollowOrder(RsmiOrder::CardNumber) => {
            "that is by card number, and sgpu will do the same"
        }
    };
    print_lines(&format!(
        "slurmd numbers this node's GPUs, from 0, as {}; {verdict}.\n",
        files.join(" ").replace("/dev/", "")
    ))?;
    let text = serde_json::to_string(&RecordedGpuMap::new(&gres, files, correction))? + "\n";
    Ok(Some(PlannedFile { path: config.state_dir.join(GPU_MAP_FILE), text, is_program: false }))
}

/// Works out what makes sgpu number the GPUs in the order of `files`.
fn find_correction(files: &[String], gres: &GresConf, config: &Config) -> Result<MapCorrection> {
    let round = GpuReader::for_command(config).first_round();
    let mut inventory = Inventory::default();
    inventory.observe(&round.cards, round.cards_read(gres), gres, UnixMs::EPOCH);
    let setting = &config.slurm.gpu_map;
    let compare_with = |conf: &GresConf| {
        compare(&GpuMap { inventory: &inventory, conf, setting, mig_interleaved: false }, files)
    };
    let comparison = compare_with(gres).context("the driver does not show all of its GPUs")?;
    ensure!(
        comparison != Comparison::Differs || setting.is_empty(),
        "`gpu_map` contradicts slurmd's {files:?}: correct it, or remove it"
    );
    let is_amd = |file: &String| DeviceFile::parse(file).is_some_and(|f| f.vendor == Vendor::Amd);
    let is_detected_amd = gres.detect.is_some() && files.iter().all(is_amd);
    match comparison {
        Comparison::Agrees => return Ok(MapCorrection::NoneNeeded),
        Comparison::AgreesByGuess if !is_detected_amd => return Ok(MapCorrection::NoneNeeded),
        Comparison::Differs if !is_detected_amd => return Ok(MapCorrection::FollowFiles),
        Comparison::AgreesByGuess | Comparison::Differs => {}
    }
    // The numbers of render nodes can change at a boot, so the rule is recorded, and not the list.
    for order in [RsmiOrder::PciAddress, RsmiOrder::CardNumber] {
        let conf = GresConf { detect: Some(DetectionOrder::Rsmi(Some(order))), ..gres.clone() };
        if compare_with(&conf) == Some(Comparison::Agrees) {
            return Ok(MapCorrection::FollowOrder(order));
        }
    }
    bail!(
        "slurmd's {files:?} is in the order neither of PCI addresses nor of card numbers: list the \
         GPUs' UUIDs from `sgpu gpus --json` in that order as `gpu_map` under [slurm]"
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Comparison {
    Agrees,
    /// The numbers agree, but the daemon would mark some of them as assumed.
    AgreesByGuess,
    Differs,
}

/// Compares a map with slurmd's list. Returns None if the driver's GPUs are needed and unknown.
fn compare(map: &GpuMap, files: &[String]) -> Option<Comparison> {
    let devices: Option<Vec<&Device>> = files.iter().map(|file| map.named(file)).collect();
    let Some(devices) = devices else {
        // Without the driver, the files in gres.conf give the order, unless something overrides them.
        if map.conf.detect.is_some() || !map.setting.is_empty() {
            return None;
        }
        let in_gres_conf: Option<Vec<String>> =
            map.conf.gpus.iter().map(|gpu| Some(gpu.file?.to_string())).collect();
        return Some(if in_gres_conf? == files { Comparison::Agrees } else { Comparison::Differs });
    };
    let mut comparison = Comparison::Agrees;
    for (expected, index) in devices.into_iter().zip(0..) {
        match map.at(SlurmIndex(index)) {
            Some((device, MappedBy::Assumed)) if device == expected => {
                comparison = Comparison::AgreesByGuess;
            }
            Some((device, _)) if device == expected => {}
            _ => return Some(Comparison::Differs),
        }
    }
    Some(comparison)
}
