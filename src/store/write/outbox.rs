//! The emails that wait to be sent. Collectors that share a database share this queue, and each
//! email is leased to one of them at a time.

use anyhow::Result;

use crate::accounting::email_retry;
use crate::model::email::Email;
use crate::model::{Millis, UnixMs};
use crate::store::Store;
use crate::store::sql::row::{columns, params};

/// A lease must last longer than sending can take.
const LEASE: Millis = Millis::seconds(180);

columns!(Email { to: String, content: Vec<u8> });

/// The id of a row of the outbox.
#[derive(Clone, Copy, Debug)]
pub struct EmailId(i64);

impl Store {
    /// Returns the id of the new row. Call it within a write.
    pub(super) fn add_to_outbox(&self, email: &Email, now: UnixMs) -> Result<i64> {
        self.db.insert("outbox", "recipient, content, posted_ms, due_ms", &params![email, now, now])
    }

    /// Leases the next email that is due, so that no other collector sends it meanwhile.
    pub fn take_email(&self, now: UnixMs) -> Result<Option<(EmailId, Email)>> {
        let sql = "SELECT id, recipient, content FROM outbox WHERE due_ms <= ? \
            ORDER BY due_ms LIMIT 1";
        let next_due = || self.db.one::<(i64, Email)>(sql, &params![now]);
        // The outbox is usually empty, and a look does not need the write lock.
        if next_due()?.is_none() {
            return Ok(None);
        }
        self.write(|| {
            let Some((id, email)) = next_due()? else { return Ok(None) };
            self.db.update("outbox", "due_ms", &params![now + LEASE, id])?;
            Ok(Some((EmailId(id), email)))
        })
    }

    /// Records that a host's sendmail has accepted the email, which must not be sent again.
    pub fn note_queued(&self, EmailId(id): EmailId, host: &str) -> Result<()> {
        self.write(|| self.db.update("outbox", "content", &params![Email::receipt(host), id]))
    }

    /// Records that an email was sent or, with a `failure`, when to try it again.
    pub fn finish_email(&self, id: EmailId, failure: Option<&str>, now: UnixMs) -> Result<()> {
        self.write(|| match failure {
            None => self.mark_sent(id, now),
            Some(failure) => self.schedule_retry(id, failure, now),
        })
    }

    fn mark_sent(&self, EmailId(id): EmailId, now: UnixMs) -> Result<()> {
        let no_content: Vec<u8> = Vec::new();
        let no_failure: Option<String> = None;
        let row = params![UnixMs::NEVER, now, no_content, no_failure, id];
        self.db.update("outbox", "due_ms, sent_ms, content, failure", &row)
    }

    fn schedule_retry(&self, EmailId(id): EmailId, failure: &str, now: UnixMs) -> Result<()> {
        let posted = self.db.one("SELECT posted_ms FROM outbox WHERE id = ?", &params![id])?;
        let due = email_retry::next_attempt(posted.unwrap_or(now), now).unwrap_or(UnixMs::NEVER);
        self.db.update("outbox", "due_ms, failure", &params![due, failure, id])
    }
}
