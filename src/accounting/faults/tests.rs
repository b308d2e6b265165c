use super::*;
use crate::accounting::inventory::tests::cards;
use crate::model::hardware::{NvLinks, RecoveryAction};
use crate::model::{
    CardsRead, GresConf, HardwareEventKind, IntervalMean, Metric, Millis, SlurmGpu, Span,
};

/// A node for which Slurm lists two cards, `a` and `b`, an hour after its boot.
struct Node {
    tracker: FaultTracker,
    inventory: Inventory,
    conf: GresConf,
    now: i64,
    booted_at: i64,
    cards: Vec<CardReading>,
    is_complete: bool,
    lost: Vec<FaultSite>,
    events: Vec<HardwareEvent>,
    /// The state of card `a`.
    hardware: HardwareState,
    ended: Vec<FaultEnding>,
}

impl Node {
    fn new() -> Self {
        let mut node = Self {
            tracker: FaultTracker::start(Vec::new(), "token".into(), "boot 0".into(), UnixMs(0)),
            inventory: Inventory::default(),
            conf: GresConf { gpus: vec![SlurmGpu::default(); 2], ..GresConf::default() },
            now: 3_600_000,
            booted_at: 0,
            cards: cards(&[("a", 0, 0), ("b", 1, 0)]),
            is_complete: true,
            lost: Vec::new(),
            events: Vec::new(),
            hardware: HardwareState::default(),
            ended: Vec::new(),
        };
        node.run(5);
        node
    }

    /// Polls every five seconds, and returns the open faults. One that is in doubt ends in `?`.
    fn run(&mut self, seconds: i64) -> String {
        for _ in 0..seconds / 5 {
            self.poll();
        }
        let describe = |fault: &Fault| {
            let card = fault.site.uuid.as_ref().map_or("node", |uuid| &uuid.0[4..]);
            format!("{card} {}{}", fault.kind.word(), fault.doubt.map_or("", |_| "?"))
        };
        self.tracker.open_faults().map(describe).collect::<Vec<String>>().join(", ")
    }

    fn poll(&mut self) {
        self.now += 5000;
        let now = UnixMs(self.now);
        let cards_read = if self.is_complete { CardsRead::All } else { CardsRead::OnlySome };
        self.inventory.observe(&self.cards, cards_read, &self.conf, now);
        self.inventory.add_placeholders(&self.conf, now);
        self.tracker.observe(&Poll {
            now,
            since_boot: BootMs(self.now - self.booted_at),
            inventory: &self.inventory,
            cards: &self.cards,
            is_complete: self.is_complete,
            lost: self.lost.clone(),
            events: &std::mem::take(&mut self.events),
            hardware: &[(GpuUuid("GPU-a".into()), self.hardware.clone())].into(),
            infiniband: &[],
            slowdown_limits: SlowdownLimits { period: Millis::seconds(300), percent: 10.0 },
        });
        self.ended.extend(self.tracker.unstored().filter_map(|fault| fault.ending));
        self.tracker.mark_stored();
    }

    fn restart(&mut self) {
        let stored = self.tracker.stored.clone();
        let boot_id = format!("boot {}", self.booted_at);
        self.tracker = FaultTracker::start(stored, "token".into(), boot_id, UnixMs(self.now));
        self.inventory.missing.clear();
    }

    fn reboot(&mut self) {
        self.booted_at = self.now;
        self.restart();
    }

    fn release_and_resume(&mut self) {
        self.tracker.set_released(true);
        self.tracker.set_released(false);
    }

    fn shows(&mut self, names: &[&str], is_complete: bool) {
        self.cards = cards(&names.iter().map(|name| (*name, 0, 0)).collect::<Vec<_>>());
        self.is_complete = is_complete;
        self.lost.clear();
    }

    fn loses_b(&mut self) {
        self.lost = self.inventory.find("GPU-b").map(FaultSite::from).into_iter().collect();
        self.cards.truncate(1);
        self.is_complete = false;
    }

    fn reports_xid(&mut self, card: &str) {
        self.events.push(HardwareEvent {
            device: self.inventory.find(card).unwrap().id,
            between: Span::new(UnixMs(self.now), UnixMs(self.now + 1)),
            kind: HardwareEventKind::Xid,
            value: 95,
            count: 1,
        });
    }

    fn set_uncorrected(&mut self, total: u64) {
        self.cards[0].details.ecc_errors = [Some(0), Some(total)];
    }
}

#[test]
fn a_lost_card_stays_lost_until_it_is_read_and_takes_its_xids_with_it() {
    let mut node = Node::new();
    node.reports_xid("GPU-b");
    node.loses_b();
    assert_eq!(node.run(5), "b xid, b lost");
    node.shows(&[], false);
    assert_eq!(node.run(10), "b xid, b lost", "the driver's silence says nothing");
    node.shows(&["a", "b"], true);
    assert_eq!(node.run(5), "");
    assert_eq!(node.ended, [FaultEnding::Reset, FaultEnding::Recovered]);
}

#[test]
fn a_lost_card_that_comes_back_with_its_errors_was_not_reset() {
    let mut node = Node::new();
    node.reports_xid("GPU-b");
    node.cards[1].details.ecc_errors = [Some(0), Some(1)];
    node.run(5);
    let with_errors = node.cards.clone();
    node.loses_b();
    assert_eq!(node.run(5), "b xid, b lost");
    node.shows(&[], true);
    node.cards = with_errors;
    assert_eq!(node.run(5), "b xid");
}

#[test]
fn a_card_that_vanishes_is_lost_only_if_it_was_being_read() {
    type Prelude = fn(&mut Node);
    let cases: [(&str, Prelude, &str); 4] = [
        ("under the daemon's eyes", |_| {}, "b lost"),
        ("while the daemon was down", Node::restart, "b missing"),
        ("while the GPUs were released", Node::release_and_resume, "b missing"),
        ("and is no longer listed", |node| node.conf.gpus.truncate(1), ""),
    ];
    for (case, before, expected) in cases {
        let mut node = Node::new();
        before(&mut node);
        node.shows(&["a"], true);
        assert_eq!(node.run(600), expected, "{case}");
    }
}

#[test]
fn cards_that_are_still_appearing_at_boot_are_no_fault() {
    let mut node = Node::new();
    node.reboot();
    node.shows(&[], false);
    assert_eq!(node.run(60), "");
    node.shows(&["a"], true);
    assert_eq!(node.run(30), "");
    node.loses_b();
    assert_eq!(node.run(30), "", "a card that is starting can give errors");
    node.shows(&["a", "b"], true);
    assert_eq!((node.run(600).as_str(), node.ended.len()), ("", 0));
}

#[test]
fn a_loss_is_in_doubt_after_a_reboot_until_the_driver_confirms_it() {
    let mut node = Node::new();
    node.loses_b();
    node.run(5);
    let id = node.tracker.stored[0].id;
    node.reboot();
    assert_eq!(node.run(0), "b lost?");
    assert_eq!(node.run(170), "b lost?");
    assert_eq!(node.run(20), "b lost");
    assert_eq!(node.tracker.stored[0].id, id);
    node.reboot();
    node.shows(&["a"], true);
    assert_eq!(node.run(600), "b lost?", "it may have been taken out");
    node.shows(&["a", "c"], true);
    assert_eq!((node.run(5).as_str(), &node.ended[..]), ("", &[FaultEnding::Removed][..]));
}

#[test]
fn nothing_is_confirmed_or_opened_while_the_gpus_are_released() {
    let mut node = Node::new();
    node.loses_b();
    node.run(5);
    node.tracker.set_released(true);
    node.shows(&[], false);
    assert_eq!(node.run(3600), "b lost?");
}

#[test]
fn a_card_that_hangs_and_a_driver_that_never_starts_are_faults() {
    let mut node = Node::new();
    node.shows(&["a"], false);
    assert_eq!(node.run(25), "");
    assert_eq!(node.run(600), "b unreadable");
    node.shows(&["a", "b"], true);
    assert_eq!(node.run(5), "");

    node.restart();
    node.shows(&[], false);
    assert_eq!(node.run(100), "");
    assert_eq!(node.run(600), "node unreadable");
    node.shows(&["a", "b"], true);
    assert_eq!(node.run(5), "");
}

#[test]
fn an_xid_lasts_until_something_shows_a_reset() {
    use RecoveryAction::{NotNeeded, ResetGpu};

    type Step = fn(&mut Node);
    let nothing: Step = |_| {};
    let has_errors: Step = |node| node.set_uncorrected(2);
    let needs_reset: Step = |node| node.hardware.recovery_action = Some(ResetGpu);
    let cases: [(&str, Step, Step, &str); 11] = [
        ("nothing happens", nothing, nothing, "a xid"),
        ("a reboot", has_errors, Node::reboot, ""),
        ("the ECC counter falls", has_errors, |node| node.set_uncorrected(0), ""),
        ("the counter is unknown", has_errors, |node| node.shows(&["a", "b"], true), "a xid"),
        (
            "the energy counter falls",
            |node| node.cards[0].details.energy_millijoules = Some(9000),
            |node| node.cards[0].details.energy_millijoules = Some(10),
            "",
        ),
        (
            "the driver is content",
            needs_reset,
            |n| n.hardware.recovery_action = Some(NotNeeded),
            "",
        ),
        ("a restart with no witness", nothing, Node::restart, "a xid?"),
        ("a restart, and the errors remain", has_errors, Node::restart, "a xid"),
        ("a release with no witness", nothing, Node::release_and_resume, ""),
        ("a release, and the errors remain", has_errors, Node::release_and_resume, "a xid"),
        (
            "a release without a reset",
            needs_reset,
            Node::release_and_resume,
            "a xid, a needs_reset",
        ),
    ];
    for (case, with_the_xid, later, expected) in cases {
        let mut node = Node::new();
        node.reports_xid("GPU-a");
        with_the_xid(&mut node);
        node.run(10);
        later(&mut node);
        assert_eq!(node.run(10), expected, "{case}");
    }
}

#[test]
fn an_xid_in_the_poll_that_shows_a_reset_is_a_new_fault() {
    let mut node = Node::new();
    node.reports_xid("GPU-a");
    node.set_uncorrected(2);
    node.run(5);
    node.reports_xid("GPU-a");
    node.set_uncorrected(0);
    assert_eq!((node.run(10).as_str(), node.tracker.stored[0].occurrences), ("a xid", 1));
}

#[test]
fn an_acknowledgement_covers_no_later_occurrence() {
    let mut node = Node::new();
    node.reports_xid("GPU-a");
    node.run(5);
    let acknowledged = [(node.tracker.stored[0].id, 7)];
    assert!(node.tracker.acknowledge(&acknowledged) && !node.tracker.acknowledge(&acknowledged));
    node.reports_xid("GPU-a");
    node.run(5);
    let fault = &node.tracker.stored[0];
    assert_eq!((fault.occurrences, fault.acknowledged), (2, 1));
}

#[test]
fn a_link_stays_down_across_a_restart_until_more_links_are_up() {
    let mut node = Node::new();
    node.hardware.nvlinks = Some(NvLinks { up: 17, went_down: vec![3] });
    assert_eq!(node.run(5), "a nvlink_down");
    node.restart();
    node.hardware.nvlinks = Some(NvLinks { up: 17, went_down: vec![] });
    assert_eq!(node.run(5), "a nvlink_down?");
    node.hardware.nvlinks = Some(NvLinks { up: 18, went_down: vec![] });
    assert_eq!(node.run(5), "");
}

#[test]
fn heat_clears_only_after_an_hour_of_work_without_it() {
    let mut node = Node::new();
    let mut run = |utilization: f64, slowed: f64, seconds: i64| {
        let [from, to] = [BootMs(0), BootMs(5000)];
        let mean = |metric, value| IntervalMean { metric, from, to, value, gauge: false };
        node.cards[0].at = to;
        node.cards[0].card.means =
            vec![mean(Metric::Utilization, utilization), mean(Metric::ThermalThrottle, slowed)];
        node.run(seconds)
    };
    assert_eq!(run(900.0, 50.0, 600), "", "5% of the time");
    assert_eq!(run(900.0, 500.0, 300), "a slowed");
    assert_eq!(run(0.0, 0.0, 7200), "a slowed", "an idle card proves nothing");
    assert_eq!(run(900.0, 0.0, 3300), "a slowed");
    assert_eq!(run(900.0, 0.0, 300), "");
}
