//! The emails that the idle policy sends to a job's owner.

use anyhow::{Context, Result};
use lettre::message::Mailbox;

use crate::config::Idle;
use crate::model::action::PolicyAction;
use crate::model::email::Email;
use crate::render::{Cell, escape_control};
use crate::scheduler::Tasks;

impl Tasks<'_> {
    pub(super) fn owner_address(&self, action: &PolicyAction) -> Result<Mailbox> {
        self.mailer.address_of(
            action.job.user.as_deref().context("the name of the job's owner is unknown")?,
        )
    }

    pub(super) fn warning_email(
        &self,
        action: &PolicyAction,
        settings: &Idle,
        to: &Mailbox,
    ) -> Result<Email> {
        let mut body = String::new();
        if let Some((grace, cancel_after)) = settings.grace().zip(settings.cancel_after) {
            body = format!(
                "If the GPUs stay idle, the job will be cancelled in {}, at about {}.\n\n\
                 You will not be warned again for a day. If the job uses its GPUs again and then \
                 leaves them idle for {}, it will be cancelled.\n\n",
                grace.to_text(),
                Cell::Instant(action.at + grace).human(self.config.timezone),
                cancel_after.to_text()
            );
        }
        body += &format!(
            "If you no longer need the GPUs, run this on {}: scancel {}",
            action.cluster,
            action.job.shown_id()
        );
        if let Some(text) = &settings.warning_text {
            body += &format!("\n\n{}", text.trim());
        }
        self.email_about(action, to, "is not using its GPUs", &body)
    }

    pub(super) fn cancellation_email(&self, action: &PolicyAction) -> Result<Email> {
        let body = "The job has been cancelled, so that other jobs can use the GPUs.";
        self.email_about(
            action,
            &self.owner_address(action)?,
            "was cancelled: its GPUs were idle",
            body,
        )
    }

    pub(super) fn stall_email(&self, action: &PolicyAction, to: &Mailbox) -> Result<Email> {
        let id = action.job.shown_id();
        let name = escape_control(action.job.name.as_deref().unwrap_or_default());
        let cluster = &action.cluster;
        let text = format!(
            "Your job {id} ({name}) on {cluster} seems to have hung since {}. Its GPUs read as busy, but \
             look as they do when they only wait, for example for another rank.\n\n{}\n\n\
             The job will not be cancelled for this. Please check that its output is still \
             growing. If it is not, run this on {cluster}: scancel {id}\n\n\
             For details, run: sgpu job {id}\n",
            Cell::Instant(action.since).human(self.config.timezone),
            action.evidence,
        );
        self.mailer.write(to, &format!("Job {id} ({name}) seems to hang"), &text, &[])
    }

    fn email_about(
        &self,
        action: &PolicyAction,
        to: &Mailbox,
        subject: &str,
        body: &str,
    ) -> Result<Email> {
        let id = action.job.shown_id();
        let name = escape_control(action.job.name.as_deref().unwrap_or_default());
        let text = format!(
            "Your job {id} ({name}) on {} has had all its GPUs at 0% since {}.\n\n{body}\n\n{}\n\n\
             For details, run: sgpu job {id}\n",
            action.cluster,
            Cell::Instant(action.since).human(self.config.timezone),
            action.evidence.replace("; ", "\n").replace(". The rule", "\nThe rule"),
        );
        self.mailer.write(to, &format!("Job {id} ({name}) {subject}"), &text, &[])
    }
}
