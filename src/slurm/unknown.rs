//! Logs each word in Slurm's output that sgpu does not know, once.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

/// Users choose a part of these texts, and must not be able to fill the log or the memory.
const MAX_WORDS: usize = 100;

static LOGGED: Mutex<BTreeSet<(&str, String)>> = Mutex::new(BTreeSet::new());

/// `kind` says what the word is, as in "job state". Returns true if this call logged it.
pub fn log_once(kind: &'static str, word: &str) -> bool {
    let mut logged = LOGGED.lock().unwrap_or_else(PoisonError::into_inner);
    let is_new = logged.len() < MAX_WORDS && logged.insert((kind, word.to_owned()));
    if is_new {
        tracing::warn!(
            "Slurm reports the {kind} {word:?}, which this version of sgpu does not know. \
             It is never counted as GPU time"
        );
    }
    is_new
}
