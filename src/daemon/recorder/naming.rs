//! Changes the names under which the node records.

use anyhow::Result;

use super::Recorder;
use crate::accounting::redating;
use crate::daemon::identity::{Identity, NameChange};
use crate::store::Stream;

impl Recorder {
    /// Afterwards this recorder is out of date, and must be opened again.
    pub fn change_name(&mut self, new: &Identity, change: &NameChange) -> Result<()> {
        self.commit(true)?;
        let cluster = new.cluster.text.clone();
        let node = new.node.text.clone();
        self.store.write(|| {
            if *change == NameChange::Rename {
                self.store.begin_new_name(&self.stream, cluster, node)?;
                self.store.put_setting("acked", "0")?;
            } else {
                let booked = redating::outside_gaps(vec![self.stream.known], &self.dating.gaps);
                let corrected = Stream { cluster, node, ..self.stream.clone() };
                self.store.correct_name(&self.stream, &corrected, &booked)?;
            }
            new.save(&self.store)
        })
    }
}
