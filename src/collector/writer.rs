//! The one thread that writes. It commits all the batches that have come meanwhile together.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::{oneshot, watch};

use super::time::CollectorTime;
use crate::accounting::timekeeper::ServiceTime;
use crate::api::blocking;
use crate::config::Config;
use crate::model::replication::{Ack, Batch};
use crate::model::{BootMs, Clocks, Millis, UnixMs};
use crate::store::{DbLocation, NodeEpoch, OpenFiles, Store};
use crate::sys::clock;
use crate::sys::systemd::notify;
use crate::wire::v1::Retirement;

const MAX_AT_ONCE: usize = 64;
/// Old samples are dropped a few nodes at a time, so that no batch waits for all of it.
const TIDY_AT_ONCE: usize = 8;
const TIDY_PAUSE: Duration = Duration::from_millis(500);
const RESCUE_EVERY: Millis = Millis::seconds(10);

enum WriteRequest {
    /// With our clocks at the moment when the batch was let in.
    Ingest(Box<Batch>, Clocks, oneshot::Sender<Result<Ack>>),
    Retire(Retirement, oneshot::Sender<Result<()>>),
}

pub struct Writer {
    orders: Sender<WriteRequest>,
    pub time: watch::Receiver<ServiceTime>,
}

impl Writer {
    pub async fn start(place: DbLocation, config: &Config) -> Result<Self> {
        let own_place = place.clone();
        let own_config = config.clone();
        let open = move || {
            let store = Store::open(&own_place, own_config.timezone)?;
            let keeper = CollectorTime::start(&own_config, &store)?;
            Ok((store, keeper))
        };
        let (store, keeper) = blocking(open).await?;
        let time = keeper.subscribe();
        let files = match &place {
            DbLocation::File(path) => Some(OpenFiles::at(path.clone())),
            DbLocation::Postgres(_) => None,
        };
        let (orders, incoming) = mpsc::channel();
        let pen = WriterThread {
            store,
            place,
            config: config.clone(),
            fault: None,
            untidy: Vec::new(),
            next_expiry: clock::boot(),
            time: keeper,
            files,
            next_rescue: clock::boot(),
        };
        std::thread::Builder::new().name("write".to_owned()).spawn(move || pen.run(&incoming))?;
        Ok(Self { orders, time })
    }

    async fn order<T>(
        &self,
        order: impl FnOnce(oneshot::Sender<Result<T>>) -> WriteRequest,
    ) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        let _ = self.orders.send(order(done));
        outcome
            .await
            .context("the writing stopped on a fault in sgpu; start the collector again")?
    }

    pub async fn ingest(&self, batch: Batch) -> Result<Ack> {
        self.order(|done| WriteRequest::Ingest(Box::new(batch), clock::both(), done)).await
    }

    pub async fn retire(&self, retirement: Retirement) -> Result<()> {
        self.order(|done| WriteRequest::Retire(retirement, done)).await
    }
}

struct WriterThread {
    store: Store,
    place: DbLocation,
    config: Config,
    /// Logged once for as long as it lasts.
    fault: Option<String>,
    /// The streams whose samples are yet to be dropped, and up to when.
    untidy: Vec<(NodeEpoch, UnixMs)>,
    next_expiry: BootMs,
    time: CollectorTime,
    /// None for PostgreSQL.
    files: Option<OpenFiles>,
    next_rescue: BootMs,
}

impl WriterThread {
    fn run(mut self, incoming: &Receiver<WriteRequest>) {
        let mut next_tidy = std::time::Instant::now();
        loop {
            notify::alive();
            let first = match incoming.recv_timeout(TIDY_PAUSE) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            self.time.review();
            self.rescue_if_gone();
            let (mut batches, mut waiting) = (Vec::new(), Vec::new());
            for order in first.into_iter().chain(incoming.try_iter()).take(MAX_AT_ONCE) {
                match order {
                    // Its sender has given up, and will send the same again.
                    WriteRequest::Ingest(_, _, done) if done.is_closed() => {}
                    WriteRequest::Ingest(batch, let_in, done) => {
                        self.time.hear(&batch, let_in);
                        batches.push(*batch);
                        waiting.push(done);
                    }
                    WriteRequest::Retire(Retirement { node, cluster, at }, done) => {
                        let now = self.time.now();
                        let retire = |store: &Store| {
                            store.write(|| store.retire(&node, cluster.as_deref(), at, now))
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
        self.time.review();
        let now = self.time.now();
        let boot_id = self.time.boot_id.clone();
        let acks = self.store().and_then(|store| {
            let mut acks = store.ingest(batches, now)?;
            for (ack, batch) in acks.iter_mut().zip(batches) {
                if let Ok(ack) = ack {
                    ack.boot_id.clone_from(&boot_id);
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

    fn rescue_if_gone(&mut self) {
        let Some(files) = &self.files else { return };
        if !files.have_gone() || clock::boot() < self.next_rescue {
            return;
        }
        self.next_rescue = clock::boot() + RESCUE_EVERY;
        match files.rescue(&self.store, self.time.now()) {
            Ok(()) => {
                tracing::error!("cannot start again: {:#}", crate::sys::exec::start_again());
                std::process::exit(1);
            }
            Err(error) => tracing::error!("{error:#}"),
        }
    }

    fn tidy(&mut self) -> Result<()> {
        if self.untidy.is_empty() && clock::boot() >= self.next_expiry {
            self.next_expiry = clock::boot() + Millis::HOUR;
            let now = self.time.now();
            let keep = self.config.retention.clone();
            let store = self.store()?;
            self.untidy = store.write(|| {
                store.expire_quarters(store.expiry_cutoff(now, keep.quarter_hours)?)?;
                let before = store.expiry_cutoff(now, keep.samples.min(keep.quarter_hours))?;
                Ok(store.epochs()?.into_iter().map(|epoch| (epoch, before)).collect())
            })?;
        }
        for (mut epoch, before) in
            self.untidy.split_off(self.untidy.len().saturating_sub(TIDY_AT_ONCE))
        {
            let store = self.store()?;
            store.write(|| store.expire_samples(&mut epoch, before))?;
        }
        Ok(())
    }
}
