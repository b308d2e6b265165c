//! Changes the names under which the node records.

use anyhow::Result;

use super::{CommitMode, Recorder};
use crate::accounting::redating;
use crate::daemon::identity::{NameChange, NodeIdentity};
use crate::store::NodeEpoch;

impl Recorder {
    /// Afterwards this recorder is out of date, and must be opened again.
    pub fn change_name(&mut self, new: &NodeIdentity, change: &NameChange) -> Result<()> {
        self.commit(CommitMode::Everything)?;
        let cluster = new.cluster.text.clone();
        let node = new.node.text.clone();
        self.store.write(|| {
            if *change == NameChange::Rename {
                self.store.begin_new_name(&self.epoch, cluster, node)?;
                self.store.put_setting("acked", "0")?;
            } else {
                let recorded = redating::outside_gaps(vec![self.epoch.known], &self.dating.gaps);
                let corrected = NodeEpoch { cluster, node, ..self.epoch.clone() };
                self.store.correct_name(&self.epoch, &corrected, &recorded)?;
            }
            new.save(&self.store)
        })
    }
}
