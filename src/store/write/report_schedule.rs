//! Which scheduled reports have been made. It is kept in the database, so that collectors which
//! share one make each report only once.

use anyhow::Result;

use crate::model::UnixMs;
use crate::model::email::Email;
use crate::store::Store;
use crate::store::sql::row::params;

const REPORTED: &str = "reported_until_ms";
const SCHEDULE: &str = "report_schedule";
const UNSAVED: &str = "unsaved_reports_after_ms";

impl Store {
    /// The last scheduled time for which a report has been made.
    pub fn reported_until(&self) -> Result<Option<UnixMs>> {
        Ok(self.numeric_setting(REPORTED)?.map(UnixMs))
    }

    /// Stores the schedule. If it has changed, it starts now, and no past reports are made up.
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

    /// The reports that were due after this moment may not have been saved to disk.
    pub fn unsaved_reports_after(&self) -> Result<Option<UnixMs>> {
        Ok(self.numeric_setting(UNSAVED)?.map(UnixMs))
    }

    pub fn set_unsaved_reports_after(&self, after: Option<UnixMs>) -> Result<()> {
        self.write(|| match after {
            Some(after) => self.put_setting(UNSAVED, &after.to_string()),
            None => self.db.execute("DELETE FROM setting WHERE name = ?", &params![UNSAVED]),
        })
    }

    /// Remembers that the first report after a moment is not saved. An earlier such moment stays.
    pub fn note_unsaved_report(&self, after: UnixMs) -> Result<()> {
        let earliest = self.unsaved_reports_after()?.map_or(after, |known| known.min(after));
        self.set_unsaved_reports_after(Some(earliest))
    }

    /// Advances `reported_until` and queues the report's emails, unless another collector has
    /// done so meanwhile.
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
            for email in emails {
                self.add_to_outbox(email, now)?;
            }
            self.put_setting(REPORTED, &to.to_string())
        })
    }
}
