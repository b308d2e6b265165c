//! The mail that waits to be sent, and the record of the idle policy. Whoever first writes a row
//! has that duty, so collectors that share a database do each thing once.

use anyhow::Result;

use crate::model::action::{ActionId, ActionKind, PolicyAction};
use crate::model::email::Email;
use crate::model::{Millis, Run, Span, UnixMs, Visibility};
use crate::store::Store;
use crate::store::sql::row::{Where, columns, params};

const REPORTED: &str = "reported_until_ms";
const SCHEDULE: &str = "report_schedule";
const UNSAVED: &str = "unsaved_reports_after_ms";
/// Longer than sending can take.
const LEASE: Millis = Millis::seconds(180);
const FIRST_RETRY: Millis = Millis::seconds(5);
const GIVE_UP: Millis = Millis(7 * Millis::DAY.0);

columns!(Email { to: String, content: Vec<u8> });

/// A row of the outbox.
#[derive(Clone, Copy, Debug)]
pub struct EmailId(i64);

impl Store {
    /// The last firing of the schedule that has had its report.
    pub fn reported_until(&self) -> Result<Option<UnixMs>> {
        Ok(self.number(REPORTED)?.map(UnixMs))
    }

    /// A new schedule begins now, and owes nothing for the past.
    pub fn follow_schedule(&self, key: &str, now: UnixMs) -> Result<()> {
        let is_followed = || anyhow::Ok(self.setting(SCHEDULE)?.as_deref() == Some(key));
        if is_followed()? {
            return Ok(());
        }
        self.write(|| {
            if is_followed()? {
                return Ok(());
            }
            self.put_setting(SCHEDULE, key)?;
            self.put_setting(REPORTED, &now.to_string())
        })
    }

    /// The firings of the schedule after this moment may have reports that are not saved.
    pub fn unsaved_reports_after(&self) -> Result<Option<UnixMs>> {
        Ok(self.number(UNSAVED)?.map(UnixMs))
    }

    pub fn set_unsaved_reports_after(&self, after: Option<UnixMs>) -> Result<()> {
        self.write(|| match after {
            Some(after) => self.put_setting(UNSAVED, &after.to_string()),
            None => self.db.execute("DELETE FROM setting WHERE name = ?", &params![UNSAVED]),
        })
    }

    /// Remembers that the first report after a moment is not saved, unless an earlier one is not either.
    pub fn note_unsaved_report(&self, after: UnixMs) -> Result<()> {
        let earliest = self.unsaved_reports_after()?.map_or(after, |known| known.min(after));
        self.set_unsaved_reports_after(Some(earliest))
    }

    /// Moves `reported_until` on and posts the report's letters, unless someone else has done so meanwhile.
    pub fn finish_report(
        &self,
        from: Option<UnixMs>,
        to: UnixMs,
        emails: &[Email],
        now: UnixMs,
    ) -> Result<()> {
        self.write(|| {
            if self.reported_until()? != from {
                return Ok(());
            }
            emails.iter().try_for_each(|email| self.post(email, now).map(drop))?;
            self.put_setting(REPORTED, &to.to_string())
        })
    }

    fn post(&self, email: &Email, now: UnixMs) -> Result<i64> {
        self.db.insert("outbox", "recipient, content, posted_ms, due_ms", &params![email, now, now])
    }

    /// The next letter that is due, which nobody else is given for a while.
    pub fn take_email(&self, now: UnixMs) -> Result<Option<(EmailId, Email)>> {
        let due = || {
            self.db.one::<(i64, Email)>("SELECT id, recipient, content FROM outbox WHERE due_ms <= ? ORDER BY due_ms LIMIT 1", &params![now])
        };
        if due()?.is_none() {
            return Ok(None);
        }
        self.write(|| {
            let Some((id, email)) = due()? else { return Ok(None) };
            self.db.update("outbox", "due_ms", &params![now + LEASE, id])?;
            Ok(Some((EmailId(id), email)))
        })
    }

    /// A host's sendmail has accepted the letter, so it must not be sent again.
    pub fn note_queued(&self, EmailId(id): EmailId, host: &str) -> Result<()> {
        self.write(|| self.db.update("outbox", "content", &params![Email::receipt(host), id]))
    }

    /// A letter that failed waits as long again as it has waited, up to an hour.
    pub fn finish_email(
        &self,
        EmailId(id): EmailId,
        failure: Option<&str>,
        now: UnixMs,
    ) -> Result<()> {
        self.write(|| {
            let Some(failure) = failure else {
                return self.db.update(
                    "outbox",
                    "due_ms, sent_ms, content, failure",
                    &params![UnixMs::NEVER, now, Vec::<u8>::new(), None::<String>, id],
                );
            };
            let age = now
                - self
                    .db
                    .one::<UnixMs>("SELECT posted_ms FROM outbox WHERE id = ?", &params![id])?
                    .unwrap_or(now);
            let due = if age > GIVE_UP {
                UnixMs::NEVER
            } else {
                now + age.clamp(FIRST_RETRY, Millis::HOUR)
            };
            self.db.update("outbox", "due_ms, failure", &params![due, failure, id])
        })
    }

    /// Oldest first, each with when its letter was sent.
    pub fn actions_of_run(&self, run: &Run) -> Result<Vec<(PolicyAction, Option<UnixMs>)>> {
        let sql = "SELECT a.content, o.sent_ms FROM act a LEFT JOIN outbox o ON o.id = a.letter \
            WHERE a.raw_id = ? AND a.cluster = ? AND a.slurm_start_ms = ? ORDER BY a.id";
        let rows: Vec<(String, Option<UnixMs>)> =
            self.db.all(sql, &params![run.job.raw_id, run.cluster, run.job.slurm_start])?;
        rows.into_iter()
            .map(|(content, sent)| Ok((serde_json::from_str(&content)?, sent)))
            .collect()
    }

    /// The cancellations since a moment whose owners have not been told of them.
    pub fn unconfirmed_cancellations(
        &self,
        since: UnixMs,
    ) -> Result<Vec<(ActionId, PolicyAction)>> {
        let sql = "SELECT id, content FROM act WHERE at_ms > ? AND kind = ? AND letter IS NULL";
        let rows: Vec<(i64, String)> =
            self.db.all(sql, &params![since, ActionKind::Cancellation])?;
        rows.into_iter()
            .map(|(id, content)| Ok((ActionId(id), serde_json::from_str(&content)?)))
            .collect()
    }

    pub fn cancellations_since(&self, since: UnixMs) -> Result<u32> {
        Ok(self
            .db
            .one(
                "SELECT COUNT(*) FROM act WHERE at_ms > ? AND kind = ?",
                &params![since, ActionKind::Cancellation],
            )?
            .unwrap_or_default())
    }

    /// Within a write.
    pub fn add_action(&self, action: &PolicyAction) -> Result<ActionId> {
        let row = params![
            action.at,
            action.kind,
            action.cluster,
            action.job.raw_id,
            action.job.slurm_start,
            action.job.uid,
            action.job.account,
            serde_json::to_string(action)?
        ];
        let columns = "at_ms, kind, cluster, raw_id, slurm_start_ms, uid, account, content";
        self.db.insert("act", columns, &row).map(ActionId)
    }

    /// Removes an act that was stored and then not done. Within a write.
    pub fn withdraw_action(&self, ActionId(id): ActionId) -> Result<()> {
        self.db.execute("DELETE FROM act WHERE id = ?", &params![id])
    }

    /// An act that has its letter already is left as it is. Within a write.
    pub fn finish_action(
        &self,
        ActionId(id): ActionId,
        outcome: Option<&str>,
        email: Option<&Email>,
        now: UnixMs,
    ) -> Result<()> {
        let sql = "SELECT id FROM act WHERE id = ? AND letter IS NULL";
        if self.db.one::<i64>(sql, &params![id])?.is_none() {
            return Ok(());
        }
        let email = email.map(|email| self.post(email, now)).transpose()?;
        self.db.update("act", "outcome, letter", &params![outcome.map(str::to_owned), email, id])
    }

    /// Oldest first.
    pub fn actions(&self, window: Span, visible: &Visibility) -> Result<Vec<PolicyAction>> {
        let mut filter = Where::default();
        filter.visible("a", visible).and("a.at_ms >= ? AND a.at_ms < ?", params![window]);
        let sql = format!(
            "SELECT a.content, a.outcome, o.recipient, o.sent_ms, o.failure FROM act a LEFT JOIN outbox o ON o.id = a.letter WHERE {} ORDER BY a.id",
            filter.sql()
        );
        let read = |(content, outcome, to, sent, failure): (
            String,
            Option<String>,
            Option<String>,
            Option<UnixMs>,
            Option<String>,
        )| {
            let mail = to.map(|to| match (sent, failure) {
                (Some(_), _) => format!("mailed {to}"),
                (None, failure) => format!(
                    "not yet mailed: {}",
                    failure.unwrap_or("it is in the outbox".to_owned())
                ),
            });
            Ok(PolicyAction {
                outcome: outcome.into_iter().chain(mail).reduce(|a, b| format!("{a}; {b}")),
                ..serde_json::from_str(&content)?
            })
        };
        self.db.all(&sql, &filter.params)?.into_iter().map(read).collect()
    }
}
