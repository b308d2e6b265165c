//! Collects a card's XIDs on a thread of their own, which goes on when the card hangs or is lost.

use std::collections::{BTreeSet, HashMap};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nvml_wrapper::{EventSet, Nvml};

use super::calls::Call;
use super::ffi;
use crate::gpu::crash;
use crate::model::{BootMs, GpuUuid, Millis, Xid};
use crate::sys::clock;

/// NVML does not date its events, so their times are only as exact as this.
const SCAN_EVERY: Duration = Duration::from_millis(250);
/// In a storm of XIDs, a scan ends after this long so that what it has found can be reported.
const MAX_SCAN: Millis = Millis(200);

pub enum XidRequest<'a> {
    /// The card has been opened, or opened again.
    Watch(EventSet<'a>),
    /// A poll has begun. There is one whenever a hold starts or ends, so repeated XIDs are never
    /// merged across two jobs.
    Report,
    /// The child is about to leave. The sender is dropped once everything has been reported.
    Flush(Sender<()>),
}

/// Each open card's UUID, by the address of the handle with which an event names that card.
/// The driver cannot be asked instead, because it does not answer for a card that is lost.
#[derive(Default)]
pub struct CardsByHandle(Mutex<HashMap<usize, GpuUuid>>);

impl CardsByHandle {
    pub fn insert(&self, handle: usize, card: GpuUuid) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(handle, card);
    }

    fn get(&self, handle: usize) -> Option<GpuUuid> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&handle).cloned()
    }
}

/// What NVML says of one XID. Equal events are counted together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct XidEvent {
    /// The address of the card's handle. NVIDIA's own mock gives any card's event to whichever
    /// event set asks first, so this need not be the card that the set was made for.
    pub handle: usize,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
    pub code: i64,
}

/// Runs until no more requests can come.
pub fn watch<'a>(
    nvml: &'a Nvml,
    cards: &CardsByHandle,
    requests: &Receiver<XidRequest<'a>>,
    report: impl Fn(Vec<Xid>),
) {
    let report_any = |xids: Vec<Xid>| {
        if !xids.is_empty() {
            report(xids);
        }
    };
    let mut event_set = None;
    let mut collector = XidCollector::new(clock::boot());
    loop {
        let request = requests.recv_timeout(SCAN_EVERY);
        collector.scan(cards, || {
            let set = event_set.as_ref()?;
            crash::during(Call::Xids, || ffi::next_xid(nvml, set)).ok()
        });
        report_any(collector.take_new());
        match request {
            Ok(XidRequest::Watch(set)) => event_set = Some(set),
            Ok(XidRequest::Report) => report_any(collector.take_all()),
            Ok(XidRequest::Flush(_done)) => report_any(collector.take_all()),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

struct XidCollector {
    /// When no event was waiting. An XID is dated from here, so that the tail of a storm is not
    /// blamed on a later job.
    last_empty: BootMs,
    /// The XID that came last is last, since several can come in one millisecond.
    unreported: Vec<(XidEvent, Xid)>,
    reported_since_poll: BTreeSet<XidEvent>,
    /// The latest time of any XID that was reported.
    reported_until: BootMs,
}

impl XidCollector {
    fn new(now: BootMs) -> Self {
        Self {
            last_empty: now,
            unreported: Vec::new(),
            reported_since_poll: BTreeSet::new(),
            reported_until: now,
        }
    }

    fn scan(&mut self, cards: &CardsByHandle, mut next_event: impl FnMut() -> Option<XidEvent>) {
        let started = clock::boot();
        let mut now = started;
        while now - started < MAX_SCAN {
            let Some(event) = next_event() else {
                self.last_empty = now;
                return;
            };
            now = clock::boot();
            // To guess the card would blame the job on a healthy one.
            let Some(card) = cards.get(event.handle) else { continue };
            let mut xid = match self.unreported.iter().position(|(earlier, _)| *earlier == event) {
                Some(position) => self.unreported.remove(position).1,
                None => Xid {
                    card,
                    gpu_instance: event.gpu_instance,
                    compute_instance: event.compute_instance,
                    code: event.code,
                    count: 0,
                    after: self.last_empty,
                    before: now,
                },
            };
            // The store takes two events of one code that end in the same millisecond for one.
            xid.before = now.max(self.reported_until + Millis(1));
            xid.count += 1;
            self.unreported.push((event, xid));
        }
    }

    /// Takes the XIDs that are the first of their kind since the last poll. They do not wait for
    /// the next one, because the fault that they report may also crash this process.
    fn take_new(&mut self) -> Vec<Xid> {
        let new =
            self.unreported.extract_if(.., |(event, _)| self.reported_since_poll.insert(*event));
        let xids = new.map(|(_, xid)| xid).collect();
        self.mark_reported(xids)
    }

    fn take_all(&mut self) -> Vec<Xid> {
        self.reported_since_poll.clear();
        let xids = self.unreported.drain(..).map(|(_, xid)| xid).collect();
        self.mark_reported(xids)
    }

    fn mark_reported(&mut self, xids: Vec<Xid>) -> Vec<Xid> {
        for xid in &xids {
            self.reported_until = self.reported_until.max(xid.before);
        }
        xids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds events, each as its handle and its code. The handles 1 and 2 are known.
    fn scan(collector: &mut XidCollector, events: &[(usize, i64)]) {
        let cards = CardsByHandle::default();
        cards.insert(1, GpuUuid("a".into()));
        cards.insert(2, GpuUuid("b".into()));
        let mut events = events.iter().map(|&(handle, code)| XidEvent {
            handle,
            gpu_instance: None,
            compute_instance: None,
            code,
        });
        collector.scan(&cards, || events.next());
    }

    fn shown(xids: Vec<Xid>) -> Vec<String> {
        xids.iter().map(|xid| format!("{} {} x{}", xid.card.0, xid.code, xid.count)).collect()
    }

    #[test]
    fn a_new_code_is_reported_at_once_and_its_repeats_at_the_next_poll() {
        let mut collector = XidCollector::new(clock::boot());
        scan(&mut collector, &[(1, 45)]);
        assert_eq!(shown(collector.take_new()), ["a 45 x1"]);
        scan(&mut collector, &[(1, 45), (1, 45), (1, 79)]);
        assert_eq!(shown(collector.take_new()), ["a 79 x1"]);
        assert_eq!(shown(collector.take_all()), ["a 45 x2"]);
    }

    #[test]
    fn xids_keep_the_order_in_which_they_came() {
        let mut collector = XidCollector::new(clock::boot());
        scan(&mut collector, &[(1, 45), (1, 79), (1, 13), (1, 45)]);
        assert_eq!(shown(collector.take_new()), ["a 79 x1", "a 13 x1", "a 45 x2"]);
    }

    #[test]
    fn an_xid_goes_only_to_the_card_that_it_names() {
        let mut collector = XidCollector::new(clock::boot());
        scan(&mut collector, &[(3, 48), (2, 79)]);
        assert_eq!(shown(collector.take_all()), ["b 79 x1"]);
    }
}
