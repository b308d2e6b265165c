//! Which node of which cluster this is, and whether that has changed since the last start.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::recorder::parse_setting;
use crate::config::Config;
use crate::slurm::conf::SlurmConf;
use crate::store::Store;

const SETTING: &str = "identity";
const UNKNOWN_CLUSTER: &str = "default";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub host_name: String,
    /// The id comes from /etc/machine-id.
    pub id: Option<String>,
}

impl Machine {
    pub fn local() -> Result<Self> {
        let id = std::fs::read_to_string("/etc/machine-id").ok();
        Ok(Self {
            host_name: nix::unistd::gethostname()?.to_string_lossy().into_owned(),
            id: id.map(|text| text.trim().to_owned()).filter(|id| !id.is_empty()),
        })
    }

    pub fn short_name(&self) -> &str {
        self.host_name.split('.').next().unwrap_or_default()
    }

    /// A host that gets its name from DHCP has none early in its boot.
    fn is_named(&self) -> bool {
        !["", "localhost", "(none)"].contains(&self.short_name())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ResolvedName {
    pub text: String,
    /// Neither a setting nor Slurm has given this name.
    is_guess: bool,
}

impl ResolvedName {
    fn known(text: String) -> Self {
        Self { text, is_guess: false }
    }

    fn guess(text: &str) -> Self {
        Self { text: text.to_owned(), is_guess: true }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeIdentity {
    pub cluster: ResolvedName,
    pub node: ResolvedName,
    /// This is `None` in a store that an older sgpu wrote.
    pub machine: Option<Machine>,
    /// What slurm.conf calls this host. While that stays the same, a name from slurmd outranks it.
    node_in_conf: Option<String>,
    node_from_slurmd: Option<String>,
    /// A collector has taken records under these names.
    pub was_accepted: bool,
    /// The collector has refused these names, because another machine has them.
    pub was_refused: bool,
}

#[derive(Debug, PartialEq)]
pub enum NameChange {
    None,
    /// The old name was never right, so the earlier records take the new one.
    Correction,
    /// The earlier records keep the old name.
    Rename,
}

impl NodeIdentity {
    /// Returns `None` for a new store.
    pub fn stored(store: &Store) -> Result<Option<Self>> {
        let Some(epoch) = store.epochs()?.pop() else { return Ok(None) };
        let stored: Option<Self> =
            store.setting(SETTING)?.and_then(|json| parse_setting(SETTING, &json));
        let is_current =
            |stored: &Self| stored.cluster.text == epoch.cluster && stored.node.text == epoch.node;
        Ok(stored.filter(is_current).or_else(|| {
            let is_guess = epoch.cluster == UNKNOWN_CLUSTER;
            let cluster = ResolvedName { text: epoch.cluster, is_guess };
            Some(Self {
                cluster,
                node: ResolvedName { text: epoch.node, is_guess },
                ..Self::default()
            })
        }))
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        store.put_setting(SETTING, &serde_json::to_string(self)?)
    }

    /// Settings outrank Slurm, and Slurm outranks what was stored. A configless node has no
    /// slurm.conf until slurmd has started, and keeps its stored names until then.
    pub fn resolve(
        old: Option<&Self>,
        config: &Config,
        conf: &SlurmConf,
        machine: &Machine,
    ) -> Self {
        let cluster = config.cluster.clone().or(conf.cluster()).map(ResolvedName::known);
        let cluster = cluster.or(old.map(|old| old.cluster.clone()));

        let machine = match old.and_then(|old| old.machine.as_ref()) {
            Some(stored) if !machine.is_named() => stored,
            _ => machine,
        };
        let on_this_host = old.filter(|old| !old.was_on_another_host(machine));
        let remembered = on_this_host.and_then(|old| old.node_in_conf.clone());
        let node_in_conf = conf.node_of_host(&machine.host_name).or(remembered);
        let node_from_slurmd = on_this_host
            .filter(|old| old.node_in_conf == node_in_conf)
            .and_then(|old| old.node_from_slurmd.clone());
        let node = config.node.clone().or(node_from_slurmd.clone()).or(node_in_conf.clone());
        let node = node.map(ResolvedName::known).or(on_this_host.map(|old| old.node.clone()));

        Self {
            cluster: cluster.unwrap_or(ResolvedName::guess(UNKNOWN_CLUSTER)),
            node: node.unwrap_or(ResolvedName::guess(machine.short_name())),
            machine: Some(machine.clone()),
            node_in_conf,
            node_from_slurmd,
            was_accepted: false,
            was_refused: false,
        }
    }

    /// Takes the names in a hook's environment. [`Self::resolve`] then decides whether they count.
    pub fn with_names_from_slurmd(&self, cluster: Option<String>, node: Option<String>) -> Self {
        Self {
            cluster: cluster.map_or(self.cluster.clone(), ResolvedName::known),
            node_from_slurmd: node.or(self.node_from_slurmd.clone()),
            ..self.clone()
        }
    }

    /// Keeps these names, and copies from `old` whether the collector has accepted or refused them.
    pub fn with_collector_verdict_of(self, old: &Self) -> Self {
        Self { was_accepted: old.was_accepted, was_refused: old.was_refused, ..self }
    }

    pub fn was_on_another_host(&self, machine: &Machine) -> bool {
        self.machine.as_ref().is_some_and(|old| {
            old.is_named() && machine.is_named() && old.short_name() != machine.short_name()
        })
    }

    pub fn has_names_of(&self, other: &Self) -> bool {
        self.cluster.text == other.cluster.text && self.node.text == other.node.text
    }

    pub fn change_to(&self, new: &Self) -> NameChange {
        if self.has_names_of(new) {
            return NameChange::None;
        }
        let was_guess =
            |old: &ResolvedName, new: &ResolvedName| old.is_guess || old.text == new.text;
        let has_moved =
            new.machine.as_ref().is_some_and(|machine| self.was_on_another_host(machine));
        let were_guesses =
            was_guess(&self.cluster, &new.cluster) && was_guess(&self.node, &new.node);
        if (were_guesses && !has_moved) || (self.was_refused && !self.was_accepted) {
            NameChange::Correction
        } else {
            NameChange::Rename
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_new_host_name_renames_a_node() {
        let on_host = |old: Option<&NodeIdentity>, host_name: &str| {
            let machine = Machine { host_name: host_name.to_owned(), id: None };
            NodeIdentity::resolve(
                old,
                &toml::from_str("").unwrap(),
                &SlurmConf::default(),
                &machine,
            )
        };
        let old = on_host(None, "n1");
        for (host_name, change) in [
            ("n1.example.org", NameChange::None),
            ("localhost.localdomain", NameChange::None),
            ("n2", NameChange::Rename),
        ] {
            assert_eq!(old.change_to(&on_host(Some(&old), host_name)), change, "{host_name}");
        }
    }
}
