//! Who may see what. The rule of privacy is applied here and nowhere else.

use std::collections::{BTreeMap, BTreeSet};

use crate::config;
use crate::model::{Uid, Visible};
use crate::process::user_id;

pub struct Access {
    admins: BTreeSet<Uid>,
    /// The accounts that each coordinates.
    coordinators: BTreeMap<Uid, Vec<String>>,
}

impl Access {
    pub fn new(settings: &config::Access) -> Self {
        let find = |name: &String| {
            let uid = name.parse().ok().or_else(|| user_id(name));
            if uid.is_none() {
                tracing::warn!("[access] names {name:?}, who is no user on this host");
            }
            uid
        };
        let own = Uid(nix::unistd::geteuid().as_raw());
        let mut coordinators: BTreeMap<Uid, Vec<String>> = BTreeMap::new();
        for (account, names) in &settings.coordinators {
            names
                .iter()
                .filter_map(find)
                .for_each(|uid| coordinators.entry(uid).or_default().push(account.clone()));
        }
        Self {
            admins: settings.admins.iter().filter_map(find).chain([Uid::ROOT, own]).collect(),
            coordinators,
        }
    }

    /// Records are private until Slurm has said otherwise.
    pub fn visible(&self, caller: Uid, private: Option<bool>) -> Visible {
        if private == Some(false) || self.admins.contains(&caller) {
            return Visible::All;
        }
        Visible::Only(caller, self.coordinators.get(&caller).cloned().unwrap_or_default())
    }
}
