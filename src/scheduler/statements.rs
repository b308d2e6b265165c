//! Mails each month's bill, and the statement of each account that has someone to read one.

use anyhow::Result;
use chrono::{Datelike, NaiveDate};
use lettre::message::Mailbox;

use super::Tasks;
use super::reports::SLURM_TIMEOUT;
use crate::accounting::billing::{self, Rates};
use crate::mail::EmailAttachment;
use crate::model::breakdown::CalendarUnit;
use crate::model::email::Email;
use crate::model::query::Scope;
use crate::model::{Millis, Span, UnixMs};
use crate::query::missing_records::never_reported_warning;
use crate::render::Format;
use crate::render::bill::{self, Bill, BillAnswer, BillForm};
use crate::slurm::SlurmClient;
use crate::sys::clock;

/// How long a month's bill waits for the records of nodes that lag. It is mailed only once, so it
/// waits much longer than a report does.
const LAGGING_NODE_TIMEOUT: Millis = Millis::DAY;
/// After a start of the service, the nodes get this long to catch up in any case.
const CATCH_UP_TIME: Millis = Millis::seconds(600);

impl Tasks<'_> {
    /// Queues the emails of the oldest month that is due, if there is one.
    pub(super) fn mail_statements(&self) -> Result<()> {
        let zone = self.config.timezone;
        let now = self.now();
        let stored = self.store.next_statement_month()?;
        let move_to =
            |month, emails: &[Email]| self.store.advance_statements(stored, month, emails, now);

        let settings = &self.config.billing;
        if settings.mail_to.is_empty() && settings.accounts.is_empty() {
            // If mailing is turned on again, the months in between are not mailed.
            return if stored.is_some() { move_to(None, &[]) } else { Ok(()) };
        }
        let this_month = self.first_day_of_month(now);
        let Some(first_day) = stored else { return move_to(Some(this_month), &[]) };
        let month = CalendarUnit::Month.containing(zone.days(first_day, 1).start, zone);
        if first_day > this_month && self.end_of_records()? < Some(month.start) {
            // A clock that was ahead has left the month in the future. If the records reach that
            // far too, it is the present clock that is behind.
            return move_to(Some(this_month), &[]);
        }
        if month.end > now {
            return Ok(());
        }
        // If the clock was once behind, years of bills are due for a time with no records.
        let first_record = self.store.first_record()?.unwrap_or(now).min(now);
        if month.end <= first_record {
            return move_to(Some(self.first_day_of_month(first_record)), &[]);
        }
        let has_waited = now - month.end >= LAGGING_NODE_TIMEOUT
            && clock::boot() - self.started >= CATCH_UP_TIME;
        if !has_waited && !self.store.is_accounted_until(month.end)? {
            return Ok(());
        }
        move_to(Some(zone.date(month.end)), &self.statement_emails(month)?)
    }

    fn first_day_of_month(&self, at: UnixMs) -> NaiveDate {
        let day = self.config.timezone.date(at);
        day.with_day(1).unwrap_or(day)
    }

    /// All the emails come from one bill, so the statements add up to it.
    fn statement_emails(&self, month: Span) -> Result<Vec<Email>> {
        let settings = &self.config.billing;
        let rates = Rates::new(self.config);
        let mut query = billing::bill_query(month, Scope::default(), &rates, self.config.timezone);
        query.usage.roll_up = settings.roll_up;
        let mut reply = self.query(&query)?;
        self.excuse_powered_down(&mut reply.coverage)?;
        reply.warnings.extend(never_reported_warning(&self.never_reported_nodes()?));
        let answer = BillAnswer {
            usage: reply.answer,
            coverage: &reply.coverage,
            warnings: &reply.warnings,
        };
        let whole = Bill::new(&query, answer, self.config, self.now());

        let mut problems = reply.warnings;
        problems.extend(billing::overridden_rules(settings));
        let known = self.query(&billing::names_query(settings).unwrap_or_default())?.answer;
        problems.extend(billing::unknown_names(settings, &known));
        // Only those who get the whole bill are told, since the settings name other accounts.
        let mut postscript = String::new();
        for problem in problems {
            tracing::warn!("{problem}");
            postscript += &format!("Warning: {problem}\n\n");
        }

        let month_name = CalendarUnit::Month.name(month.start, self.config.timezone);
        let stem = format!("gpu-bill-{month_name}");
        let mut emails = self.bill_emails(&whole, &settings.mail_to, &postscript, &stem)?;
        let stem = format!("gpu-statement-{month_name}");
        for (account, recipients) in &settings.accounts {
            // The statement of a misspelt account would tell its reader that nothing is owed.
            if !known.accounts.contains(account) {
                continue;
            }
            let statement = whole.statement_of(account);
            emails.extend(self.bill_emails(&statement, &recipients.0, "", &stem)?);
        }
        Ok(emails)
    }

    /// The GPU nodes that Slurm lists, and of which this collector has no record at all.
    fn never_reported_nodes(&self) -> Result<Vec<String>> {
        let Some(cluster) = self.collector_cluster() else { return Ok(Vec::new()) };
        let listed = SlurmClient::new(&self.config.slurm, SLURM_TIMEOUT).nodes(None);
        let listed = listed.unwrap_or_else(|error| {
            tracing::warn!("cannot ask Slurm whether the bill lacks a node: {error:#}");
            Vec::new()
        });
        let expected = listed.into_iter().filter(|node| node.should_report());
        self.store
            .never_reported(&cluster, &expected.map(|node| node.name).collect::<Vec<String>>())
    }

    /// `stem` is the name of the attached files, without their extensions.
    fn bill_emails(
        &self,
        bill: &Bill,
        recipients: &[Mailbox],
        postscript: &str,
        stem: &str,
    ) -> Result<Vec<Email>> {
        let render =
            |format| self.plain_text(format, |printer| bill::print(printer, bill, BillForm::Whole));
        let text = format!("{}\n{postscript}", render(Format::Table)?);
        let (html, csv) = (bill::html(bill)?, render(Format::Csv)?);
        let attach = |extension: &str, content_type, content| EmailAttachment {
            name: format!("{stem}.{extension}"),
            content_type,
            content,
        };
        let attachments = [attach("html", "text/html", &html), attach("csv", "text/csv", &csv)];
        recipients
            .iter()
            .map(|to| self.mailer.write(to, &bill.title(), &text, &attachments))
            .collect()
    }
}
