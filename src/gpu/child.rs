//! The child process: two threads for each card, so that a hung card costs only its own readings.

use std::io::{self, BufRead, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::nvidia::calls::{Call, Calls, Turns};
use super::nvidia::card::Card;
use super::nvidia::xids::{self, CardsByHandle, XidRequest};
use super::{CardAnswer, ChildMessage, ChildRequest, crash};
use crate::model::GpuIndex;

/// How long NVML gets to shut down once the parent has gone.
const FAREWELL: Duration = Duration::from_secs(2);

/// How long the XID threads get to report what they have before the child gives up.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// Answers requests on standard input until it closes.
pub fn serve() {
    let _ = nix::sys::prctl::set_name(c"sgpu-nvml");
    // systemd sends these to every process of the service when it stops, crashes or hangs. This one
    // must not die inside the driver, so it leaves when its input closes, and systemd waits for that.
    let _ = SigSet::from_iter([Signal::SIGTERM, Signal::SIGABRT]).thread_block();
    crash::report_crashes();
    let (requests, incoming) = mpsc::channel();
    // Not the thread that calls NVML, which may never return to see that the parent is gone.
    thread::spawn(move || {
        let lines = io::stdin().lock().lines().map_while(Result::ok);
        let _ = lines
            .filter_map(|line| serde_json::from_str(&line).ok())
            .try_for_each(|request| requests.send(request));
        drop(requests);
        thread::sleep(FAREWELL);
        std::process::exit(0);
    });
    if let Err(error) = read_cards(&incoming) {
        say(&ChildMessage::Failed(explain(&error)));
    }
}

fn say(message: &ChildMessage) {
    if let Ok(line) = serde_json::to_string(message) {
        // A parent that is gone has closed standard input too, which ends this process.
        let _ = writeln!(io::stdout().lock(), "{line}");
    }
}

fn explain(error: &NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) => {
            "libnvidia-ml.so.1 cannot be loaded; install the NVIDIA driver".to_owned()
        }
        NvmlError::DriverNotLoaded => {
            "the NVIDIA driver is not loaded; check `nvidia-smi`".to_owned()
        }
        NvmlError::LibRmVersionMismatch => {
            "the NVIDIA library and kernel module differ in version; reload the driver or reboot"
                .to_owned()
        }
        other => format!("NVML does not start: {other}"),
    }
}

fn read_cards(incoming: &Receiver<ChildRequest>) -> Result<(), NvmlError> {
    let nvml = &Nvml::init()?;
    let cards = nvml.device_count()?;
    say(&ChildMessage::Opened { cards });
    let turns = &Turns::default();
    let handles = &CardsByHandle::default();
    thread::scope(|scope| {
        let start = |index: u32| {
            // One waiting request is enough for a card that is hung.
            let (requests, incoming) = mpsc::sync_channel::<ChildRequest>(1);
            let (xid_orders, orders) = mpsc::channel();
            let thread = CardThread {
                nvml,
                turns,
                handles,
                index: GpuIndex(index),
                xid_orders: xid_orders.clone(),
                card: None,
            };
            scope.spawn(move || thread.run(&incoming));
            scope.spawn(move || {
                xids::watch(nvml, handles, &orders, |found| say(&ChildMessage::Xids(found)))
            });
            (requests, xid_orders)
        };
        let threads: Vec<_> = (0..cards).map(start).collect();
        for request in incoming {
            for (requests, xid_orders) in &threads {
                let _ = xid_orders.send(XidRequest::Report);
                let _ = requests.try_send(request.clone());
            }
            if nvml.device_count().is_ok_and(|count| count != cards) {
                // The XID that says why a card has gone must reach the parent before this message.
                let (done, all_done) = mpsc::channel();
                for (_, xid_orders) in &threads {
                    let _ = xid_orders.send(XidRequest::Flush(done.clone()));
                }
                drop(done);
                let _ = all_done.recv_timeout(FLUSH_TIMEOUT);
                say(&ChildMessage::Failed("the number of GPUs changed".to_owned()));
                break;
            }
        }
    });
    Ok(())
}

struct CardThread<'a> {
    nvml: &'a Nvml,
    turns: &'a Turns,
    handles: &'a CardsByHandle,
    index: GpuIndex,
    xid_orders: Sender<XidRequest<'a>>,
    card: Option<Card<'a>>,
}

impl<'a> CardThread<'a> {
    fn run(mut self, incoming: &Receiver<ChildRequest>) {
        loop {
            let pause = self.card.as_ref().and_then(Card::pause);
            match incoming.recv_timeout(pause.map_or(Duration::MAX, |pause| pause.to_duration())) {
                Ok(request) => {
                    let answer = self.read(&request).unwrap_or_else(|error| match error {
                        NvmlError::GpuLost | NvmlError::ResetRequired => CardAnswer::Lost,
                        NvmlError::Unknown => CardAnswer::UnknownError,
                        error => CardAnswer::Failed(error.to_string()),
                    });
                    say(&ChildMessage::Card { round: request.round, index: self.index, answer });
                }
                Err(RecvTimeoutError::Timeout) => {
                    self.card.iter_mut().for_each(Card::between_polls)
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// After an error, the card is opened again at the next request.
    fn read(&mut self, request: &ChildRequest) -> Result<CardAnswer, NvmlError> {
        let mut card = match self.card.take() {
            Some(card) => card,
            None => self.open(request)?,
        };
        let reading = Box::new(card.read(request.edge)?);
        let mut problems = card.calls.faults();
        let is_split = reading.instances.as_ref().is_some_and(|instances| !instances.is_empty());
        if is_split && !card.calls.is_on(Call::Gpm) {
            problems.push("MIG instances have no utilization while GPM is off".to_owned());
        } else if is_split && card.has_gpm == Some(false) {
            problems.push("NVML has no utilization for MIG instances before Hopper".to_owned());
        }
        let instance_ecc_totals = std::mem::take(&mut card.instance_ecc_totals);
        let blocked_by = card.calls.hung_card();
        self.card = Some(card);
        Ok(CardAnswer::Read { reading, instance_ecc_totals, problems, blocked_by })
    }

    fn open(&self, request: &ChildRequest) -> Result<Card<'a>, NvmlError> {
        let mut off = request.off.clone();
        if request.without_turns.contains(&self.index) {
            off.extend(Call::ALL.iter().filter(|call| call.takes_turns()));
        }
        let (card, event_set) = Card::open(
            self.nvml,
            self.index,
            Calls::new(self.turns, self.index, off),
            self.handles,
        )?;
        if let Some(event_set) = event_set {
            let _ = self.xid_orders.send(XidRequest::Watch(event_set));
        }
        Ok(card)
    }
}
