//! The parent's side: starts the child, waits for it no longer than a deadline, and replaces it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::{CHILD_COMMAND, Message, Request};
use crate::model::{CardReading, GpuIndex};

const DEADLINE: Duration = Duration::from_millis(1500);
/// Without persistence mode, a start can take 1.5 s for each card.
const SILENCE: Duration = Duration::from_secs(30);
const LONGEST_START: Duration = Duration::from_secs(15);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// A child is asked to leave first: killing one inside the driver has frozen GPUs.
const KILL_AFTER: Duration = Duration::from_secs(20);
/// A child stuck in the kernel outlives SIGKILL, and so would its replacements.
const MAX_STUCK: usize = 3;

/// The one reason for missing readings that needs nobody's help.
pub const STILL_STARTING: &str = "NVML is still starting";

#[derive(Debug, Default)]
pub struct Round {
    pub cards: Vec<CardReading>,
    /// Every card that the driver knows was read.
    pub complete: bool,
}

struct Running {
    child: Child,
    messages: Receiver<Message>,
    cards: Option<u32>,
    /// It was still starting at the last deadline.
    slow_start: bool,
    /// Cards that missed a deadline are not waited for until they answer again.
    late: BTreeSet<GpuIndex>,
    problems: BTreeMap<GpuIndex, String>,
    last_reading: Instant,
}

#[derive(Default)]
pub struct Reader {
    running: Option<Running>,
    dismissed: Vec<(Child, Instant)>,
    round: u64,
    failure: Option<String>,
    failures: u32,
    retry_at: Option<Instant>,
    is_silent: bool,
}

impl Reader {
    /// Its child does not share standard error, which a hung one would hold open for a pipe's reader.
    pub fn silent() -> Self {
        Self { is_silent: true, ..Self::default() }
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
            match Running::start(self.is_silent) {
                Ok(running) => self.running = Some(running),
                Err(error) => self.fail(format!("cannot start the NVML reader: {error}")),
            }
        }
        let mut round = Round::default();
        self.round += 1;
        match self
            .running
            .as_mut()
            .map(|running| running.poll(Request { round: self.round, edge }, &mut round))
        {
            Some(Err(reason)) => self.fail(reason),
            _ if !round.cards.is_empty() => (self.failure, self.failures) = (None, 0),
            _ => {}
        }
        round
    }

    /// Waits for the driver to start.
    pub fn first_round(&mut self) -> Round {
        let (started, mut round) = (Instant::now(), self.poll(false));
        while !self.has_tried() && started.elapsed() < LONGEST_START {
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
            Some(Running { cards: Some(0), .. }) => Some("the driver shows no GPU"),
            Some(Running { cards: Some(_), .. }) => None,
            _ => self.failure.as_deref().or(Some(STILL_STARTING)),
        };
        let mut cards: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for (index, problem) in self.running.iter().flat_map(|running| &running.problems) {
            cards.entry(problem).or_default().push(index.to_string());
        }
        let cards = cards
            .into_iter()
            .map(|(problem, indexes)| format!("GPU {}: {problem}", indexes.join(",")));
        whole.map(|reason| format!("no GPU readings: {reason}")).into_iter().chain(cards).collect()
    }

    fn fail(&mut self, reason: String) {
        self.failure = Some(reason);
        self.retry_at = Some(
            Instant::now() + LONGEST_RETRY.min(Duration::from_secs(1 << self.failures.min(8))),
        );
        self.failures += 1;
        self.dismiss();
    }

    fn dismiss(&mut self) {
        if let Some(Running { mut child, .. }) = self.running.take() {
            drop(child.stdin.take());
            self.dismissed.push((child, Instant::now()));
        }
    }

    /// Lets go of the GPUs, and gives false if the child does not leave in a moment.
    pub fn stop(&mut self) -> bool {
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

impl Running {
    fn start(is_silent: bool) -> io::Result<Self> {
        // This very binary, even after an upgrade; and out of reach of a terminal's Ctrl-C.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sgpu").arg(CHILD_COMMAND).process_group(0);
        command.stderr(if is_silent { Stdio::null() } else { Stdio::inherit() });
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (sender, messages) = mpsc::channel();
        let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        std::thread::spawn(move || {
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            lines
                .filter_map(|line| serde_json::from_str(&line).ok())
                .try_for_each(|message| sender.send(message).ok())
        });
        Ok(Self {
            child,
            messages,
            cards: None,
            slow_start: false,
            late: BTreeSet::new(),
            problems: BTreeMap::new(),
            last_reading: Instant::now(),
        })
    }

    fn poll(&mut self, request: Request, round: &mut Round) -> Result<(), String> {
        if let (Some(input), Ok(line)) = (&mut self.child.stdin, serde_json::to_string(&request)) {
            // A child that has ended says why in its output.
            let _ = input.write_all((line + "\n").as_bytes());
        }
        let deadline = Instant::now() + DEADLINE;
        let (mut answered, mut read) = (BTreeSet::new(), 0);
        loop {
            let awaited = |index: u32| {
                !answered.contains(&GpuIndex(index)) && !self.late.contains(&GpuIndex(index))
            };
            let waits = self.cards.map_or(!self.slow_start, |cards| (0..cards).any(awaited));
            let patience = if waits {
                deadline.saturating_duration_since(Instant::now())
            } else {
                Duration::ZERO
            };
            match self.messages.recv_timeout(patience) {
                Ok(Message::Opened { cards }) => self.cards = Some(cards),
                Ok(Message::Failed(reason)) => return Err(reason),
                Ok(Message::Card { round: number, index, reading, problem }) => {
                    self.late.remove(&index);
                    self.problems.remove(&index);
                    self.problems.extend(problem.map(|problem| (index, problem)));
                    if number == request.round {
                        answered.insert(index);
                        read += u32::from(reading.is_some());
                    }
                    round.cards.extend(reading.map(|reading| *reading));
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err("the NVML reader ended unexpectedly".to_owned());
                }
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        self.slow_start = self.cards.is_none();
        for index in (0..self.cards.unwrap_or_default())
            .map(GpuIndex)
            .filter(|index| !answered.contains(index))
        {
            self.late.insert(index);
            self.problems.insert(
                index,
                "its driver calls do not return; look for an XID in `dmesg`".to_owned(),
            );
        }
        round.complete = read > 0 && self.cards == Some(read);
        if !round.cards.is_empty() {
            self.last_reading = Instant::now();
        }
        if self.last_reading.elapsed() < SILENCE {
            return Ok(());
        }
        let reason =
            if self.cards == Some(0) { "the driver shows no GPU" } else { "NVML does not answer" };
        Err(self.problems.values().next().map_or(reason, String::as_str).to_owned())
    }
}
