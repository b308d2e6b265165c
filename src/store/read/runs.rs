//! Finds runs.

use anyhow::Result;

use crate::model::query::RunFilter;
use crate::model::{
    Boundary, ContainerName, Device, DeviceId, EpochId, HardwareEvent, HardwareEventKind,
    HoldDetail, HostDetail, Job, JobId, KnownBy, Mib, Millis, Peaks, RawJobId, RecordId,
    RecordedProcess, Run, RunDetail, RunId, Span, StrayProcess, UnixMs, Usage, Visibility,
};
use crate::store::Store;
use crate::store::sql::row::{JOB, PEAKS, SUMS, Where, columns, params};

/// SQLite takes no deeper expression.
const MAX_LISTED: usize = 900;
/// As in the index `long_run`.
const LONG: Millis = Millis::DAY;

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
}
columns!(RunRow {
    id: RunId, cluster: String, job: Job, start: Boundary, end: UnixMs, end_by: Option<KnownBy>, nodes: String,
    gpus: u32, cpu_time: Option<Millis>, ram_peak: Option<Mib>, containers: Vec<ContainerName>, peaks: Peaks,
    usage: Usage,
});

columns!(HostDetail { node: String, cpu_time: Option<Millis>, ram_peak: Option<Mib> });

impl RunRow {
    fn into_run(mut self, now: UnixMs) -> Run {
        // Slurm's count covers the nodes that we have no record of, but misses --exclusive.
        self.job.gpus = self.job.gpus.max(Some(self.gpus));
        Run {
            id: self.id,
            cluster: self.cluster,
            job: self.job,
            start: self.start,
            end: self.end_by.map(|by| Boundary { at: self.end, by }),
            elapsed: Span::new(self.start.at, self.end_by.map_or(now, |_| self.end)).len(),
            recorded_nodes: self.nodes.split_terminator(',').map(str::to_owned).collect(),
            usage: self.usage,
            peaks: self.peaks,
            cpu_time: self.cpu_time,
            ram_peak: self.ram_peak,
            containers: self.containers,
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
        // What is running now is not known to be running then.
        conditions.and(
            if window.start <= now + Millis::seconds(60) { "1 = 1" } else { "1 = 0" },
            Vec::new(),
        );
    }
    if filter.with_zero {
        conditions.and("zero_ms > 0", Vec::new());
    }
    if filter.open_only {
        conditions.and("end_ms = ?", params![UnixMs::NEVER]);
    }
    if !scope.nodes.is_empty() {
        let mut nodes = Where::default();
        nodes.one_of("s.node", &scope.nodes);
        let sql = format!(
            "EXISTS (SELECT 1 FROM record r JOIN stream s ON s.id = r.stream WHERE r.run = run.id AND {})",
            nodes.sql()
        );
        // An imported run has only its list of nodes.
        let listed = vec![
            "',' || recorded_nodes || ',' LIKE ? ESCAPE '!'";
            scope.nodes.len().min(MAX_LISTED)
        ]
        .join(" OR ");
        let patterns: Vec<String> = scope
            .nodes
            .iter()
            .take(MAX_LISTED)
            .map(|node| {
                format!("%,{},%", node.replace('!', "!!").replace('_', "!_").replace('%', "!%"))
            })
            .collect();
        conditions.and(
            &format!("{sql} OR (imported IS NOT NULL AND ({listed}))"),
            [nodes.params, params![&patterns[..]]].concat(),
        );
    }
    // A plain id is a raw id, or a whole array or heterogeneous job.
    let leaders: Vec<RawJobId> = filter.jobs.iter().map(|id| id.leader()).collect();
    let (plain, parts): (Vec<JobId>, Vec<JobId>) =
        filter.jobs.iter().partition(|id| matches!(id, JobId::Plain(_)));
    let plain: Vec<RawJobId> = plain.into_iter().map(JobId::leader).collect();
    conditions.any_of(&[("raw_id", params![&plain[..]]), ("leader_id", params![&leaders[..]])]);
    conditions.any_of(&[
        ("raw_id", params![&plain[..]]),
        ("leader_id", params![&plain[..]]),
        ("job_id", params![&parts[..]]),
    ]);
    conditions
}

impl Store {
    /// Newest first.
    pub fn runs(&self, filter: &RunFilter, visible: &Visibility) -> Result<Vec<Run>> {
        self.runs_where(self.conditions(filter, visible)?, filter.limit, self.now()?)
    }

    pub(in crate::store) fn conditions(
        &self,
        filter: &RunFilter,
        visible: &Visibility,
    ) -> Result<Where> {
        let now = self.now()?;
        let mut conditions = conditions(filter, visible, now);
        // An old window need not read every run that has ended since.
        if let Some(window) = filter.window.filter(|window| window.end < now - LONG) {
            let sql = format!(
                "SELECT MAX(end_ms) FROM run WHERE end_ms - start_ms > {LONG} AND start_ms < ?"
            );
            let last: Option<UnixMs> = self.db.one(&sql, &params![window.end])?.flatten();
            conditions.and("end_ms <= ?", params![last.max(Some(window.end + LONG))]);
        }
        Ok(conditions)
    }

    pub(in crate::store) fn run(&self, id: RunId) -> Result<Option<Run>> {
        Ok(self
            .runs_where(Where::default().and("id = ?", params![id]).clone(), None, self.now()?)?
            .pop())
    }

    fn runs_where(&self, conditions: Where, limit: Option<u32>, now: UnixMs) -> Result<Vec<Run>> {
        let sql = format!(
            "SELECT id, cluster, {JOB}, start_ms, start_by, end_ms, end_by, recorded_nodes, recorded_gpus, \
             cpu_ms, ram_peak_mib, containers, {PEAKS}, {SUMS} FROM run WHERE {} ORDER BY start_ms DESC, id DESC LIMIT ?",
            conditions.sql()
        );
        let rows: Vec<RunRow> =
            self.db.all(&sql, &[conditions.params, params![limit.unwrap_or(u32::MAX)]].concat())?;

        Ok(rows.into_iter().map(|row| row.into_run(now)).collect())
    }

    pub fn detail(&self, run: Run) -> Result<RunDetail> {
        let holds =
            self.imported_holds(run.id, Span::new(run.start.at, run.start.at + run.elapsed))?;
        let sql = "SELECT s.node, MAX(r.cpu_ms), MAX(r.ram_peak_mib) FROM record r JOIN stream s ON s.id = r.stream WHERE r.run = ? GROUP BY 1";
        let hosts = self.db.all(sql, &params![run.id])?;
        let mut detail = RunDetail { run, holds, hosts, strays: Vec::new(), timelines: Vec::new() };
        let sql = "SELECT r.stream, r.id, s.node, r.start_ms, r.end_ms FROM record r JOIN stream s ON s.id = r.stream WHERE r.run = ? ORDER BY s.node, r.stream";
        for (epoch, record, node, span) in
            self.db.all::<(EpochId, RecordId, String, Span)>(sql, &params![detail.run.id])?
        {
            let devices = self.devices(epoch)?;
            let device = |id: Option<DeviceId>| devices.iter().find(|device| Some(device.id) == id);
            let (events, mut processes) = (self.events(epoch, span)?, self.processes(epoch, span)?);
            processes.sort_by_key(|process| (process.seen.start, process.pid));
            let holds = self.holds(epoch, record)?;

            let is_held = |process: &RecordedProcess| {
                holds.iter().any(|(hold, ..)| hold.device.is_none_or(|id| id == process.device))
            };
            for process in processes
                .iter()
                .filter(|each| each.job == Some(detail.run.job.raw_id) && !is_held(each))
            {
                let stray = |device: &Device| StrayProcess {
                    node: node.clone(),
                    device: device.clone(),
                    process: process.clone(),
                };
                detail.strays.extend(device(Some(process.device)).map(stray));
            }
            detail.holds.extend(holds.into_iter().map(|(hold, (peaks, usage))| {
                let device = device(hold.device);
                let is_its = |event: &&HardwareEvent| {
                    device.is_some_and(|own| [own.id, own.card()].contains(&event.device))
                };
                let (losses, events) = events
                    .iter()
                    .filter(is_its)
                    .partition(|event| event.kind == HardwareEventKind::GpuLost);
                HoldDetail {
                    node: node.clone(),
                    events,
                    losses,
                    processes: processes
                        .iter()
                        .filter(|process| Some(process.device) == hold.device)
                        .cloned()
                        .collect(),
                    device: device.cloned(),
                    hold,
                    usage,
                    peaks,
                }
            }));
        }
        // A node that was wiped has two records of one hold.
        for later in std::mem::take(&mut detail.holds) {
            let uuid = |hold: &HoldDetail| hold.device.as_ref()?.uuid.clone();
            let is_same = |hold: &&mut HoldDetail| {
                hold.node == later.node && uuid(hold).is_some() && uuid(hold) == uuid(&later)
            };
            let Some(first) = detail.holds.iter_mut().find(is_same) else {
                detail.holds.push(later);
                continue;
            };
            first.usage += later.usage;
            first.peaks = first.peaks.max(later.peaks);
            first.events.extend(later.events);
            first.losses.extend(later.losses);
            first.processes.extend(later.processes);
        }
        Ok(detail)
    }
}
