//! Tells a site's admins of problems, stalled jobs and idle actions, by mail and through a command.
//!
//! An event is queued for each destination in the transaction that records it as announced, so a
//! restart neither loses nor repeats it. Each destination has a thread of its own that sends its
//! queue, so one that hangs delays nothing else.

mod actions;
mod command;
mod destination;
mod event;
mod problems;
mod sender;
mod test_route;

use anyhow::Result;

pub use command::check_program;
pub use test_route::routes;

use super::{Service, TICK, Tasks, Thread};
use crate::accounting::email_retry::GIVE_UP_AFTER;
use crate::model::Millis;
use crate::model::notification::{DestinationName, Look, Topic};
use crate::render::counted;
use crate::sys::clock;
use destination::Destination;
use event::Event;
use sender::Sender;

/// An hourly look that has failed is tried again after this time.
const RETRY_HOURLY_LOOK: Millis = Millis::seconds(300);

/// The queues of all destinations.
#[derive(Clone)]
struct Queues(Vec<DestinationName>);

impl Queues {
    /// Call it within a write.
    fn add(&self, tasks: &Tasks, event: &Event) -> Result<()> {
        let json = serde_json::to_string(event)?;
        self.0.iter().try_for_each(|to| tasks.store.queue_event(to, &json, tasks.now()))
    }
}

/// Starts the threads that find events and those that send them.
pub(super) fn start(service: &Service) -> Result<()> {
    let settings = &service.config.notify;
    // A command that cannot be run is no reason to stop the recording.
    if let Some(command) = &settings.command
        && let Err(error) = check_program(&command.program)
    {
        tracing::warn!("{error:#}");
    }
    let destinations = Destination::all(&service.config)?;
    let queues = Queues(destinations.iter().map(Destination::name).collect());

    for destination in destinations {
        let mut sender = Sender::new(destination);
        let tick = TICK.min(settings.interval);
        let thread = Thread { name: "notify-send", tick, work: "send notifications" };
        service.repeat(thread, move |tasks, errors| {
            errors.log_failure("send the notifications that wait", sender.send_due(tasks));
        })?;
    }
    let wants_problems = settings.topics.contains(&Topic::Problems);
    if wants_problems {
        start_hourly_looks(service, queues.clone())?;
    }
    let thread = Thread { name: "notify", tick: settings.interval, work: "make notifications" };
    service.repeat(thread, move |tasks, errors| {
        if wants_problems {
            let announced = problems::announce(tasks, &queues, Look::Frequent);
            errors.log_failure("notify of hardware problems", announced);
        }
        errors.log_failure("notify of actions", actions::announce(tasks, &queues));
        errors.log_failure("drop old notifications", drop_old_events(tasks));
    })
}

/// The statistics have their own thread, so that a lost GPU never waits for them.
fn start_hourly_looks(service: &Service, queues: Queues) -> Result<()> {
    let mut next_look = clock::boot();
    let thread = Thread { name: "notify-hourly", tick: TICK, work: "look for bad and slow nodes" };
    service.repeat(thread, move |tasks, errors| {
        if clock::boot() >= next_look {
            let announced = problems::announce(tasks, &queues, Look::Hourly);
            let has_worked =
                errors.log_failure("notify of bad and slow nodes", announced).is_some();
            next_look = clock::boot() + if has_worked { Millis::HOUR } else { RETRY_HOURLY_LOOK };
        }
    })
}

/// This also empties the queue of a destination that is no longer in the settings.
fn drop_old_events(tasks: &Tasks) -> Result<()> {
    for (DestinationName(name), count) in tasks.store.expire_events(tasks.now() - GIVE_UP_AFTER)? {
        tracing::warn!(
            "the notify {name} could not be sent {} within {}, and sgpu has given up",
            counted(count, "event"),
            GIVE_UP_AFTER.to_long_text()
        );
    }
    Ok(())
}
