//! The parent's side: starts the child, replaces it when it fails, and stops making the calls in
//! which it keeps crashing.

use std::collections::{BTreeMap, HashMap};
use std::process::Child;
use std::time::{Duration, Instant};

use super::ChildRequest;
use super::child_process::{ChildProcess, DEADLINE, Failure};
use super::history::CardHistory;
use super::nvidia::calls::Call;
use crate::config;
use crate::model::{CardDetails, CardReading, GpuIndex, GpuUuid, Xid};

/// How long a command waits for the driver to start. The daemon never waits.
const MAX_WAIT: Duration = Duration::from_secs(15);
const MAX_RETRY: Duration = Duration::from_secs(30);
/// A child is asked to leave first: killing one inside the driver has frozen GPUs.
const KILL_AFTER: Duration = Duration::from_secs(20);
/// A child stuck in the kernel outlives SIGKILL, and so would its replacements.
const MAX_STUCK: usize = 3;
/// So many crashes in one kind of call, within this time, turn it off.
const MAX_CRASHES: usize = 3;
const CRASHES_COUNT_FOR: Duration = Duration::from_secs(3600);

/// The one reason for missing readings that needs nobody's help.
pub const STILL_STARTING: &str = "NVML is still starting";

#[derive(Debug, Default)]
pub struct Round {
    pub cards: Vec<CardReading>,
    /// Every card that the driver knows was read.
    pub complete: bool,
    pub driver_has_no_cards: bool,
    pub lost: Vec<LostCard>,
    pub xids: Vec<Xid>,
    /// The address, driver and XIDs of each card that was ever read, even if it is lost now.
    pub known_details: HashMap<GpuUuid, CardDetails>,
}

/// A card that the driver counts, and can no longer reach.
#[derive(Clone, Debug)]
pub struct LostCard {
    pub index: GpuIndex,
    /// Unknown if it was lost before this child started.
    pub uuid: Option<GpuUuid>,
}

#[derive(Default)]
pub struct GpuReader {
    running: Option<ChildProcess>,
    dismissed: Vec<(Child, Instant)>,
    round: u64,
    failure: Option<String>,
    failures: u32,
    retry_at: Option<Instant>,
    is_for_a_command: bool,
    off_by_setting: Vec<Call>,
    off_after_crashes: Vec<Call>,
    crashes: BTreeMap<Call, Vec<Instant>>,
    without_turns: Vec<GpuIndex>,
    history: CardHistory,
}

impl GpuReader {
    pub fn new(settings: &config::Gpu) -> Self {
        Self {
            off_by_setting: Vec::from_iter((!settings.gpm).then_some(Call::Gpm)),
            ..Self::default()
        }
    }

    /// A command cannot wait for a second crash. Its child does not share standard error, which a
    /// hung one would hold open for a pipe's reader.
    pub fn for_command(settings: &config::Gpu) -> Self {
        Self { is_for_a_command: true, ..Self::new(settings) }
    }

    pub fn poll(&mut self, edge: bool) -> Round {
        self.dismissed.retain_mut(|(child, since)| {
            if since.elapsed() > KILL_AFTER {
                let _ = child.kill();
            }
            matches!(child.try_wait(), Ok(None))
        });
        let may_start =
            self.retry_at.is_none_or(|at| at <= Instant::now()) && self.dismissed.len() < MAX_STUCK;
        if self.running.is_none() && may_start {
            self.start();
        }
        let mut round = Round::default();
        self.round += 1;
        let request = ChildRequest {
            round: self.round,
            edge,
            off: [&self.off_by_setting[..], &self.off_after_crashes].concat(),
            without_turns: self.without_turns.clone(),
        };
        match self
            .running
            .as_mut()
            .map(|running| running.poll(&request, &mut round, &mut self.history))
        {
            Some(Err(Failure::Crashed(call))) => self.note_crash(call),
            Some(Err(Failure::BlocksOthers(index))) => {
                self.without_turns.push(index);
                self.restart();
            }
            Some(Err(Failure::Other(reason))) => self.fail(reason),
            _ if !round.cards.is_empty() => (self.failure, self.failures) = (None, 0),
            _ => {}
        }
        self.history.add_xids(&mut round);
        round
    }

    /// Waits for the driver to start.
    pub fn first_round(&mut self) -> Round {
        let (started, mut round) = (Instant::now(), self.poll(false));
        while !self.has_tried() && started.elapsed() < MAX_WAIT {
            std::thread::sleep(Duration::from_millis(100));
            round = self.poll(false);
        }
        round
    }

    /// False until the driver has had its chance to say which cards there are.
    pub fn has_tried(&self) -> bool {
        self.failure.is_some()
            || self.running.as_ref().is_none_or(|running| running.cards.is_some())
    }

    /// Why readings are missing now.
    pub fn problems(&self) -> Vec<String> {
        let whole = match &self.running {
            Some(running) if running.cards.is_some() || self.failure.is_none() => {
                running.start_problem()
            }
            _ => self.failure.clone().or(Some(STILL_STARTING.to_owned())),
        };
        let mut problems = Vec::from_iter(whole.map(|reason| format!("no GPU readings: {reason}")));
        problems.extend(self.running.iter().flat_map(ChildProcess::card_problems));
        for call in &self.off_after_crashes {
            let way_out =
                if *call == Call::Gpm { ", or set `gpm = false` under [gpu]" } else { "" };
            problems.push(format!(
                "no {}: the driver kept crashing in those calls, so sgpu has turned them off until it is restarted. Upgrade the driver{way_out}",
                call.word()
            ));
        }
        for index in &self.without_turns {
            problems.push(format!(
                "GPU {index}: no GPM activity or throttling counters: such a call hung, so sgpu makes no more until it is restarted"
            ));
        }
        problems
    }

    fn start(&mut self) {
        match ChildProcess::start(self.is_for_a_command) {
            Ok(running) => self.running = Some(running),
            Err(error) => self.fail(format!("cannot start the NVML reader: {error}")),
        }
    }

    /// The cause has been taken away, so there is no reason to wait.
    fn restart(&mut self) {
        self.dismiss();
        (self.failure, self.retry_at) = (None, None);
        if self.dismissed.len() < MAX_STUCK {
            self.start();
        }
    }

    fn note_crash(&mut self, call: Call) {
        let crashes = self.crashes.entry(call).or_default();
        crashes.retain(|at| at.elapsed() < CRASHES_COUNT_FOR);
        crashes.push(Instant::now());
        if crashes.len() >= MAX_CRASHES || self.is_for_a_command {
            self.off_after_crashes.push(call);
            self.restart();
        } else {
            self.fail(format!(
                "the driver crashed the NVML reader when asked for its {}",
                call.word()
            ));
        }
    }

    fn fail(&mut self, reason: String) {
        self.failure = Some(reason);
        self.retry_at =
            Some(Instant::now() + MAX_RETRY.min(Duration::from_secs(1 << self.failures.min(8))));
        self.failures += 1;
        self.dismiss();
    }

    fn dismiss(&mut self) {
        if let Some(mut child) = self.running.take().map(|running| running.child) {
            drop(child.stdin.take());
            self.dismissed.push((child, Instant::now()));
        }
    }

    /// Lets go of the GPUs, and gives false if the child does not leave in a moment.
    pub fn stop(&mut self) -> bool {
        self.history.forget_ecc_totals();
        self.dismiss();
        let deadline = Instant::now() + 2 * DEADLINE;
        for (child, _) in &mut self.dismissed {
            while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        self.dismissed.iter_mut().all(|(child, _)| !matches!(child.try_wait(), Ok(None)))
    }
}
