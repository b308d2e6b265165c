//! The one thread that writes. It commits all the batches that have come meanwhile together.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::oneshot;

use crate::api::{Retirement, blocking};
use crate::clock;
use crate::config::Config;
use crate::model::{Ack, Batch, Millis, UnixMs};
use crate::store::{Place, Store, Stream};
use crate::systemd::notify;

const MOST_AT_ONCE: usize = 64;
/// Old samples are dropped a few nodes at a time, so that no batch waits for all of it.
const TIDY_AT_ONCE: usize = 8;
const TIDY_PAUSE: Duration = Duration::from_millis(500);

enum Order {
    Ingest(Box<Batch>, oneshot::Sender<Result<Ack>>),
    Retire(Retirement, oneshot::Sender<Result<()>>),
}

pub struct Writer(Sender<Order>);

impl Writer {
    pub async fn start(place: Place, config: &Config) -> Result<Self> {
        let (first, zone) = (place.clone(), config.timezone);
        let store = blocking(move || Store::open(&first, zone)).await?;
        let (orders, incoming) = mpsc::channel();
        let pen = Pen {
            store,
            place,
            config: config.clone(),
            fault: None,
            untidy: Vec::new(),
            tidied: UnixMs::EPOCH,
        };
        std::thread::Builder::new().name("write".to_owned()).spawn(move || pen.run(&incoming))?;
        Ok(Self(orders))
    }

    async fn order<T>(&self, order: impl FnOnce(oneshot::Sender<Result<T>>) -> Order) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        let _ = self.0.send(order(done));
        outcome
            .await
            .context("the writing stopped on a fault in sgpu; start the collector again")?
    }

    pub async fn ingest(&self, batch: Batch) -> Result<Ack> {
        self.order(|done| Order::Ingest(Box::new(batch), done)).await
    }

    pub async fn retire(&self, retirement: Retirement) -> Result<()> {
        self.order(|done| Order::Retire(retirement, done)).await
    }
}

struct Pen {
    store: Store,
    place: Place,
    config: Config,
    /// Logged once for as long as it lasts.
    fault: Option<String>,
    untidy: Vec<Stream>,
    tidied: UnixMs,
}

impl Pen {
    fn run(mut self, incoming: &Receiver<Order>) {
        let mut next_tidy = std::time::Instant::now();
        loop {
            notify::alive();
            let first = match incoming.recv_timeout(TIDY_PAUSE) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let (mut batches, mut waiting) = (Vec::new(), Vec::new());
            for order in first.into_iter().chain(incoming.try_iter()).take(MOST_AT_ONCE) {
                match order {
                    // Its sender has given up, and will send the same again.
                    Order::Ingest(_, done) if done.is_closed() => {}
                    Order::Ingest(batch, done) => {
                        batches.push(*batch);
                        waiting.push(done);
                    }
                    Order::Retire(Retirement { node, cluster, at }, done) => {
                        let retire = |store: &Store| {
                            store.write(|| {
                                store.retire(&node, cluster.as_deref(), at, clock::wall())
                            })
                        };
                        let _ = done.send(self.store().and_then(retire));
                    }
                }
            }
            if !batches.is_empty() {
                waiting
                    .into_iter()
                    .zip(self.ingest(&batches))
                    .for_each(|(done, ack)| drop(done.send(ack)));
            }
            if next_tidy <= std::time::Instant::now() {
                self.tidy().unwrap_or_else(|error| {
                    tracing::warn!("cannot drop expired records: {error:#}")
                });
                next_tidy = std::time::Instant::now() + TIDY_PAUSE;
            }
        }
    }

    fn store(&mut self) -> Result<&Store> {
        if !self.store.is_usable() {
            self.store = Store::open(&self.place, self.config.timezone)?;
        }
        Ok(&self.store)
    }

    fn ingest(&mut self, batches: &[Batch]) -> Vec<Result<Ack>> {
        let now = clock::wall();
        let acks = self.store().and_then(|store| {
            let mut acks = store.ingest(batches, now)?;
            for (ack, batch) in acks.iter_mut().zip(batches) {
                if let Ok(ack) = ack {
                    ack.report_again_soon =
                        store.wants_fresh_readings(&batch.cluster, &batch.node, now)?;
                }
            }
            Ok(acks)
        });
        let fault =
            acks.as_ref().err().map(|error| format!("cannot write to {}: {error:#}", self.place));
        match (&fault, &self.fault) {
            (Some(fault), None) => {
                tracing::warn!("{fault}; the nodes keep their records, and try again")
            }
            (None, Some(_)) => tracing::info!("writing again"),
            _ => {}
        }
        self.fault.clone_from(&fault);
        acks.unwrap_or_else(|_| {
            batches
                .iter()
                .map(|_| Err(anyhow!("{}", fault.as_deref().unwrap_or_default())))
                .collect()
        })
    }

    fn tidy(&mut self) -> Result<()> {
        let (now, keep) = (clock::wall(), self.config.retention.clone());
        if self.untidy.is_empty() && now - self.tidied >= Millis::HOUR {
            self.tidied = now;
            let store = self.store()?;
            self.untidy = store.write(|| {
                store.expire_quarters(now - keep.quarter_hours).and_then(|()| store.streams())
            })?;
        }
        for stream in self.untidy.split_off(self.untidy.len().saturating_sub(TIDY_AT_ONCE)) {
            let store = self.store()?;
            store.write(|| {
                store.expire_samples(&mut { stream }, now - keep.samples.min(keep.quarter_hours))
            })?;
        }
        Ok(())
    }
}
