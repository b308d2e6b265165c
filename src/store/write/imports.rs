//! Runs from `sacct`. Each is a row of `run` with no record, and has sums by day but no pages.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, ensure};

use crate::accounting::spread;
use crate::model::import::{Import, Imported, ImportedGpus};
use crate::model::replication::Owner;
use crate::model::{
    Device, DeviceId, Hold, HoldDetail, Job, JobId, KnownBy, Mib, Millis, OwnerId, Peaks, RawJobId,
    RunId, Span, UnixMs, Usage,
};
use crate::store::Store;
use crate::store::sql::row::{JOB, PEAKS, SUMS, Value, Where, params, sum_columns};

const MAX_LENGTH: &str = "longest_import_ms";
const FROM: &str = "imports_from_ms";
const UNTIL: &str = "imports_until_ms";

/// A run that has the id of one to be imported.
struct ExistingRun {
    id: RunId,
    cluster: String,
    job: Job,
    span: Span,
    /// None for a recorded run.
    gpus: Option<Vec<ImportedGpus>>,
    cpu_time: Option<Millis>,
    ram_peak: Option<Mib>,
}

type Days = BTreeMap<(UnixMs, OwnerId, String), Usage>;

/// Those by which [`is_same`] may know a job.
fn ids(job: &Job) -> impl Iterator<Item = JobId> {
    job.id.into_iter().chain((job.raw_id != RawJobId(0)).then_some(JobId::Plain(job.raw_id)))
}

/// By StartTime, or else by overlap. A recorded run may end after the next attempt has begun.
fn is_same(known: (&Job, Span), job: &Job, span: Span, is_recorded: bool) -> bool {
    let has_id = (job.id.is_some() && known.0.id == job.id)
        || (job.raw_id != RawJobId(0) && known.0.raw_id == job.raw_id);
    let keyed = is_recorded && known.0.slurm_start.is_some() && job.slurm_start.is_some();
    let overlap = known.1.within(span).len();
    has_id
        && (known.0.slurm_start == job.slurm_start
            || overlap > if keyed { Millis(span.len().0 / 2) } else { Millis::ZERO })
}

impl ExistingRun {
    /// By how much it is the same run read in another time zone, if it can be.
    fn shift(&self, run: &Import) -> Option<Millis> {
        let shift = run.span.start - self.span.start;
        let is_alike = self.gpus.is_some()
            && self.span.len() == run.span.len()
            && self.job.restart == run.job.restart;
        Some(shift).filter(|shift| {
            is_alike && shift.0 % Millis::QUARTER.0 == 0 && shift.0.abs() <= 26 * Millis::HOUR.0
        })
    }

    /// No two clusters start a job of one id and user in the same second: they are two names of one.
    fn is(&self, cluster: &str, run: &Import, shift: Option<Millis>) -> bool {
        let is_users =
            self.job.user.is_none() || run.job.user.is_none() || self.job.user == run.job.user;
        let is_shifted = shift.is_some() && self.shift(run) == shift;
        let is_twin = is_users
            && self.job.nodes == run.job.nodes
            && (is_shifted || self.job.slurm_start == run.job.slurm_start);
        (self.cluster == cluster || is_twin)
            && (is_shifted
                || is_same((&self.job, self.span), &run.job, run.span, self.gpus.is_none()))
    }

    /// What the two know together. An older or poorer dump takes nothing away.
    fn merged(&self, run: &Import) -> Import {
        let old = Import {
            cluster: None,
            job: self.job.clone(),
            span: self.span,
            gpus: self.gpus.clone().unwrap_or_default(),
            cpu_time: self.cpu_time,
            ram_peak: self.ram_peak,
        };
        let progress = |run: &Import| {
            (run.job.slurm_end.is_some(), run.job.slurm_end.is_none().then(|| run.span.len()))
        };
        let (mut merged, newer) =
            if progress(&old) > progress(run) { (run.clone(), old) } else { (old, run.clone()) };
        let detail = |run: &Import| {
            (
                run.gpus.iter().any(|gpus| gpus.utilization_percent.is_some()),
                run.job.nodes.is_some(),
            )
        };
        if merged.span.len() != newer.span.len() || detail(&newer) >= detail(&merged) {
            merged.gpus = newer.gpus;
        }
        if newer.job.slurm_end.is_some() {
            // It has ended since the older dump, even if the newer one has no state for it.
            merged.job.state = merged.job.state.filter(|state| state.is_final());
        }
        merged.job.learn(&newer.job);
        merged.job.raw_id = merged.job.raw_id.max(newer.job.raw_id);
        merged.job.slurm_end = newer.job.slurm_end.or(merged.job.slurm_end);
        Import {
            span: newer.span,
            cpu_time: newer.cpu_time.or(merged.cpu_time),
            ram_peak: newer.ram_peak.or(merged.ram_peak),
            ..merged
        }
    }

    fn equals(&self, cluster: &str, run: &Import) -> bool {
        (
            self.cluster.as_str(),
            &self.job,
            self.span,
            self.gpus.as_ref(),
            self.cpu_time,
            self.ram_peak,
        ) == (cluster, &run.job, run.span, Some(&run.gpus), run.cpu_time, run.ram_peak)
    }
}

impl Store {
    /// Adds runs, or adds to what an earlier import said of them. Recorded runs stay as they are.
    pub fn import(&self, runs: &[Import]) -> Result<Imported> {
        let clusters: Vec<String> =
            self.db.all("SELECT cluster FROM stream UNION SELECT cluster FROM owner", &[])?;
        let named = runs.iter().all(|run| run.cluster.is_some());
        ensure!(
            named || clusters.len() <= 1,
            "several clusters are stored here: say which this is with --cluster"
        );
        let default = clusters.first().map_or("default", String::as_str);

        let known = self.namesakes(runs.iter().map(|run| &run.job))?;
        let mut by_id: HashMap<JobId, Vec<&ExistingRun>> = HashMap::new();
        known
            .iter()
            .for_each(|old| ids(&old.job).for_each(|id| by_id.entry(id).or_default().push(old)));
        let mut forgotten: HashSet<RunId> = HashSet::new();
        let namesakes = |run: &Import| {
            ids(&run.job)
                .filter_map(|id| by_id.get(&id))
                .flatten()
                .copied()
                .collect::<Vec<&ExistingRun>>()
        };
        // A requeued job may seem shifted by chance, but not most jobs by the same time.
        let mut shifts: Vec<Option<Millis>> = runs
            .iter()
            .filter_map(|run| {
                namesakes(run)
                    .iter()
                    .map(|old| old.shift(run))
                    .min_by_key(|shift| shift.map_or(i64::MAX, |shift| shift.0.abs()))
            })
            .collect();
        shifts.sort_unstable();
        let shift = shifts
            .chunk_by(|a, b| a == b)
            .find(|same| same.len() > 1 && 2 * same.len() > shifts.len())
            .and_then(|same| same[0]);
        let (mut tally, mut days, mut rows) = (Imported::default(), Days::new(), Vec::new());
        let mut taken: HashMap<(&str, JobId), Vec<&Import>> = HashMap::new();
        // Of two rows for one run, the later is the newer.
        for run in runs.iter().rev() {
            let cluster = run.cluster.as_deref().unwrap_or(default);
            let twins = taken.entry((cluster, run.job.shown_id())).or_default();
            if twins.iter().any(|twin| is_same((&twin.job, twin.span), &run.job, run.span, false)) {
                tally.again += 1;
                continue;
            }
            twins.push(run);
            let mut earlier = namesakes(run);
            earlier.retain(|old| old.is(cluster, run, shift));
            // Runs that overlap only through the shift are other attempts.
            earlier.retain(|old| {
                shift.is_none_or(|shift| shift == Millis::ZERO)
                    || old.shift(run).is_none_or(|own| Some(own) == shift)
            });
            if let Some(old) = earlier.iter().find(|old| old.gpus.is_none()) {
                self.complete(old, &run.job)?;
                tally.recorded += 1;
                continue;
            }
            earlier.retain(|old| forgotten.insert(old.id));
            *if earlier.is_empty() { &mut tally.new } else { &mut tally.again } += 1;
            tally.retimed += u64::from(
                earlier.iter().any(|old| old.shift(run).is_some_and(|shift| shift != Millis::ZERO)),
            );
            let merged = earlier.first().map(|old| old.merged(run));
            let run = merged.as_ref().unwrap_or(run);
            if matches!(earlier[..], [old] if old.equals(cluster, run)) {
                continue;
            }
            earlier.iter().try_for_each(|old| self.forget(old, &mut days))?;

            let usage = self.spread(cluster, &run.job, run.span, &run.gpus, |key, part| {
                *days.entry(key).or_default() += part
            })?;
            let peaks = Peaks {
                memory: run.gpus.iter().filter_map(|gpus| gpus.memory_peak).max(),
                temperature: None,
            };
            let mut nodes: Vec<&str> = run
                .gpus
                .iter()
                .map(|gpus| gpus.node.as_str())
                .filter(|node| !node.is_empty())
                .collect();
            nodes.sort_unstable();
            nodes.dedup();
            let end_by =
                if run.job.slurm_end.is_some() { KnownBy::Slurm } else { KnownBy::LastSeen };
            rows.push(params![
                cluster,
                run.job.shown_id().leader(),
                run.job,
                run.span,
                KnownBy::Slurm,
                end_by,
                nodes.join(","),
                run.cpu_time,
                run.ram_peak,
                peaks,
                usage,
                serde_json::to_string(&run.gpus)?
            ]);
        }
        let columns = format!(
            "cluster, leader_id, {JOB}, start_ms, end_ms, start_by, end_by, recorded_nodes, cpu_ms, ram_peak_mib, {PEAKS}, {SUMS}, imported"
        );
        self.db.append(
            "run",
            &columns,
            &rows.into_iter().rev().flatten().collect::<Vec<Value>>(),
        )?;
        self.move_days(days)?;

        let bounds = [
            (MAX_LENGTH, runs.iter().map(|run| run.span.len().0).max()),
            (UNTIL, runs.iter().map(|run| run.span.end.0).max()),
        ];
        for (name, value) in bounds {
            value
                .max(self.number(name)?)
                .map(|value| self.put_setting(name, &value.to_string()))
                .transpose()?;
        }
        let first = runs.iter().map(|run| run.span.start.0).chain(self.number(FROM)?).min();
        first.map(|first| self.put_setting(FROM, &first.to_string())).transpose()?;
        Ok(tally)
    }

    /// From the first imported run to the last.
    pub fn imports_span(&self) -> Result<Option<Span>> {
        Ok(self
            .number(FROM)?
            .zip(self.number(UNTIL)?)
            .map(|(from, until)| Span::new(UnixMs(from), UnixMs(until))))
    }

    fn namesakes<'a>(
        &self,
        jobs: impl Iterator<Item = &'a Job> + Clone,
    ) -> Result<Vec<ExistingRun>> {
        let raw: Vec<RawJobId> =
            jobs.clone().map(|job| job.raw_id).filter(|id| *id != RawJobId(0)).collect();
        let shown: Vec<JobId> =
            jobs.filter_map(|job| job.id).filter(|id| !matches!(id, JobId::Plain(_))).collect();
        if raw.is_empty() && shown.is_empty() {
            return Ok(Vec::new());
        }
        let mut conditions = Where::default();
        conditions.any_of(&[("raw_id", params![&raw[..]]), ("job_id", params![&shown[..]])]);
        let sql = format!(
            "SELECT id, cluster, {JOB}, start_ms, end_ms, imported, cpu_ms, ram_peak_mib FROM run WHERE {}",
            conditions.sql()
        );
        type Row = (RunId, String, Job, Span, Option<String>, (Option<Millis>, Option<Mib>));
        let rows: Vec<Row> = self.db.all(&sql, &conditions.params)?;
        let read = |(id, cluster, job, span, gpus, (cpu_time, ram_peak)): Row| {
            Ok(ExistingRun {
                cpu_time,
                ram_peak,
                id,
                cluster,
                job,
                span,
                gpus: gpus.as_deref().map(serde_json::from_str).transpose()?,
            })
        };
        rows.into_iter().map(read).collect()
    }

    /// Gives a recorded run the name and the final state that its node never learnt.
    fn complete(&self, run: &ExistingRun, told: &Job) -> Result<()> {
        if run.span.end == UnixMs::NEVER || (run.job.name.is_some() && run.job.state.is_some()) {
            return Ok(());
        }
        let state = run.job.state.or(told.state.filter(|state| state.is_final()));
        self.db.update(
            "run",
            "name, state",
            &params![run.job.name.clone().or(told.name.clone()), state, run.id],
        )
    }

    /// Tells `add` each day's part of a run, and gives the whole.
    fn spread(
        &self,
        cluster: &str,
        job: &Job,
        span: Span,
        gpus: &[ImportedGpus],
        mut add: impl FnMut((UnixMs, OwnerId, String), Usage),
    ) -> Result<Usage> {
        let (owner, mut at) = (self.owner(cluster, &Owner::from(job))?, span.start);
        while at < span.end {
            let day = self.day(at)?;
            gpus.iter().for_each(|each| {
                add((day.start, owner, each.model.clone()), spread::part(each, span, day))
            });
            at = day.end;
        }
        Ok(gpus.iter().map(|each| spread::part(each, span, span)).sum())
    }

    fn forget(&self, run: &ExistingRun, days: &mut Days) -> Result<()> {
        self.spread(
            &run.cluster,
            &run.job,
            run.span,
            run.gpus.as_deref().unwrap_or_default(),
            |key, part| *days.entry(key).or_default() += -part,
        )?;
        self.db.execute("DELETE FROM run WHERE id = ?", &params![run.id])
    }

    fn move_days(&self, days: Days) -> Result<()> {
        let changed = days.into_iter().filter(|(_, change)| *change != Usage::default());
        let rows: Vec<Value> = changed
            .flat_map(|((day, owner, model), usage)| params![day, owner, model, usage])
            .collect();
        self.db.add("import_day", "start_ms, owner, model", sum_columns(), &rows)
    }

    /// Takes out the imported run that a record turns out to be.
    pub(in crate::store) fn replace_import(
        &self,
        cluster: &str,
        job: &Job,
        span: Span,
    ) -> Result<()> {
        let mut days = Days::new();
        for old in self.namesakes([job].into_iter())? {
            if old.gpus.is_some()
                && old.cluster == cluster
                && is_same((job, span), &old.job, old.span, true)
            {
                self.forget(&old, &mut days)?;
            }
        }
        self.move_days(days)
    }

    /// Visits the imported runs that overlap a window. `conditions` are over `o`, a run.
    pub(in crate::store) fn each_import(
        &self,
        mut conditions: Where,
        window: Span,
        mut visit: impl FnMut(&Owner, Span, &ImportedGpus),
    ) -> Result<()> {
        let Some(longest) = self.number(MAX_LENGTH)?.filter(|_| !window.is_empty()) else {
            return Ok(());
        };
        conditions.and(
            "o.imported IS NOT NULL AND o.end_ms > ? AND o.start_ms < ? AND o.end_ms <= ?",
            params![window, window.end + Millis(longest)],
        );
        let sql = format!(
            "SELECT uid, COALESCE(user_name, ''), COALESCE(account, ''), COALESCE(partition_name, ''), start_ms, end_ms, imported FROM run o WHERE {}",
            conditions.sql()
        );
        self.db.each(&sql, &conditions.params, |(owner, span, gpus): (Owner, Span, String)| {
            serde_json::from_str::<Vec<ImportedGpus>>(&gpus)?
                .iter()
                .for_each(|gpus| visit(&owner, span, gpus));
            Ok(())
        })
    }

    pub(in crate::store) fn imported_gpus(&self, run: RunId) -> Result<Vec<ImportedGpus>> {
        let text: Option<String> =
            self.db.one("SELECT imported FROM run WHERE id = ?", &params![run])?.flatten();
        Ok(text.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default())
    }

    /// A hold for each GPU of an imported run.
    pub(in crate::store) fn imported_holds(
        &self,
        run: RunId,
        span: Span,
    ) -> Result<Vec<HoldDetail>> {
        let holds = self.imported_gpus(run)?.into_iter().flat_map(|gpus| {
            let model = Some(gpus.model.clone()).filter(|model| !model.is_empty());
            let device = Device {
                id: DeviceId(0),
                uuid: None,
                parent: None,
                instance: None,
                index: None,
                minor: gpus.minor,
                model,
                memory: gpus.memory_total,
                share: gpus.share,
                managed: true,
                present: span,
            };
            let hold = HoldDetail {
                node: gpus.node.clone(),
                hold: Hold { share: Some(gpus.share), ..Hold::default() },
                device: Some(device),
                usage: spread::part(&ImportedGpus { count: 1, ..gpus.clone() }, span, span),
                peaks: Peaks { memory: gpus.memory_peak, temperature: None },
                events: Vec::new(),
                losses: Vec::new(),
                processes: Vec::new(),
            };
            std::iter::repeat_n(hold, gpus.count as usize)
        });
        Ok(holds.collect())
    }
}
