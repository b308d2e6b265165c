//! The signals that ask sgpu to stop.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

/// Returns a future that completes at SIGINT, SIGTERM or SIGHUP. From this call on, those signals
/// no longer kill the process.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

/// Calls `stop` at a stop signal, for a command that has no async runtime. It returns as soon as
/// the signal handlers are installed.
pub fn on_stop_signal(stop: impl FnOnce() + Send + 'static) {
    let (armed, is_armed) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || {
        let result = crate::sys::exec::block_on(async {
            let signal = stop_signal()?;
            drop(armed);
            signal.await;
            stop();
            Ok(())
        });
        if let Err(error) = result {
            tracing::debug!("cannot catch the stop signals: {error:#}");
        }
    });
    // Nothing is ever sent. The call returns when the thread drops `armed`.
    let _ = is_armed.recv();
}
