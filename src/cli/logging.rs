//! The log on standard error, and the variable `SGPU_LOG` that controls it.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::sys::systemd::journal;

const DEFAULT_FILTER: &str = "sgpu=info";

/// Starts the log of the daemon or the collector, which is always on.
pub fn start_for_service() {
    start(requested_filter().unwrap_or_else(|| EnvFilter::new(DEFAULT_FILTER)));
}

/// Starts the log of any other command, but only if `SGPU_LOG` asks for one.
pub fn start_if_requested() {
    if let Some(filter) = requested_filter() {
        start(filter);
    }
}

fn requested_filter() -> Option<EnvFilter> {
    let setting = std::env::var("SGPU_LOG").ok().filter(|text| !text.trim().is_empty())?;
    let filter = directives(&setting).and_then(|text| EnvFilter::try_new(text).ok());
    if filter.is_none() {
        super::warn([format!(
            "SGPU_LOG={setting:?} is not a log level, so it is ignored: use error, warn, info, \
             debug or trace"
        )]);
    }
    filter
}

/// Applies a bare level to sgpu alone, because the libraries' debug lines would drown sgpu's.
/// Returns None for an unknown word, which `EnvFilter` would take for a module and log nothing.
fn directives(setting: &str) -> Option<String> {
    let mut directives = Vec::new();
    for item in setting.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        if item.parse::<LevelFilter>().is_ok() {
            directives.push(format!("sgpu={item}"));
        } else if item.contains('=') || item.starts_with("sgpu") {
            directives.push(item.to_owned());
        } else {
            return None;
        }
    }
    Some(directives.join(","))
}

fn start(filter: EnvFilter) {
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal());
    if journal::is_standard_error() {
        log.event_format(journal::JournalFormat).init();
    } else {
        log.init();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_level_applies_only_to_sgpu() {
        assert_eq!(directives("debug").unwrap(), "sgpu=debug");
        assert_eq!(directives("info, hyper=trace").unwrap(), "sgpu=info,hyper=trace");
        assert_eq!(directives("verbose"), None);
    }
}
