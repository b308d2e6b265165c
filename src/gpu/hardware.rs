//! Turns a card's readings of its memory and links into its present state.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::error_counter::ErrorCounter;
use crate::model::hardware::{HardwareState, NvLinks, RecoveryAction};
use crate::model::{BootMs, Millis};

/// A state that has missed two readings may no longer be true.
const MAX_AGE: Millis = Millis::seconds(180);

/// What the driver answers. A field is None if it gives no answer.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct HardwareReading {
    pub is_remap_pending: Option<bool>,
    pub has_remap_failed: Option<bool>,
    pub recovery_action: Option<RecoveryAction>,
    /// Whether each NVLink is up, in the order of their numbers.
    pub nvlinks: Vec<Option<bool>>,
    pub is_in_mig_mode: bool,
    pub pcie_replays: Option<u64>,
}

#[derive(Debug, Default)]
pub struct HardwareHistory {
    links_seen_up: BTreeSet<u32>,
    pcie_replays: ErrorCounter,
    latest: Option<(BootMs, HardwareState)>,
}

impl HardwareHistory {
    pub fn observe(&mut self, now: BootMs, reading: &HardwareReading) {
        let state = HardwareState {
            is_remap_pending: reading.is_remap_pending,
            has_remap_failed: reading.has_remap_failed,
            recovery_action: reading.recovery_action,
            nvlinks: self.nvlinks(reading),
            pcie_replays: self.pcie_replays.observe(now, reading.pcie_replays),
        };
        self.latest = Some((now, state));
    }

    fn nvlinks(&mut self, reading: &HardwareReading) -> Option<NvLinks> {
        // MIG mode turns the links off.
        if reading.is_in_mig_mode {
            self.links_seen_up.clear();
            return None;
        }
        let mut links = None;
        for (is_up, number) in reading.nvlinks.iter().zip(0..) {
            let Some(is_up) = *is_up else { continue };
            let links: &mut NvLinks = links.get_or_insert_default();
            if is_up {
                links.up += 1;
                self.links_seen_up.insert(number);
            } else if self.links_seen_up.contains(&number) {
                links.went_down.push(number);
            }
        }
        links
    }

    /// Makes the state unknown until the next reading.
    pub fn forget_state(&mut self) {
        self.latest = None;
    }

    pub fn state(&self, now: BootMs) -> Option<HardwareState> {
        let (read_at, state) = self.latest.as_ref()?;
        (now - *read_at <= MAX_AGE).then(|| state.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_went_down_only_if_it_was_seen_up() {
        let [up, down] = [Some(true), Some(false)];
        let mut history = HardwareHistory::default();
        for (case, nvlinks, is_in_mig_mode, expected) in [
            ("link 2 is not wired", [up, up, down], false, Some((2, vec![]))),
            ("link 1 fails", [up, down, down], false, Some((1, vec![1]))),
            ("no answer", [None; 3], false, None),
            ("it is still down", [up, down, down], false, Some((1, vec![1]))),
            ("it is repaired", [up, up, down], false, Some((2, vec![]))),
            ("MIG is turned on", [down; 3], true, None),
            ("and off again", [down; 3], false, Some((0, vec![]))),
        ] {
            let reading =
                HardwareReading { nvlinks: nvlinks.into(), is_in_mig_mode, ..Default::default() };
            history.observe(BootMs(0), &reading);
            let links = history.state(BootMs(0)).unwrap().nvlinks;
            assert_eq!(links.map(|links| (links.up, links.went_down)), expected, "{case}");
        }
        assert_eq!(history.state(BootMs(600_000)), None, "an old state is unknown");
    }
}
