//! The one thread that writes. It commits all the waiting batches in one transaction.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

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

const MAX_REQUESTS_PER_COMMIT: usize = 64;
/// Old samples are dropped a few nodes at a time, so that no batch waits for all of it.
const EPOCHS_PER_EXPIRY_STEP: usize = 8;
const EXPIRY_STEP_INTERVAL: Duration = Duration::from_millis(500);
const RESCUE_INTERVAL: Millis = Millis::seconds(10);

enum WriteRequest {
    Ingest { batch: Box<Batch>, received_at: Clocks, done: oneshot::Sender<Result<Ack>> },
    Retire { retirement: Retirement, done: oneshot::Sender<Result<()>> },
}

pub struct Writer {
    requests: Sender<WriteRequest>,
    pub time: watch::Receiver<ServiceTime>,
}

impl Writer {
    pub async fn start(location: DbLocation, config: &Config) -> Result<Self> {
        let thread_location = location.clone();
        let thread_config = config.clone();
        let open = move || {
            let store = Store::open(&thread_location, thread_config.timezone)?;
            let timekeeper = CollectorTime::start(&thread_config, &store)?;
            Ok((store, timekeeper))
        };
        let (store, timekeeper) = blocking(open).await?;
        let time = timekeeper.subscribe();
        let files = match &location {
            DbLocation::File(path) => Some(OpenFiles::at(path.clone())),
            DbLocation::Postgres(_) => None,
        };
        let (requests, incoming) = mpsc::channel();
        let writer_thread = WriterThread {
            store,
            location,
            config: config.clone(),
            is_failing: false,
            epochs_to_expire: Vec::new(),
            next_expiry: clock::boot(),
            time: timekeeper,
            files,
            next_rescue: clock::boot(),
        };
        std::thread::Builder::new()
            .name("write".to_owned())
            .spawn(move || writer_thread.run(&incoming))?;
        Ok(Self { requests, time })
    }

    async fn submit<T>(
        &self,
        request: impl FnOnce(oneshot::Sender<Result<T>>) -> WriteRequest,
    ) -> Result<T> {
        let (done, result) = oneshot::channel();
        // If the send fails, `done` is dropped, and the wait below fails too.
        let _ = self.requests.send(request(done));
        result
            .await
            .context("writing stopped because of a bug in sgpu; start the collector again")?
    }

    pub async fn ingest(&self, batch: Batch) -> Result<Ack> {
        let batch = Box::new(batch);
        self.submit(|done| WriteRequest::Ingest { batch, received_at: clock::both(), done }).await
    }

    pub async fn retire(&self, retirement: Retirement) -> Result<()> {
        self.submit(|done| WriteRequest::Retire { retirement, done }).await
    }
}

struct WriterThread {
    store: Store,
    location: DbLocation,
    config: Config,
    /// The last write failed. A run of failures is logged only once.
    is_failing: bool,
    /// The epochs whose samples are yet to be dropped, and up to when.
    epochs_to_expire: Vec<(NodeEpoch, UnixMs)>,
    next_expiry: BootMs,
    time: CollectorTime,
    /// This is `None` for PostgreSQL.
    files: Option<OpenFiles>,
    next_rescue: BootMs,
}

impl WriterThread {
    fn run(mut self, incoming: &Receiver<WriteRequest>) {
        let mut next_expiry_step = Instant::now();
        loop {
            notify::alive();
            let first = match incoming.recv_timeout(EXPIRY_STEP_INTERVAL) {
                Ok(request) => Some(request),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            self.time.check_clock();
            self.rescue_if_gone();
            self.handle(first.into_iter().chain(incoming.try_iter()).take(MAX_REQUESTS_PER_COMMIT));
            if next_expiry_step <= Instant::now() {
                if let Err(error) = self.expire_step() {
                    tracing::warn!("cannot drop expired records: {error:#}");
                }
                next_expiry_step = Instant::now() + EXPIRY_STEP_INTERVAL;
            }
        }
    }

    /// A reply fails only if its client has gone, so the results of replies are ignored.
    fn handle(&mut self, requests: impl Iterator<Item = WriteRequest>) {
        let mut batches = Vec::new();
        let mut replies = Vec::new();
        for request in requests {
            match request {
                // The node has given up waiting, and will send the same batch again.
                WriteRequest::Ingest { done, .. } if done.is_closed() => {}
                WriteRequest::Ingest { batch, received_at, done } => {
                    self.time.note_batch(&batch, received_at);
                    batches.push(*batch);
                    replies.push(done);
                }
                WriteRequest::Retire { retirement, done } => {
                    let _ = done.send(self.retire(retirement));
                }
            }
        }
        if batches.is_empty() {
            return;
        }
        for (done, ack) in replies.into_iter().zip(self.ingest(&batches)) {
            let _ = done.send(ack);
        }
    }

    /// Opens the store again if its connection has been lost.
    fn store(&mut self) -> Result<&Store> {
        if !self.store.is_usable() {
            self.store = Store::open(&self.location, self.config.timezone)?;
        }
        Ok(&self.store)
    }

    fn retire(&mut self, retirement: Retirement) -> Result<()> {
        let Retirement { node, cluster, at } = retirement;
        let now = self.time.now();
        let store = self.store()?;
        store.write(|| store.retire(&node, cluster.as_deref(), at, now))
    }

    /// Returns one result for each batch.
    fn ingest(&mut self, batches: &[Batch]) -> Vec<Result<Ack>> {
        self.time.check_clock();
        match self.commit_batches(batches) {
            Ok(acks) => {
                if self.is_failing {
                    tracing::info!("writing again");
                }
                self.is_failing = false;
                acks
            }
            Err(error) => {
                let fault = format!("cannot write to {}: {error:#}", self.location);
                if !self.is_failing {
                    tracing::warn!("{fault}; the nodes keep their records, and try again");
                }
                self.is_failing = true;
                batches.iter().map(|_| Err(anyhow!("{fault}"))).collect()
            }
        }
    }

    fn commit_batches(&mut self, batches: &[Batch]) -> Result<Vec<Result<Ack>>> {
        let now = self.time.now();
        let boot_id = self.time.boot_id.clone();
        self.store()?;
        let store = &self.store;
        let mut acks = store.ingest(batches, now)?;
        let tokens: Vec<&str> = batches.iter().map(|batch| batch.token.as_str()).collect();
        if let Err(error) = store.write(|| store.find_stalls(&tokens, &self.config.findings)) {
            tracing::warn!("cannot look for stalled jobs, and will try again: {error:#}");
        }
        for (ack, batch) in acks.iter_mut().zip(batches) {
            if let Ok(ack) = ack {
                ack.boot_id.clone_from(&boot_id);
                ack.report_again_soon =
                    store.wants_fresh_readings(&batch.cluster, &batch.node, now)?;
            }
        }
        Ok(acks)
    }

    /// If the database has been deleted while open, writes it back and restarts the collector.
    fn rescue_if_gone(&mut self) {
        let Some(files) = &self.files else { return };
        if !files.have_gone() || clock::boot() < self.next_rescue {
            return;
        }
        self.next_rescue = clock::boot() + RESCUE_INTERVAL;
        match files.rescue(&self.store, self.time.now()) {
            Ok(()) => {
                tracing::error!("cannot start again: {:#}", crate::sys::exec::reexec_self());
                std::process::exit(1);
            }
            Err(error) => tracing::error!("{error:#}"),
        }
    }

    fn expire_step(&mut self) -> Result<()> {
        if self.epochs_to_expire.is_empty() && clock::boot() >= self.next_expiry {
            self.next_expiry = clock::boot() + Millis::HOUR;
            let now = self.time.now();
            let retention = self.config.retention.clone();
            let store = self.store()?;
            self.epochs_to_expire = store.write(|| {
                store.expire_quarters(store.expiry_cutoff(now, retention.quarter_hours)?)?;
                let before =
                    store.expiry_cutoff(now, retention.samples.min(retention.quarter_hours))?;
                Ok(store.epochs()?.into_iter().map(|epoch| (epoch, before)).collect())
            })?;
        }
        let remaining = self.epochs_to_expire.len().saturating_sub(EPOCHS_PER_EXPIRY_STEP);
        for (mut epoch, before) in self.epochs_to_expire.split_off(remaining) {
            let store = self.store()?;
            store.write(|| store.expire_samples(&mut epoch, before))?;
        }
        Ok(())
    }
}
