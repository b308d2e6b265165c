//! Checks sgpu's numbering of the GPUs against slurmd's own, and records slurmd's.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::say;
use crate::accounting::inventory::Inventory;
use crate::accounting::mapping::GpuMap;
use crate::config::Config;
use crate::gpu::GpuReader;
use crate::model::{SlurmIndex, Uid, UnixMs};
use crate::slurm::conf::SlurmConf;
use crate::slurm::hook_config::Wanted;
use crate::slurm::slurmd_gres;
use crate::sys::state_dir::GPU_MAP_FILE;
use crate::sys::whoami::current_uid;

/// None on a host with no GPU, and where they go by UUID.
pub fn plan(path: &Path, config: &Config) -> Result<Option<Wanted>> {
    let conf = SlurmConf::of(&config.slurm)?;
    let node = crate::query::cluster::snapshot::slurm_node(config, &conf)?;
    let Some(gres) = node.map(|node| conf.gres(&node, None)).filter(|gres| !gres.gpus.is_empty())
    else {
        return Ok(None);
    };
    ensure!(current_uid() == Uid::ROOT, "that needs root");
    let Some(files) = slurmd_gres::of_slurmd(config.slurm.bin_dir.as_deref(), path)? else {
        return Ok(None);
    };

    let (round, mut inventory) =
        (GpuReader::for_command(&config.gpu).first_round(), Inventory::default());
    inventory.observe(&round.cards, round.complete, &gres, UnixMs::EPOCH);

    let map = GpuMap {
        inventory: &inventory,
        conf: &gres,
        setting: &config.slurm.gpu_map,
        mig_interleaved: false,
    };
    let places: Option<Vec<Option<SlurmIndex>>> =
        files.iter().map(|file| Some(map.index_of(map.named(file)?.id))).collect();
    let in_order = |places: Vec<Option<SlurmIndex>>| {
        places.into_iter().zip(0..).all(|(own, index)| own == Some(SlurmIndex(index)))
    };
    // With no driver, gres.conf's own files still tell.
    let listed: Option<Vec<String>> =
        gres.gpus.iter().map(|gpu| Some(format!("/dev/nvidia{}", gpu.minor?))).collect();
    let agrees = places.map(in_order).or(listed
        .filter(|_| gres.detect.is_none() && config.slurm.gpu_map.is_empty())
        .map(|listed| listed == files));
    let differs = !agrees.context("the driver does not show all of its GPUs")?;
    ensure!(
        !differs || config.slurm.gpu_map.is_empty(),
        "`gpu_map` contradicts slurmd's {files:?}: correct it, or remove it"
    );
    let verdict = if differs {
        "sgpu reads gres.conf otherwise, and will follow slurmd"
    } else {
        "sgpu agrees"
    };
    say(&format!(
        "slurmd numbers this node's GPUs, from 0, as {}; {verdict}.\n",
        files.join(" ").replace("/dev/", "")
    ))?;
    let text = serde_json::to_string(&slurmd_gres::Recorded::new(&gres, files, differs))? + "\n";
    Ok(Some(Wanted { path: config.state_dir.join(GPU_MAP_FILE), text, is_program: false }))
}
