//! The names that occur in the records, for telling a user that a name is misspelt.

use std::collections::BTreeSet;

use super::query::Scope;

const MAX_SUGGESTIONS: usize = 3;
/// A warning is given for this many names of one kind, and the rest are counted.
const MAX_WARNINGS: usize = 3;
/// A longer text is no misspelt name, and comparing it would be slow.
const MAX_NAME_BYTES: usize = 256;

/// The query for [`RecordedNames`].
///
/// Finding all the nodes and all the qualities of service takes a pass over every run. So the
/// answer has those of the newest runs, unless one that is listed here is not among them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NamesQuery {
    pub nodes: Vec<String>,
    pub qos: Vec<String>,
}

/// The names in the records. The users, accounts and qualities of service are only those of jobs
/// that the caller may see.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RecordedNames {
    pub users: BTreeSet<String>,
    pub uids: BTreeSet<String>,
    pub accounts: BTreeSet<String>,
    /// Those of `accounts` that have sub-accounts in Slurm's tree, and no job of their own.
    pub parents_without_jobs: BTreeSet<String>,
    pub qos: BTreeSet<String>,
    pub partitions: BTreeSet<String>,
    pub types: BTreeSet<String>,
    pub nodes: BTreeSet<String>,
    pub clusters: BTreeSet<String>,
    /// True if some jobs may be hidden from the caller.
    pub is_private: bool,
}

impl RecordedNames {
    /// Returns a warning for each name in a filter that matches no record.
    pub fn filter_warnings(&self, scope: &Scope, qos: &[String]) -> Vec<String> {
        // The words are the same for a name that is hidden and for one that does not exist.
        let job = if self.is_private { "no job that you may see" } else { "no recorded job" };
        let users: Vec<String> =
            scope.users.iter().filter(|user| !self.uids.contains(*user)).cloned().collect();
        let mut warnings = Vec::new();
        for (subject, kind, wanted, known) in [
            (job, "user", &users[..], &self.users),
            (job, "account", &scope.accounts, &self.accounts),
            (job, "QOS", qos, &self.qos),
            ("no recorded job", "partition", &scope.partitions, &self.partitions),
            ("no record", "node", &scope.nodes, &self.nodes),
            ("no record", "cluster", &scope.clusters, &self.clusters),
        ] {
            let unknown: Vec<&String> =
                wanted.iter().filter(|name| !known.contains(*name)).collect();
            for name in unknown.iter().take(MAX_WARNINGS) {
                let advice = did_you_mean(name, known);
                warnings.push(format!("{subject} has the {kind} {name:?}.{advice}"));
            }
            if unknown.len() > MAX_WARNINGS {
                let count = unknown.len() - MAX_WARNINGS;
                warnings.push(format!("the same holds for {count} more of the {kind} names"));
            }
        }
        warnings
    }
}

/// Returns the known names that are most like a name, or none if none is much like it.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
    if name.len() > MAX_NAME_BYTES {
        return Vec::new();
    }
    let name = name.to_lowercase();
    let max_edits = name.chars().count().div_ceil(3);
    let mut near: Vec<(usize, &str)> = Vec::new();
    for candidate in known.into_iter().filter(|known| known.len() <= MAX_NAME_BYTES) {
        let lower = candidate.to_lowercase();
        let edits = strsim::osa_distance(&name, &lower);
        let is_part =
            name.len().min(lower.len()) >= 3 && (lower.contains(&name) || name.contains(&lower));
        if edits <= max_edits || is_part {
            near.push((edits, candidate));
        }
    }
    near.sort_unstable();
    let fewest_edits = near.first().map(|(edits, _)| *edits);
    let best = near.into_iter().take_while(|(edits, _)| Some(*edits) == fewest_edits);
    best.map(|(_, candidate)| candidate).take(MAX_SUGGESTIONS).collect()
}

/// Returns a sentence such as ` Did you mean "vision"?`, with a space before it, or nothing.
pub fn did_you_mean<'a>(name: &str, known: impl IntoIterator<Item = &'a String>) -> String {
    let quoted: Vec<String> = nearest(name, known).iter().map(|near| format!("{near:?}")).collect();
    if quoted.is_empty() {
        String::new()
    } else {
        format!(" Did you mean {}?", quoted.join(" or "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_are_much_alike_are_suggested() {
        let known = ["vision", "physics", "h100", "a100", "gpu01", "gpu02"].map(str::to_owned);
        for (name, expected) in [
            ("visoin", "vision"),
            ("Vision", "vision"),
            ("phys", "physics"),
            ("v100", "a100 h100"),
            ("nvidia_h100", "h100"),
            ("gpu1", "gpu01"),
            ("chemistry", ""),
            ("", ""),
        ] {
            assert_eq!(nearest(name, &known).join(" "), expected, "{name}");
        }
    }
}
