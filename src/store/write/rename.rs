//! What a node's store does when the node's or the cluster's name changes.

use anyhow::Result;

use crate::accounting::run_evidence::Follow;
use crate::model::{EpochId, Span, UnixMs};
use crate::store::replication::contacts::Contact;
use crate::store::sql::row::params;
use crate::store::{NodeEpoch, Store};

impl Store {
    /// Gives the whole past the new name, since the old one was only a guess. Call
    /// it within a write.
    pub fn correct_name(&self, old: &NodeEpoch, new: &NodeEpoch, recorded: &[Span]) -> Result<()> {
        self.put_epoch(new)?;
        let mut tracks = Vec::new();
        self.each_evidence(|track| tracks.push(track))?;
        for track in tracks {
            if self.run_of(new.id, track.id)?.is_some() {
                self.put_evidence(new, &track)?;
            }
        }
        // The ledger's owners belong to a cluster.
        if old.cluster != new.cluster {
            self.recompute_ledger(new, recorded)?;
            self.rename_queue(&old.cluster, &new.cluster)?;
        }
        Ok(())
    }

    /// Leaves the past under the old name, and begins a new epoch where it ends. Call it within a
    /// write.
    pub fn begin_new_name(&self, old: &NodeEpoch, cluster: String, node: String) -> Result<()> {
        let end = old.known.end;
        self.seal(old.id, UnixMs::NEVER)?;
        self.close_epoch(
            old,
            &Contact { closed: end, replaced: true, behind: false, ..Contact::default() },
        )?;
        self.mark_changes_as_former(old.id)?;

        let new = NodeEpoch { created: old.created, ..NodeEpoch::new(cluster, node, end) };
        let new = self.add_epoch(new)?;
        // The evidence of running jobs names the devices by these ids.
        for device in self.devices(old.id)? {
            self.put_device(new.id, &device)?;
        }
        for fault in self.open_faults(old.id)? {
            self.put_fault(new.id, &fault)?;
        }
        let mut unfinished = Vec::new();
        self.each_evidence(|track| {
            if track.is_open() || track.follow != Follow::Done {
                unfinished.push(track.after_rename());
            }
        })?;
        unfinished.iter().try_for_each(|track| self.put_evidence(&new, track))
    }

    /// The end of the time that is recorded under the node's earlier names, or `UnixMs::EPOCH` if
    /// it had none.
    pub fn end_of_former_names(&self, current: EpochId) -> Result<UnixMs> {
        let sql = "SELECT MAX(end_ms) FROM stream WHERE id < ?";
        Ok(self.db.value::<UnixMs>(sql, &params![current])?.unwrap_or_default())
    }
}
