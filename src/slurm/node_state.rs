//! What a node's state and flags mean, as in `idle+cloud+powered_down` or the short `idle~`.
//! A word that is not listed here makes the node unavailable.

#[derive(Clone, Copy, Debug, PartialEq)]
enum Meaning {
    /// The word does not keep a job from starting.
    Usable,
    Reserved,
    Unavailable,
    /// Slurm gives the node to a job, which then waits for it to boot.
    NeedsBoot,
    /// Slurm starts no job there, and no daemon is expected to run.
    SwitchedOff,
}

fn meaning(word: &str) -> Option<Meaning> {
    Some(match word {
        "idle" | "mixed" | "mix" | "allocated" | "alloc" | "completing" | "comp" | "planned"
        | "plnd" | "-" | "cloud" | "dynamic" | "dynamic_future" | "dynamic_norm" | "perfctrs"
        | "resume" => Meaning::Usable,
        "reserved" | "resv" => Meaning::Reserved,
        "powered_down" | "~" | "powering_up" | "#" | "power_up" => Meaning::NeedsBoot,
        "powering_down" | "%" | "future" | "futr" | "external" => Meaning::SwitchedOff,
        "blocked" | "down" | "drain" | "drng" | "error" | "fail" | "failg" | "inval"
        | "invalid_reg" | "maintenance" | "maint" | "$" | "not_responding" | "*" | "power_down"
        | "!" | "reboot_requested" | "@" | "reboot_issued" | "^" | "unknown" | "unk" => {
            Meaning::Unavailable
        }
        _ => return None,
    })
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct NodeState {
    pub available: bool,
    pub only_reserved: bool,
    pub needs_boot: bool,
    pub is_off: bool,
    pub unknown_words: Vec<String>,
}

/// `state` must be in lower case.
pub(super) fn read(state: &str) -> NodeState {
    let mut meanings = Vec::new();
    let mut unknown_words = Vec::new();
    for part in state.split('+') {
        // A short state ends in a mark that stands for a flag.
        let name = part.trim_end_matches(['*', '~', '#', '!', '%', '$', '@', '^', '-']);
        let mark = &part[name.len()..];
        for word in [name, mark].into_iter().filter(|word| !word.is_empty()) {
            match meaning(word) {
                Some(known) => meanings.push(known),
                None => unknown_words.push(word.to_owned()),
            }
        }
    }
    let has = |wanted: Meaning| meanings.contains(&wanted);
    let in_service = !meanings.is_empty()
        && unknown_words.is_empty()
        && !has(Meaning::Unavailable)
        && !has(Meaning::SwitchedOff);
    NodeState {
        available: in_service && !has(Meaning::Reserved),
        only_reserved: in_service && has(Meaning::Reserved),
        needs_boot: has(Meaning::NeedsBoot),
        is_off: has(Meaning::NeedsBoot) || has(Meaning::SwitchedOff),
        unknown_words,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_of_a_state_counts() {
        let available = "idle mix alloc idle~ mix# mix- idle+powered_down mixed+planned \
            allocated+completing idle+cloud+dynamic_norm";
        for state in available.split(' ') {
            assert!(read(state).available, "{state}");
        }
        let unavailable = "drain drng down fail maint resv inval idle* mix$ idle% idle! idle+drain \
            idle+reserved idle+blocked idle+powering_down mixed+power_down idle+external \
            idle+invalid_reg idle+maintenance+reserved mixed+reboot_requested";
        for state in unavailable.split(' ').map(read) {
            assert!(!state.available && state.unknown_words.is_empty(), "{state:?}");
        }
    }

    #[test]
    fn an_unknown_word_is_named_and_makes_the_node_unavailable() {
        // Slurm itself prints `?` for a flag that is newer than its client.
        for (state, word) in [("idle+napping", "napping"), ("idle+reserved+?", "?"), ("new", "new")]
        {
            let found = read(state);
            assert!(!found.available && !found.only_reserved, "{state}");
            assert_eq!(found.unknown_words, [word]);
        }
        assert!(!read("").available);
    }

    #[test]
    fn a_node_that_is_merely_down_is_not_off() {
        assert!(!read("down+not_responding").is_off);
        assert!(read("mixed+cloud+not_responding+powering_up").is_off);
    }
}
