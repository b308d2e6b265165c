//! Follows the names that slurm.conf and slurmd give this node.

use super::Engine;
use crate::daemon::identity::{NameChange, NodeIdentity};
use crate::daemon::pending_hooks::HookEvent;
use crate::daemon::workers::pusher::Nudge;

impl Engine {
    /// slurmd knows its own name better than a host name does. This comes before the hooks are
    /// recorded, so that their jobs have the right names from the start.
    pub(super) fn take_names_of_hooks(&mut self) {
        let Some(HookEvent { note, stamp, .. }) = self.pending_hooks.newest() else { return };
        // An older hook may be from before a rename.
        if note.boot_id != self.boot_id || stamp.at <= self.recorder.floor() {
            return;
        }
        let node = note.node().filter(|_| self.listed.is_none());
        let told = self.recorder.identity.told_by_slurmd(note.cluster(), node);
        if told != self.recorder.identity {
            self.resolve_names(&told);
        }
    }

    pub(super) fn review_names(&mut self) {
        self.resolve_names(&self.recorder.identity.clone());
    }

    fn resolve_names(&mut self, known: &NodeIdentity) {
        let old = &self.recorder.identity;
        let new = NodeIdentity::resolve(Some(known), &self.config, &self.conf, &self.machine);
        let change = old.change_to(&new);
        if change == NameChange::None {
            self.recorder.identity = new.as_sent_by(old);
            return;
        }
        let past =
            if change == NameChange::Rename { "keeps the old name" } else { "takes the new name" };
        let news = format!(
            "node {} of cluster {} is now node {} of cluster {}. What it has recorded so far {past}",
            old.node.text, old.cluster.text, new.node.text, new.cluster.text
        );
        match self.recorder.change_name(&new, &change) {
            Ok(()) => {
                tracing::info!("{news}");
                self.listed = None;
                self.reopen_recorder();
                let _ = self.nudges.send(Nudge::News);
            }
            Err(error) => self.note_store_error(&error),
        }
    }
}
