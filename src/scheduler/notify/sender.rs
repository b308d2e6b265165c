//! Sends the events that wait for one destination.

use anyhow::{Context, Result};

use super::destination::Destination;
use super::event::Event;
use crate::accounting::email_retry;
use crate::config::Config;
use crate::model::notification::{Pace, QueuedEvent, QueuedEventId};
use crate::model::{Span, UnixMs};
use crate::policy::notify::pace::{self, Backlog};
use crate::render::escape_control;
use crate::scheduler::Tasks;

pub struct Sender {
    destination: Destination,
    /// It is not stored, so that a restart tries again at once: an admin may have fixed the cause.
    failure: Option<Failure>,
}

struct Failure {
    /// When the first of the attempts that failed in a row was made.
    began: UnixMs,
    pause: Span,
    /// A newer event than this ends the pause.
    newest_event: QueuedEventId,
    reason: String,
}

impl Sender {
    pub fn new(destination: Destination) -> Self {
        Self { destination, failure: None }
    }

    /// Sends messages until none is left that may go now.
    pub fn send_due(&mut self, tasks: &Tasks) -> Result<()> {
        while let Some(newest) = self.newest_unless_paused(tasks)?
            && let Some((pace, events)) = self.take_turn(tasks)?
        {
            let outcome =
                message(&events, tasks.config).and_then(|message| self.destination.send(&message));
            let name = self.destination.name();
            tasks.store.write(|| {
                if let (Ok(()), Some(last)) = (&outcome, events.last()) {
                    tasks.store.remove_sent_events(&name, last.id)?;
                }
                tasks.store.put_pace(&name, Pace { leased_until: UnixMs::EPOCH, ..pace })
            })?;
            if let Err(error) = outcome {
                self.note_failure(&error, newest, tasks.now());
                break;
            }
            if self.failure.take().is_some() {
                tracing::info!("the notify {} works again", name.0);
            }
        }
        Ok(())
    }

    /// Returns the newest event that waits. It returns None during the pause after a failure.
    fn newest_unless_paused(&mut self, tasks: &Tasks) -> Result<Option<QueuedEventId>> {
        let Some(newest) = tasks.store.newest_queued_event(&self.destination.name())? else {
            // Another collector has sent the events, or they have expired.
            self.failure = None;
            return Ok(None);
        };
        let is_paused = self.failure.as_ref().is_some_and(|failure| {
            failure.pause.contains(tasks.now()) && newest <= failure.newest_event
        });
        Ok((!is_paused).then_some(newest))
    }

    /// Leases the destination, and returns the events of its next message, if one may go now.
    fn take_turn(&self, tasks: &Tasks) -> Result<Option<(Pace, Vec<QueuedEvent>)>> {
        // A look does not need the write lock, for which the recording may be waiting.
        if self.next_turn(tasks)?.is_none() {
            return Ok(None);
        }
        tasks.store.write(|| {
            let turn = self.next_turn(tasks)?;
            if let Some((pace, _)) = &turn {
                tasks.store.put_pace(&self.destination.name(), *pace)?;
            }
            Ok(turn)
        })
    }

    fn next_turn(&self, tasks: &Tasks) -> Result<Option<(Pace, Vec<QueuedEvent>)>> {
        let name = self.destination.name();
        let mut events = tasks.store.queued_events(&name)?;
        let Some((oldest, newest)) = events.first().zip(events.last()) else { return Ok(None) };
        let backlog = Backlog {
            events: events.len(),
            oldest: oldest.posted,
            newest: newest.posted,
            has_failed: self.failure.is_some(),
        };
        let pace = tasks.store.pace(&name)?;
        let lease = self.destination.lease();
        Ok(pace::next_turn(&tasks.config.notify, backlog, pace, lease, tasks.now()).map(|turn| {
            events.truncate(turn.events);
            (turn.pace, events)
        }))
    }

    fn note_failure(&mut self, error: &anyhow::Error, newest_event: QueuedEventId, now: UnixMs) {
        // The command's output can quote a job's name.
        let reason = escape_control(&format!("{error:#}"));
        let earlier = self.failure.take();
        if earlier.as_ref().is_none_or(|earlier| earlier.reason != reason) {
            let name = self.destination.name().0;
            tracing::warn!("the notify {name} has failed, and will be tried again: {reason}");
        }
        let began = earlier.map_or(now, |earlier| earlier.began);
        let pause = Span::new(now, now + email_retry::delay(now - began));
        self.failure = Some(Failure { began, pause, newest_event, reason });
    }
}

/// One event is its own message. Several become one event that holds them all.
fn message(queued: &[QueuedEvent], config: &Config) -> Result<Event> {
    let events: Result<Vec<Event>, _> =
        queued.iter().map(|event| serde_json::from_str(&event.json)).collect();
    Ok(match <[Event; 1]>::try_from(events.context("a stored event is damaged")?) {
        Ok([event]) => event,
        Err(events) => {
            let newest = queued.iter().map(|event| event.posted).max().unwrap_or_default();
            Event::storm(events, newest, config.timezone)
        }
    })
}
