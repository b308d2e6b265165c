//! Who is exempt. Names are compared as Slurm compares them: users, accounts and QOS in any case,
//! partitions and nodes exactly.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::Idle;
use crate::model::Job;

/// The settings that apply to one partition.
#[derive(Clone, Debug)]
pub struct Rules {
    pub settings: Idle,
    /// `settings.exempt_nodes`, with each hostlist expanded.
    pub exempt_nodes: Vec<String>,
}

/// The names that occur in the records.
#[derive(Clone, Debug, Default)]
pub struct KnownNames {
    /// Names and uids.
    pub users: BTreeSet<String>,
    pub accounts: BTreeSet<String>,
    pub qos: BTreeSet<String>,
    pub partitions: BTreeSet<String>,
    pub nodes: BTreeSet<String>,
}

type Comparison = fn(&str, &str) -> bool;

fn any_case(a: &str, b: &str) -> bool {
    a.to_lowercase() == b.to_lowercase()
}

fn exactly(a: &str, b: &str) -> bool {
    a == b
}

impl Rules {
    pub fn exempts<'a>(&self, job: &Job, mut nodes: impl Iterator<Item = &'a String>) -> bool {
        // Until Slurm has described a job, a missing account may be any account. After that, the
        // job has none.
        let is_described = job.name.is_some();
        let lists = |list: &[String], name: &Option<String>, is_same: Comparison| match name {
            Some(name) => list.iter().any(|entry| is_same(entry, name)),
            None => !is_described && !list.is_empty(),
        };
        let settings = &self.settings;
        lists(&settings.exempt_users, &job.user, any_case)
            || job.uid.is_some_and(|uid| settings.exempt_users.contains(&uid.to_string()))
            || lists(&settings.exempt_accounts, &job.account, any_case)
            || lists(&settings.exempt_qos, &job.qos, any_case)
            || lists(&settings.exempt_partitions, &job.partition, exactly)
            || nodes.any(|node| self.exempt_nodes.contains(node))
    }

    /// Each setting with its entries that match none of the known names.
    pub fn unmatched(&self, known: &KnownNames) -> Vec<(&'static str, Vec<String>)> {
        let among = |list: &[String], names: &BTreeSet<String>, is_same: Comparison| {
            let is_unknown = |entry: &&String| !names.iter().any(|name| is_same(entry, name));
            list.iter().filter(is_unknown).cloned().collect()
        };
        let settings = &self.settings;
        let unknown_nodes = self.exempt_nodes.iter().filter(|node| !known.nodes.contains(*node));
        vec![
            ("exempt_users", among(&settings.exempt_users, &known.users, any_case)),
            ("exempt_accounts", among(&settings.exempt_accounts, &known.accounts, any_case)),
            ("exempt_qos", among(&settings.exempt_qos, &known.qos, any_case)),
            ("exempt_partitions", among(&settings.exempt_partitions, &known.partitions, exactly)),
            ("exempt_nodes", unknown_nodes.cloned().collect()),
        ]
    }
}

/// Gives a sentence for each setting that names something of which there is no record.
pub fn unmatched_exemptions<'a>(
    all_rules: &[Rules],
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
