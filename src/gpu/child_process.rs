//! One child process: sends it a request, and waits for its answers no longer than a deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::history::CardHistory;
use super::nvidia::calls::Call;
use super::{
    CHILD_COMMAND, CardAnswer, ChildMessage, ChildRequest, LostCard, Round, STILL_STARTING,
};
use crate::model::GpuIndex;

pub const DEADLINE: Duration = Duration::from_millis(1500);
/// A child that gives no reading for this long is replaced.
const SILENCE: Duration = Duration::from_secs(30);
/// Without persistence mode a start can take many seconds for each card, and a new child would only
/// begin it again.
const MAX_START: Duration = Duration::from_secs(900);
/// A card that is late for this long is hung. On a busy machine any card is late now and then.
const HUNG_AFTER: Duration = Duration::from_secs(5);
const LOST: &str = "it is lost: it has fallen off the bus, or needs a reset. Look for an XID in `dmesg`, and drain the node";

/// Why a child must be replaced.
pub enum Failure {
    Crashed(Call),
    /// This card has hung in its turn, and MIG instances of another have no utilization meanwhile.
    BlocksOthers(GpuIndex),
    Other(String),
}

pub struct ChildProcess {
    pub child: Child,
    messages: Receiver<ChildMessage>,
    started: Instant,
    /// A command polls only once, and must explain each card that it lacks.
    is_for_a_command: bool,
    /// How many the driver has. None while NVML is starting.
    pub cards: Option<u32>,
    /// It was still starting at the last deadline.
    slow_start: bool,
    /// Cards that missed a deadline are not waited for until they answer again.
    late: BTreeMap<GpuIndex, Instant>,
    /// The cards that have answered at all.
    heard_from: BTreeSet<GpuIndex>,
    /// Each card as it was last read, or was found lost.
    last_known: BTreeMap<GpuIndex, LostCard>,
    /// The cards whose last answer was an unknown error. A second one means that the card is lost.
    suspect: BTreeSet<GpuIndex>,
    lost: BTreeSet<GpuIndex>,
    problems: BTreeMap<GpuIndex, Vec<String>>,
    last_reading: Instant,
}

impl ChildProcess {
    pub fn start(is_for_a_command: bool) -> io::Result<Self> {
        // This very binary, even after an upgrade; and out of reach of a terminal's Ctrl-C.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sgpu").arg(CHILD_COMMAND).process_group(0);
        command.stderr(if is_for_a_command { Stdio::null() } else { Stdio::inherit() });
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
            started: Instant::now(),
            is_for_a_command,
            cards: None,
            slow_start: false,
            late: BTreeMap::new(),
            heard_from: BTreeSet::new(),
            last_known: BTreeMap::new(),
            suspect: BTreeSet::new(),
            lost: BTreeSet::new(),
            problems: BTreeMap::new(),
            last_reading: Instant::now(),
        })
    }

    /// Why it has no cards yet. None once it has.
    pub fn start_problem(&self) -> Option<String> {
        match self.cards {
            Some(0) => Some("the driver shows no GPU".to_owned()),
            Some(_) => None,
            None if self.started.elapsed() < SILENCE => Some(STILL_STARTING.to_owned()),
            None => Some(format!(
                "{STILL_STARTING}, and does not answer yet. Persistence mode makes its start quick; if it hangs, look for an XID in `dmesg`"
            )),
        }
    }

    /// Each problem once, with the cards that have it.
    pub fn card_problems(&self) -> Vec<String> {
        let mut cards: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for (index, problems) in &self.problems {
            problems
                .iter()
                .for_each(|problem| cards.entry(problem).or_default().push(index.to_string()));
        }
        cards
            .into_iter()
            .map(|(problem, indexes)| format!("GPU {}: {problem}", indexes.join(",")))
            .collect()
    }

    pub fn poll(
        &mut self,
        request: &ChildRequest,
        round: &mut Round,
        history: &mut CardHistory,
    ) -> Result<(), Failure> {
        if let (Some(input), Ok(line)) = (&mut self.child.stdin, serde_json::to_string(request)) {
            // A child that has ended says why in its output.
            let _ = input.write_all((line + "\n").as_bytes());
        }
        let deadline = Instant::now() + DEADLINE;
        let (mut answered, mut read, mut blocker) = (BTreeSet::new(), 0, None);
        loop {
            let awaited = |index: u32| {
                !answered.contains(&GpuIndex(index)) && !self.late.contains_key(&GpuIndex(index))
            };
            let waits = self.cards.map_or(!self.slow_start, |cards| (0..cards).any(awaited));
            let patience = if waits {
                deadline.saturating_duration_since(Instant::now())
            } else {
                Duration::ZERO
            };
            match self.messages.recv_timeout(patience) {
                Ok(ChildMessage::Opened { cards }) => {
                    self.cards = Some(cards);
                    self.last_reading = Instant::now();
                }
                Ok(ChildMessage::Failed(reason)) => return Err(Failure::Other(reason)),
                Ok(ChildMessage::Crashed(call)) => return Err(Failure::Crashed(call)),
                Ok(ChildMessage::Xids(xids)) => round.xids.extend(xids),
                Ok(ChildMessage::Card { round: number, index, answer }) => {
                    if number == request.round {
                        answered.insert(index);
                        read += u32::from(matches!(answer, CardAnswer::Read { .. }));
                    }
                    blocker = blocker.or(self.take_answer(index, answer, round, history));
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Failure::Other("the NVML reader ended unexpectedly".to_owned()));
                }
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        self.slow_start = self.cards.is_none();
        let indexes = (0..self.cards.unwrap_or_default()).map(GpuIndex);
        for index in indexes.filter(|index| !answered.contains(index)) {
            let since = *self.late.entry(index).or_insert_with(Instant::now);
            if self.is_for_a_command || since.elapsed() >= HUNG_AFTER {
                let problem = "its driver calls do not return; look for an XID in `dmesg`";
                self.problems.insert(index, vec![problem.to_owned()]);
            }
        }
        round.complete = read > 0 && self.cards == Some(read);
        round.driver_has_no_cards = self.cards == Some(0);
        round.lost =
            self.lost.iter().filter_map(|index| self.last_known.get(index)).cloned().collect();
        if !round.cards.is_empty() {
            self.last_reading = Instant::now();
        }
        blocker.map_or_else(|| self.check_silence(), |index| Err(Failure::BlocksOthers(index)))
    }

    /// Gives the card that keeps this one's MIG instances from being measured.
    fn take_answer(
        &mut self,
        index: GpuIndex,
        answer: CardAnswer,
        round: &mut Round,
        history: &mut CardHistory,
    ) -> Option<GpuIndex> {
        self.late.remove(&index);
        self.heard_from.insert(index);
        let was_suspect = self.suspect.remove(&index);
        let problem = match answer {
            CardAnswer::Read { mut reading, instance_ecc_totals, problems, blocked_by } => {
                history.add_ecc_errors(&mut reading, &instance_ecc_totals);
                let is_split = reading.instances.as_ref().is_some_and(|all| !all.is_empty());
                self.lost.remove(&index);
                self.last_known.insert(
                    index,
                    LostCard { index, uuid: Some(reading.card.identity.uuid.clone()) },
                );
                self.problems.insert(index, problems);
                round.cards.push(*reading);
                return blocked_by.filter(|_| is_split);
            }
            CardAnswer::UnknownError if !was_suspect && !self.lost.contains(&index) => {
                self.suspect.insert(index);
                "the driver gives an unknown error".to_owned()
            }
            CardAnswer::Lost | CardAnswer::UnknownError => {
                self.lost.insert(index);
                self.last_known.entry(index).or_insert(LostCard { index, uuid: None });
                LOST.to_owned()
            }
            CardAnswer::Failed(reason) => reason,
        };
        self.problems.insert(index, vec![problem]);
        None
    }

    fn check_silence(&self) -> Result<(), Failure> {
        let has_read_a_card = self.last_known.values().any(|card| card.uuid.is_some());
        let is_starting = !has_read_a_card
            && self.cards.is_none_or(|cards| self.heard_from.len() < cards as usize);
        if self.last_reading.elapsed() < if is_starting { MAX_START } else { SILENCE } {
            return Ok(());
        }
        let first_problem = self.problems.values().flatten().next().cloned();
        let reason =
            if self.cards == Some(0) { "the driver shows no GPU" } else { "NVML does not answer" };
        Err(Failure::Other(first_problem.unwrap_or(reason.to_owned())))
    }
}
