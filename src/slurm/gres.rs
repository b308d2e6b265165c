//! GRES and TRES strings, in the forms of Slurm 20.11 to 26.05.

use super::{hostlist, text};
use crate::model::SlurmIndex;

/// One entry, such as `gpu:h100:2(IDX:2,4)` or `gres/gpu:h100=2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Gres<'a> {
    pub name: &'a str,
    pub kind: Option<&'a str>,
    pub count: u64,
    /// The text in the parentheses.
    detail: &'a str,
    /// False if the entry is in a form that sgpu does not know.
    is_well_formed: bool,
}

pub fn parse(list: &str) -> Vec<Gres<'_>> {
    text::split_outside_brackets(list).filter_map(entry).collect()
}

fn entry(entry: &str) -> Option<Gres<'_>> {
    let entry = entry.strip_prefix("gres/").or(entry.strip_prefix("gres:")).unwrap_or(entry);
    let open =
        entry.rfind('(').filter(|at| entry.ends_with(')') && !entry[*at..].starts_with("(null)"));
    let (head, detail) = match open {
        Some(open) => (&entry[..open], &entry[open + 1..entry.len() - 1]),
        None => (entry, ""),
    };
    let mut words: Vec<&str> =
        head.split([':', '=']).filter(|word| *word != "no_consume").collect();
    let stated_count = match words[..] {
        [_, .., last] => text::count(last),
        _ => None,
    };
    if stated_count.is_some() {
        words.pop();
    }
    let count = stated_count.or(detail.strip_prefix("CNT:").and_then(text::count)).unwrap_or(1);
    let is_name = |word: &&str| {
        word.chars().all(|c| c.is_alphanumeric() || "._-+ ".contains(c)) || *word == "(null)"
    };
    let is_well_formed = words.len() <= 2
        && words.iter().all(is_name)
        && (stated_count.is_some() || !head.contains('='));
    Some(Gres {
        is_well_formed,
        name: words.first()?,
        kind: words.get(1).copied().filter(|kind| *kind != "(null)"),
        count,
        detail,
    })
}

impl Gres<'_> {
    /// True for a GPU entry in a form that sgpu does not know. Its count must not be used.
    pub fn is_unreadable(&self) -> bool {
        !self.is_well_formed && matches!(self.name, "gpu" | "shard" | "mps")
    }

    /// Returns the GPUs that the entry is on, if Slurm lists them.
    pub fn indices(&self) -> Option<Vec<SlurmIndex>> {
        if let Some(list) = self.detail.strip_prefix("IDX:") {
            let numbers = if matches!(list, "" | "N/A") {
                Vec::new()
            } else {
                hostlist::expand(&format!("[{list}]")).ok()?
            };
            return numbers.iter().map(|number| number.parse().ok()).collect();
        }
        // From 23.11, shards and MPS read `used/total` for each GPU.
        let mut indices = Vec::new();
        for (usage, index) in self.detail.split(',').zip(0..) {
            let (used, _total) = usage.split_once('/')?;
            if !matches!(used, "0" | "-") {
                indices.push(SlurmIndex(index));
            }
        }
        Some(indices)
    }
}

/// Sums a node's or a request's entries of this name. Returns `None` if there are none.
pub fn total(list: &[Gres], name: &str) -> Option<u64> {
    list.iter().filter(|gres| gres.name == name).map(|gres| gres.count).reduce(u64::saturating_add)
}

/// Counts an allocation's GRES of this name. Typed entries (`gpu:a40=2`) repeat the untyped one
/// (`gpu=2`), so they count only if that is missing.
pub fn allocated(list: &[Gres], name: &str) -> Option<u64> {
    let untyped = list.iter().find(|gres| gres.name == name && gres.kind.is_none());
    untyped.map(|gres| gres.count).or_else(|| total(list, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_counted_in_every_form() {
        for (text, gpus) in [
            ("gpu:8(S:0-3)", Some(8)),
            ("gpu:a100:4(S:0,1)", Some(4)),
            ("gpu:t4:2,gpu:v100:2,shard:8,mps:200", Some(4)),
            ("gpu:1g.10gb:7", Some(7)),
            ("gpu:2080:4", Some(4)),
            ("gpu:(null):4(IDX:0-3)", Some(4)),
            ("gpu:h100:no_consume:2", Some(2)),
            ("gpu(CNT:3)", Some(3)),
            ("gres:gpu:2", Some(2)),
            ("gres/gpu=2", Some(2)),
            ("gres:gpu", Some(1)),
            ("gres/gpu:a100", Some(1)),
            ("N/A", None),
            ("(null)", None),
        ] {
            assert_eq!(total(&parse(text), "gpu"), gpus, "{text}");
        }
        for (text, gpus) in [
            ("cpu=1,gres/gpu=3,gres/gpu:a40=2", Some(3)),
            ("gres/gpu:a40=2,gres/gpu:l4=1", Some(3)),
            ("gres/gpumem=40G,gres/gpuutil=90,gres/shard=2", None),
        ] {
            assert_eq!(allocated(&parse(text), "gpu"), gpus, "{text}");
        }
    }

    #[test]
    fn indices_are_read_where_slurm_gives_them() {
        for (text, indices) in [
            ("gpu:tesla:3(IDX:0,2-3)", Some(vec![0, 2, 3])),
            ("gpu:0(IDX:N/A)", Some(vec![])),
            ("gpu:h100:0(IDX:)", Some(vec![])),
            ("shard:h100:2(-/0,0/0,2/4,0/4)", Some(vec![2])),
            ("gpu:2", None),
            ("gpu:2(S:0)", None),
        ] {
            let expected = indices.map(|all| all.into_iter().map(SlurmIndex).collect());
            assert_eq!(parse(text)[0].indices(), expected, "{text}");
        }
    }
}
