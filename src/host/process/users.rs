//! User names. A look-up goes through NSS, which can hang, so the sampler never waits for one.
//! It can also fail for a while, as when LDAP starts after us, so a failure is tried again.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use crate::model::Uid;

/// The pause after a first failure. It doubles with each further one.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(300);

pub fn user_name(uid: Uid) -> Option<String> {
    nix::unistd::User::from_uid(uid.0.into()).ok().flatten().map(|user| user.name)
}

pub fn user_id(name: &str) -> Option<Uid> {
    nix::unistd::User::from_name(name).ok().flatten().map(|user| Uid(user.uid.as_raw()))
}

enum Lookup<V> {
    /// `pause` is the wait before the next try, should this one fail.
    Running {
        pause: Duration,
    },
    Failed {
        at: Instant,
        pause: Duration,
    },
    Found(V),
}

/// Looks keys up on a thread of its own, and remembers the answers.
struct Cache<K, V> {
    lookups: HashMap<K, Lookup<V>>,
    questions: Sender<K>,
    answers: Receiver<(K, Option<V>)>,
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Clone + Send + 'static> Cache<K, V> {
    fn start(mut look_up: impl FnMut(&K) -> Option<V> + Send + 'static) -> Self {
        let (questions, asked) = mpsc::channel();
        let (answered, answers) = mpsc::channel();
        std::thread::spawn(move || {
            for key in asked {
                let value = look_up(&key);
                if answered.send((key, value)).is_err() {
                    return;
                }
            }
        });
        Self { lookups: HashMap::new(), questions, answers }
    }

    fn remember(&mut self, key: K, value: Option<V>, now: Instant) {
        let pause = match self.lookups.get(&key) {
            Some(Lookup::Running { pause }) => *pause,
            _ => FIRST_RETRY,
        };
        self.lookups.insert(key, value.map_or(Lookup::Failed { at: now, pause }, Lookup::Found));
    }

    /// Never waits. Starts a look-up if one is due.
    fn get(&mut self, key: &K, now: Instant) -> Option<V> {
        while let Ok((key, value)) = self.answers.try_recv() {
            self.remember(key, value, now);
        }
        let pause = match self.lookups.get(key) {
            Some(Lookup::Found(value)) => return Some(value.clone()),
            Some(Lookup::Running { .. }) => return None,
            Some(Lookup::Failed { at, pause }) if now < *at + *pause => return None,
            Some(Lookup::Failed { pause, .. }) => (2 * *pause).min(MAX_RETRY),
            None => FIRST_RETRY,
        };
        self.lookups.insert(key.clone(), Lookup::Running { pause });
        let _ = self.questions.send(key.clone());
        None
    }

    /// Waits for a running look-up until `deadline`.
    fn get_by(&mut self, key: &K, now: Instant, deadline: Instant) -> Option<V> {
        self.get(key, now);
        while matches!(self.lookups.get(key), Some(Lookup::Running { .. })) {
            let left = deadline.saturating_duration_since(Instant::now());
            let (answered, value) = self.answers.recv_timeout(left).ok()?;
            self.remember(answered, value, now);
        }
        self.get(key, now)
    }
}

/// The names of uids.
pub struct Users(Cache<Uid, String>);

impl Users {
    pub fn start() -> Self {
        Self(Cache::start(|uid| user_name(*uid)))
    }

    /// Waits for the look-up, up to a deadline.
    pub fn name_by(&mut self, uid: Uid, deadline: Instant) -> Option<String> {
        self.0.get_by(&uid, Instant::now(), deadline)
    }

    /// Unknown until a look-up, which this call may start, has succeeded.
    pub fn name(&mut self, uid: Uid) -> Option<String> {
        self.0.get(&uid, Instant::now())
    }
}

/// The uids of names.
pub struct UserIds(Cache<String, Uid>);

impl UserIds {
    pub fn start() -> Self {
        Self(Cache::start(|name: &String| user_id(name)))
    }

    /// Unknown until a look-up, which this call may start, has succeeded.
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
        let mut cache = Cache::start(move |_: &Uid| answers.next().flatten());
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
            assert_eq!(cache.get_by(&Uid(7), now, deadline), expected, "after {millis} ms");
        }
    }
}
