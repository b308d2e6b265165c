//! Scheduled reports: for the whole site, for each account that has someone to read one, and for
//! the users who have something to act on.
//! Mailing and saving are separate, so that a folder that cannot be written holds up no mail.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use lettre::message::Mailbox;

use super::Tasks;
use crate::accounting::timekeeper::MAX_SKEW;
use crate::mail::EmailAttachment;
use crate::model::email::Email;
use crate::model::query::{GroupBy, ReportDetail, ReportQuery, Scope, TotalsQuery};
use crate::model::{Coverage, Millis, Span, Uid, UnixMs};
use crate::policy::report::deserves_own_report;
use crate::render::report::{self, Report};
use crate::render::{Format, Printer};
use crate::slurm::{SlurmClient, off_nodes};
use crate::sys::atomic_write::{self, Draft, Durability};
use crate::sys::clock;
use crate::sys::systemd::sandbox;

/// The folder's own mode decides who can read the reports.
const REPORT_MODE: u32 = 0o644;
/// How long a report waits for the records of nodes that lag.
const LAGGING_NODE_TIMEOUT: Millis = Millis::seconds(600);
/// The longest period that a report covers. Skipping empty reports stops this long before the
/// first record, so that no report that covers that record is skipped.
const MAX_PERIOD: Millis = Millis(32 * Millis::DAY.0);
pub(super) const SLURM_TIMEOUT: Duration = Duration::from_secs(5);
/// The width of the text, which leaves room for the marks of a quotation in a reply.
const TEXT_WIDTH: usize = 78;

/// One report in each of the formats in which it is saved.
struct RenderedReport {
    report: Report,
    /// The name of its files, without the extension.
    stem: String,
    text: String,
    csv: String,
    html: String,
}

/// The people who get one report.
struct Audience<'a> {
    /// This is None for the report on the whole site.
    account: Option<&'a String>,
    recipients: &'a [Mailbox],
}

impl Tasks<'_> {
    /// Makes the reports that are due, including those that were missed.
    pub(super) fn make_reports(&self) -> Result<()> {
        let schedule = &self.config.report.schedule;
        self.store.follow_schedule(&schedule.key(), self.now())?;
        loop {
            let now = self.now();
            let reported_until = self.store.reported_until()?;
            // A clock that was ahead leaves `reported_until` in the future, and no report would be
            // made until then. If the records reach that far too, the present clock is behind.
            if reported_until > Some(now + MAX_SKEW)
                && reported_until > self.end_of_records()?.map(|end| end + MAX_SKEW)
            {
                self.store.finish_report(reported_until, now, &[], now)?;
                continue;
            }
            let due_after =
                |at: UnixMs| schedule.next(at, self.config.timezone).filter(|(at, _)| *at <= now);
            let Some((at, window)) = due_after(reported_until.unwrap_or(now)) else {
                return Ok(());
            };
            // If the clock was once behind, years of reports are due for a time with no records.
            let first_record = self.store.first_record()?.unwrap_or(now).min(now);
            if window.end <= first_record && due_after(at).is_some() {
                let skipped_until = at.max(first_record - MAX_PERIOD);
                self.store.finish_report(reported_until, skipped_until, &[], now)?;
                continue;
            }
            let has_waited = (now - at).min(clock::boot() - self.started) >= LAGGING_NODE_TIMEOUT;
            if !has_waited && !self.store.is_accounted_until(window.end)? {
                return Ok(());
            }
            let mut emails = self.save_and_write_emails(window, reported_until.unwrap_or(now))?;
            // After an outage, users are sent only the newest of the reports that were missed.
            if due_after(at).is_none() {
                emails.extend(self.emails_to_users(window)?);
            }
            self.store.finish_report(reported_until, at, &emails, now)?;
        }
    }

    /// Makes each audience's report on `window`. A report that cannot be saved is still emailed.
    fn save_and_write_emails(&self, window: Span, reported_until: UnixMs) -> Result<Vec<Email>> {
        let mut emails = Vec::new();
        for audience in self.audiences() {
            let report = self.render(window, audience.account)?;
            let mut warning = None;
            if let Err(error) = self.save(&report) {
                self.store.note_unsaved_report(reported_until)?;
                // Only the admins see the error, since an account's readers cannot fix it.
                if audience.account.is_none() {
                    warning = Some(format!("This report is not saved yet: {error:#}"));
                }
            }
            for to in audience.recipients {
                emails.push(self.report_email(&report, to, warning.as_deref())?);
            }
        }
        Ok(emails)
    }

    /// Writes to each user who has something to act on. These reports are not saved.
    fn emails_to_users(&self, window: Span) -> Result<Vec<Email>> {
        let mut emails = Vec::new();
        let Some(min_waste) = self.config.report.min_waste_to_mail_user() else {
            return Ok(emails);
        };
        let everyone = TotalsQuery { window, by: GroupBy::User, scope: Scope::default() };
        for group in self.query(&everyone)?.answer.groups {
            // A user whose name was never learnt is listed by uid, which makes no address.
            let Some(user) = group.key.name().filter(|name| name.parse::<Uid>().is_err()) else {
                continue;
            };
            if !deserves_own_report(&group.usage, min_waste, &self.config.findings.general) {
                continue;
            }
            let to = match self.mailer.address_of(user) {
                Ok(to) => to,
                Err(error) => {
                    tracing::warn!("cannot send a user their report: {error:#}");
                    continue;
                }
            };
            let scope = Scope { users: vec![user.to_owned()], ..Scope::default() };
            let report = self.report(window, scope, ReportDetail::Sections)?;
            if !report.recommendations().is_empty() {
                let text = self.print(&report, Format::Table)?;
                let html = report::html_for_mail(&report, None)?;
                emails.push(self.mailer.write_html(&to, &report.title(), &text, &html, &[])?);
            }
        }
        Ok(emails)
    }

    /// Saves the reports that could only be mailed when they were due.
    pub(super) fn save_unsaved_reports(&self) -> Result<()> {
        while let Some(after) = self.store.unsaved_reports_after()? {
            let reported_until = self.store.reported_until()?;
            let next = self.config.report.schedule.next(after, self.config.timezone);
            let Some((at, window)) = next.filter(|(at, _)| Some(*at) <= reported_until) else {
                return self.store.set_unsaved_reports_after(None);
            };
            // Making a report is slow, so the folder is tried first.
            self.in_report_folder(|folder| {
                Draft::new(&folder.join("test"), REPORT_MODE)?
                    .file
                    .write_all(b"a test of this folder")
            })?;
            for audience in self.audiences() {
                self.save(&self.render(window, audience.account)?)?;
            }
            self.store.set_unsaved_reports_after(Some(at))?;
        }
        Ok(())
    }

    pub(super) fn end_of_records(&self) -> Result<Option<UnixMs>> {
        Ok(self.store.epochs()?.iter().map(|epoch| epoch.known.end).max())
    }

    /// Lists the whole site, and then each account that has its own report.
    fn audiences(&self) -> Vec<Audience<'_>> {
        let settings = &self.config.report;
        let mut audiences = vec![Audience { account: None, recipients: &settings.mail_to }];
        for (account, recipients) in &settings.accounts {
            audiences.push(Audience { account: Some(account), recipients: &recipients.0 });
        }
        audiences
    }

    /// Keeps a report from being called incomplete for nodes that Slurm has powered down.
    pub(super) fn excuse_powered_down(&self, coverage: &mut Coverage) -> Result<()> {
        if coverage.missing_nodes.is_empty() {
            return Ok(());
        }
        let Some(cluster) = self.collector_cluster() else { return Ok(()) };
        match SlurmClient::new(&self.config.slurm, SLURM_TIMEOUT).nodes(None) {
            Ok(listed) => {
                let off = off_nodes(&listed, &self.slurm_conf().unwrap_or_default());
                self.store.excuse_powered_down(&cluster, &off, coverage)?;
            }
            Err(error) => tracing::debug!("cannot ask Slurm for powered-down nodes: {error:#}"),
        }
        Ok(())
    }

    fn report(&self, window: Span, scope: Scope, detail: ReportDetail) -> Result<Report> {
        let totals = TotalsQuery { window, by: GroupBy::User, scope };
        let query = ReportQuery::new(totals, detail, window.end, self.config.timezone);
        let query = query.with_rates(self.config);
        let mut reply = self.query(&query)?;
        self.excuse_powered_down(&mut reply.coverage)?;
        Ok(Report::new(&query.totals, reply.answer, &reply.coverage, self.config))
    }

    fn print(&self, report: &Report, format: Format) -> Result<String> {
        self.plain_text(format, |printer| report::print(printer, report))
    }

    /// Prints a view without colours, for an email or a file.
    pub(super) fn plain_text(
        &self,
        format: Format,
        view: impl FnOnce(&mut Printer<Vec<u8>>) -> std::io::Result<()>,
    ) -> Result<String> {
        let mut printer = Printer {
            out: Vec::new(),
            format,
            zone: self.config.timezone,
            header: true,
            width: Some(TEXT_WIDTH),
            // Only JSON shows the printer's coverage.
            coverage: Coverage::default(),
        };
        view(&mut printer)?;
        Ok(anstream::adapter::strip_str(&String::from_utf8_lossy(&printer.out)).to_string())
    }

    fn render(&self, window: Span, account: Option<&String>) -> Result<RenderedReport> {
        let zone = self.config.timezone;
        let scope = Scope { accounts: account.cloned().into_iter().collect(), ..Scope::default() };
        let report = self.report(window, scope, ReportDetail::SectionsAndChart)?;

        let starts_at_midnight = zone.days(zone.date(window.start), 1).start == window.start;
        let file_suffix = |name: &String| {
            format!("-{}", name.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "_"))
        };
        let stem = format!(
            "gpu-{}{}",
            zone.local(window.start).format(if starts_at_midnight {
                "%Y-%m-%d"
            } else {
                "%Y-%m-%dT%H%M"
            }),
            account.map(file_suffix).unwrap_or_default()
        );
        Ok(RenderedReport {
            stem,
            text: self.print(&report, Format::Table)?,
            csv: self.print(&report, Format::Csv)?,
            html: report::html(&report)?,
            report,
        })
    }

    fn report_email(
        &self,
        report: &RenderedReport,
        to: &Mailbox,
        warning: Option<&str>,
    ) -> Result<Email> {
        let attach = |extension: &str, content_type, content| EmailAttachment {
            name: format!("{}.{extension}", report.stem),
            content_type,
            content,
        };
        let attachments =
            [attach("html", "text/html", &report.html), attach("csv", "text/csv", &report.csv)];
        let text =
            warning.map(|warning| format!("{warning}\n\n")).unwrap_or_default() + &report.text;
        let html = report::html_for_mail(&report.report, warning)?;
        self.mailer.write_html(to, &report.report.title(), &text, &html, &attachments)
    }

    fn save(&self, report: &RenderedReport) -> Result<()> {
        for (extension, content) in
            [("html", &report.html), ("csv", &report.csv), ("txt", &report.text)]
        {
            let name = format!("{}.{extension}", report.stem);
            self.in_report_folder(|folder| {
                atomic_write::write(
                    &folder.join(name),
                    content.as_bytes(),
                    REPORT_MODE,
                    Durability::Synced,
                )
            })?;
        }
        Ok(())
    }

    /// Creates the reports' folder if it is missing, and lets `write` use it.
    fn in_report_folder(&self, write: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
        let folder =
            self.config.report.folder.clone().unwrap_or(self.config.state_dir.join("reports"));
        let unit = if self.is_daemon() { "sgpu" } else { "sgpu-collector" };
        sandbox::check_writable(&folder, "`folder` under [report]", unit)?;
        fs::create_dir_all(&folder).and_then(|()| write(&folder)).with_context(|| {
            format!("cannot write in {}, the `folder` under [report]", folder.display())
        })
    }
}
