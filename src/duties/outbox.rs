//! Sends the mail that waits in the store. A mail counts as sent once an SMTP server has accepted
//! it, or once sendmail has accepted it and no longer lists it in its queue.

use anyhow::Result;

use super::Duties;
use crate::mail::Queue;
use crate::model::Letter;
use crate::store::LetterId;

impl Duties<'_> {
    pub(super) fn send_mail(&self) -> Result<()> {
        while let Some((id, letter)) = self.store.take_letter(self.now())? {
            let failure = self.send_one(id, &letter)?;
            self.store.finish_letter(id, failure.as_deref(), self.now())?;
        }
        Ok(())
    }

    /// Gives the reason if the mail does not count as sent yet.
    fn send_one(&self, id: LetterId, letter: &Letter) -> Result<Option<String>> {
        let is_new = !letter.content.is_empty();
        if is_new {
            if let Err(error) = self.mailer.send(letter) {
                tracing::warn!("cannot mail {}, and will try again: {error:#}", letter.to);
                return Ok(Some(format!("{error:#}")));
            }
            self.store.note_handed_over(id)?;
        }
        let failure = match self.mailer.look_in_queue(&letter.to) {
            Ok(Queue::NotUsed | Queue::Clear | Queue::CannotBeListed) => return Ok(None),
            Ok(Queue::HoldsMail) => "it is still in this host's mail queue: see `mailq`".to_owned(),
            Err(error) => format!("{error:#}"),
        };
        // Every mail is in the queue for a moment.
        if !is_new {
            tracing::warn!("the mail to {} does not count as sent: {failure}", letter.to);
        }
        Ok(Some(failure))
    }
}
