//! Finds runs, and loads the details of one.

use anyhow::Result;

use crate::model::query::{RunCursor, RunFilter};
use crate::model::{
    Boundary, ContainerName, DeviceId, EpochId, HardwareEvent, HardwareEventKind, HoldDetail,
    HostDetail, Job, JobId, KnownBy, Mib, Millis, Peaks, RawJobId, RecordId, Run, RunDetail, RunId,
    Span, StrayProcess, UnixMs, Usage, Visibility,
};
use crate::store::Store;
use crate::store::sql::row::{JOB, PEAKS, SUMS, Where, columns, params};

/// At most this many node names are matched, since SQLite limits the depth of an expression.
const MAX_NODE_PATTERNS: usize = 900;
/// A longer run is in the index `long_run`, whose definition has the same number.
const LONG_RUN: Millis = Millis::DAY;
/// Tells whether a run holds a GPU that the rule for stalls could never judge. The holds are read
/// only if the run's sums leave that open.
const HAS_UNJUDGED_GPU: &str = "CAST(CASE WHEN spin_known_ms = 0 \
    OR (allocated_ms - spin_known_ms) * (recorded_gpus + 1) < allocated_ms THEN 0 \
    ELSE (SELECT COUNT(*) FROM record r JOIN hold h ON h.stream = r.stream AND h.record = r.id \
    WHERE r.run = run.id AND h.spin_known_ms = 0) END AS BIGINT)";

struct RunRow {
    id: RunId,
    cluster: String,
    job: Job,
    start: Boundary,
    end: UnixMs,
    end_by: Option<KnownBy>,
    nodes: String,
    gpus: u32,
    cpu_time: Option<Millis>,
    ram_peak: Option<Mib>,
    containers: Vec<ContainerName>,
    peaks: Peaks,
    usage: Usage,
    has_unjudged_gpu: bool,
}
columns!(RunRow {
    id: RunId, cluster: String, job: Job, start: Boundary, end: UnixMs, end_by: Option<KnownBy>,
    nodes: String, gpus: u32, cpu_time: Option<Millis>, ram_peak: Option<Mib>,
    containers: Vec<ContainerName>, peaks: Peaks, usage: Usage, has_unjudged_gpu: bool,
});

columns!(HostDetail { node: String, cpu_time: Option<Millis>, ram_peak: Option<Mib> });

impl RunRow {
    fn into_run(mut self, now: UnixMs) -> Run {
        // Slurm's count covers the nodes that we have no record of, but misses --exclusive.
        self.job.gpus = self.job.gpus.max(Some(self.gpus));
        let recorded_nodes: Vec<String> =
            self.nodes.split_terminator(',').map(str::to_owned).collect();
        // The rule for stalls is about every GPU of a run, so it cannot judge a part of one.
        let lacks_nodes = self.job.node_count().is_some_and(|count| count > recorded_nodes.len());
        if lacks_nodes || self.has_unjudged_gpu {
            self.usage.spin.over = Millis::ZERO;
        }
        Run {
            id: self.id,
            cluster: self.cluster,
            job: self.job,
            start: self.start,
            end: self.end_by.map(|by| Boundary { at: self.end, by }),
            elapsed: Span::new(self.start.at, self.end_by.map_or(now, |_| self.end)).len(),
            recorded_nodes,
            usage: self.usage,
            peaks: self.peaks,
            cpu_time: self.cpu_time,
            ram_peak: self.ram_peak,
            containers: self.containers,
            stalls: Vec::new(),
        }
    }
}

fn conditions(filter: &RunFilter, visible: &Visibility, now: UnixMs) -> Where {
    let mut conditions = Where::default();
    let scope = &filter.scope;
    conditions
        .users("run", &scope.users)
        .one_of("account", &scope.accounts)
        .one_of("partition_name", &scope.partitions);
    conditions
        .one_of("cluster", &scope.clusters)
        .one_of("name", &filter.names)
        .one_of("qos", &filter.qos)
        .one_of("state", &filter.states);
    conditions.visible("run", visible);
    if let Some(window) = filter.window {
        conditions.and("end_ms >= ? AND start_ms < ?", params![window]);
        // A run that is open now is not known to be running in a window in the future.
        if window.start > now + Millis::seconds(60) {
            conditions.and("1 = 0", Vec::new());
        }
    }
    if let Some(RunCursor { start, id }) = filter.older_than {
        conditions.and("start_ms < ? OR (start_ms = ? AND id < ?)", params![start, start, id]);
    }
    if filter.with_zero {
        conditions.and("zero_ms > 0", Vec::new());
    }
    if filter.open_only {
        conditions.and("end_ms = ?", params![UnixMs::NEVER]);
    }
    if !scope.nodes.is_empty() {
        require_nodes(&mut conditions, &scope.nodes);
    }
    require_job_ids(&mut conditions, &filter.jobs);
    conditions
}

fn require_nodes(conditions: &mut Where, nodes: &[String]) {
    let mut recorded = Where::default();
    recorded.one_of("s.node", nodes);
    // An imported run has no records, so its list of nodes is searched.
    let escape = |node: &String| node.replace('!', "!!").replace('_', "!_").replace('%', "!%");
    let patterns: Vec<String> =
        nodes.iter().take(MAX_NODE_PATTERNS).map(|node| format!("%,{},%", escape(node))).collect();
    let is_listed = vec!["',' || recorded_nodes || ',' LIKE ? ESCAPE '!'"; patterns.len()];
    let sql = format!(
        "EXISTS (SELECT 1 FROM record r JOIN stream s ON s.id = r.stream \
         WHERE r.run = run.id AND {}) OR (imported IS NOT NULL AND ({}))",
        recorded.sql(),
        is_listed.join(" OR ")
    );
    conditions.and(&sql, [recorded.params, params![&patterns[..]]].concat());
}

/// A plain id picks the run with that raw id, or a whole array or heterogeneous job.
fn require_job_ids(conditions: &mut Where, ids: &[JobId]) {
    let leaders: Vec<RawJobId> = ids.iter().map(|id| id.leader()).collect();
    let (plain, parts): (Vec<JobId>, Vec<JobId>) =
        ids.iter().partition(|id| matches!(id, JobId::Plain(_)));
    let plain: Vec<RawJobId> = plain.into_iter().map(JobId::leader).collect();
    // The first condition lets the database use its indexes, and the second is the exact one.
    conditions.any_of(&[("raw_id", params![&plain[..]]), ("leader_id", params![&leaders[..]])]);
    conditions.any_of(&[
        ("raw_id", params![&plain[..]]),
        ("leader_id", params![&plain[..]]),
        ("job_id", params![&parts[..]]),
    ]);
}

impl Store {
    /// Returns the matching runs, newest first.
    pub fn runs(&self, filter: &RunFilter, visible: &Visibility) -> Result<Vec<Run>> {
        let window = self.window_of_page(filter, visible)?;
        let conditions = self.conditions(&RunFilter { window, ..filter.clone() }, visible)?;
        self.runs_where(conditions, filter.limit, self.now()?)
    }

    /// Narrows a filter's window to the time in which the runs of a later page can be. Runs are
    /// listed by their start and indexed by their end, so each page would else read all of them.
    fn window_of_page(&self, filter: &RunFilter, visible: &Visibility) -> Result<Option<Span>> {
        let (Some(window), Some(cursor), Some(limit), []) =
            (filter.window, filter.older_than, filter.limit, &filter.jobs[..])
        else {
            return Ok(filter.window);
        };
        let end = window.end.min(cursor.start + Millis(1));
        let window = Some(Span::new(window.start, end));
        // If `limit` runs start at some time or later, then no run of the page starts before it.
        let conditions = self.conditions(&RunFilter { window, ..filter.clone() }, visible)?;
        let sql = format!(
            "SELECT MIN(start_ms) FROM \
             (SELECT start_ms FROM run WHERE {} ORDER BY end_ms DESC LIMIT ?) AS latest",
            conditions.sql()
        );
        let earliest: Option<UnixMs> =
            self.db.value(&sql, &[conditions.params, params![limit]].concat())?;
        // A window in the future matches nothing, even if a run is dated there.
        let earliest = earliest.min(Some(self.now()?)).unwrap_or_default();
        Ok(window.map(|window| Span::new(window.start.max(earliest), end)))
    }

    pub(in crate::store) fn conditions(
        &self,
        filter: &RunFilter,
        visible: &Visibility,
    ) -> Result<Where> {
        let now = self.now()?;
        let mut conditions = conditions(filter, visible, now);
        // An old window need not read every run that has ended since.
        if let Some(window) = filter.window.filter(|window| window.end < now - LONG_RUN) {
            let sql = format!(
                "SELECT MAX(end_ms) FROM run WHERE end_ms - start_ms > {LONG_RUN} AND start_ms < ?"
            );
            let last: Option<UnixMs> = self.db.value(&sql, &params![window.end])?;
            conditions.and("end_ms <= ?", params![last.max(Some(window.end + LONG_RUN))]);
        }
        Ok(conditions)
    }

    pub(in crate::store) fn run(&self, id: RunId) -> Result<Option<Run>> {
        let mut conditions = Where::default();
        conditions.and("id = ?", params![id]);
        Ok(self.runs_where(conditions, None, self.now()?)?.pop())
    }

    fn runs_where(&self, conditions: Where, limit: Option<u32>, now: UnixMs) -> Result<Vec<Run>> {
        let sql = format!(
            "SELECT id, cluster, {JOB}, start_ms, start_by, end_ms, end_by, recorded_nodes, \
             recorded_gpus, \
             cpu_ms, ram_peak_mib, containers, {PEAKS}, {SUMS}, {HAS_UNJUDGED_GPU} \
             FROM run WHERE {} ORDER BY start_ms DESC, id DESC LIMIT ?",
            conditions.sql()
        );
        let rows: Vec<RunRow> =
            self.db.all(&sql, &[conditions.params, params![limit.unwrap_or(u32::MAX)]].concat())?;

        let mut runs: Vec<Run> = rows.into_iter().map(|row| row.into_run(now)).collect();
        self.add_stalls(&mut runs, now)?;
        Ok(runs)
    }

    pub fn detail(&self, run: Run) -> Result<RunDetail> {
        let holds =
            self.imported_holds(run.id, Span::new(run.start.at, run.start.at + run.elapsed))?;
        let sql = "SELECT s.node, MAX(r.cpu_ms), MAX(r.ram_peak_mib) FROM record r \
            JOIN stream s ON s.id = r.stream WHERE r.run = ? GROUP BY 1";
        let hosts = self.db.all(sql, &params![run.id])?;
        let mut detail = RunDetail { run, holds, hosts, strays: Vec::new(), timelines: Vec::new() };
        let sql = "SELECT r.stream, r.id, s.node, r.start_ms, r.end_ms FROM record r \
            JOIN stream s ON s.id = r.stream WHERE r.run = ? ORDER BY s.node, r.stream";
        for (epoch, record, node, span) in
            self.db.all::<(EpochId, RecordId, String, Span)>(sql, &params![detail.run.id])?
        {
            self.add_record_detail(&mut detail, epoch, record, &node, span)?;
        }
        detail.holds = join_repeated_holds(detail.holds);
        Ok(detail)
    }

    /// Adds one record's holds, and the job's processes on GPUs that it does not hold.
    fn add_record_detail(
        &self,
        detail: &mut RunDetail,
        epoch: EpochId,
        record: RecordId,
        node: &str,
        span: Span,
    ) -> Result<()> {
        let devices = self.devices(epoch)?;
        let find_device = |id: DeviceId| devices.iter().find(|device| device.id == id);
        let all_events = self.events(epoch, span)?;
        let mut processes = self.processes(epoch, span)?;
        processes.sort_by_key(|process| (process.seen.start, process.pid));
        let holds = self.holds(epoch, record)?;

        for process in processes.iter().filter(|process| process.job == Some(detail.run.job.raw_id))
        {
            // A hold whose device is not known may be on any device.
            let may_be_held =
                holds.iter().any(|(hold, _)| hold.device.is_none_or(|id| id == process.device));
            if !may_be_held && let Some(device) = find_device(process.device) {
                detail.strays.push(StrayProcess {
                    node: node.to_owned(),
                    device: device.clone(),
                    process: process.clone(),
                });
            }
        }
        let stalled = self.stalled_by_slot(&detail.run, epoch, record)?;
        for ((hold, (peaks, mut usage)), slot) in holds.into_iter().zip(0..) {
            usage.stalled = stalled.get(&slot).copied().unwrap_or_default();
            // A GPU is judged only with its whole run.
            usage.spin.over = usage.spin.over.min(detail.run.usage.spin.over);
            let device = hold.device.and_then(find_device);
            let is_on_device = |event: &&HardwareEvent| {
                device.is_some_and(|device| [device.id, device.card()].contains(&event.device))
            };
            let (losses, events) = all_events
                .iter()
                .filter(is_on_device)
                .partition(|event| event.kind == HardwareEventKind::GpuLost);
            let on_device = processes.iter().filter(|process| Some(process.device) == hold.device);
            detail.holds.push(HoldDetail {
                node: node.to_owned(),
                events,
                losses,
                processes: on_device.cloned().collect(),
                device: device.cloned(),
                hold,
                usage,
                peaks,
            });
        }
        Ok(())
    }
}

/// A node that was wiped has two records of one hold.
fn join_repeated_holds(holds: Vec<HoldDetail>) -> Vec<HoldDetail> {
    let uuid = |hold: &HoldDetail| hold.device.as_ref()?.uuid.clone();
    let mut joined: Vec<HoldDetail> = Vec::new();
    for later in holds {
        let is_same = |hold: &&mut HoldDetail| {
            hold.node == later.node && uuid(hold).is_some() && uuid(hold) == uuid(&later)
        };
        let Some(first) = joined.iter_mut().find(is_same) else {
            joined.push(later);
            continue;
        };
        first.usage += later.usage;
        first.peaks = first.peaks.max(later.peaks);
        first.events.extend(later.events);
        first.losses.extend(later.losses);
        first.processes.extend(later.processes);
    }
    joined
}
