//! Makes events of stalled jobs and of what the idle policy does. Both are stored as actions.

use anyhow::Result;

use super::Queues;
use super::event::Event;
use crate::model::action::{ActionKind, PolicyAction};
use crate::model::{Millis, UnixMs};
use crate::scheduler::Tasks;

/// A cancellation that has no outcome after this time was cut off by a restart.
const MAX_CANCELLING_TIME: Millis = Millis::seconds(60);

pub fn announce(tasks: &Tasks, queues: &Queues) -> Result<()> {
    let store = tasks.store;
    let from = store.last_notified_action()?;
    let mut pending = store.actions_after(from)?;
    let under_way = pending.iter().position(|next| is_under_way(&next.action, tasks.now()));
    pending.truncate(under_way.unwrap_or(pending.len()));
    let Some(last) = pending.last() else { return Ok(()) };
    store.write(|| {
        if !store.advance_notified_actions(from, last.id)? {
            return Ok(());
        }
        pending
            .iter()
            .filter_map(|action| Event::of_action(action, tasks.config.timezone))
            .filter(|(topic, _)| tasks.config.notify.topics.contains(topic))
            .try_for_each(|(_, event)| queues.add(tasks, &event))
    })
}

/// A cancellation is stored before it is tried, and may yet be withdrawn.
fn is_under_way(action: &PolicyAction, now: UnixMs) -> bool {
    action.kind == ActionKind::Cancellation
        && action.outcome.is_none()
        && (now - action.at).abs() < MAX_CANCELLING_TIME
}
