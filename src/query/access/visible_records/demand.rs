//! The records behind `sgpu demand`, as one caller may see them.

use anyhow::Result;

use super::VisibleRecords;
use crate::accounting::demand::cause_of;
use crate::model::Span;
use crate::model::demand::{NodeSupply, RunDemand, StoredWaits, WaitCause};
use crate::model::query::Scope;
use crate::model::waiting::WaitKey;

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accounting::queue_waits::UnsavedWaits;
    use crate::model::waiting::WaitingJobs;
    use crate::model::{BootMs, Clocks, Millis, Share, Uid, UnixMs, Visibility, Zone};
    use crate::store::{DbLocation, Store};

    #[test]
    fn free_text_about_another_users_job_is_hidden() {
        let reasons = ["Licenses", "ReqNodeNotAvail, UnavailableNodes", "waiting for project x"];
        let waiting = |reason: &str| {
            let key = WaitKey { uid: Some(Uid(1)), reason: reason.into(), ..WaitKey::default() };
            (key, WaitingJobs { jobs: 1, gpus: Share::WHOLE })
        };
        let mut waits = UnsavedWaits::new(Millis::SECOND);
        for ms in [0, 1000] {
            waits.add(Clocks { wall: UnixMs(ms), boot: BootMs(ms) }, reasons.map(waiting).into());
        }
        let folder = tempfile::tempdir().unwrap();
        let location = DbLocation::File(folder.path().join("db"));
        let store = Store::open(&location, Zone::named("UTC").unwrap()).unwrap();
        store.write(|| store.add_queue_waits("lab", &waits)).unwrap();

        for (caller, free_text) in [(1, reasons[2]), (2, PRIVATE_REASON)] {
            let records = VisibleRecords::new(&store, Visibility::Only(Uid(caller), vec![]), None);
            let rows = records.queue_waits(&Scope::default(), Span::ALWAYS).unwrap().rows;
            let mut shown = Vec::from_iter(rows.iter().map(|(_, key, _)| key.reason.as_str()));
            let mut expected = [reasons[0], reasons[1], free_text];
            shown.sort_unstable();
            expected.sort_unstable();
            assert_eq!(shown, expected);
            assert!(rows.iter().all(|(_, key, _)| key.uid.is_none()));
        }
    }
}
