//! Nodes that are kept for one user or one MCS label while their jobs run. Only `scontrol` shows
//! this, and it does so even where `PrivateData` hides those jobs.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::Result;

use super::client::SlurmCommand;
use super::text;

#[derive(Clone, Debug, PartialEq)]
pub enum KeptFor {
    /// A job has `--exclusive=user`, or its partition has `ExclusiveUser`.
    User(String),
    /// A job has `--exclusive=mcs`.
    McsLabel,
}

pub(super) fn request() -> SlurmCommand {
    SlurmCommand::plain("scontrol", &["--oneliner", "show", "node"])
}

/// Returns what each kept node is kept for, by the node's name.
pub(super) fn read(_: &SlurmCommand, output: &mut dyn Read) -> Result<BTreeMap<String, KeptFor>> {
    let mut bytes = Vec::new();
    output.read_to_end(&mut bytes)?;
    let kept_node = |line: &str| {
        // The first match counts, since free text such as `Reason` comes later in the line.
        let get = |key: &str| text::word(line.split(' ').find_map(|pair| pair.strip_prefix(key))?);
        let kept_for = match get("Owner=") {
            // The value looks like `alice(1001)`.
            Some(owner) => KeptFor::User(owner.split('(').next()?.to_owned()),
            None => get("MCS_label=").map(|_| KeptFor::McsLabel)?,
        };
        Some((get("NodeName=")?, kept_for))
    };
    Ok(String::from_utf8_lossy(&bytes).lines().filter_map(kept_node).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_and_a_label_are_read_and_a_reason_forges_neither() {
        let output = "NodeName=a Owner=bob(61002) MCS_label=N/A\n\
            NodeName=b Owner=N/A MCS_label=lab\n\
            NodeName=c Owner=N/A MCS_label=N/A Reason=ask Owner=bob(61002)\n";
        assert_eq!(
            read(&request(), &mut output.as_bytes()).unwrap(),
            [("a".into(), KeptFor::User("bob".into())), ("b".into(), KeptFor::McsLabel)].into()
        );
    }
}
