//! Decides which jobs are exempt from the idle policy. Names are compared as Slurm compares them:
//! users, accounts and QOS in any letter case, and partitions and nodes exactly.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::Idle;
use crate::model::Job;

/// The settings that apply to one partition.
#[derive(Clone, Debug)]
pub struct IdleRules {
    pub settings: Idle,
    /// `settings.exempt_nodes`, with each hostlist expanded.
    pub exempt_nodes: Vec<String>,
}

/// The names that occur in the records.
#[derive(Clone, Debug, Default)]
pub struct KnownNames {
    /// This has both user names and uids.
    pub users: BTreeSet<String>,
    pub accounts: BTreeSet<String>,
    pub qos: BTreeSet<String>,
    pub partitions: BTreeSet<String>,
    pub nodes: BTreeSet<String>,
}

type NameMatcher = fn(&str, &str) -> bool;

fn equal_ignoring_case(a: &str, b: &str) -> bool {
    a.to_lowercase() == b.to_lowercase()
}

fn equal_exactly(a: &str, b: &str) -> bool {
    a == b
}

impl IdleRules {
    pub fn exempts<'a>(&self, job: &Job, mut nodes: impl Iterator<Item = &'a String>) -> bool {
        // Until Slurm has described a job, a missing account may be any account. After that, the
        // job has none.
        let is_described = job.name.is_some();
        let is_listed = |list: &[String], name: &Option<String>, is_same: NameMatcher| match name {
            Some(name) => list.iter().any(|entry| is_same(entry, name)),
            None => !is_described && !list.is_empty(),
        };
        let settings = &self.settings;
        is_listed(&settings.exempt_users, &job.user, equal_ignoring_case)
            || job.uid.is_some_and(|uid| settings.exempt_users.contains(&uid.to_string()))
            || is_listed(&settings.exempt_accounts, &job.account, equal_ignoring_case)
            || is_listed(&settings.exempt_qos, &job.qos, equal_ignoring_case)
            || is_listed(&settings.exempt_partitions, &job.partition, equal_exactly)
            || nodes.any(|node| self.exempt_nodes.contains(node))
    }

    /// Returns each setting, with those of its entries that match none of the known names.
    pub fn unmatched(&self, known: &KnownNames) -> Vec<(&'static str, Vec<String>)> {
        let unknown_entries = |list: &[String], names: &BTreeSet<String>, is_same: NameMatcher| {
            let is_unknown = |entry: &&String| !names.iter().any(|name| is_same(entry, name));
            list.iter().filter(is_unknown).cloned().collect()
        };
        let settings = &self.settings;
        let unknown_nodes = self.exempt_nodes.iter().filter(|node| !known.nodes.contains(*node));
        vec![
            (
                "exempt_users",
                unknown_entries(&settings.exempt_users, &known.users, equal_ignoring_case),
            ),
            (
                "exempt_accounts",
                unknown_entries(&settings.exempt_accounts, &known.accounts, equal_ignoring_case),
            ),
            ("exempt_qos", unknown_entries(&settings.exempt_qos, &known.qos, equal_ignoring_case)),
            (
                "exempt_partitions",
                unknown_entries(&settings.exempt_partitions, &known.partitions, equal_exactly),
            ),
            ("exempt_nodes", unknown_nodes.cloned().collect()),
        ]
    }
}

/// Returns a warning for each setting that names something of which there is no record.
pub fn unmatched_exemptions<'a>(
    all_rules: &[IdleRules],
    partitions_with_rules: impl Iterator<Item = &'a String>,
    known: &KnownNames,
) -> Vec<String> {
    let mut unmatched: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for rules in all_rules {
        for (setting, entries) in rules.unmatched(known) {
            unmatched.entry(setting).or_default().extend(entries);
        }
    }
    let unknown_partitions = partitions_with_rules.filter(|name| !known.partitions.contains(*name));
    unmatched.insert("partitions", unknown_partitions.cloned().collect());
    unmatched.retain(|_, entries| !entries.is_empty());

    let sentence = |(setting, entries): (&str, BTreeSet<String>)| {
        let entries = Vec::from_iter(entries).join(", ");
        format!(
            "`{setting}` under [idle] names {entries}, which matches nothing that sgpu has \
             recorded. Check the spelling"
        )
    };
    unmatched.into_iter().map(sentence).collect()
}
