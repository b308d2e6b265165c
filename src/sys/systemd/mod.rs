//! What the daemon and the collector do for systemd. Without systemd, none of it has any effect.

pub mod journal;
pub mod notify;
pub mod sandbox;

/// `EX_CONFIG` of sysexits.h. The units name it in `RestartPreventExitStatus`.
const EXIT_NEEDS_ADMIN: u8 = 78;

/// Returns true in a systemd unit of `Type=notify`, which sgpu's units are.
fn is_supervising() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct NeedsAdmin(anyhow::Error);

/// Marks an error that no restart can cure, such as a wrong setting. systemd then shows the service
/// as failed, and leaves it stopped. Never mark an error that may go away by itself, because the
/// recording would not resume.
pub fn needs_admin(error: anyhow::Error) -> anyhow::Error {
    NeedsAdmin(error).into()
}

/// Returns the exit code that tells systemd not to restart the service. Outside systemd it returns
/// None.
pub fn exit_code(error: &anyhow::Error) -> Option<u8> {
    (is_supervising() && error.is::<NeedsAdmin>()).then_some(EXIT_NEEDS_ADMIN)
}
