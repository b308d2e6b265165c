//! The records behind `sgpu demand`, as one caller may see them.

use anyhow::Result;

use super::VisibleRecords;
use crate::model::Span;
use crate::model::demand::{NodeSupply, RunDemand, StoredWaits, WaitCause};
use crate::model::query::Scope;
use crate::model::waiting::WaitKey;
use crate::policy::demand::cause_of;

/// Stands for a reason that sgpu does not know. It is free text, which could name another user.
const PRIVATE_REASON: &str = "(private)";

impl VisibleRecords<'_> {
    /// The runs keep no way to tell whose they were. A filter on users or accounts finds only those
    /// that the caller may see.
    pub fn each_run_demand(
        &self,
        scope: &Scope,
        window: Span,
        visit: impl FnMut(&RunDemand),
    ) -> Result<()> {
        self.store.each_run_demand(scope, window, &self.visibility, visit)
    }

    /// The same holds for the waits.
    pub fn queue_waits(&self, scope: &Scope, window: Span) -> Result<StoredWaits> {
        let mut waits = self.store.queue_waits(scope, window, &self.visibility)?;
        for (_, key, _) in &mut waits.rows {
            let is_code = key.reason.chars().all(|c| c.is_ascii_alphabetic());
            let is_free_text = !is_code && cause_of(&key.reason) == WaitCause::Other;
            if is_free_text && !self.visibility.shows(key.uid, Some(&key.account)) {
                PRIVATE_REASON.clone_into(&mut key.reason);
            }
            *key =
                WaitKey { uid: None, user: String::new(), account: String::new(), ..key.clone() };
        }
        Ok(waits)
    }

    /// This describes devices and nodes, and names no job and no user.
    pub fn node_supplies(&self, scope: &Scope, window: Span) -> Result<Vec<NodeSupply>> {
        self.store.node_supplies(scope, window)
    }
}
