//! What the idle policy writes to a job's owner.

use anyhow::{Context, Result};
use lettre::message::Mailbox;

use crate::config::Idle;
use crate::model::{Act, Letter};
use crate::render::{Cell, inert};
use crate::scheduler::Duties;

impl Duties<'_> {
    pub(super) fn owner_address(&self, act: &Act) -> Result<Mailbox> {
        self.mailer.address_of(act.job.user.as_deref().context("its user has no name")?)
    }

    pub(super) fn warning_mail(&self, act: &Act, settings: &Idle, to: &Mailbox) -> Result<Letter> {
        let mut what = String::new();
        if let Some((grace, cancel_after)) = settings.grace().zip(settings.cancel_after) {
            what = format!(
                "If the GPUs stay idle, the job will be cancelled in {}. You will not be warned again \
                 for a day: if the job works and is then idle for {}, it will be cancelled.\n\n",
                grace.words(),
                cancel_after.words()
            );
        }
        what += &format!("If you no longer need the GPUs, run: scancel {}", act.job.shown_id());
        self.mail_about(act, to, "is not using its GPUs", &what)
    }

    pub(super) fn cancellation_mail(&self, act: &Act) -> Result<Letter> {
        let what = "It has been cancelled, so that others can use them.";
        self.mail_about(act, &self.owner_address(act)?, "was cancelled: its GPUs were idle", what)
    }

    fn mail_about(&self, act: &Act, to: &Mailbox, subject: &str, what: &str) -> Result<Letter> {
        let id = act.job.shown_id();
        let name = inert(act.job.name.as_deref().unwrap_or_default());
        let text = format!(
            "Your job {id} ({name}) on {} has had all its GPUs at 0% since {}.\n\n{what}\n\n{}\n\n\
             For more: sgpu job {id}\n",
            act.cluster,
            Cell::Instant(act.since).human(self.config.timezone),
            act.evidence.replace("; ", "\n").replace(". The rule", "\nThe rule"),
        );
        self.mailer.write(to, &format!("Job {id} ({name}) {subject}"), &text, &[])
    }
}
