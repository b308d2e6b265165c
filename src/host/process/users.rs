//! Looks up user names and uids. A look-up goes through NSS, which can hang, so the sampler never
//! waits for one. It can also fail for a while, as when LDAP starts after sgpu, so it is retried.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use crate::model::Uid;

/// The pause after a first failure. It doubles with each further one.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(300);

pub fn user_name(uid: Uid) -> Option<String> {
    let user = nix::unistd::User::from_uid(uid.0.into())
        .inspect_err(|error| tracing::debug!("cannot look up uid {}: {error}", uid.0));
    user.ok().flatten().map(|user| user.name)
}

pub fn user_id(name: &str) -> Option<Uid> {
    let user = nix::unistd::User::from_name(name)
        .inspect_err(|error| tracing::debug!("cannot look up the user {name:?}: {error}"));
    user.ok().flatten().map(|user| Uid(user.uid.as_raw()))
}

enum LookupState<V> {
    /// `retry_delay` is the wait before the next try, if this one fails.
    Running {
        retry_delay: Duration,
    },
    Failed {
        at: Instant,
        retry_delay: Duration,
    },
    Found(V),
}

/// Looks keys up on a thread of its own, and remembers the answers.
struct LookupCache<K, V> {
    lookups: HashMap<K, LookupState<V>>,
    requests: Sender<K>,
    answers: Receiver<(K, Option<V>)>,
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Clone + Send + 'static> LookupCache<K, V> {
    fn start(mut look_up: impl FnMut(&K) -> Option<V> + Send + 'static) -> Self {
        let (requests, request_receiver) = mpsc::channel();
        let (answer_sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            for key in request_receiver {
                let value = look_up(&key);
                if answer_sender.send((key, value)).is_err() {
                    return;
                }
            }
        });
        Self { lookups: HashMap::new(), requests, answers }
    }

    fn remember(&mut self, key: K, value: Option<V>, now: Instant) {
        let retry_delay = match self.lookups.get(&key) {
            Some(LookupState::Running { retry_delay }) => *retry_delay,
            _ => FIRST_RETRY_DELAY,
        };
        self.lookups.insert(
            key,
            value.map_or(LookupState::Failed { at: now, retry_delay }, LookupState::Found),
        );
    }

    /// Gives the cached value without waiting, and starts a look-up if one is due.
    fn get(&mut self, key: &K, now: Instant) -> Option<V> {
        while let Ok((key, value)) = self.answers.try_recv() {
            self.remember(key, value, now);
        }
        let retry_delay = match self.lookups.get(key) {
            Some(LookupState::Found(value)) => return Some(value.clone()),
            Some(LookupState::Running { .. }) => return None,
            Some(LookupState::Failed { at, retry_delay }) if now < *at + *retry_delay => {
                return None;
            }
            Some(LookupState::Failed { retry_delay, .. }) => {
                (2 * *retry_delay).min(MAX_RETRY_DELAY)
            }
            None => FIRST_RETRY_DELAY,
        };
        self.lookups.insert(key.clone(), LookupState::Running { retry_delay });
        if self.requests.send(key.clone()).is_err() {
            tracing::debug!("cannot look up a user: the look-up thread has ended");
        }
        None
    }

    /// Waits for a running look-up until `deadline`.
    fn get_or_wait(&mut self, key: &K, now: Instant, deadline: Instant) -> Option<V> {
        self.get(key, now);
        while matches!(self.lookups.get(key), Some(LookupState::Running { .. })) {
            let remaining = deadline.saturating_duration_since(Instant::now());
            let (found_key, value) = self.answers.recv_timeout(remaining).ok()?;
            self.remember(found_key, value, now);
        }
        self.get(key, now)
    }
}

/// The names of uids.
pub struct Users(LookupCache<Uid, String>);

impl Users {
    pub fn start() -> Self {
        Self(LookupCache::start(|uid| user_name(*uid)))
    }

    /// Waits for the look-up, up to a deadline.
    pub fn name_with_deadline(&mut self, uid: Uid, deadline: Instant) -> Option<String> {
        self.0.get_or_wait(&uid, Instant::now(), deadline)
    }

    /// Gives None until a look-up has succeeded. This call may start one.
    pub fn name(&mut self, uid: Uid) -> Option<String> {
        self.0.get(&uid, Instant::now())
    }
}

/// The uids of names.
pub struct UserIds(LookupCache<String, Uid>);

impl UserIds {
    pub fn start() -> Self {
        Self(LookupCache::start(|name: &String| user_id(name)))
    }

    /// Gives None until a look-up has succeeded. This call may start one.
    pub fn id(&mut self, name: &str) -> Option<Uid> {
        self.0.get(&name.to_owned(), Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_tried_again_after_a_growing_pause_and_a_success_is_kept() {
        let mut answers = [None, None, Some("alice"), Some("a fourth look-up")].into_iter();
        let mut cache = LookupCache::start(move |_: &Uid| answers.next().flatten());
        let start = Instant::now();
        let deadline = start + Duration::from_secs(600);
        for (millis, expected) in [
            (0, None),
            (999, None),
            (1000, None),
            (2999, None),
            (3000, Some("alice")),
            (9_000_000, Some("alice")),
        ] {
            let now = start + Duration::from_millis(millis);
            assert_eq!(cache.get_or_wait(&Uid(7), now, deadline), expected, "after {millis} ms");
        }
    }
}
