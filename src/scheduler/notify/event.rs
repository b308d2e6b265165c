//! The events that are sent, each with its JSON for the command and its text for people.
//! docs/notify.md promises these fields to scripts, so none may be renamed or removed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::model::action::{ActionKind, PolicyAction};
use crate::model::health::{Problem, Severity};
use crate::model::notification::{PendingAction, Topic};
use crate::model::{Millis, UnixMs, Zone, words};
use crate::policy::notify::problems::News;
use crate::render::views::health::PROBLEM_COLUMNS;
use crate::render::{Cell, Column, column, counted, escape_control};

/// The text of a storm lists this many of its events. Its JSON has all of them.
const MAX_LISTED_EVENTS: usize = 20;
/// A job's name is cut to this many characters in text, so that it cannot push out the rest.
const MAX_NAME_CHARS: usize = 60;

words! {
    EventKind {
        Problem = "problem",
        Cleared = "cleared",
        Stalled = "stalled",
        IdleWarning = "idle_warning",
        IdleCancellation = "idle_cancellation",
        Storm = "storm",
        Test = "test",
    }
}

words! {
    /// How urgent an event is, least first.
    Urgency {
        Info = "info",
        Warning = "warning",
        Critical = "critical",
    }
}

const JOB_COLUMNS: [Column<PolicyAction>; 12] = [
    column("job_id", "JOBID", |action| Cell::id(&action.job.shown_id().to_string())),
    column("cluster", "CLUSTER", |action| Cell::word(Some(&action.cluster))),
    column("name", "NAME", |action| Cell::text(&action.job.name)),
    column("user", "USER", |action| Cell::text(&action.job.user)),
    column("account", "ACCOUNT", |action| Cell::text(&action.job.account)),
    column("partition", "PARTITION", |action| Cell::text(&action.job.partition)),
    column("node_list", "NODES", |action| Cell::text(&action.job.nodes)),
    column("gpus", "GPUS", |action| Cell::count(action.job.gpus)),
    column("since", "SINCE", |action| Some(Cell::Instant(action.since))),
    column("evidence", "EVIDENCE", |action| Cell::word(Some(&action.evidence))),
    column("outcome", "OUTCOME", |action| Cell::text(&action.outcome)),
    column("dry_run", "DRY-RUN", |action| Some(Cell::Flag(action.is_dry_run))),
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// It stays the same when the event is sent again, so that a receiver can drop a repeat.
    id: String,
    #[serde(rename = "event")]
    kind: EventKind,
    severity: Urgency,
    time: Value,
    /// One line, with no control characters.
    pub summary: String,
    /// The summary, followed by the evidence and by what to do.
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    problem: Option<Map<String, Value>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    job: Option<Map<String, Value>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    events: Vec<Event>,
}

impl Event {
    /// The first of the `lines` is the summary.
    fn new(kind: EventKind, severity: Urgency, at: UnixMs, zone: Zone, lines: &[String]) -> Self {
        let lines: Vec<String> = lines.iter().map(|line| escape_control(line)).collect();
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            kind,
            severity,
            time: Cell::Instant(at).json(zone),
            summary: lines.first().cloned().unwrap_or_default(),
            text: lines.join("\n"),
            problem: None,
            job: None,
            events: Vec::new(),
        }
    }

    pub fn test(host: &str, now: UnixMs, zone: Zone) -> Self {
        let lines = [
            format!("Test notification from {host}"),
            "An admin ran `sgpu doctor --test-notify`. Nothing needs to be done.".to_owned(),
        ];
        Self::new(EventKind::Test, Urgency::Info, now, zone, &lines)
    }

    /// `time_to_clear` is how long the problem must stay away to count as cleared.
    pub fn of_problem(
        problem: &Problem,
        news: News,
        time_to_clear: Millis,
        now: UnixMs,
        zone: Zone,
    ) -> Self {
        let Problem { cluster, node, message, action, .. } = problem;
        let gpu = problem.gpu_index.map(|index| format!("GPU {index} of ")).unwrap_or_default();
        let what = format!("{} on {gpu}{node} ({cluster})", problem.code.word());
        let since = Cell::Instant(problem.since).human(zone);
        let wait = time_to_clear.to_text();
        let (kind, severity, label) = match (news, problem.severity) {
            (News::Cleared, _) => (EventKind::Cleared, Urgency::Info, "Cleared"),
            (News::Acknowledged, _) => (EventKind::Cleared, Urgency::Info, "Acknowledged"),
            (_, Severity::Warning) => (EventKind::Problem, Urgency::Warning, "Warning"),
            (_, Severity::Critical) => (EventKind::Problem, Urgency::Critical, "Critical"),
        };

        let mut lines = vec![format!("{label}: {what}")];
        lines.extend(match news {
            News::New => None,
            News::Returned => Some(format!(
                "This problem has come back. It must now stay away for {wait} to count as cleared."
            )),
            News::BecameCritical => Some("Until now, this was a warning.".to_owned()),
            News::Cleared => Some(format!("`sgpu health` has not listed this problem for {wait}.")),
            News::Acknowledged => {
                Some("An admin has acknowledged this problem. It may still be there.".to_owned())
            }
        });
        if kind == EventKind::Cleared {
            lines.push(format!("It began at {since}: {message}"));
        } else {
            lines.extend([format!("Since {since}: {message}"), format!("What to do: {action}")]);
        }
        let mut problem = fields(&PROBLEM_COLUMNS, problem, zone);
        problem.insert("acknowledged".to_owned(), (news == News::Acknowledged).into());
        Self { problem: Some(problem), ..Self::new(kind, severity, now, zone, &lines) }
    }

    /// Returns None for a decision to spare a job, which is not worth a notification.
    pub fn of_action(pending: &PendingAction, zone: Zone) -> Option<(Topic, Self)> {
        let action = &pending.action;
        let (kind, what) = match (action.kind, action.is_dry_run) {
            (ActionKind::Spared, _) => return None,
            (ActionKind::Stall, _) => (EventKind::Stalled, "seems to hang"),
            (ActionKind::Warning, false) => (EventKind::IdleWarning, "is warned of idle GPUs"),
            (ActionKind::Warning, true) => {
                (EventKind::IdleWarning, "would have been warned of idle GPUs (dry run)")
            }
            (ActionKind::Cancellation, true) => {
                (EventKind::IdleCancellation, "would have been cancelled as idle (dry run)")
            }
            // The owner is emailed only once the cancellation is known to have worked.
            (ActionKind::Cancellation, false) if pending.has_email => {
                (EventKind::IdleCancellation, "was cancelled as idle")
            }
            (ActionKind::Cancellation, false) => {
                (EventKind::IdleCancellation, "was to be cancelled as idle, which is not confirmed")
            }
        };
        let (topic, severity, state) = match kind {
            EventKind::Stalled => (Topic::Stalled, Urgency::Warning, "Stalled"),
            _ => (Topic::Idle, Urgency::Info, "Idle"),
        };
        let since = Cell::Instant(action.since).human(zone);
        let mut lines = vec![
            format!("{} {what}", describe_job(action)),
            format!("{state} since {since}: {}", action.evidence),
        ];
        lines.extend(action.outcome.as_ref().map(|outcome| format!("Outcome: {outcome}")));
        lines.push(format!("For details, run: sgpu job {}", action.job.shown_id()));
        let job = Some(fields(&JOB_COLUMNS, action, zone));
        Some((topic, Self { job, ..Self::new(kind, severity, action.at, zone, &lines) }))
    }

    /// Makes one event of several, which must be given oldest first.
    pub fn storm(events: Vec<Self>, at: UnixMs, zone: Zone) -> Self {
        let mut counts: BTreeMap<(Reverse<Urgency>, EventKind), u32> = BTreeMap::new();
        for event in &events {
            *counts.entry((Reverse(event.severity), event.kind)).or_default() += 1;
        }
        let severity = counts.keys().next().map_or(Urgency::Info, |(worst, _)| worst.0);
        let counts: Vec<String> = counts
            .into_iter()
            .map(|((severity, kind), count)| counted(count, noun(kind, severity.0)))
            .collect();

        // The most urgent are listed, but in the order of time: a problem can clear and return.
        let mut listed: Vec<(usize, &Self)> = events.iter().enumerate().collect();
        listed.sort_by_key(|(_, event)| Reverse(event.severity));
        let left_out = listed.split_off(listed.len().min(MAX_LISTED_EVENTS)).len();
        listed.sort_by_key(|(position, _)| *position);

        let mut lines = vec![counts.join(", ")];
        lines.extend(listed.iter().map(|(_, event)| format!("- {}", event.summary)));
        lines.extend((left_out > 0).then(|| format!("- and {left_out} more")));
        lines.push("For details, run `sgpu health` and `sgpu idle --acts`.".to_owned());
        Self { events, ..Self::new(EventKind::Storm, severity, at, zone, &lines) }
    }
}

fn noun(kind: EventKind, severity: Urgency) -> &'static str {
    match kind {
        EventKind::Problem if severity == Urgency::Critical => "critical problem",
        EventKind::Problem => "health warning",
        EventKind::Cleared => "cleared problem",
        EventKind::Stalled => "stalled job",
        EventKind::IdleWarning => "idle warning",
        EventKind::IdleCancellation => "idle cancellation",
        EventKind::Storm | EventKind::Test => "other event",
    }
}

/// Gives a text such as `Job 12 (train) of alice on lab`.
fn describe_job(action: &PolicyAction) -> String {
    let job = &action.job;
    let name = job.name.as_ref().map(|name| {
        let start: String = name.chars().take(MAX_NAME_CHARS).collect();
        format!(" ({start}{})", if start.len() < name.len() { "..." } else { "" })
    });
    let user = job.user.as_ref().map(|user| format!(" of {user}"));
    let [name, user] = [name, user].map(Option::unwrap_or_default);
    format!("Job {}{name}{user} on {}", job.shown_id(), action.cluster)
}

fn fields<R>(columns: &[Column<R>], row: &R, zone: Zone) -> Map<String, Value> {
    let value = |column: &Column<R>| (column.cell)(row).map_or(Value::Null, |cell| cell.json(zone));
    columns.iter().map(|column| (column.key.to_owned(), value(column))).collect()
}
