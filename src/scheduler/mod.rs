//! What a collector, or a daemon that has none, does unasked: scheduled reports, the idle policy,
//! and their mail.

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
const QUERY_DEADLINE: Duration = Duration::from_secs(600);

/// The thread that does the duties. It lives as long as the service.
struct Scheduler {
    config: Config,
    place: DbLocation,
    mailer: Mailer,
    health: Option<watch::Receiver<DaemonState>>,
    time: Box<dyn Fn() -> ServiceTime + Send>,
    started: BootMs,
    next_idle_round: BootMs,
    next_exemption_check: BootMs,
    /// What was last logged of exemptions that match nobody.
    unmatched_exemptions: Vec<String>,
    postponed: idle::Postponed,
    faults: Faults,
}

/// What the duties work with during one turn of the scheduler.
struct Duties<'a> {
    config: &'a Config,
    store: &'a Store,
    mailer: &'a Mailer,
    /// A daemon's own.
    health: Option<&'a watch::Receiver<DaemonState>>,
    /// When the service started.
    started: BootMs,
    turn_began: Clocks,
    postponed: &'a idle::Postponed,
}

/// The last error of each duty, so that a lasting one is logged once.
#[derive(Default)]
struct Faults(BTreeMap<&'static str, String>);

impl Faults {
    fn note<T>(&mut self, duty: &'static str, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => drop(self.0.remove(duty)),
            Err(error) => {
                let fault = format!("cannot {duty}, and will try again: {error:#}");
                if self.0.get(duty) != Some(&fault) {
                    tracing::warn!("{fault}");
                    self.0.insert(duty, fault);
                }
            }
        }
        outcome.ok()
    }
}

/// Fails only on wrong settings. Later faults are logged, and the duty tried again.
pub fn start(
    config: &Config,
    place: DbLocation,
    health: Option<watch::Receiver<DaemonState>>,
    time: impl Fn() -> ServiceTime + Send + 'static,
) -> Result<()> {
    for settings in config.idle.all() {
        crate::query::idle::rules(settings)?;
        ensure!(
            settings.cancel_after.is_none() || config.mail.domain.is_some(),
            "a warning must reach a job's owner before `cancel_after`: set `domain` under [mail]"
        );
    }
    let scheduler = Scheduler {
        config: config.clone(),
        place,
        mailer: Mailer::new(&config.mail)?,
        health,
        time: Box::new(time),
        started: clock::boot(),
        next_exemption_check: clock::boot(),
        unmatched_exemptions: Vec::new(),
        next_idle_round: clock::boot(),
        postponed: idle::Postponed::default(),
        faults: Faults::default(),
    };
    std::thread::Builder::new().name("duties".to_owned()).spawn(move || scheduler.run())?;
    Ok(())
}

impl Scheduler {
    /// The only place where the duties learn the time. After an error, no duty is done.
    fn wall_time(&self) -> Result<UnixMs> {
        (self.time)().trusted(clock::boot()).map_err(anyhow::Error::msg)
    }

    fn run(mut self) {
        let tick = TICK.min(self.config.idle.general.interval);
        let mut store: Option<Store> = None;
        loop {
            if !store.as_ref().is_some_and(Store::is_usable) {
                let opened = Store::open(&self.place, self.config.timezone);
                store = self.faults.note("open the store for reports and the idle policy", opened);
            }
            if let Some(store) = &store {
                self.take_turn(store);
            }
            std::thread::sleep(tick.to_duration());
        }
    }

    fn take_turn(&mut self, store: &Store) {
        let time = self.wall_time();
        let Some(wall) = self.faults.note("make reports or apply the idle policy", time) else {
            return;
        };
        let duties = Duties {
            config: &self.config,
            store,
            mailer: &self.mailer,
            health: self.health.as_ref(),
            started: self.started,
            postponed: &self.postponed,
            turn_began: Clocks { wall, boot: clock::boot() },
        };
        self.faults.note("make the scheduled report", duties.make_reports());
        self.faults.note("save the scheduled report", duties.save_unsaved_reports());
        if duties.has_idle_policy() && clock::boot() >= self.next_exemption_check {
            self.next_exemption_check = clock::boot() + Millis::HOUR;
            let unmatched = duties.in_one_snapshot(unmatched_exemptions);
            if let Some(unmatched) = self.faults.note("check the idle exemptions", unmatched)
                && unmatched != self.unmatched_exemptions
            {
                unmatched.iter().for_each(|sentence| tracing::warn!("{sentence}"));
                self.unmatched_exemptions = unmatched;
            }
        }
        if clock::boot() >= self.next_idle_round {
            self.next_idle_round = clock::boot() + self.config.idle.general.interval;
            self.faults.note("apply the idle policy", duties.idle_round());
        }
        self.faults.note("use the outbox", duties.send_mail());
    }
}

impl Duties<'_> {
    /// On a collector, the cluster whose Slurm this host can command. It is looked up each time,
    /// since a configless host may get its slurm.conf late.
    fn collectors_cluster(&self) -> Option<String> {
        if self.health.is_some() {
            return None;
        }
        self.config.cluster.clone().or_else(|| SlurmConf::of(&self.config.slurm).ok()?.cluster())
    }

    /// The time at which this turn began, advanced by the monotonic clock.
    fn now(&self) -> UnixMs {
        self.turn_began.wall + (clock::boot() - self.turn_began.boot)
    }

    fn ask<Q: Query>(&self, question: &Q) -> Result<Reply<Q::Answer>> {
        self.in_one_snapshot(|context| reply(question, context))
    }

    fn in_one_snapshot<T>(&self, queries: impl FnOnce(&QueryContext) -> Result<T>) -> Result<T> {
        let own = self.health.map(|health| health.borrow().status());
        let clock = self.health.is_none().then(|| self.now());
        let context = QueryContext {
            records: VisibleRecords::new(self.store, Visibility::All, own),
            config: self.config,
        };
        self.store.read(QUERY_DEADLINE, clock, || queries(&context))
    }
}
