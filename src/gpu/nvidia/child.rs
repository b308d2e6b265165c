//! NVIDIA's side of the child process: two threads for each card, so that a hung card costs only
//! its own readings.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::thread;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::calls::{Call, Calls, Turns};
use super::card::Card;
use super::xids::{self, CardsByHandle, XidRequest};
use crate::gpu::child::send;
use crate::gpu::protocol::{CardAnswer, ChildMessage, ChildRequest};
use crate::model::GpuIndex;

/// How long the XID threads get to report what they have before the child gives up.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// Answers requests until they end. An error says why the child cannot go on.
pub fn read_cards(incoming: &Receiver<ChildRequest>) -> Result<(), String> {
    answer_requests(incoming).map_err(|error| explain_failed_start(&error))
}

fn explain_failed_start(error: &NvmlError) -> String {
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

fn answer_requests(incoming: &Receiver<ChildRequest>) -> Result<(), NvmlError> {
    let nvml = &Nvml::init()?;
    let cards = nvml.device_count()?;
    send(&ChildMessage::Opened { cards });
    let turns = &Turns::default();
    let handles = &CardsByHandle::default();
    thread::scope(|scope| {
        let mut channels = Vec::new();
        for index in (0..cards).map(GpuIndex) {
            // One waiting request is enough for a card that is hung.
            let (requests, card_inbox) = mpsc::sync_channel(1);
            let (xid_requests, xid_inbox) = mpsc::channel();
            let thread = CardThread {
                nvml,
                turns,
                handles,
                index,
                xid_requests: xid_requests.clone(),
                card: None,
            };
            let report = |xids| send(&ChildMessage::Xids(xids));
            scope.spawn(move || thread.run(&card_inbox));
            scope.spawn(move || xids::watch(nvml, handles, &xid_inbox, report));
            channels.push(CardChannels { requests, xid_requests });
        }
        for request in incoming {
            for card in &channels {
                // A card that is hung misses this request, and the parent sees that.
                let _ = card.xid_requests.send(XidRequest::Report);
                let _ = card.requests.try_send(request.clone());
            }
            if nvml.device_count().is_ok_and(|count| count != cards) {
                flush_xids(&channels);
                send(&ChildMessage::Failed("the number of GPUs changed".to_owned()));
                break;
            }
        }
    });
    Ok(())
}

/// The XID that says why a card has gone must reach the parent before it replaces this child.
fn flush_xids(channels: &[CardChannels]) {
    let (done, all_done) = mpsc::channel();
    for card in channels {
        let _ = card.xid_requests.send(XidRequest::Flush(done.clone()));
    }
    drop(done);
    // Nothing is ever sent, so this returns when the last sender is dropped.
    let _ = all_done.recv_timeout(FLUSH_TIMEOUT);
}

/// The ways to reach one card's two threads.
struct CardChannels<'a> {
    requests: SyncSender<ChildRequest>,
    xid_requests: Sender<XidRequest<'a>>,
}

struct CardThread<'a> {
    nvml: &'a Nvml,
    turns: &'a Turns,
    handles: &'a CardsByHandle,
    index: GpuIndex,
    xid_requests: Sender<XidRequest<'a>>,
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
                    send(&ChildMessage::Card { round: request.round, index: self.index, answer });
                }
                Err(RecvTimeoutError::Timeout) => {
                    if let Some(card) = &mut self.card {
                        card.between_polls();
                    }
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
        let reading = Box::new(card.read(request.plan)?);
        if let Some(hardware) = card.hardware.take() {
            let card = reading.card.identity.uuid.clone();
            send(&ChildMessage::Hardware { card, reading: hardware });
        }
        let mut problems = card.calls.faults();
        let has_instances =
            reading.instances.as_ref().is_some_and(|instances| !instances.is_empty());
        if has_instances && !card.calls.is_enabled(Call::Gpm) {
            problems.push("MIG instances have no utilization while GPM is off".to_owned());
        } else if has_instances && card.has_gpm == Some(false) {
            problems.push("NVML has no utilization for MIG instances before Hopper".to_owned());
        }
        let instance_ecc_totals = std::mem::take(&mut card.instance_ecc_totals);
        let blocked_by = card.calls.hung_card();
        self.card = Some(card);
        Ok(CardAnswer::Read { reading, instance_ecc_totals, problems, blocked_by })
    }

    fn open(&self, request: &ChildRequest) -> Result<Card<'a>, NvmlError> {
        let mut disabled_calls = request.disabled_calls.clone();
        if request.hung_cards.contains(&self.index) {
            disabled_calls.extend(Call::ALL.iter().filter(|call| call.takes_turns()));
        }
        let calls = Calls::new(self.turns, self.index, disabled_calls);
        let (card, event_set) = Card::open(self.nvml, self.index, calls, self.handles)?;
        if let Some(event_set) = event_set {
            let _ = self.xid_requests.send(XidRequest::Watch(event_set));
        }
        Ok(card)
    }
}
