//! What the parent knows of each card from the answers of one child.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::LostCard;
use crate::model::{GpuIndex, GpuUuid, Vendor};

/// A card counts as lost after two unknown errors. Only after this long is that sure enough to
/// drain a node.
const UNKNOWN_ERRORS_UNTIL_CERTAIN: Duration = Duration::from_secs(30);

fn lost_message(vendor: Vendor) -> String {
    format!(
        "the driver has lost this GPU. Drain the node, and look for {}",
        vendor.kernel_log_hint()
    )
}

fn hung_message(vendor: Vendor) -> String {
    format!("its driver calls do not return; look for {}", vendor.kernel_log_hint())
}

pub struct CardState {
    vendor: Vendor,
    /// None until the card has been read.
    uuid: Option<GpuUuid>,
    has_answered: bool,
    /// A card that has missed a deadline is not waited for until it answers again.
    late_since: Option<Instant>,
    /// The last answer was an unknown error. A second one means that the card is lost.
    is_suspect: bool,
    is_lost: bool,
    /// While only unknown errors say that the card is lost, this is when they first did.
    presumed_lost_since: Option<Instant>,
    problems: Vec<String>,
}

impl CardState {
    fn new(vendor: Vendor) -> Self {
        Self {
            vendor,
            uuid: None,
            has_answered: false,
            late_since: None,
            is_suspect: false,
            is_lost: false,
            presumed_lost_since: None,
            problems: Vec::new(),
        }
    }

    pub fn note_reading(&mut self, uuid: GpuUuid, problems: Vec<String>) {
        *self = Self { uuid: Some(uuid), has_answered: true, problems, ..Self::new(self.vendor) };
    }

    pub fn note_failure(&mut self, reason: &str) {
        self.has_answered = true;
        self.late_since = None;
        self.is_suspect = false;
        self.problems = vec![reason.to_owned()];
    }

    pub fn note_loss(&mut self) {
        self.note_failure(&lost_message(self.vendor));
        self.is_lost = true;
        self.presumed_lost_since = None;
    }

    pub fn note_unknown_error(&mut self) {
        if self.is_suspect || self.is_lost {
            let since = if self.is_lost { self.presumed_lost_since } else { Some(Instant::now()) };
            self.note_loss();
            self.presumed_lost_since = since;
        } else {
            self.note_failure("the driver gives an unknown error");
            self.is_suspect = true;
        }
    }

    pub fn note_missed_deadline(&mut self, hung_after: Duration) {
        if self.late_since.get_or_insert_with(Instant::now).elapsed() >= hung_after {
            self.problems = vec![hung_message(self.vendor)];
        }
    }
}

pub struct CardStates {
    vendor: Vendor,
    cards: BTreeMap<GpuIndex, CardState>,
}

impl CardStates {
    pub fn new(vendor: Vendor) -> Self {
        Self { vendor, cards: BTreeMap::new() }
    }

    pub fn of(&mut self, index: GpuIndex) -> &mut CardState {
        self.cards.entry(index).or_insert_with(|| CardState::new(self.vendor))
    }

    pub fn is_late(&self, index: GpuIndex) -> bool {
        self.cards.get(&index).is_some_and(|card| card.late_since.is_some())
    }

    /// True if no card has been read yet, and one of the `count` cards may still be opening.
    pub fn are_starting(&self, count: u32) -> bool {
        let answered = self.cards.values().filter(|card| card.has_answered).count();
        answered < count as usize && self.cards.values().all(|card| card.uuid.is_none())
    }

    pub fn lost(&self) -> Vec<LostCard> {
        let lost = self.cards.iter().filter(|(_, card)| card.is_lost);
        lost.map(|(index, card)| LostCard {
            index: *index,
            vendor: self.vendor,
            uuid: card.uuid.clone(),
            is_certain: card
                .presumed_lost_since
                .is_none_or(|since| since.elapsed() >= UNKNOWN_ERRORS_UNTIL_CERTAIN),
        })
        .collect()
    }

    pub fn first_problem(&self) -> Option<&str> {
        self.cards.values().flat_map(|card| &card.problems).next().map(String::as_str)
    }

    /// Gives each problem once, with the cards that have it, numbered from `first_index`.
    pub fn problems(&self, first_index: GpuIndex) -> Vec<String> {
        let mut cards_by_problem: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for (index, card) in &self.cards {
            for problem in &card.problems {
                cards_by_problem
                    .entry(problem)
                    .or_default()
                    .push((first_index.0 + index.0).to_string());
            }
        }
        cards_by_problem
            .into_iter()
            .map(|(problem, indexes)| format!("GPU {}: {problem}", indexes.join(",")))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_errors_make_a_loss_certain_only_once_they_have_lasted() {
        let mut cards = CardStates::new(Vendor::Nvidia);
        let mut after = |change: fn(&mut CardState)| {
            change(cards.of(GpuIndex(0)));
            cards.lost().first().map(|card| card.is_certain)
        };
        assert_eq!(after(CardState::note_unknown_error), None);
        assert_eq!(after(CardState::note_unknown_error), Some(false));
        assert_eq!(after(CardState::note_unknown_error), Some(false));
        let wait = |card: &mut CardState| {
            card.presumed_lost_since = Some(Instant::now() - UNKNOWN_ERRORS_UNTIL_CERTAIN);
        };
        assert_eq!(after(wait), Some(true));
        assert_eq!(after(|card| card.note_reading(GpuUuid("GPU-a".into()), Vec::new())), None);
        assert_eq!(after(CardState::note_loss), Some(true));
        assert_eq!(after(CardState::note_unknown_error), Some(true));
    }

    #[test]
    fn a_card_that_fails_at_once_does_not_end_the_start_of_the_others() {
        let mut cards = CardStates::new(Vendor::Nvidia);
        cards.of(GpuIndex(0)).note_failure("no permission");
        cards.of(GpuIndex(1)).note_missed_deadline(Duration::ZERO);
        assert!(cards.are_starting(2));
        cards.of(GpuIndex(1)).note_failure("no permission");
        assert!(!cards.are_starting(2));
    }
}
