//! What a collector, or a daemon that has none, does on a timer: it makes scheduled reports,
//! applies the idle policy, and sends the emails of both. Notifications, and the reading
//! of slurmdbd's accounts, have threads of their own.

mod accounts;
mod budgets;
mod idle;
pub mod notify;
mod outbox;
mod queue_waits;
mod reports;
mod statements;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::watch;

pub use queue_waits::listing_channel;

use crate::accounting::timekeeper::ServiceTime;
use crate::config::Config;
use crate::mail::Mailer;
use crate::model::query::Reply;
use crate::model::waiting::QueueListing;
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

/// What the threads of the scheduler know of the daemon or the collector in which they run.
#[derive(Clone)]
struct Service {
    config: Arc<Config>,
    location: DbLocation,
    mailer: Arc<Mailer>,
    daemon_state: Option<watch::Receiver<DaemonState>>,
    time: Arc<dyn Fn() -> ServiceTime + Send + Sync>,
    started: BootMs,
}

/// What the thread that makes reports and applies the idle policy keeps from tick to tick.
struct Scheduler {
    next_idle_round: BootMs,
    next_exemption_check: BootMs,
    budgets: budgets::BudgetChecks,
    /// The last warnings that were logged about exemptions that match nobody.
    unmatched_exemptions: Vec<String>,
    /// True if notifications are off, until what they left in the store has been removed.
    must_forget_notifications: bool,
    waits: queue_waits::WaitRecorder,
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

/// Starts the scheduler's threads. This fails only on wrong settings. A task that fails later is
/// logged and tried again.
pub fn start(
    config: &Config,
    location: DbLocation,
    daemon_state: Option<watch::Receiver<DaemonState>>,
    listings: Receiver<QueueListing>,
    time: impl Fn() -> ServiceTime + Send + Sync + 'static,
) -> Result<()> {
    for settings in config.idle.all() {
        crate::query::idle::rules(settings)?;
        ensure!(
            settings.cancel_after.is_none() || config.mail.domain.is_some(),
            "`cancel_after` is set, but sgpu cannot email a warning to a job's owner first: \
             set `domain` under [mail]"
        );
    }
    ensure!(
        !config.report.mail_users || config.mail.domain.is_some(),
        "`mail_users` is set under [report], but sgpu does not know the users' addresses: set \
         `domain` under [mail]"
    );
    let service = Service {
        config: Arc::new(config.clone()),
        location,
        mailer: Arc::new(Mailer::new(&config.mail)?),
        daemon_state,
        time: Arc::new(time),
        started: clock::boot(),
    };
    if config.notify.is_on() {
        notify::start(&service)?;
    }
    let mut scheduler = Scheduler {
        next_exemption_check: clock::boot(),
        unmatched_exemptions: Vec::new(),
        budgets: budgets::BudgetChecks::default(),
        next_idle_round: clock::boot(),
        must_forget_notifications: !config.notify.is_on(),
        waits: queue_waits::WaitRecorder::new(listings, config.slurm.interval),
    };
    let thread = Thread {
        name: "scheduler",
        tick: TICK.min(config.idle.general.interval),
        work: "make reports or apply the idle policy",
    };
    let mut account_reader = accounts::PendingReader::new(service.clone());
    service.repeat(thread, move |tasks, errors| {
        errors.log_failure("start reading the accounts", account_reader.start_if_needed(tasks));
        scheduler.run_tasks(tasks, errors);
    })
}

/// One thread of the scheduler.
struct Thread {
    name: &'static str,
    /// The pause between two runs of its tasks.
    tick: Millis,
    /// What its tasks do, in words that follow "cannot" in the log.
    work: &'static str,
}

impl Service {
    /// Starts a thread that runs some tasks again and again, on its own connection to the store,
    /// for as long as the service lives. No task runs while the time cannot be trusted.
    fn repeat(
        &self,
        thread: Thread,
        mut run_tasks: impl FnMut(&Tasks, &mut LastErrors) + Send + 'static,
    ) -> Result<()> {
        let service = self.clone();
        let run = move || {
            let postponed = idle::PostponedRuns::default();
            let mut errors = LastErrors::default();
            let mut store: Option<Store> = None;
            loop {
                let tasks = service.prepare_tick(&mut store, &postponed);
                if let Some(tasks) = errors.log_failure(thread.work, tasks) {
                    run_tasks(&tasks, &mut errors);
                }
                std::thread::sleep(thread.tick.to_duration());
            }
        };
        std::thread::Builder::new().name(thread.name.to_owned()).spawn(run)?;
        Ok(())
    }

    /// Opens the store if it is not open or its connection is lost, and reads the time.
    fn prepare_tick<'a>(
        &'a self,
        store: &'a mut Option<Store>,
        postponed: &'a idle::PostponedRuns,
    ) -> Result<Tasks<'a>> {
        let usable = match store.take().filter(Store::is_usable) {
            Some(usable) => usable,
            None => Store::open(&self.location, self.config.timezone)?,
        };
        let store = store.insert(usable);
        let wall = (self.time)().trusted(clock::boot()).map_err(anyhow::Error::msg)?;
        Ok(Tasks {
            config: &self.config,
            store,
            mailer: &self.mailer,
            daemon_state: self.daemon_state.as_ref(),
            started: self.started,
            postponed,
            tick_began: Clocks { wall, boot: clock::boot() },
        })
    }
}

impl Scheduler {
    fn run_tasks(&mut self, tasks: &Tasks, errors: &mut LastErrors) {
        if self.must_forget_notifications {
            let forgotten = tasks.store.forget_notifications();
            self.must_forget_notifications =
                errors.log_failure("turn notifications off", forgotten).is_none();
        }
        errors.log_failure("record why jobs wait", self.waits.record(tasks));
        errors.log_failure("make the scheduled report", tasks.make_reports());
        errors.log_failure("save the scheduled report", tasks.save_unsaved_reports());
        errors.log_failure("mail the monthly statements", tasks.mail_statements());
        if tasks.has_idle_policy() && clock::boot() >= self.next_exemption_check {
            self.next_exemption_check = clock::boot() + Millis::HOUR;
            let unmatched = tasks.in_one_snapshot(unmatched_exemptions);
            if let Some(unmatched) = errors.log_failure("check the idle exemptions", unmatched)
                && unmatched != self.unmatched_exemptions
            {
                for warning in &unmatched {
                    tracing::warn!("{warning}");
                }
                self.unmatched_exemptions = unmatched;
            }
        }
        if clock::boot() >= self.next_idle_round {
            self.next_idle_round = clock::boot() + tasks.config.idle.general.interval;
            errors.log_failure("record stalled jobs", tasks.record_stalls());
            errors.log_failure("apply the idle policy", tasks.run_idle_round());
        }
        if self.budgets.is_due(tasks.config) {
            errors.log_failure("check the budgets", self.budgets.check(tasks));
        }
        errors.log_failure("send the emails in the outbox", tasks.send_emails());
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
