//! Who may see what. The rule of privacy is applied here and nowhere else.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use crate::config;
use crate::host::process::{UserIds, user_id};
use crate::model::{Uid, Visibility};

/// A user whom the config names.
enum Named {
    Known(Uid),
    /// Not found at the start, perhaps because the directory service was not up yet.
    NotFoundYet(String),
}

impl Named {
    fn new(name: &String) -> Self {
        if let Some(uid) = name.parse().ok().or_else(|| user_id(name)) {
            return Self::Known(uid);
        }
        tracing::warn!(
            "[access] names {name:?}, who is no user on this host; sgpu will look again when it is asked"
        );
        Self::NotFoundYet(name.clone())
    }
}

pub struct Access {
    admins: Vec<Named>,
    /// By account.
    coordinators: BTreeMap<String, Vec<Named>>,
    late_ids: Mutex<UserIds>,
}

impl Access {
    pub fn new(settings: &config::Access) -> Self {
        let own = Uid(nix::unistd::geteuid().as_raw());
        let always = [Named::Known(Uid::ROOT), Named::Known(own)];
        let coordinators = settings
            .coordinators
            .iter()
            .map(|(account, names)| (account.clone(), names.iter().map(Named::new).collect()));
        Self {
            admins: always.into_iter().chain(settings.admins.iter().map(Named::new)).collect(),
            coordinators: coordinators.collect(),
            late_ids: Mutex::new(UserIds::start()),
        }
    }

    fn is_among(&self, caller: Uid, users: &[Named]) -> bool {
        users.iter().any(|user| match user {
            Named::Known(uid) => *uid == caller,
            Named::NotFoundYet(name) => {
                self.late_ids.lock().unwrap_or_else(PoisonError::into_inner).id(name)
                    == Some(caller)
            }
        })
    }

    /// Records are private until Slurm has said otherwise.
    pub fn visible(&self, caller: Uid, private: Option<bool>) -> Visibility {
        if private == Some(false) || self.is_among(caller, &self.admins) {
            return Visibility::All;
        }
        let coordinated =
            self.coordinators.iter().filter(|(_, users)| self.is_among(caller, users));
        Visibility::Only(caller, coordinated.map(|(account, _)| account.clone()).collect())
    }
}
