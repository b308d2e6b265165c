//! Checks sgpu's numbering of the GPUs against slurmd's own, and records slurmd's.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::print_lines;
use crate::accounting::inventory::Inventory;
use crate::accounting::mapping::GpuMap;
use crate::config::Config;
use crate::gpu::GpuReader;
use crate::model::{GresConf, SlurmIndex, Uid, UnixMs};
use crate::query::cluster::snapshot::slurm_node;
use crate::slurm::conf::SlurmConf;
use crate::slurm::hook_config::PlannedFile;
use crate::slurm::slurmd_gres;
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

    let agrees = agrees_with_slurmd(&files, &gres, config);
    let differs = !agrees.context("the driver does not show all of its GPUs")?;
    ensure!(
        !differs || config.slurm.gpu_map.is_empty(),
        "`gpu_map` contradicts slurmd's {files:?}: correct it, or remove it"
    );
    let verdict = if differs {
        "sgpu gets a different order from gres.conf, and will follow slurmd"
    } else {
        "sgpu agrees"
    };
    print_lines(&format!(
        "slurmd numbers this node's GPUs, from 0, as {}; {verdict}.\n",
        files.join(" ").replace("/dev/", "")
    ))?;
    let text =
        serde_json::to_string(&slurmd_gres::RecordedGpuMap::new(&gres, files, differs))? + "\n";
    Ok(Some(PlannedFile { path: config.state_dir.join(GPU_MAP_FILE), text, is_program: false }))
}

/// Says whether sgpu numbers the GPUs in the order of `files`. Returns None if it cannot tell.
fn agrees_with_slurmd(files: &[String], gres: &GresConf, config: &Config) -> Option<bool> {
    let round = GpuReader::for_command(&config.gpu).first_round();
    let mut inventory = Inventory::default();
    inventory.observe(&round.cards, round.cards_read(), gres, UnixMs::EPOCH);
    let map = GpuMap {
        inventory: &inventory,
        conf: gres,
        setting: &config.slurm.gpu_map,
        mig_interleaved: false,
    };
    let indices: Option<Vec<Option<SlurmIndex>>> =
        files.iter().map(|file| Some(map.index_of(map.named(file)?.id))).collect();
    if let Some(indices) = indices {
        let mut pairs = indices.into_iter().zip(0..);
        return Some(pairs.all(|(index, expected)| index == Some(SlurmIndex(expected))));
    }
    // Without the driver, the files in gres.conf give the order, unless something overrides them.
    if gres.detect.is_some() || !config.slurm.gpu_map.is_empty() {
        return None;
    }
    let in_gres_conf: Option<Vec<String>> =
        gres.gpus.iter().map(|gpu| Some(format!("/dev/nvidia{}", gpu.minor?))).collect();
    Some(in_gres_conf? == files)
}
