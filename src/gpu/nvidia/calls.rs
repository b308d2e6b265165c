//! Every reading of a card goes through here, so that a call which fails, hangs or crashes costs
//! only its own figures, and the reason is known.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nvml_wrapper::error::NvmlError;

use crate::gpu::crash;
use crate::model::{GpuIndex, words};

/// A card waits this long for its turn, and then does without those figures.
const TIMEOUT: Duration = Duration::from_millis(500);
/// A turn that lasts this long has hung.
const HUNG_AFTER: Duration = Duration::from_secs(3);

words! {
    /// A kind of NVML call, named as messages name what it reads.
    Call {
        Gauge = "utilization",
        Ring = "utilization samples",
        Memory = "memory figures",
        Processes = "process list",
        ProcessUse = "utilization by process",
        Power = "power readings",
        Energy = "energy counter",
        Temperature = "temperature",
        Gpm = "GPM activity",
        Fields = "throttling counters",
        Xids = "XID events",
        Ecc = "ECC counters",
        Details = "clocks, fan speed or power limit",
    }
}

impl Call {
    /// Drivers have crashed when these were made from several threads at once.
    pub fn takes_turns(self) -> bool {
        matches!(self, Self::Gpm | Self::Fields)
    }

    /// False for what is normal on some cards, or for an ordinary user.
    fn is_fault(self, error: &NvmlError) -> bool {
        match error {
            NvmlError::NotSupported | NvmlError::NoPermission => {
                matches!(self, Self::Gauge | Self::Processes)
            }
            NvmlError::NotFound | NvmlError::Timeout => {
                !matches!(self, Self::Ring | Self::ProcessUse)
            }
            _ => self != Self::Details,
        }
    }
}

/// Lets one card at a time make the calls that [take turns](Call::takes_turns).
#[derive(Default)]
pub struct Turns {
    holder: Mutex<Option<(GpuIndex, Instant)>>,
    ended: Condvar,
}

impl Turns {
    fn holder(&self) -> MutexGuard<'_, Option<(GpuIndex, Instant)>> {
        self.holder.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An error names the card whose turn did not end, and since when it has lasted.
    fn take<T>(&self, index: GpuIndex, call: impl FnOnce() -> T) -> Result<T, (GpuIndex, Instant)> {
        let (asked, mut holder) = (Instant::now(), self.holder());
        while let Some((other, since)) = *holder {
            let left = TIMEOUT.checked_sub(asked.min(since).elapsed()).ok_or((other, since))?;
            holder =
                self.ended.wait_timeout(holder, left).unwrap_or_else(PoisonError::into_inner).0;
        }
        *holder = Some((index, Instant::now()));
        drop(holder);
        let result = call();
        *self.holder() = None;
        self.ended.notify_all();
        Ok(result)
    }
}

/// The calls of one card's thread.
pub struct Calls<'a> {
    turns: &'a Turns,
    index: GpuIndex,
    off: Vec<Call>,
    /// Why each kind of call last failed, until it next works.
    faults: RefCell<BTreeMap<Call, String>>,
    /// The other card whose turn did not end in this poll.
    blocked_by: Cell<Option<(GpuIndex, Instant)>>,
    /// A call has said that the card has fallen off the bus, or needs a reset.
    is_lost: Cell<bool>,
    /// The calls that gave an unknown error in this poll.
    unknown_errors: RefCell<BTreeSet<Call>>,
}

impl<'a> Calls<'a> {
    pub fn new(turns: &'a Turns, index: GpuIndex, off: Vec<Call>) -> Self {
        Self {
            turns,
            index,
            off,
            faults: RefCell::default(),
            blocked_by: Cell::default(),
            is_lost: Cell::default(),
            unknown_errors: RefCell::default(),
        }
    }

    pub fn is_on(&self, kind: Call) -> bool {
        !self.off.contains(&kind)
    }

    pub fn begin_poll(&self) {
        self.blocked_by.set(None);
        self.unknown_errors.borrow_mut().clear();
    }

    /// A call that is turned off, or does not get its turn, is not supported.
    pub fn make<T>(
        &self,
        kind: Call,
        call: impl FnOnce() -> Result<T, NvmlError>,
    ) -> Result<T, NvmlError> {
        if !self.is_on(kind) || (kind.takes_turns() && self.blocked_by.get().is_some()) {
            return Err(NvmlError::NotSupported);
        }
        let watched = || crash::during(kind, call);
        let result = if kind.takes_turns() {
            self.turns.take(self.index, watched).map_err(|holder| {
                self.blocked_by.set(Some(holder));
                NvmlError::NotSupported
            })?
        } else {
            watched()
        };
        if matches!(result, Err(NvmlError::Unknown)) {
            self.unknown_errors.borrow_mut().insert(kind);
        }
        match result.as_ref().err().filter(|error| kind.is_fault(error)) {
            Some(NvmlError::GpuLost | NvmlError::ResetRequired) => self.is_lost.set(true),
            Some(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
                self.note_fault(kind, "this driver lacks the call; upgrade the driver");
            }
            Some(error) => self.note_fault(kind, &error.to_string()),
            None => drop(self.faults.borrow_mut().remove(&kind)),
        }
        result
    }

    /// Gives a value only if it is possible.
    pub fn read<T>(
        &self,
        kind: Call,
        call: impl FnOnce() -> Result<T, NvmlError>,
        is_possible: impl FnOnce(&T) -> bool,
    ) -> Option<T> {
        let value = self.make(kind, call).ok()?;
        if !is_possible(&value) {
            self.note_impossible(kind);
            return None;
        }
        Some(value)
    }

    pub fn note_impossible(&self, kind: Call) {
        self.note_fault(kind, "the driver gives a value that is out of range");
    }

    fn note_fault(&self, kind: Call, reason: &str) {
        self.faults.borrow_mut().insert(kind, format!("no {}: {reason}", kind.word()));
    }

    /// Fails if the calls of this poll show that the card cannot be reached. The driver may still
    /// give such a card's UUID from a cache.
    pub fn ensure_card_is_reachable(&self) -> Result<(), NvmlError> {
        if self.is_lost.get() {
            return Err(NvmlError::GpuLost);
        }
        let unknown_errors = self.unknown_errors.borrow();
        if unknown_errors.contains(&Call::Gauge) && unknown_errors.contains(&Call::Memory) {
            return Err(NvmlError::Unknown);
        }
        Ok(())
    }

    /// The card that has hung in its turn.
    pub fn hung_card(&self) -> Option<GpuIndex> {
        self.blocked_by
            .get()
            .filter(|(_, since)| since.elapsed() >= HUNG_AFTER)
            .map(|(index, _)| index)
    }

    pub fn faults(&self) -> Vec<String> {
        let hung = self.hung_card().map(|index| {
            format!("no GPM activity or throttling counters, because such a call for GPU {index} does not return")
        });
        self.faults.borrow().values().cloned().chain(hung).collect()
    }
}
