//! Sends the emails that wait in the store. An email counts as sent once an SMTP server has
//! accepted it, or once sendmail has accepted it and no longer lists it in its queue.

use anyhow::Result;

use super::Tasks;
use crate::mail::MailQueue;
use crate::model::email::Email;
use crate::store::EmailId;

impl Tasks<'_> {
    pub(super) fn send_emails(&self) -> Result<()> {
        while let Some((id, email)) = self.store.take_email(self.now())? {
            let failure = self.send_one(id, &email)?;
            self.store.finish_email(id, failure.as_deref(), self.now())?;
        }
        Ok(())
    }

    /// Returns the reason if the email does not count as sent yet.
    fn send_one(&self, id: EmailId, email: &Email) -> Result<Option<String>> {
        let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let queued_on = email.queued_on();
        match &queued_on {
            // Collectors that share a database can each see only their own host's queue.
            Some(other_host) if *other_host != host => {
                return Ok(Some(format!("it may still be in the mail queue on {other_host}")));
            }
            Some(_) => {}
            None => {
                if let Err(error) = self.mailer.send(email) {
                    tracing::warn!("cannot mail {}, and will try again: {error:#}", email.to);
                    return Ok(Some(format!("{error:#}")));
                }
                if self.mailer.uses_smtp() {
                    return Ok(None);
                }
                self.store.note_queued(id, &host)?;
            }
        }
        let failure = match self.mailer.check_queue(&email.to) {
            Ok(MailQueue::HoldsMail) => {
                format!("it is still in the mail queue on {host}: see `mailq`")
            }
            Ok(MailQueue::CannotBeListed) if queued_on.is_some() => {
                format!("it was in the mail queue on {host}, which cannot be listed now")
            }
            Ok(_) => return Ok(None),
            Err(error) => format!("{error:#}"),
        };
        // Every email is in the queue for a moment, so the first check is not logged.
        if queued_on.is_some() {
            tracing::warn!("the mail to {} does not count as sent: {failure}", email.to);
        }
        Ok(Some(failure))
    }
}
