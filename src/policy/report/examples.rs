//! The data of reports, for tests.

use crate::model::health::{Problem, ProblemCode, ProblemId, Severity};
use crate::model::report::{Group, GroupKey, Overview, ReportData, UsageTotals};
use crate::model::{
    Boundary, Integral, Job, KnownBy, Metric, Millis, RawJobId, Run, Span, UnixMs, Usage,
};

/// Monday, 2026-03-02, in UTC.
const MONDAY: UnixMs = UnixMs(1_772_409_600_000);

pub fn hours(count: i64) -> Millis {
    Millis(count * Millis::HOUR.0)
}

pub fn usage(gpu_hours: i64, utilization_percent: i64) -> Usage {
    let allocated = hours(gpu_hours);
    let mut usage = Usage { allocated, ..Usage::default() };
    usage.metrics[Metric::Utilization] =
        Integral { over: allocated, amount: allocated.0 * utilization_percent / 100 };
    usage
}

pub fn groups(named: &[(&str, Usage)]) -> Vec<Group> {
    let group = |(name, usage): &(&str, Usage)| Group {
        key: GroupKey::Named((*name).to_owned()),
        usage: *usage,
    };
    named.iter().map(group).collect()
}

pub fn totals(weeks_ago: i64, users: &[(&str, Usage)]) -> UsageTotals {
    let start = MONDAY - hours(168 * weeks_ago);
    UsageTotals {
        window: Span::new(start, start + hours(168)),
        rounded: false,
        usage: users.iter().map(|(_, usage)| *usage).sum(),
        capacity: None,
        groups: groups(users),
        outside: Vec::new(),
        nodes: Vec::new(),
        first_record: Some(UnixMs::EPOCH),
    }
}

pub fn week_of(users: &[(&str, Usage)]) -> ReportData {
    ReportData {
        totals: totals(0, users),
        before: None,
        other_groupings: Vec::new(),
        most_idle_runs: Vec::new(),
        waits: Vec::new(),
        memory: Vec::new(),
        faulty_gpus: Vec::new(),
        chart: None,
        overview: Some(Overview::default()),
        billable: None,
    }
}

pub fn run(id: u32, user: &str, usage: Usage) -> Run {
    Run {
        id: Default::default(),
        cluster: "lab".to_owned(),
        job: Job { raw_id: RawJobId(id), user: Some(user.to_owned()), ..Job::default() },
        start: Boundary { at: MONDAY, by: KnownBy::Hook },
        end: None,
        elapsed: usage.allocated,
        recorded_nodes: Vec::new(),
        usage,
        peaks: Default::default(),
        cpu_time: None,
        ram_peak: None,
        containers: Vec::new(),
        stalls: Vec::new(),
    }
}

pub fn problem(node: &str, severity: Severity) -> Problem {
    Problem {
        id: ProblemId(1),
        subject: ProblemId(1),
        cluster: "lab".to_owned(),
        node: node.to_owned(),
        gpu_index: None,
        gpu_uuid: None,
        code: ProblemCode::GpuLost,
        severity,
        since: MONDAY,
        occurrences: 1,
        message: "GPU 3 is lost: the driver can no longer reach it.".to_owned(),
        action: String::new(),
        command: None,
        jobs: None,
    }
}
