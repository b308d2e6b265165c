//! Collects a card's XIDs on a thread of their own, which goes on when the card hangs or is lost.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use nvml_wrapper::{EventSet, Nvml};

use super::calls::Call;
use super::ffi;
use crate::gpu::crash;
use crate::model::{BootMs, GpuUuid, Millis, Xid};
use crate::sys::clock;

/// NVML does not date its events, so they are known as exactly as they are looked for.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// In a storm, one look ends after this long so that what it has found can be reported.
const MAX_LOOK: Millis = Millis(200);

pub enum Order<'a> {
    /// The card has been opened, or opened again.
    Watch(Registration<'a>),
    /// A poll has begun. There is one at each edge of a hold, so XIDs are merged only between two.
    Report,
}

pub struct Registration<'a> {
    pub set: EventSet<'a>,
    pub card: GpuUuid,
    /// The address of the card's handle, by which an event names it.
    pub handle: usize,
}

/// The card, the GPU instance, the compute instance and the code.
type Key = (GpuUuid, Option<u32>, Option<u32>, i64);

struct Watcher<'a> {
    nvml: &'a Nvml,
    registration: Option<Registration<'a>>,
    /// Whatever is waiting happened after this. So the tail of a storm is not blamed on a later job.
    last_empty: BootMs,
    found: BTreeMap<Key, Xid>,
}

pub fn watch<'a>(nvml: &'a Nvml, orders: &Receiver<Order<'a>>, report: impl Fn(Vec<Xid>)) {
    let mut watcher =
        Watcher { nvml, registration: None, last_empty: clock::boot(), found: BTreeMap::new() };
    loop {
        let order = orders.recv_timeout(LOOK_EVERY);
        watcher.look();
        match order {
            Ok(Order::Watch(registration)) => watcher.registration = Some(registration),
            Ok(Order::Report) if !watcher.found.is_empty() => {
                report(std::mem::take(&mut watcher.found).into_values().collect());
            }
            Ok(Order::Report) | Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl Watcher<'_> {
    fn look(&mut self) {
        let began = clock::boot();
        let mut now = began;
        while now - began < MAX_LOOK {
            let next = |own| crash::during(Call::Xids, || ffi::next_xid(self.nvml, own)).ok();
            let Some(event) = self.registration.as_ref().and_then(next) else {
                self.last_empty = now;
                return;
            };
            now = clock::boot();
            let key = (event.card.clone(), event.gpu_instance, event.compute_instance, event.code);
            let xid =
                self.found.entry(key).or_insert(Xid { after: self.last_empty, count: 0, ..event });
            xid.before = now;
            xid.count += 1;
        }
    }
}
