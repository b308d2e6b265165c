//! What the idle policy writes to a job's owner.

use anyhow::{Context, Result};
use lettre::message::Mailbox;

use crate::config::Idle;
use crate::model::action::PolicyAction;
use crate::model::email::Email;
use crate::render::{Cell, escape_control};
use crate::scheduler::Duties;

impl Duties<'_> {
    pub(super) fn owner_address(&self, action: &PolicyAction) -> Result<Mailbox> {
        self.mailer.address_of(action.job.user.as_deref().context("its user has no name")?)
    }

    pub(super) fn warning_mail(
        &self,
        action: &PolicyAction,
        settings: &Idle,
        to: &Mailbox,
    ) -> Result<Email> {
        let mut what = String::new();
        if let Some((grace, cancel_after)) = settings.grace().zip(settings.cancel_after) {
            what = format!(
                "If the GPUs stay idle, the job will be cancelled in {}. You will not be warned again \
                 for a day: if the job works and is then idle for {}, it will be cancelled.\n\n",
                grace.words(),
                cancel_after.words()
            );
        }
        what += &format!("If you no longer need the GPUs, run: scancel {}", action.job.shown_id());
        self.mail_about(action, to, "is not using its GPUs", &what)
    }

    pub(super) fn cancellation_mail(&self, action: &PolicyAction) -> Result<Email> {
        let what = "It has been cancelled, so that others can use them.";
        self.mail_about(
            action,
            &self.owner_address(action)?,
            "was cancelled: its GPUs were idle",
            what,
        )
    }

    fn mail_about(
        &self,
        action: &PolicyAction,
        to: &Mailbox,
        subject: &str,
        what: &str,
    ) -> Result<Email> {
        let id = action.job.shown_id();
        let name = escape_control(action.job.name.as_deref().unwrap_or_default());
        let text = format!(
            "Your job {id} ({name}) on {} has had all its GPUs at 0% since {}.\n\n{what}\n\n{}\n\n\
             For more: sgpu job {id}\n",
            action.cluster,
            Cell::Instant(action.since).human(self.config.timezone),
            action.evidence.replace("; ", "\n").replace(". The rule", "\nThe rule"),
        );
        self.mailer.write(to, &format!("Job {id} ({name}) {subject}"), &text, &[])
    }
}
