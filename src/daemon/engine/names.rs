//! Follows the names that slurm.conf and slurmd give this node.

use super::Engine;
use crate::daemon::identity::{NameChange, NodeIdentity};
use crate::daemon::pending_hooks::HookEvent;

impl Engine {
    /// The name that slurmd gives a hook is more reliable than the host name. This runs before the
    /// hooks are applied, so that their jobs have the right names from the start.
    pub(super) fn apply_names_from_hooks(&mut self) {
        let Some(HookEvent { spool_file, stamp, .. }) = self.pending_hooks.newest() else { return };
        // An older hook may be from before a rename.
        if spool_file.boot_id != self.boot_id || stamp.at <= self.recorder.former_names_end() {
            return;
        }
        // Once the controller has recognised the current node name, a hook does not change it.
        let node = if self.slurm_node.is_none() { spool_file.node() } else { None };
        let reported = self.recorder.identity.with_names_from_slurmd(spool_file.cluster(), node);
        if reported != self.recorder.identity {
            self.resolve_names(&reported);
        }
    }

    pub(super) fn refresh_names(&mut self) {
        self.resolve_names(&self.recorder.identity.clone());
    }

    fn resolve_names(&mut self, known: &NodeIdentity) {
        let old = &self.recorder.identity;
        let new = NodeIdentity::resolve(Some(known), &self.config, &self.conf, &self.machine);
        let change = old.change_to(&new);
        if change == NameChange::None {
            self.recorder.identity = new.with_collector_verdict_of(old);
            return;
        }
        let past =
            if change == NameChange::Rename { "keeps the old name" } else { "takes the new name" };
        let message = format!(
            "node {} of cluster {} is now node {} of cluster {}. What it has recorded so far \
             {past}",
            old.node.text, old.cluster.text, new.node.text, new.cluster.text
        );
        match self.recorder.change_name(&new, &change) {
            Ok(()) => {
                tracing::info!("{message}");
                self.slurm_node = None;
                self.reopen_recorder();
                self.request_push();
            }
            Err(error) => self.handle_store_error(&error),
        }
    }
}
