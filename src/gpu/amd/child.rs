//! AMD's side of the child process: one thread for each card, so that a read that hangs costs only
//! that card's readings.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::card::Card;
use super::processes::KfdProcesses;
use super::topology::{self, CardLayout};
use crate::gpu::child::send;
use crate::gpu::pci::PciAddress;
use crate::gpu::protocol::{CardAnswer, ChildMessage, ChildRequest, PollReason};
use crate::model::GpuIndex;

/// The driver counts a new generation when it adds a node, but not when it only removes one.
const READ_TOPOLOGY_EVERY: Duration = Duration::from_secs(60);

struct CardRequest {
    round: u64,
    reason: PollReason,
    /// None while the card is missing from the topology.
    layout: Option<CardLayout>,
    /// One list serves all cards. It is None if the driver's list cannot be read.
    processes: Option<Arc<KfdProcesses>>,
}

/// Answers requests until they end. An error says why the child cannot go on.
pub fn read_cards(incoming: &Receiver<ChildRequest>) -> Result<(), String> {
    let mut generation = topology::generation();
    let mut layouts = topology::cards();
    let mut topology_read_at = Instant::now();
    if layouts.is_empty() {
        let reason = "the amdgpu driver shows no GPU; check that it is loaded, and look in `dmesg`";
        return Err(reason.to_owned());
    }
    send(&ChildMessage::Opened { cards: layouts.len() as u32 });
    // A card keeps its thread and its index while its partitions change, and after it has gone.
    let threads: Vec<(PciAddress, SyncSender<CardRequest>)> = (layouts.iter().zip(0..))
        .map(|(layout, index)| (layout.address, start_thread(GpuIndex(index), layout.address)))
        .collect();
    for request in incoming {
        let newest = topology::generation();
        if newest != generation || topology_read_at.elapsed() >= READ_TOPOLOGY_EVERY {
            generation = newest;
            layouts = topology::cards();
            topology_read_at = Instant::now();
        }
        let is_known =
            |layout: &CardLayout| threads.iter().any(|(card, _)| *card == layout.address);
        if !layouts.iter().all(is_known) {
            return Err("the number of GPUs changed".to_owned());
        }
        let processes = KfdProcesses::list().map(Arc::new);
        for (address, requests) in &threads {
            let layout = layouts.iter().find(|layout| layout.address == *address).cloned();
            // A card that is hung misses this request, and the parent sees that.
            let _ = requests.try_send(CardRequest {
                round: request.round,
                reason: request.plan.reason,
                layout,
                processes: processes.clone(),
            });
        }
    }
    Ok(())
}

fn start_thread(index: GpuIndex, address: PciAddress) -> SyncSender<CardRequest> {
    // One waiting request is enough for a card that is hung.
    let (requests, incoming) = mpsc::sync_channel(1);
    thread::spawn(move || CardThread { index, address, card: None }.run(&incoming));
    requests
}

struct CardThread {
    index: GpuIndex,
    address: PciAddress,
    card: Option<Card>,
}

impl CardThread {
    fn run(mut self, incoming: &Receiver<CardRequest>) {
        loop {
            let pause = self.card.as_ref().map_or(Duration::MAX, |card| card.pause().to_duration());
            match incoming.recv_timeout(pause) {
                Ok(request) => {
                    let round = request.round;
                    let answer = self.read(request).unwrap_or_else(|error| explain(&error));
                    send(&ChildMessage::Card { round, index: self.index, answer });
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

    /// After an error, or a change of its partitions, the card is opened again.
    fn read(&mut self, request: CardRequest) -> io::Result<CardAnswer> {
        let last_card = self.card.take();
        let Some(layout) = request.layout else {
            let has_gone = !self.address.folder().exists();
            return Err(if has_gone { Errno::ENODEV } else { Errno::EBUSY }.into());
        };
        let mut card = match last_card {
            Some(card) if card.layout == layout => card,
            _ => Card::open(self.index, layout)?,
        };
        let reading = Box::new(card.read(request.reason, request.processes.as_deref())?);
        let problems = card.problems.clone();
        self.card = Some(card);
        Ok(CardAnswer::Read {
            reading,
            instance_ecc_totals: Vec::new(),
            problems,
            blocked_by: None,
        })
    }
}

fn explain(error: &io::Error) -> CardAnswer {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ENODEV) => CardAnswer::Lost,
        Some(Errno::EBUSY | Errno::EPERM) => CardAnswer::Failed(
            "the driver is resetting or partitioning it. If that lasts, look in `dmesg`".to_owned(),
        ),
        _ => CardAnswer::Failed(error.to_string()),
    }
}
