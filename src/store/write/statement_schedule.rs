//! Which month's statements are to be mailed next. It is kept in the database, so that collectors
//! which share one mail each statement only once.

use anyhow::Result;
use chrono::NaiveDate;

use crate::model::UnixMs;
use crate::model::email::Email;
use crate::store::Store;
use crate::store::sql::row::params;

/// The value is a date and not an instant, so that a new time zone does not move it to another
/// month.
const NEXT_MONTH: &str = "next_statement_month";

impl Store {
    /// The first day of the first month that has not been mailed. It is None while mailing is off.
    pub fn next_statement_month(&self) -> Result<Option<NaiveDate>> {
        Ok(self.setting(NEXT_MONTH)?.map(|text| text.parse()).transpose()?)
    }

    /// Moves the next month and queues some emails, unless another collector has moved it meanwhile.
    pub fn advance_statements(
        &self,
        from: Option<NaiveDate>,
        to: Option<NaiveDate>,
        emails: &[Email],
        now: UnixMs,
    ) -> Result<()> {
        self.write(|| {
            if self.next_statement_month()? != from {
                return Ok(());
            }
            for email in emails {
                self.add_to_outbox(email, now)?;
            }
            match to {
                Some(month) => self.put_setting(NEXT_MONTH, &month.to_string()),
                None => self.db.execute("DELETE FROM setting WHERE name = ?", &params![NEXT_MONTH]),
            }
        })
    }
}
