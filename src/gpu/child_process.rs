//! One child process: sends it a request, and waits for its answers no longer than a deadline.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::card_states::CardStates;
use super::history::CardHistory;
use super::nvidia::calls::Call;
use super::protocol::{CardAnswer, ChildMessage, ChildRequest};
use super::{Round, child_command};
use crate::model::{GpuIndex, Vendor};

pub const DEADLINE: Duration = Duration::from_millis(1500);
/// A child that gives no reading for this long is replaced.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// Without persistence mode a start can take many seconds for each card, and a new child would only
/// begin it again.
const MAX_START: Duration = Duration::from_secs(900);
/// A card that is late for this long is hung. On a busy machine any card is late now and then.
const HUNG_AFTER: Duration = Duration::from_secs(5);
const NO_GPU: &str = "the driver shows no GPU";
/// Of all reasons for missing readings, only this one passes without help from an admin.
pub const STILL_STARTING: &str = "is still starting";

fn driver_name(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Nvidia => "NVML",
        Vendor::Amd => "the amdgpu driver",
    }
}

pub fn still_starting(vendor: Vendor) -> String {
    format!("{} {STILL_STARTING}", driver_name(vendor))
}

/// Who the readings are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReaderMode {
    Daemon,
    /// A command polls only once. So it cannot wait to see whether a late card is hung, or whether
    /// a crash happens again.
    Command,
}

/// Why a child must be replaced.
pub enum ChildFailure {
    Crashed(Call),
    /// This card has hung in its turn, and MIG instances of another have no utilization meanwhile.
    BlocksOthers(GpuIndex),
    Other(String),
}

pub struct ChildProcess {
    pub child: Child,
    vendor: Vendor,
    messages: Receiver<ChildMessage>,
    started: Instant,
    mode: ReaderMode,
    /// None while the driver is starting.
    pub card_count: Option<u32>,
    /// The driver was still starting at the last deadline, so polls do not wait for it.
    is_slow_to_start: bool,
    pub cards: CardStates,
    last_reading: Instant,
}

impl ChildProcess {
    pub fn start(vendor: Vendor, mode: ReaderMode) -> io::Result<Self> {
        // This path is the running binary, even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        // A process group of its own keeps a terminal's Ctrl-C from reaching the child.
        command.arg0("sgpu").arg(child_command(vendor)).process_group(0);
        command.stderr(match mode {
            ReaderMode::Daemon => Stdio::inherit(),
            // A hung child would hold a pipe open, and whoever reads that would wait for ever.
            ReaderMode::Command => Stdio::null(),
        });
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (sender, messages) = mpsc::channel();
        let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        std::thread::spawn(move || forward_messages(output, &sender));
        tracing::debug!("started the GPU reader as process {}", child.id());
        Ok(Self {
            child,
            vendor,
            messages,
            started: Instant::now(),
            mode,
            card_count: None,
            is_slow_to_start: false,
            cards: CardStates::new(vendor),
            last_reading: Instant::now(),
        })
    }

    /// Says why the child has no cards yet. None once it has some.
    pub fn start_problem(&self) -> Option<String> {
        match self.card_count {
            Some(0) => Some(NO_GPU.to_owned()),
            Some(_) => None,
            None if self.started.elapsed() < MAX_SILENCE => Some(still_starting(self.vendor)),
            None => {
                let advice = match self.vendor {
                    Vendor::Nvidia => "Persistence mode makes its start quick; if it hangs, look",
                    Vendor::Amd => "Look",
                };
                Some(format!(
                    "{}, and does not answer yet. {advice} for {}",
                    still_starting(self.vendor),
                    self.vendor.kernel_log_hint()
                ))
            }
        }
    }

    /// Whatever arrived before a failure is still added to `round`.
    pub fn poll(
        &mut self,
        request: &ChildRequest,
        round: &mut Round,
        history: &mut CardHistory,
    ) -> Result<(), ChildFailure> {
        self.send(request);
        let deadline = Instant::now() + DEADLINE;
        let mut answered = BTreeSet::new();
        let mut cards_read = 0;
        let mut blocker = None;
        while let Some(message) = self.receive(&answered, deadline)? {
            match message {
                ChildMessage::Opened { cards } => {
                    self.card_count = Some(cards);
                    self.last_reading = Instant::now();
                }
                ChildMessage::Failed(reason) => return Err(ChildFailure::Other(reason)),
                ChildMessage::Crashed(call) => return Err(ChildFailure::Crashed(call)),
                ChildMessage::Xids(xids) => round.xids.extend(xids),
                ChildMessage::Hardware { card, reading } => history.add_hardware(card, &reading),
                ChildMessage::Card { round: number, index, answer } => {
                    if number == request.round {
                        answered.insert(index);
                        cards_read += u32::from(matches!(answer, CardAnswer::Read { .. }));
                    }
                    blocker = blocker.or(self.take_answer(index, answer, round, history));
                }
            }
        }
        self.note_missed_deadlines(&answered);
        round.complete = cards_read > 0 && self.card_count == Some(cards_read);
        round.driver_has_no_cards = self.card_count == Some(0);
        round.lost = self.cards.lost();
        if !round.cards.is_empty() {
            self.last_reading = Instant::now();
        }
        match blocker {
            Some(index) => Err(ChildFailure::BlocksOthers(index)),
            None => self.check_silence(),
        }
    }

    fn send(&mut self, request: &ChildRequest) {
        if let Some(input) = &mut self.child.stdin
            && let Ok(line) = serde_json::to_string(request)
            && let Err(error) = input.write_all((line + "\n").as_bytes())
        {
            // A child that has ended says why in its output.
            tracing::debug!("cannot write to the GPU reader: {error}");
        }
    }

    /// Gives None at the deadline, or at once if no message is waiting and none is expected.
    fn receive(
        &self,
        answered: &BTreeSet<GpuIndex>,
        deadline: Instant,
    ) -> Result<Option<ChildMessage>, ChildFailure> {
        let is_awaited = |index| !answered.contains(&index) && !self.cards.is_late(index);
        let expects_more = match self.card_count {
            Some(count) => (0..count).map(GpuIndex).any(is_awaited),
            None => !self.is_slow_to_start,
        };
        let timeout = if expects_more {
            deadline.saturating_duration_since(Instant::now())
        } else {
            Duration::ZERO
        };
        match self.messages.recv_timeout(timeout) {
            Ok(message) => Ok(Some(message)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                Err(ChildFailure::Other("the GPU reader ended unexpectedly".to_owned()))
            }
        }
    }

    /// Gives the hung card that keeps this card's MIG instances from being measured, if any.
    fn take_answer(
        &mut self,
        index: GpuIndex,
        answer: CardAnswer,
        round: &mut Round,
        history: &mut CardHistory,
    ) -> Option<GpuIndex> {
        let card = self.cards.of(index);
        match answer {
            CardAnswer::Read { mut reading, instance_ecc_totals, problems, blocked_by } => {
                card.note_reading(reading.card.identity.uuid.clone(), problems);
                history.add_ecc_errors(&mut reading, &instance_ecc_totals);
                let has_instances = reading.instances.as_ref().is_some_and(|all| !all.is_empty());
                round.cards.push(*reading);
                if has_instances {
                    return blocked_by;
                }
            }
            CardAnswer::Lost => card.note_loss(),
            CardAnswer::UnknownError => card.note_unknown_error(),
            CardAnswer::Failed(reason) => card.note_failure(&reason),
        }
        None
    }

    fn note_missed_deadlines(&mut self, answered: &BTreeSet<GpuIndex>) {
        self.is_slow_to_start = self.card_count.is_none();
        let hung_after = match self.mode {
            ReaderMode::Daemon => HUNG_AFTER,
            ReaderMode::Command => Duration::ZERO,
        };
        for index in (0..self.card_count.unwrap_or(0)).map(GpuIndex) {
            if !answered.contains(&index) {
                self.cards.of(index).note_missed_deadline(hung_after);
            }
        }
    }

    fn check_silence(&self) -> Result<(), ChildFailure> {
        let is_starting = self.card_count.is_none_or(|count| self.cards.are_starting(count));
        let timeout = if is_starting { MAX_START } else { MAX_SILENCE };
        if self.last_reading.elapsed() < timeout {
            return Ok(());
        }
        let reason = match self.cards.first_problem() {
            Some(problem) => problem.to_owned(),
            None if self.card_count == Some(0) => NO_GPU.to_owned(),
            None => format!("{} does not answer", driver_name(self.vendor)),
        };
        Err(ChildFailure::Other(reason))
    }
}

fn forward_messages(output: ChildStdout, sender: &Sender<ChildMessage>) {
    for line in BufReader::new(output).lines().map_while(Result::ok) {
        // A crash can cut a line short, and the driver's library may print lines of its own.
        let Ok(message) = serde_json::from_str(&line) else { continue };
        if sender.send(message).is_err() {
            return;
        }
    }
}
