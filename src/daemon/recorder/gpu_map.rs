//! Keeps the map from Slurm's GPU numbers to this node's devices, and applies it to the holds.

use super::Recorder;
use crate::accounting::mapping::GpuMap;
use crate::model::GresConf;
use crate::slurm::slurmd_gres::RecordedGpuMap;

/// How Slurm numbers the MIG instances of a node. [`GpuMap`] applies the difference.
#[derive(Clone, Copy, PartialEq)]
pub enum MigNumbering {
    /// Slurm numbered them this way before release 23.02.
    Interleaved,
    Current,
}

impl MigNumbering {
    /// `release` is the year and month of Slurm's release, if they are known.
    pub fn of_release(release: Option<(u32, u32)>) -> Self {
        if release.is_some_and(|release| release < (23, 2)) {
            Self::Interleaved
        } else {
            Self::Current
        }
    }
}

impl Recorder {
    pub(super) fn map(&self, numbering: MigNumbering) -> GpuMap<'_> {
        GpuMap {
            inventory: &self.inventory,
            conf: &self.gres,
            setting: &self.gpu_map,
            mig_interleaved: numbering == MigNumbering::Interleaved,
        }
    }

    /// Returns the entries of the `gpu_map` setting that name no device of this node.
    pub fn unknown_gpu_map_entries(&self) -> Vec<&str> {
        if self.gpus.is_empty() {
            return Vec::new();
        }
        let map = self.map(MigNumbering::Current);
        let entries = self.config.slurm.gpu_map.iter().map(String::as_str);
        entries.filter(|name| map.named(name).is_none()).collect()
    }

    pub fn set_gres(&mut self, mut gres: GresConf) {
        self.gpu_map.clone_from(&self.config.slurm.gpu_map);
        if self.gpu_map.is_empty()
            && let Some(recorded) = RecordedGpuMap::current(&self.config.state_dir, &gres)
        {
            self.gpu_map = recorded.apply(&mut gres);
        }
        self.inventory.add_placeholders(&gres, self.read_until);
        self.inventory.apply_conf(&gres);
        self.gres = gres;
    }

    /// Finds the devices and shares that holds still lack.
    pub fn map_holds_to_devices(&mut self, numbering: MigNumbering) {
        // `self.map` would borrow the reconciler too.
        let map = GpuMap {
            inventory: &self.inventory,
            conf: &self.gres,
            setting: &self.gpu_map,
            mig_interleaved: numbering == MigNumbering::Interleaved,
        };
        for run in self.reconciler.runs_mut() {
            let has_changed = self.stored_runs.get(&run.id) != Some(run);
            if has_changed || run.holds.iter().any(|hold| hold.device.is_none()) {
                map.resolve(run);
            }
        }
    }
}
