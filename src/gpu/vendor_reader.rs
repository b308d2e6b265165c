//! The parent's side for one make: starts the child, replaces it when it fails, and stops making
//! the calls in which it keeps crashing.

use std::collections::BTreeMap;
use std::process::Child;
use std::time::{Duration, Instant};

use super::Round;
use super::child_process::{ChildFailure, ChildProcess, DEADLINE, ReaderMode, still_starting};
use super::history::CardHistory;
use super::nvidia::calls::Call;
use super::protocol::ChildRequest;
use super::schedule::PollPlan;
use crate::config;
use crate::model::{GpuIndex, Millis, Vendor};

const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A child is asked to leave first: killing one inside the driver has frozen GPUs.
const KILL_AFTER: Duration = Duration::from_secs(20);
/// A child stuck in the kernel outlives SIGKILL, and so would its replacements.
const MAX_STUCK_CHILDREN: usize = 3;
/// A kind of call is disabled when it crashes the child this often within [`CRASH_WINDOW`].
const MAX_CRASHES: usize = 3;
const CRASH_WINDOW: Duration = Duration::from_secs(3600);
/// The driver may take a moment to say what an XID has done to a card. So for this long after an
/// XID, the hardware's state is read more often.
const WATCH_AFTER_XID: Duration = Duration::from_secs(20);
const HARDWARE_INTERVAL_AFTER_XID: Millis = Millis::seconds(3);

pub struct VendorReader {
    vendor: Vendor,
    /// The most cards that any child has counted.
    pub most_cards: u32,
    running: Option<ChildProcess>,
    /// The children that were asked to leave and are still there, and when they were asked.
    dismissed: Vec<(Child, Instant)>,
    round: u64,
    failure: Option<String>,
    failures_in_a_row: u32,
    retry_at: Option<Instant>,
    mode: ReaderMode,
    disabled_by_setting: Vec<Call>,
    disabled_after_crashes: Vec<Call>,
    crashes: BTreeMap<Call, Vec<Instant>>,
    hung_cards: Vec<GpuIndex>,
    history: CardHistory,
    last_xid_at: Option<Instant>,
}

impl VendorReader {
    pub fn new(vendor: Vendor, settings: &config::Gpu, mode: ReaderMode) -> Self {
        Self {
            vendor,
            most_cards: 0,
            running: None,
            dismissed: Vec::new(),
            round: 0,
            failure: None,
            failures_in_a_row: 0,
            retry_at: None,
            mode,
            disabled_by_setting: if settings.gpm { Vec::new() } else { vec![Call::Gpm] },
            disabled_after_crashes: Vec::new(),
            crashes: BTreeMap::new(),
            hung_cards: Vec::new(),
            history: CardHistory::default(),
            last_xid_at: None,
        }
    }

    pub fn poll(&mut self, mut plan: PollPlan) -> Round {
        self.reap_dismissed();
        if self.running.is_none() && self.retry_at.is_none_or(|at| at <= Instant::now()) {
            self.start();
        }
        self.round += 1;
        if self.last_xid_at.is_some_and(|at| at.elapsed() < WATCH_AFTER_XID) {
            plan.hardware_interval = HARDWARE_INTERVAL_AFTER_XID;
        }
        let request = ChildRequest {
            round: self.round,
            plan,
            disabled_calls: [&self.disabled_by_setting[..], &self.disabled_after_crashes].concat(),
            hung_cards: self.hung_cards.clone(),
        };
        let mut round = Round::default();
        if let Some(running) = &mut self.running {
            let outcome = running.poll(&request, &mut round, &mut self.history);
            self.most_cards = self.most_cards.max(running.card_count.unwrap_or(0));
            match outcome {
                Err(ChildFailure::Crashed(call)) => self.note_crash(call),
                Err(ChildFailure::BlocksOthers(index)) => {
                    self.hung_cards.push(index);
                    self.restart();
                }
                Err(ChildFailure::Other(cause)) => self.fail(cause),
                Ok(()) if round.cards.is_empty() => {}
                Ok(()) => {
                    self.failure = None;
                    self.failures_in_a_row = 0;
                }
            }
        }
        if round.complete {
            round.complete_makes.push(self.vendor);
        }
        if !round.xids.is_empty() {
            self.last_xid_at = Some(Instant::now());
        }
        self.history.add_xids(&mut round);
        self.history.add_hardware_states(&mut round);
        round
    }

    /// False until the driver has had its chance to say which cards there are.
    pub fn has_tried(&self) -> bool {
        self.failure.is_some()
            || self.running.as_ref().is_none_or(|running| running.card_count.is_some())
    }

    /// Why readings are missing now. The cards are numbered from `first_index`.
    pub fn problems(&self, first_index: GpuIndex) -> Vec<String> {
        let driver_problem = match &self.running {
            Some(running) if running.card_count.is_some() || self.failure.is_none() => {
                running.start_problem()
            }
            _ => self.failure.clone().or(Some(still_starting(self.vendor))),
        };
        let mut problems = Vec::new();
        if let Some(reason) = driver_problem {
            problems.push(format!("no GPU readings: {reason}"));
        }
        if let Some(running) = &self.running {
            problems.extend(running.cards.problems(first_index));
        }
        for call in &self.disabled_after_crashes {
            let alternative =
                if *call == Call::Gpm { ", or set `gpm = false` under [gpu]" } else { "" };
            problems.push(format!(
                "no {}: the driver kept crashing in those calls, so sgpu has turned them off \
                 until it is restarted. Upgrade the driver{alternative}",
                call.word()
            ));
        }
        for index in &self.hung_cards {
            problems.push(format!(
                "GPU {index}: no GPM activity or throttling counters: such a call hung, so sgpu \
                 makes no more until it is restarted"
            ));
        }
        problems
    }

    fn reap_dismissed(&mut self) {
        self.dismissed.retain_mut(|(child, since)| {
            if since.elapsed() > KILL_AFTER
                && let Err(error) = child.kill()
            {
                tracing::debug!("cannot kill the GPU reader {}: {error}", child.id());
            }
            is_alive(child)
        });
    }

    fn start(&mut self) {
        if self.dismissed.len() >= MAX_STUCK_CHILDREN {
            return;
        }
        match ChildProcess::start(self.vendor, self.mode) {
            Ok(running) => self.running = Some(running),
            Err(error) => self.fail(format!("cannot start the GPU reader: {error}")),
        }
    }

    /// Replaces the child at once. It is for failures whose cause has been taken away.
    fn restart(&mut self) {
        self.dismiss();
        self.failure = None;
        self.retry_at = None;
        self.start();
    }

    fn note_crash(&mut self, call: Call) {
        let crashes = self.crashes.entry(call).or_default();
        crashes.retain(|at| at.elapsed() < CRASH_WINDOW);
        crashes.push(Instant::now());
        if crashes.len() >= MAX_CRASHES || self.mode == ReaderMode::Command {
            self.disabled_after_crashes.push(call);
            self.restart();
        } else {
            self.fail(format!(
                "the driver crashed the NVML reader when asked for its {}",
                call.word()
            ));
        }
    }

    fn fail(&mut self, reason: String) {
        tracing::debug!("replacing the GPU reader: {reason}");
        self.failure = Some(reason);
        let backoff = Duration::from_secs(1 << self.failures_in_a_row.min(8));
        self.retry_at = Some(Instant::now() + backoff.min(MAX_BACKOFF));
        self.failures_in_a_row += 1;
        self.dismiss();
    }

    /// The child leaves when its standard input closes.
    fn dismiss(&mut self) {
        if let Some(mut child) = self.running.take().map(|running| running.child) {
            drop(child.stdin.take());
            self.dismissed.push((child, Instant::now()));
        }
    }

    /// Lets go of the GPUs, and gives false if the child does not leave in a moment.
    pub fn stop(&mut self) -> bool {
        self.history.forget_ecc_totals();
        self.history.forget_hardware_states();
        self.dismiss();
        let deadline = Instant::now() + 2 * DEADLINE;
        for (child, _) in &mut self.dismissed {
            while is_alive(child) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        self.dismissed.iter_mut().all(|(child, _)| !is_alive(child))
    }
}

fn is_alive(child: &mut Child) -> bool {
    matches!(child.try_wait(), Ok(None))
}
