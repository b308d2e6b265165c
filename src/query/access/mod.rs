//! The privacy rule. [`PrivacyRule`] decides whose jobs a caller may see, and [`VisibleRecords`] applies
//! that to everything that a query reads.

mod coordinators;
mod visible_records;

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

pub use coordinators::CoordinatedAccounts;
pub use visible_records::{VisibleRecords, VisibleRun};

use crate::config;
use crate::host::process::{UserIds, user_id};
use crate::model::{Uid, Visibility};
use crate::sys::whoami::current_uid;

/// Anyone can read `/metrics` and the job map, so they name jobs only where those are not private.
pub fn exports_may_name_jobs(settings: &config::Metrics, private: Option<bool>) -> bool {
    settings.name_private_jobs || private == Some(false)
}

/// Root and the user that the service runs as may administer it.
pub fn is_administrator(caller: Uid) -> bool {
    caller == Uid::ROOT || caller == current_uid()
}

/// A user who is listed under `[access]` in the settings.
enum ConfiguredUser {
    Known(Uid),
    /// The name was not found at start-up, perhaps because the directory service was not up yet.
    NotFoundYet(String),
}

impl ConfiguredUser {
    fn new(name: &str) -> Self {
        if let Some(uid) = name.parse().ok().or_else(|| user_id(name)) {
            return Self::Known(uid);
        }
        tracing::warn!(
            "[access] names {name:?}, who is no user on this host. Check the spelling. sgpu looks \
             the name up again when a query arrives"
        );
        Self::NotFoundYet(name.to_owned())
    }
}

/// The users who may see more than their own jobs.
pub struct PrivacyRule {
    admins: Vec<ConfiguredUser>,
    /// The coordinators of each account.
    coordinators: BTreeMap<String, Vec<ConfiguredUser>>,
    /// This looks up the names that were not found at start-up.
    late_ids: Mutex<UserIds>,
}

impl PrivacyRule {
    pub fn new(settings: &config::Access) -> Self {
        let built_in_admins =
            [ConfiguredUser::Known(Uid::ROOT), ConfiguredUser::Known(current_uid())];
        let coordinators = settings.coordinators.iter().map(|(account, names)| {
            (account.clone(), names.iter().map(|name| ConfiguredUser::new(name)).collect())
        });
        Self {
            admins: built_in_admins
                .into_iter()
                .chain(settings.admins.iter().map(|name| ConfiguredUser::new(name)))
                .collect(),
            coordinators: coordinators.collect(),
            late_ids: Mutex::new(UserIds::start()),
        }
    }

    fn is_among(&self, caller: Uid, users: &[ConfiguredUser]) -> bool {
        users.iter().any(|user| match user {
            ConfiguredUser::Known(uid) => *uid == caller,
            ConfiguredUser::NotFoundYet(name) => {
                self.late_ids.lock().unwrap_or_else(PoisonError::into_inner).id(name)
                    == Some(caller)
            }
        })
    }

    /// Decides whose runs a caller may see by the settings; [`CoordinatedAccounts`] may add to that.
    /// Records are private until Slurm has said otherwise.
    pub fn visibility(&self, caller: Uid, private: Option<bool>) -> Visibility {
        if private == Some(false) || self.is_among(caller, &self.admins) {
            return Visibility::All;
        }
        let coordinated =
            self.coordinators.iter().filter(|(_, users)| self.is_among(caller, users));
        Visibility::Only(caller, coordinated.map(|(account, _)| account.clone()).collect())
    }
}
