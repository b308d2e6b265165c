//! Follows what the driver and the InfiniBand ports say about their present state.

use super::{FaultTracker, Poll};
use crate::model::UnixMs;
use crate::model::fault::{FaultEnding, FaultKind, FaultSite};
use crate::model::hardware::{ErrorCount, HardwareState, InfinibandPort, NvLinks, RecoveryAction};

/// A healthy card repeats a few packets.
const MAX_PCIE_REPLAYS_PER_HOUR: u64 = 1000;
const MAX_SYMBOL_ERRORS_PER_HOUR: u64 = 120;
/// A link goes down once when its cable is moved or its switch restarts.
const MAX_LINK_FAILURES_PER_HOUR: u64 = 1;

impl FaultTracker {
    pub(super) fn follow_states(&mut self, poll: &Poll) {
        for (card, reading) in poll.read_cards() {
            if let Some(state) = poll.hardware_of(reading) {
                self.follow_card(&card.into(), state, poll.now);
            }
        }
        for port in poll.infiniband {
            self.follow_port(port, poll.now);
        }
    }

    fn follow_card(&mut self, site: &FaultSite, state: &HardwareState, now: UnixMs) {
        use RecoveryAction::{DrainAndReset, DrainPeerTraffic, RebootNode, ResetGpu};

        let asks_for =
            |actions: &[RecoveryAction]| state.recovery_action.map(|now| actions.contains(&now));
        for (kind, is_present) in [
            (FaultKind::RemapPending, state.is_remap_pending),
            (FaultKind::RemapFailed, state.has_remap_failed),
            (FaultKind::NeedsReset, asks_for(&[ResetGpu])),
            (FaultKind::NeedsReboot, asks_for(&[RebootNode])),
            (FaultKind::NeedsDrain, asks_for(&[DrainPeerTraffic, DrainAndReset])),
            (FaultKind::PcieReplays, exceeds(state.pcie_replays, MAX_PCIE_REPLAYS_PER_HOUR)),
        ] {
            self.follow_state(kind, site, is_present, now);
        }
        if let Some(links) = &state.nvlinks {
            self.follow_nvlinks(site, links, now);
        }
    }

    /// A new daemon cannot tell a link that is down from one that is not wired. So the fault ends
    /// only when more links are up than when it began.
    fn follow_nvlinks(&mut self, site: &FaultSite, links: &NvLinks, now: UnixMs) {
        let kind = FaultKind::NvLinkDown;
        if !links.went_down.is_empty() {
            let numbers: Vec<String> = links.went_down.iter().map(u32::to_string).collect();
            let fault = self.confirm_state(kind, site, now);
            fault.detail = Some(numbers.join(", "));
            fault.witnesses.nvlinks_up = Some(links.up);
        } else if self.find(kind, site).is_some_and(|f| Some(links.up) > f.witnesses.nvlinks_up) {
            self.end(kind, site, FaultEnding::Recovered, now);
        }
    }

    fn follow_port(&mut self, port: &InfinibandPort, now: UnixMs) {
        let name = format!("{} port {}", port.adapter, port.number);
        let site = FaultSite { port: Some(name), ..FaultSite::default() };
        let is_down = port.is_active.filter(|_| port.was_active).map(|is_active| !is_active);
        self.follow_state(FaultKind::InfinibandDown, &site, is_down, now);
        let has_errors = exceeds(port.symbol_errors, MAX_SYMBOL_ERRORS_PER_HOUR)
            .max(exceeds(port.link_downed, MAX_LINK_FAILURES_PER_HOUR));
        self.follow_state(FaultKind::InfinibandErrors, &site, has_errors, now);
    }

    fn follow_state(
        &mut self,
        kind: FaultKind,
        site: &FaultSite,
        is_present: Option<bool>,
        now: UnixMs,
    ) {
        match is_present {
            Some(true) => _ = self.confirm_state(kind, site, now),
            Some(false) => self.end(kind, site, FaultEnding::Recovered, now),
            None => {}
        }
    }
}

fn exceeds(errors: Option<ErrorCount>, max_per_hour: u64) -> Option<bool> {
    errors.map(|errors| errors.last_hour > max_per_hour)
}
