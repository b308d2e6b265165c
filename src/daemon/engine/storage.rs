//! What the recording does when its store fails, vanishes or has been rewritten.

use anyhow::Result;

use super::{Ending, Engine};
use crate::model::Millis;
use crate::store::admin::damage;

const RESCUE_EVERY: Millis = Millis::seconds(10);

impl Engine {
    /// An error ends the service. Hooks stay in the spool until it is started again.
    pub(super) fn must_end(&mut self) -> Result<Option<Ending>> {
        if self.files.have_gone() && self.rescue() {
            return Ok(Some(Ending::Rescued));
        }
        match self.recorder.failed_read.take() {
            Some(error) if !damage::is_damage(&error) => {
                Err(error.context("cannot read the database"))
            }
            Some(_) => Ok(Some(Ending::Damaged)),
            None => Ok(self.is_damaged.then_some(Ending::Damaged)),
        }
    }

    /// Gives true once the database is back in its folder.
    fn rescue(&mut self) -> bool {
        if self.clock.boot() < self.next_rescue {
            return false;
        }
        self.next_rescue = self.clock.boot() + RESCUE_EVERY;
        self.commit(true);
        let outcome = self.files.rescue(self.recorder.store(), self.now());
        self.rescue_problem = outcome.err().map(|error| format!("{error:#}"));
        self.rescue_problem.is_none()
    }

    pub(super) fn note_store_error(&mut self, error: &anyhow::Error) {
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
        self.pending_hooks.discard_taken();
        self.pending_hooks.forget_waiting();
        self.collect();
        self.load_gres();
        self.last_poll = self.now();
        self.last_look = self.now();
        self.jobs_to_poll.start_over();
        self.poll_schedule.changed(self.clock.boot());
    }
}
