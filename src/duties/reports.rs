//! Scheduled reports: for the whole site, and for each account that has someone to read one.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use lettre::message::Mailbox;

use super::Duties;
use crate::api::ReviewQuestion;
use crate::clock;
use crate::model::{BooksQuery, GroupBy, Letter, Millis, Scope, Span};
use crate::output::{Format, Printer};
use crate::report::{self, Report};

/// How long a report waits for the records of nodes that lag.
const PATIENCE: Millis = Millis::seconds(600);

impl Duties {
    /// Makes the reports that are due, those that were missed too.
    pub(super) fn report(&self) -> Result<()> {
        loop {
            let (last, now) = (self.store.reported_until()?, clock::wall());
            let after = last.unwrap_or(now);
            let Some((at, window)) = self
                .config
                .report
                .schedule
                .next(after, self.config.timezone)
                .filter(|(at, _)| *at <= now)
            else {
                return Ok(());
            };
            let has_waited = (now - at).min(clock::boot() - self.started) >= PATIENCE;
            if !has_waited && !self.store.has_booked(window.end)? {
                return Ok(());
            }
            let mut letters = self.make(window, None, &self.config.report.mail_to)?;
            for (account, to) in &self.config.report.accounts {
                letters.extend(self.make(window, Some(account), &to.0)?);
            }
            self.store.finish_report(last, at, &letters, now)?;
        }
    }

    /// Saves one report, and gives its letters.
    fn make(&self, window: Span, account: Option<&String>, to: &[Mailbox]) -> Result<Vec<Letter>> {
        let zone = self.config.timezone;
        let books = BooksQuery {
            window,
            by: GroupBy::User,
            scope: Scope { accounts: account.cloned().into_iter().collect(), ..Scope::default() },
        };
        let question = ReviewQuestion::new(books, (true, true), window.end, zone);
        let reply = self.ask(&question)?;
        let report = Report::new(&question.books, reply.answer, &reply.coverage, &self.config);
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
        let (text, csv, html) =
            (render(Format::Table)?, render(Format::Csv)?, report::html(&report)?);

        let is_days = zone.days(zone.date(window.start), 1).start == window.start;
        let safe = |name: &String| {
            format!("-{}", name.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "_"))
        };
        let stem = format!(
            "gpu-{}{}",
            zone.local(window.start).format(if is_days { "%Y-%m-%d" } else { "%Y-%m-%dT%H%M" }),
            account.map(safe).unwrap_or_default()
        );
        let folder =
            self.config.report.folder.clone().unwrap_or(self.config.state_dir.join("reports"));
        let [html_name, csv_name, text_name] =
            ["html", "csv", "txt"].map(|ending| format!("{stem}.{ending}"));
        for (name, content) in [(&html_name, &html), (&csv_name, &csv), (&text_name, &text)] {
            // The folder's own mode decides who can read them.
            let draft = folder.join(format!(".{name}.{}", uuid::Uuid::new_v4().simple()));
            let save = || {
                fs::create_dir_all(&folder)?;
                fs::write(&draft, content)?;
                fs::set_permissions(&draft, fs::Permissions::from_mode(0o644))?;
                fs::rename(&draft, folder.join(name))
            };
            save().inspect_err(|_| drop(fs::remove_file(&draft))).with_context(|| {
                format!("cannot write in {}: correct `folder` under [report]", folder.display())
            })?;
        }
        let files =
            [(html_name.as_str(), "text/html", html.as_str()), (&csv_name, "text/csv", &csv)];
        to.iter().map(|to| self.mailer.write(to, &report.title(), &text, &files)).collect()
    }
}
