//! Scheduled reports: for the whole site, and for each account that has someone to read one.
//! Mailing and saving are separate, so that a folder that cannot be written holds up no mail.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use lettre::message::Mailbox;

use super::Duties;
use crate::accounting::timekeeper::MAX_SKEW;
use crate::model::email::Email;
use crate::model::query::{GroupBy, ReportQuery, Scope, TotalsQuery};
use crate::model::{Coverage, Millis, Span, UnixMs};
use crate::render::report::{self, Report};
use crate::render::{Format, Printer};
use crate::slurm::conf::SlurmConf;
use crate::slurm::{SlurmClient, off_nodes};
use crate::sys::atomic_write::{self, Draft, Durability};
use crate::sys::clock;
use crate::sys::systemd::sandbox;

/// How long a report waits for the records of nodes that lag.
/// The folder's own mode decides who can read the reports.
const REPORT_MODE: u32 = 0o644;
const TIMEOUT: Millis = Millis::seconds(600);
/// Skipping stops this long before the first record, so that no report on it is passed over.
const MAX_PERIOD: Millis = Millis(32 * Millis::DAY.0);
const SLURM_DEADLINE: Duration = Duration::from_secs(5);

/// One report in each of its formats.
struct Rendered {
    title: String,
    /// The name of its files, without the extension.
    stem: String,
    text: String,
    csv: String,
    html: String,
}

impl Duties<'_> {
    /// Makes the reports that are due, those that were missed too.
    pub(super) fn make_reports(&self) -> Result<()> {
        let schedule = &self.config.report.schedule;
        self.store.follow_schedule(&schedule.key(), self.now())?;
        loop {
            let now = self.now();
            let last = self.store.reported_until()?;
            // A clock that was ahead leaves such a mark, and no report would come until then. If the
            // records reach that far too, it is today's clock that is behind.
            if last > Some(now + MAX_SKEW)
                && last > self.end_of_records()?.map(|end| end + MAX_SKEW)
            {
                self.store.finish_report(last, now, &[], now)?;
                continue;
            }
            let due_after =
                |at: UnixMs| schedule.next(at, self.config.timezone).filter(|(at, _)| *at <= now);
            let Some((at, window)) = due_after(last.unwrap_or(now)) else { return Ok(()) };
            // After a clock that was behind, years of reports would be due for a time with no records.
            let first_record = self.store.first_record()?.unwrap_or(now).min(now);
            if window.end <= first_record && due_after(at).is_some() {
                let skipped_until = at.max(first_record - MAX_PERIOD);
                self.store.finish_report(last, skipped_until, &[], now)?;
                continue;
            }
            let has_waited = (now - at).min(clock::boot() - self.started) >= TIMEOUT;
            if !has_waited && !self.store.has_booked(window.end)? {
                return Ok(());
            }
            let mut emails = Vec::new();
            for (account, recipients) in self.audiences() {
                let report = self.render(window, account)?;
                let mut text = report.text.clone();
                if let Err(error) = self.save(&report) {
                    self.store.note_unsaved_report(last.unwrap_or(now))?;
                    // An account's readers cannot correct the settings.
                    if account.is_none() {
                        text = format!("This report is not saved yet: {error:#}\n\n{text}");
                    }
                }
                for to in recipients {
                    emails.push(self.report_mail(&report, to, &text)?);
                }
            }
            self.store.finish_report(last, at, &emails, now)?;
        }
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
            for (account, _) in self.audiences() {
                self.save(&self.render(window, account)?)?;
            }
            self.store.set_unsaved_reports_after(Some(at))?;
        }
        Ok(())
    }

    /// The whole site and each account that has its own report, with who gets the mail.
    fn end_of_records(&self) -> Result<Option<UnixMs>> {
        Ok(self.store.epochs()?.iter().map(|epoch| epoch.known.end).max())
    }

    fn audiences(&self) -> Vec<(Option<&String>, &[Mailbox])> {
        let settings = &self.config.report;
        let mut audiences = vec![(None, settings.mail_to.as_slice())];
        for (account, recipients) in &settings.accounts {
            audiences.push((Some(account), recipients.0.as_slice()));
        }
        audiences
    }

    /// Keeps a report from being called incomplete for nodes that Slurm has powered down.
    fn excuse_powered_down(&self, coverage: &mut Coverage) -> Result<()> {
        if !coverage.lacking.is_empty()
            && let Some(cluster) = self.collectors_cluster()
            && let Ok(listed) = SlurmClient::new(&self.config.slurm, SLURM_DEADLINE).nodes(None)
        {
            let off = off_nodes(&listed, &SlurmConf::of(&self.config.slurm).unwrap_or_default());
            self.store.excuse_powered_down(&cluster, &off, coverage)?;
        }
        Ok(())
    }

    fn render(&self, window: Span, account: Option<&String>) -> Result<Rendered> {
        let zone = self.config.timezone;
        let books = TotalsQuery {
            window,
            by: GroupBy::User,
            scope: Scope { accounts: account.cloned().into_iter().collect(), ..Scope::default() },
        };
        let question = ReportQuery::new(books, (true, true), window.end, zone);
        let mut reply = self.ask(&question)?;
        self.excuse_powered_down(&mut reply.coverage)?;
        let report = Report::new(&question.books, reply.answer, &reply.coverage, self.config);
        let render = |format: Format| {
            let mut printer = Printer {
                out: Vec::new(),
                format,
                zone,
                header: true,
                width: Some(78),
                coverage: reply.coverage.clone(),
            };
            report::print(&mut printer, &report).map(|()| {
                anstream::adapter::strip_str(&String::from_utf8_lossy(&printer.out)).to_string()
            })
        };

        let is_days = zone.days(zone.date(window.start), 1).start == window.start;
        let safe = |name: &String| {
            format!("-{}", name.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "_"))
        };
        let stem = format!(
            "gpu-{}{}",
            zone.local(window.start).format(if is_days { "%Y-%m-%d" } else { "%Y-%m-%dT%H%M" }),
            account.map(safe).unwrap_or_default()
        );
        Ok(Rendered {
            title: report.title(),
            stem,
            text: render(Format::Table)?,
            csv: render(Format::Csv)?,
            html: report::html(&report)?,
        })
    }

    fn report_mail(&self, report: &Rendered, to: &Mailbox, text: &str) -> Result<Email> {
        let html_name = format!("{}.html", report.stem);
        let csv_name = format!("{}.csv", report.stem);
        let files = [
            (html_name.as_str(), "text/html", report.html.as_str()),
            (csv_name.as_str(), "text/csv", report.csv.as_str()),
        ];
        self.mailer.write(to, &report.title, text, &files)
    }

    fn save(&self, report: &Rendered) -> Result<()> {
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
        let unit = if self.health.is_some() { "sgpu" } else { "sgpu-collector" };
        sandbox::check_writable(&folder, "`folder` under [report]", unit)?;
        fs::create_dir_all(&folder).and_then(|()| write(&folder)).with_context(|| {
            format!("cannot write in {}, the `folder` under [report]", folder.display())
        })
    }
}
