//! Reports readiness to systemd, and feeds its watchdog. `NOTIFY_SOCKET` stays in the environment,
//! because a daemon that re-executes itself must go on reporting.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

/// The watchdog is fed this many times within its timeout, so that one slow turn of a loop does no
/// harm.
const FEEDS_PER_TIMEOUT: u32 = 30;

static WATCHDOG_TIMEOUT: LazyLock<Option<Duration>> = LazyLock::new(sd_notify::watchdog_enabled);
static LAST_FED: Mutex<Option<Instant>> = Mutex::new(None);

/// Says that the service now answers. Saying so again, after a re-execution, is harmless.
pub fn ready() {
    send(NotifyState::Ready);
    alive();
}

/// Says that the process is about to exit. systemd kills it if it does not, so this must not come
/// before a re-execution.
pub fn stopping() {
    send(NotifyState::Stopping);
}

/// Feeds the watchdog. Call it on each turn of the one loop that must not hang, and from no timer.
/// Most calls only read the clock.
pub fn alive() {
    let Some(timeout) = *WATCHDOG_TIMEOUT else { return };
    let mut last_fed = LAST_FED.lock().unwrap_or_else(PoisonError::into_inner);
    if last_fed.is_none_or(|at| at.elapsed() >= timeout / FEEDS_PER_TIMEOUT) {
        *last_fed = Some(Instant::now());
        send(NotifyState::Watchdog);
    }
}

/// Feeds the watchdog during one long call that must not be interrupted, even if it seems to hang.
pub fn alive_during<T>(work: impl FnOnce() -> T) -> T {
    let (_working, done) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        while done.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
            alive();
        }
    });
    work()
}

fn send(state: NotifyState) {
    if let Err(error) = sd_notify::notify(std::slice::from_ref(&state)) {
        tracing::warn!("cannot send {state} to systemd: {error}");
    }
}
