//! What the recording loop does when its store fails, vanishes or has been rewritten.

use anyhow::Result;

use super::{Engine, ExitReason};
use crate::daemon::recorder::CommitMode;
use crate::model::Millis;
use crate::store::admin::damage;

const RESCUE_INTERVAL: Millis = Millis::seconds(10);

impl Engine {
    /// Returns why the loop must end, if it must. An error ends the service, and the hooks' files
    /// stay in the spool until it is started again.
    pub(super) fn exit_reason(&mut self) -> Result<Option<ExitReason>> {
        if self.database_files.have_gone() && self.rescue() {
            return Ok(Some(ExitReason::Rescued));
        }
        match self.recorder.failed_read.take() {
            Some(error) if !damage::is_damage(&error) => {
                Err(error.context("cannot read the database"))
            }
            Some(_) => Ok(Some(ExitReason::Damaged)),
            None => Ok(self.is_damaged.then_some(ExitReason::Damaged)),
        }
    }

    /// Returns true once the database is back in its folder.
    fn rescue(&mut self) -> bool {
        if self.clock.boot() < self.next_rescue {
            return false;
        }
        self.next_rescue = self.clock.boot() + RESCUE_INTERVAL;
        self.commit(CommitMode::Everything);
        let result = self.database_files.rescue(self.recorder.store(), self.now());
        self.rescue_problem = result.err().map(|error| format!("{error:#}"));
        self.rescue_problem.is_none()
    }

    pub(super) fn handle_store_error(&mut self, error: &anyhow::Error) {
        self.is_damaged |= damage::is_damage(error);
        self.store_problem = Some(format!(
            "cannot write to {}: {error:#}; the daemon keeps what is new, and tries again",
            self.config.state_dir.display()
        ));
    }

    /// Reads everything again, after the stored dates or names have changed.
    pub(super) fn reopen_recorder(&mut self) {
        if let Err(error) = self.recorder.reopen(self.clock.both()) {
            // The old recorder must not write over what has just been stored.
            self.recorder.failed_read = Some(error);
            return;
        }
        self.pending_hooks.delete_applied_files();
        self.pending_hooks.forget_waiting();
        self.read_spool();
        self.load_gres();
        self.last_poll_at = self.now();
        self.availability_checked_at = self.now();
        self.jobs_to_poll.reset();
        self.poll_schedule.poll_soon(self.clock.boot());
    }
}
