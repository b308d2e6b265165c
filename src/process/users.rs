//! User names. A look-up goes through NSS, which can hang, so the sampler never waits for one.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender};

use std::time::Instant;

use crate::model::Uid;

pub fn user_name(uid: Uid) -> Option<String> {
    nix::unistd::User::from_uid(uid.0.into()).ok().flatten().map(|user| user.name)
}

pub fn user_id(name: &str) -> Option<Uid> {
    nix::unistd::User::from_name(name).ok().flatten().map(|user| Uid(user.uid.as_raw()))
}

pub struct Users {
    names: HashMap<Uid, Option<String>>,
    questions: Sender<Uid>,
    answers: Receiver<(Uid, Option<String>)>,
}

impl Users {
    pub fn start() -> Self {
        let ((questions, asked), (answer, answers)) = (mpsc::channel(), mpsc::channel());
        std::thread::spawn(move || {
            asked.iter().try_for_each(|uid| answer.send((uid, user_name(uid))).ok())
        });
        Self { names: HashMap::new(), questions, answers }
    }

    /// Waits for the look-up, up to a deadline.
    pub fn name_by(&mut self, uid: Uid, deadline: Instant) -> Option<String> {
        let is_new = !self.names.contains_key(&uid);
        self.name(uid);
        while is_new
            && let Ok((answered, name)) =
                self.answers.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            self.names.insert(answered, name);
            if answered == uid {
                break;
            }
        }
        self.name(uid)
    }

    /// Unknown until the look-up that the first call starts has ended.
    pub fn name(&mut self, uid: Uid) -> Option<String> {
        self.names.extend(self.answers.try_iter());
        let ask = || {
            let _ = self.questions.send(uid);
            None
        };
        self.names.entry(uid).or_insert_with(ask).clone()
    }
}
