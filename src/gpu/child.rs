//! What the child processes of both makes have in common: their signals, their input and their
//! output.

use std::ffi::CStr;
use std::io::{self, BufRead, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};

use super::protocol::ChildMessage;
use super::{amd, crash, nvidia};
use crate::model::Vendor;

/// How long the driver gets to shut down once the parent has gone.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the hidden subcommand that runs [`serve`] for a make.
pub const fn child_command(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Nvidia => "nvml-reader",
        Vendor::Amd => "amd-reader",
    }
}

fn process_name(vendor: Vendor) -> &'static CStr {
    match vendor {
        Vendor::Nvidia => c"sgpu-nvml",
        Vendor::Amd => c"sgpu-amd",
    }
}

/// Answers requests on standard input until it closes.
pub fn serve(vendor: Vendor) {
    // The name is only for `ps`, so a failure does not matter.
    let _ = nix::sys::prctl::set_name(process_name(vendor));
    // systemd sends these to every process of the service when it stops, crashes or hangs. This
    // one must not die inside the driver, so it leaves when its input closes. systemd waits for it.
    let _ = SigSet::from_iter([Signal::SIGTERM, Signal::SIGABRT]).thread_block();
    crash::report_crashes();
    let (requests, incoming) = mpsc::channel();
    // Input has its own thread, because one that calls the driver may never return to see it close.
    thread::spawn(move || {
        for line in io::stdin().lock().lines().map_while(Result::ok) {
            let Ok(request) = serde_json::from_str(&line) else {
                send(&ChildMessage::Failed(format!("the GPU reader cannot parse {line:?}")));
                break;
            };
            if requests.send(request).is_err() {
                break;
            }
        }
        drop(requests);
        thread::sleep(SHUTDOWN_TIMEOUT);
        std::process::exit(0);
    });
    let outcome = match vendor {
        Vendor::Nvidia => nvidia::child::read_cards(&incoming),
        Vendor::Amd => amd::child::read_cards(&incoming),
    };
    if let Err(reason) = outcome {
        send(&ChildMessage::Failed(reason));
    }
}

pub fn send(message: &ChildMessage) {
    if let Ok(line) = serde_json::to_string(message) {
        // A parent that is gone has closed standard input too, which ends this process.
        let _ = writeln!(io::stdout().lock(), "{line}");
    }
}
