//! The commands that a report prints for its reader to paste.

use std::borrow::Cow;

use chrono::{NaiveTime, SecondsFormat};

use super::Report;
use crate::model::query::Scope;
use crate::model::{Run, UnixMs};
use crate::policy::report::Concern;
use crate::render::escape_control;
use crate::slurm::hostlist;

/// A command line that keeps the report's database, and gives the shell each value as it is.
struct Command<'a> {
    report: &'a Report,
    words: Vec<String>,
}

impl<'a> Command<'a> {
    fn new(report: &'a Report, name: &str) -> Self {
        Self { report, words: vec![format!("sgpu {name}")] }
    }

    fn word(mut self, word: &str) -> Self {
        self.words.push(quote(word).into_owned());
        self
    }

    /// A value that starts with a dash is joined to its flag, so that it is not taken for one.
    fn flag(mut self, flag: &str, value: &str) -> Self {
        let separator = if value.starts_with('-') { '=' } else { ' ' };
        self.words.push(format!("{flag}{separator}{}", quote(value)));
        self
    }

    /// Leaves the filter out if it has a name that cannot be typed, so the command shows more.
    fn filter(self, flag: &str, names: &[String]) -> Self {
        let can_be_typed = |name: &String| !name.contains(',') && escape_control(name) == *name;
        if names.is_empty() || !names.iter().all(can_be_typed) {
            return self;
        }
        self.flag(flag, &if flag == "-w" { hostlist::compress(names) } else { names.join(",") })
    }

    fn scope(self, scope: &Scope) -> Self {
        self.filter("-u", &scope.users)
            .filter("-A", &scope.accounts)
            .filter("-p", &scope.partitions)
            .filter("-w", &scope.nodes)
            .filter("-M", &scope.clusters)
    }

    fn period(self) -> Self {
        let zone = self.report.zone;
        let time = |at: UnixMs| match zone.local(at) {
            local if zone.instant(local.date_naive().and_time(NaiveTime::MIN)) == at => {
                local.date_naive().to_string()
            }
            local => local.to_rfc3339_opts(SecondsFormat::AutoSi, true),
        };
        let window = self.report.data.totals.window;
        self.flag("-S", &time(window.start)).flag("-E", &time(window.end))
    }

    fn finish(mut self) -> String {
        if let Some(file) = &self.report.database {
            self = self.flag("--db", &escape_control(&file.to_string_lossy()));
        }
        self.words.join(" ")
    }
}

/// `shell_words` leaves `~`, `!` and braces bare, which an interactive shell expands.
fn quote(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-+.,:/@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''")).into()
}

/// The command that shows the evidence for a recommendation.
pub fn evidence(report: &Report, concern: &Concern) -> String {
    let scope = &report.scope;
    let of_user = |user: &str| Scope { users: vec![user.to_owned()], ..scope.clone() };
    let of_nodes = |nodes: &[String]| match nodes {
        [] => scope.clone(),
        _ => Scope { nodes: nodes.to_vec(), ..scope.clone() },
    };
    let view = |name: &str, scope: &Scope| Command::new(report, name).scope(scope).period();
    let jobs_by = |column: &str, scope: &Scope| {
        view(if scope.users.is_empty() { "history -a" } else { "history" }, scope)
            .flag("--sort", &format!("-{column}"))
            .flag("--limit", "10")
            .flag("-o", &format!("jobid,name,nodes,{column}"))
    };
    let command = match concern {
        Concern::IdleUser { user, .. } if scope.users.len() == 1 => jobs_by("idle", &of_user(user)),
        Concern::IdleUser { user, .. } => view("report", &of_user(user)),
        Concern::IdleJob(run) => job(report, run),
        Concern::StalledJobs { user } => jobs_by("stalled", &of_user(user)),
        Concern::Hardware(_) => view("health", scope),
        Concern::Unavailable { nodes } if nodes.is_empty() => view("health", scope),
        // The report on these nodes has the hours. Their history then has the causes.
        Concern::Unavailable { nodes } if nodes.len() < report.data.totals.nodes.len() => {
            view("report", &of_nodes(nodes))
        }
        Concern::Unavailable { nodes } => Command::new(report, "health")
            .word(&escape_control(&hostlist::compress(nodes)))
            .filter("-M", &scope.clusters)
            .period(),
        Concern::Unmeasured { nodes } => jobs_by("unmeasured", &of_nodes(nodes)),
        Concern::OutsideSlurm { .. } => view("report --full", scope),
    };
    command.finish()
}

fn job<'a>(report: &'a Report, run: &Run) -> Command<'a> {
    let id = run.job.shown_id().to_string();
    Command::new(report, "job").word(&id).filter("-M", &report.scope.clusters)
}

/// The command that gives the facts for buying and splitting GPUs, for the report's period.
pub fn demand(report: &Report) -> String {
    Command::new(report, "demand").scope(&report.scope).period().finish()
}
