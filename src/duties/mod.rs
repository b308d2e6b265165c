//! What a collector, or a daemon that has none, does unasked: scheduled reports, the idle policy,
//! and their mail.

mod idle;
mod reports;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tokio::sync::watch;

use crate::api::questions::{Context, reply};
use crate::api::service::Health;
use crate::api::{Question, Reply};
use crate::clock;
use crate::config::Config;
use crate::mail::Mailer;
use crate::model::{BootMs, Millis, Visible};
use crate::slurm::hostlist;
use crate::store::{Place, Store};

const TICK: Millis = Millis::seconds(5);
const QUERY_DEADLINE: Duration = Duration::from_secs(600);

struct Duties {
    config: Config,
    store: Store,
    mailer: Mailer,
    /// A daemon's own.
    health: Option<watch::Receiver<Health>>,
    /// The one whose Slurm this host can command.
    cluster: Option<String>,
    started: BootMs,
}

/// Fails only on wrong settings. Later faults are logged, and the duty tried again.
pub fn start(
    config: &Config,
    place: Place,
    health: Option<watch::Receiver<Health>>,
    cluster: Option<String>,
) -> Result<()> {
    for rules in config.idle.all() {
        hostlist::expand(&rules.exempt_nodes.join(","))
            .context("correct `exempt_nodes` under [idle]")?;
        ensure!(
            rules.cancel_after.is_none() || config.mail.domain.is_some(),
            "a warning must reach a job's owner before `cancel_after`: set `domain` under [mail]"
        );
    }
    let (mailer, config) = (Mailer::new(&config.mail)?, config.clone());
    let run = move || -> Result<()> {
        let (store, tick) =
            (Store::open(&place, config.timezone)?, TICK.min(config.idle.general.interval));
        store.follow_schedule(&config.report.schedule.key(), clock::wall())?;
        let mut duties = Duties { config, store, mailer, health, cluster, started: clock::boot() };
        let (mut next_round, mut faults) = (clock::boot(), BTreeMap::new());
        loop {
            if !duties.store.is_usable()
                && let Ok(store) = Store::open(&place, duties.config.timezone)
            {
                duties.store = store;
            }
            let mut outcomes = vec![("make the scheduled report", duties.report())];
            if clock::boot() >= next_round {
                next_round = clock::boot() + duties.config.idle.general.interval;
                outcomes.push(("apply the idle policy", duties.idle_round()));
            }
            outcomes.push(("use the outbox", duties.send_mail()));
            for (what, outcome) in outcomes {
                let fault = outcome
                    .err()
                    .map(|error| format!("cannot {what}, and will try again: {error:#}"));
                if faults.insert(what, fault.clone()).flatten() != fault {
                    fault.into_iter().for_each(|fault| tracing::warn!("{fault}"));
                }
            }
            std::thread::sleep(tick.to_duration());
        }
    };
    std::thread::Builder::new().name("duties".to_owned()).spawn(move || {
        run().inspect_err(|error| tracing::error!("no reports and no idle policy: {error:#}"))
    })?;
    Ok(())
}

impl Duties {
    fn ask<Q: Question>(&self, question: &Q) -> Result<Reply<Q::Answer>> {
        let own = self.health.as_ref().map(|health| health.borrow().status());
        let clock = self.health.is_none().then(clock::wall);
        let context =
            Context { store: &self.store, visible: &Visible::All, own, config: &self.config };
        self.store.read(QUERY_DEADLINE, clock, || reply(question, &context))
    }

    fn send_mail(&self) -> Result<()> {
        while let Some((id, letter)) = self.store.take_letter(clock::wall())? {
            let failure = self.mailer.send(&letter).err().map(|error| format!("{error:#}"));
            failure.iter().for_each(|why| {
                tracing::warn!("cannot mail {}, and will try again: {why}", letter.to)
            });
            self.store.finish_letter(id, failure.as_deref(), clock::wall())?;
        }
        Ok(())
    }
}
