//! The child process: one thread for each card, so that a hung card costs only its own readings.

use std::io::{self, BufRead, Write};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::card::Card;
use super::{Message, Request};
use crate::model::GpuIndex;

/// How long NVML gets to shut down once the parent has gone.
const FAREWELL: Duration = Duration::from_secs(2);

/// Answers requests on standard input until it closes.
pub fn serve() {
    let _ = nix::sys::prctl::set_name(c"sgpu-nvml");
    // systemd sends these to every process of the service when it stops, crashes or hangs. This one
    // must not die inside the driver, so it leaves when its input closes, and systemd waits for that.
    let _ = SigSet::from_iter([Signal::SIGTERM, Signal::SIGABRT]).thread_block();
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
        say(&Message::Failed(explain(&error)));
    }
}

fn say(message: &Message) {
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

fn read_cards(incoming: &Receiver<Request>) -> Result<(), NvmlError> {
    let nvml = &Nvml::init()?;
    let cards = nvml.device_count()?;
    say(&Message::Opened { cards });
    thread::scope(|scope| {
        let start = |index: u32| {
            // One waiting request is enough for a card that is hung.
            let (requests, incoming) = mpsc::sync_channel(1);
            scope.spawn(move || read_card(nvml, GpuIndex(index), &incoming));
            requests
        };
        let readers: Vec<mpsc::SyncSender<Request>> = (0..cards).map(start).collect();
        for request in incoming {
            for reader in &readers {
                let _ = reader.try_send(request);
            }
            if nvml.device_count().is_ok_and(|count| count != cards) {
                say(&Message::Failed("the number of GPUs changed".to_owned()));
                break;
            }
        }
    });
    Ok(())
}

fn read_card(nvml: &Nvml, index: GpuIndex, incoming: &Receiver<Request>) {
    let mut open: Option<Card> = None;
    for request in incoming {
        let result =
            open.take().map_or_else(|| Card::open(nvml, index), Ok).and_then(|mut card| {
                let reading = card.read(request.edge)?;
                open = Some(card);
                Ok(reading)
            });
        let (reading, problem) = match result {
            Ok((reading, problem)) => (Some(Box::new(reading)), problem),
            Err(error) => (None, Some(error.to_string())),
        };
        say(&Message::Card { round: request.round, index, reading, problem });
    }
}
