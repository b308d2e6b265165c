//! Which user this process is, and on which host.

use anyhow::Result;

use crate::model::Uid;

pub fn current_uid() -> Uid {
    Uid(nix::unistd::geteuid().as_raw())
}

pub fn host_name() -> Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned())
}

/// The host's name without its domain.
pub fn short_host_name() -> Result<String> {
    Ok(host_name()?.split('.').next().unwrap_or_default().to_owned())
}
