//! What a collector, or a daemon that has none, does on a timer: it makes scheduled reports,
//! applies the idle policy, and sends the emails of both.

mod idle;
mod outbox;
mod reports;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::watch;

use crate::accounting::timekeeper::ServiceTime;
use crate::config::Config;
use crate::mail::Mailer;
use crate::model::query::Reply;
use crate::model::{BootMs, Clocks, Millis, UnixMs, Visibility};
use crate::query::access::VisibleRecords;
use crate::query::idle::unmatched_exemptions;
use crate::query::service::DaemonState;
use crate::query::{Query, QueryContext, reply};
use crate::slurm::conf::SlurmConf;
use crate::store::{DbLocation, Store};
use crate::sys::clock;

const TICK: Millis = Millis::seconds(5);
const QUERY_TIMEOUT: Duration = Duration::from_secs(600);

/// The thread that runs the scheduled tasks. It lives as long as the service.
struct Scheduler {
    config: Config,
    location: DbLocation,
    mailer: Mailer,
    daemon_state: Option<watch::Receiver<DaemonState>>,
    time: Box<dyn Fn() -> ServiceTime + Send>,
    started: BootMs,
    next_idle_round: BootMs,
    next_exemption_check: BootMs,
    /// The last warnings that were logged about exemptions that match nobody.
    unmatched_exemptions: Vec<String>,
    postponed: idle::PostponedRuns,
    last_errors: LastErrors,
}

/// The scheduled tasks, with everything that they use during one tick of the scheduler.
struct Tasks<'a> {
    config: &'a Config,
    store: &'a Store,
    mailer: &'a Mailer,
    /// This is set in a daemon, and is None in a collector.
    daemon_state: Option<&'a watch::Receiver<DaemonState>>,
    /// When the service started.
    started: BootMs,
    tick_began: Clocks,
    postponed: &'a idle::PostponedRuns,
}

/// The last error of each task, so that an error that repeats is logged only once.
#[derive(Default)]
struct LastErrors(BTreeMap<&'static str, String>);

impl LastErrors {
    fn log_failure<T>(&mut self, task: &'static str, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => {
                self.0.remove(task);
            }
            Err(error) => {
                let fault = format!("cannot {task}, and will try again: {error:#}");
                if self.0.get(task) != Some(&fault) {
                    tracing::warn!("{fault}");
                    self.0.insert(task, fault);
                }
            }
        }
        outcome.ok()
    }
}

/// Starts the scheduler's thread. This fails only on wrong settings. A task that fails later is
/// logged and tried again.
pub fn start(
    config: &Config,
    location: DbLocation,
    daemon_state: Option<watch::Receiver<DaemonState>>,
    time: impl Fn() -> ServiceTime + Send + 'static,
) -> Result<()> {
    for settings in config.idle.all() {
        crate::query::idle::rules(settings)?;
        ensure!(
            settings.cancel_after.is_none() || config.mail.domain.is_some(),
            "`cancel_after` is set, but sgpu cannot email a warning to a job's owner first: \
             set `domain` under [mail]"
        );
    }
    let scheduler = Scheduler {
        config: config.clone(),
        location,
        mailer: Mailer::new(&config.mail)?,
        daemon_state,
        time: Box::new(time),
        started: clock::boot(),
        next_exemption_check: clock::boot(),
        unmatched_exemptions: Vec::new(),
        next_idle_round: clock::boot(),
        postponed: idle::PostponedRuns::default(),
        last_errors: LastErrors::default(),
    };
    std::thread::Builder::new().name("scheduler".to_owned()).spawn(move || scheduler.run())?;
    Ok(())
}

impl Scheduler {
    /// All tasks get the time from here. If the time cannot be trusted, no task runs.
    fn wall_time(&self) -> Result<UnixMs> {
        (self.time)().trusted(clock::boot()).map_err(anyhow::Error::msg)
    }

    fn run(mut self) {
        let tick = TICK.min(self.config.idle.general.interval);
        let mut store: Option<Store> = None;
        loop {
            if !store.as_ref().is_some_and(Store::is_usable) {
                let opened = Store::open(&self.location, self.config.timezone);
                store = self
                    .last_errors
                    .log_failure("open the store for reports and the idle policy", opened);
            }
            if let Some(store) = &store {
                self.run_tasks(store);
            }
            std::thread::sleep(tick.to_duration());
        }
    }

    fn run_tasks(&mut self, store: &Store) {
        let time = self.wall_time();
        let Some(wall) =
            self.last_errors.log_failure("make reports or apply the idle policy", time)
        else {
            return;
        };
        let tasks = Tasks {
            config: &self.config,
            store,
            mailer: &self.mailer,
            daemon_state: self.daemon_state.as_ref(),
            started: self.started,
            postponed: &self.postponed,
            tick_began: Clocks { wall, boot: clock::boot() },
        };
        self.last_errors.log_failure("make the scheduled report", tasks.make_reports());
        self.last_errors.log_failure("save the scheduled report", tasks.save_unsaved_reports());
        if tasks.has_idle_policy() && clock::boot() >= self.next_exemption_check {
            self.next_exemption_check = clock::boot() + Millis::HOUR;
            let unmatched = tasks.in_one_snapshot(unmatched_exemptions);
            if let Some(unmatched) =
                self.last_errors.log_failure("check the idle exemptions", unmatched)
                && unmatched != self.unmatched_exemptions
            {
                for warning in &unmatched {
                    tracing::warn!("{warning}");
                }
                self.unmatched_exemptions = unmatched;
            }
        }
        if clock::boot() >= self.next_idle_round {
            self.next_idle_round = clock::boot() + self.config.idle.general.interval;
            self.last_errors.log_failure("apply the idle policy", tasks.run_idle_round());
        }
        self.last_errors.log_failure("send the emails in the outbox", tasks.send_emails());
    }
}

impl Tasks<'_> {
    /// On a collector, the cluster whose Slurm this host can command. It is looked up each time,
    /// since a configless host may get its slurm.conf late.
    fn collector_cluster(&self) -> Option<String> {
        if self.is_daemon() {
            return None;
        }
        self.config.cluster.clone().or_else(|| self.slurm_conf()?.cluster())
    }

    fn slurm_conf(&self) -> Option<SlurmConf> {
        SlurmConf::of(&self.config.slurm)
            .inspect_err(|error| tracing::debug!("cannot read slurm.conf: {error:#}"))
            .ok()
    }

    fn is_daemon(&self) -> bool {
        self.daemon_state.is_some()
    }

    /// The time at which this tick began, advanced by the monotonic clock.
    fn now(&self) -> UnixMs {
        self.tick_began.wall + (clock::boot() - self.tick_began.boot)
    }

    fn query<Q: Query>(&self, query: &Q) -> Result<Reply<Q::Answer>> {
        self.in_one_snapshot(|context| reply(query, context))
    }

    fn in_one_snapshot<T>(&self, queries: impl FnOnce(&QueryContext) -> Result<T>) -> Result<T> {
        let local_status = self.daemon_state.map(|state| state.borrow().status());
        let clock = if self.is_daemon() { None } else { Some(self.now()) };
        let context = QueryContext {
            records: VisibleRecords::new(self.store, Visibility::All, local_status),
            config: self.config,
        };
        self.store.read(QUERY_TIMEOUT, clock, || queries(&context))
    }
}
