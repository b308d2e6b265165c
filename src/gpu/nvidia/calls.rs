//! Every reading of a card goes through here, so that a call which fails, hangs or crashes costs
//! only its own figures, and the reason is known.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nvml_wrapper::error::NvmlError;

use crate::gpu::crash;
use crate::model::{GpuIndex, words};

/// A card waits this long for its turn, and then leaves that call's figures unknown.
const TURN_TIMEOUT: Duration = Duration::from_millis(500);
/// A turn that lasts this long has hung.
const HUNG_AFTER: Duration = Duration::from_secs(3);

words! {
    /// A kind of NVML call. Its text is what it reads, as in the message "no temperature".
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
        Hardware = "state of memory and links",
        Xids = "XID events",
        Ecc = "ECC counters",
        Details = "clocks, fan speed or power limit",
    }
}

impl Call {
    /// Drivers have crashed when these were made from several threads at once.
    pub fn takes_turns(self) -> bool {
        matches!(self, Self::Gpm | Self::Fields | Self::Hardware)
    }

    /// False for an error that is normal on some cards, or for an ordinary user.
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

#[derive(Clone, Copy)]
struct Turn {
    card: GpuIndex,
    started: Instant,
}

/// Lets one card at a time make the calls that [take turns](Call::takes_turns).
#[derive(Default)]
pub struct Turns {
    current: Mutex<Option<Turn>>,
    ended: Condvar,
}

impl Turns {
    fn current(&self) -> MutexGuard<'_, Option<Turn>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a call in this card's turn. The error is another card's turn that did not end in time.
    fn take<T>(&self, card: GpuIndex, call: impl FnOnce() -> T) -> Result<T, Turn> {
        let asked = Instant::now();
        let mut current = self.current();
        while let Some(other) = *current {
            // A turn that has already lasted too long is not waited for at all.
            let left = TURN_TIMEOUT.checked_sub(asked.min(other.started).elapsed()).ok_or(other)?;
            (current, _) =
                self.ended.wait_timeout(current, left).unwrap_or_else(PoisonError::into_inner);
        }
        *current = Some(Turn { card, started: Instant::now() });
        drop(current);
        let result = call();
        *self.current() = None;
        self.ended.notify_all();
        Ok(result)
    }
}

/// The calls of one card's thread.
pub struct Calls<'a> {
    turns: &'a Turns,
    index: GpuIndex,
    disabled_calls: Vec<Call>,
    /// Why each kind of call last failed, until it next works.
    faults: RefCell<BTreeMap<Call, String>>,
    /// Another card's turn that did not end in this poll.
    blocked_by: Cell<Option<Turn>>,
    /// A call has said that the card has fallen off the bus, or needs a reset.
    is_lost: Cell<bool>,
    /// The calls that gave an unknown error in this poll.
    unknown_errors: RefCell<BTreeSet<Call>>,
}

impl<'a> Calls<'a> {
    pub fn new(turns: &'a Turns, index: GpuIndex, disabled_calls: Vec<Call>) -> Self {
        Self {
            turns,
            index,
            disabled_calls,
            faults: RefCell::default(),
            blocked_by: Cell::default(),
            is_lost: Cell::default(),
            unknown_errors: RefCell::default(),
        }
    }

    pub fn is_enabled(&self, kind: Call) -> bool {
        !self.disabled_calls.contains(&kind)
    }

    pub fn begin_poll(&self) {
        self.blocked_by.set(None);
        self.unknown_errors.borrow_mut().clear();
    }

    /// Makes a call, and notes why it failed. A call that is disabled, or does not get its turn,
    /// gives `NotSupported`.
    pub fn make<T>(
        &self,
        kind: Call,
        call: impl FnOnce() -> Result<T, NvmlError>,
    ) -> Result<T, NvmlError> {
        if !self.is_enabled(kind) || (kind.takes_turns() && self.blocked_by.get().is_some()) {
            return Err(NvmlError::NotSupported);
        }
        let watched = || crash::during(kind, call);
        let result = if kind.takes_turns() {
            self.turns.take(self.index, watched).map_err(|turn| {
                self.blocked_by.set(Some(turn));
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
            None => {
                self.faults.borrow_mut().remove(&kind);
            }
        }
        result
    }

    /// Makes a call, and gives its value only if a real card could have that value.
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

    /// Another card that has hung in its turn, and so blocked this one in this poll.
    pub fn hung_card(&self) -> Option<GpuIndex> {
        self.blocked_by
            .get()
            .filter(|turn| turn.started.elapsed() >= HUNG_AFTER)
            .map(|turn| turn.card)
    }

    pub fn faults(&self) -> Vec<String> {
        let mut faults: Vec<String> = self.faults.borrow().values().cloned().collect();
        if let Some(index) = self.hung_card() {
            faults.push(format!(
                "no GPM activity or throttling counters, because such a call for GPU {index} \
                 does not return"
            ));
        }
        faults
    }
}
