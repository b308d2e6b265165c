//! The signals that ask sgpu to stop.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

/// Ends at SIGINT, SIGTERM or SIGHUP, which from now on do nothing else.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let [mut interrupt, mut terminate, mut hangup] = [
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
        signal(SignalKind::hangup())?,
    ];
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

/// For a command that has no runtime. It returns once the signals are caught.
pub fn on_stop_signal(stop: impl FnOnce() + Send + 'static) {
    let (armed, is_armed) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || {
        crate::sys::exec::wait(async {
            let signal = stop_signal()?;
            drop(armed);
            signal.await;
            stop();
            Ok(())
        })
    });
    let _ = is_armed.recv();
}
