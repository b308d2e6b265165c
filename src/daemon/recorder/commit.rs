//! Puts what the recorder knows in the store. If a commit fails, nothing is forgotten, and the
//! next tries again.

use anyhow::{Result, bail};

use super::{BOOK_EVERY, Recorder};
use crate::accounting::redating;
use crate::accounting::run_evidence::{self, RunEvidence};
use crate::accounting::totals::HoldSpan;
use crate::daemon::collector_state::Backlog;
use crate::model::{Millis, Span, UnixMs};
use crate::store::NodeEpoch;

/// How long readings stay at full resolution, and how long at most while commits fail.
const TRACE: Millis = Millis::seconds(120);
const MAX_TRACE: Millis = Millis::HOUR;

impl Recorder {
    pub fn is_booked(&self) -> bool {
        self.epoch.known.end >= self.horizon
    }

    /// Stores the samples if an interval has ended, and everything if `book` is set or it is due.
    /// On success, all that hooks have told is in the store. Gives true if there was news.
    pub fn commit(&mut self, book: bool) -> Result<bool> {
        if let Some(error) = &self.failed_read {
            bail!("some evidence could not be read, so a run might be recorded twice: {error:#}");
        }
        self.watch.complete_names();
        if let Some(current) = self.uptime.last_mut() {
            current.span.end = current.span.start.max(self.horizon);
        }
        let changed: Vec<&RunEvidence> = self
            .reconciler
            .tracks()
            .filter(|track| self.stored_tracks.get(&track.id) != Some(track))
            .collect();
        let news = changed.iter().any(|track| {
            self.stored_tracks.get(&track.id).is_none_or(|stored| track.has_news_since(stored))
        }) || self.inventory.devices != self.stored_devices
            || self.uptime.len() > 1
            || !self.events.is_empty()
            || self.reach.max(self.floor) < self.epoch.known.start;
        let mut dating = self.dating.clone();
        dating.note_progress(self.horizon);
        let gap = dating.take_bookable_gap(self.timebase.boot_time_of(self.horizon));
        let book =
            book || news || gap.is_some() || self.horizon - self.epoch.known.end >= BOOK_EVERY;
        if !book && self.trace.boundary(self.horizon) <= self.committed {
            return Ok(false);
        }

        let was =
            |track: &RunEvidence| self.stored_tracks.get(&track.id).and_then(RunEvidence::record);
        let mut spans: Vec<Span> = changed
            .iter()
            .flat_map(|track| run_evidence::affected(was(track).as_ref(), track.record().as_ref()))
            .collect();
        let earliest = spans.iter().map(|span| span.start).min().unwrap_or(UnixMs::NEVER);
        let recut = Span::new(self.trace.boundary(self.uncut.min(earliest)), self.horizon);
        let records = self
            .reconciler
            .tracks()
            .filter(|track| track.end().is_none_or(|end| end.at >= recut.start))
            .filter_map(RunEvidence::record);
        let claims: Vec<HoldSpan> = records
            .flat_map(|record| HoldSpan::all_of(&record).collect::<Vec<HoldSpan>>())
            .collect();
        let series = self.trace.cut(recut, &claims, &self.inventory);
        self.unbooked = self.unbooked.min(recut.start);

        let mut epoch = self.epoch.clone();
        let tidy = book && self.horizon - self.tidied >= Millis::HOUR;
        if book {
            let reach = self.reach.min(earliest.max(epoch.earliest_adoption())).max(self.floor);
            epoch.known = Span::new(epoch.known.start.min(reach), self.horizon);
            spans.extend([
                Span::new(epoch.known.start, self.epoch.known.start),
                Span::new(self.unbooked, self.horizon),
            ]);
            spans.extend(gap);
            spans = redating::outside_gaps(spans, &dating.gaps);
        }
        let (store, mut backlog_problem) = (&self.store, None);
        let registry = serde_json::to_string(&self.registry.bindings)?;
        let written = store.write(|| {
            store.put_samples(recut.start, &series)?;
            if !book {
                return Ok(());
            }
            store.put_epoch(&epoch)?;
            dating.save(store, &self.boot_id, self.timebase)?;
            self.identity.save(store)?;
            store.put_setting("acked", &self.acked.to_string())?;
            if registry != self.stored_registry {
                store.put_setting("containers", &registry)?;
            }
            let mut devices = self
                .inventory
                .devices
                .iter()
                .filter(|device| !self.stored_devices.contains(device));
            devices.try_for_each(|device| store.put_device(epoch.id, device))?;
            self.uptime.iter().try_for_each(|uptime| store.put_uptime(epoch.id, uptime))?;
            store.put_processes(epoch.id, self.watch.unstored())?;
            self.events.iter().try_for_each(|event| store.put_event(epoch.id, event))?;
            changed.iter().try_for_each(|track| store.put_track(&epoch, track))?;
            store.rebook(&epoch, &spans)?;
            store.seal(epoch.id, self.trace.start())?;
            if tidy {
                backlog_problem = self.expire(&mut epoch)?;
            }
            Ok(())
        });
        self.trace.forget_before(self.horizon - if written.is_ok() { TRACE } else { MAX_TRACE });
        written?;

        (self.uncut, self.committed) = (self.horizon, self.horizon);
        if book {
            self.stored_tracks.extend(changed.into_iter().map(|track| (track.id, track.clone())));
            self.booked(epoch, tidy);
            self.stored_registry = registry;
            self.dating = dating;
        }
        if tidy {
            self.backlog_problem = backlog_problem;
        }
        Ok(news)
    }

    pub fn close(mut self) -> Result<()> {
        self.commit(true)?;
        self.store.checkpoint()
    }

    /// Drops what is past its retention, but for what the collector still lacks.
    fn expire(&self, epoch: &mut NodeEpoch) -> Result<Option<String>> {
        let (keep, collector) = (&self.config.retention, &self.config.collector);
        let (unsent, days) = if collector.urls().is_empty() {
            (UnixMs::NEVER, Vec::new())
        } else {
            self.store.backlog(epoch, self.acked)?
        };
        let backlog = Backlog::new(unsent, &days, i64::from(collector.backlog_mib) << 20);
        let cutoff = |keep: Millis| self.store.expiry_cutoff(self.horizon, keep);
        let samples = cutoff(keep.samples.min(keep.quarter_hours))?.min(backlog.keep_from);
        for mut former in self.store.epochs()?.into_iter().filter(|each| each.id != epoch.id) {
            self.store.expire_samples(&mut former, samples)?;
        }
        self.store.expire_samples(epoch, samples)?;
        self.store
            .expire_quarters(cutoff(keep.quarter_hours)?.min(unsent).min(backlog.keep_from))?;
        Ok(backlog.problem)
    }

    fn booked(&mut self, epoch: NodeEpoch, tidied: bool) {
        (self.epoch, self.unbooked) = (epoch, self.horizon);
        self.tidied = if tidied { self.horizon } else { self.tidied };
        self.stored_devices.clone_from(&self.inventory.devices);
        self.uptime.drain(..self.uptime.len() - 1);
        self.events.clear();
        self.watch.stored();
        self.reconciler
            .expire(self.horizon, |track| self.stored_tracks.get(&track.id) == Some(track));
        self.stored_tracks.retain(|_, track| self.reconciler.knows(track.job.raw_id));
    }
}
