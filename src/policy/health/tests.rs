use super::*;
use crate::model::fault::{FaultDoubt, FaultSite};
use crate::model::health::ProblemId;
use crate::model::{GpuIndex, GpuUuid, Span, UnixMs, Uptime, Vendor};

const NOW: UnixMs = UnixMs(3_600_000);

fn fault(kind: FaultKind) -> Fault {
    let site = FaultSite {
        uuid: Some(GpuUuid("GPU-a".into())),
        index: Some(GpuIndex(3)),
        vendor: Some(Vendor::Nvidia),
        ..FaultSite::default()
    };
    Fault::new(ProblemId(0xabc), kind, site, UnixMs(0))
}

fn xid(code: i64) -> Fault {
    Fault { xid: Some(code), ..fault(FaultKind::Xid) }
}

/// Returns the problem of the first fault, and the reason to drain the node.
fn judge(faults: &[Fault], settings: &HealthSettings) -> (Option<Problem>, Option<String>) {
    let faults: Vec<&Fault> = faults.iter().collect();
    let judge = NodeJudge { cluster: "c", node: "n 1", faults: &faults, settings, now: NOW };
    (judge.problem(faults[0]), judge.drain_reason())
}

#[test]
fn only_a_fault_that_surely_stops_a_card_now_drains_a_node() {
    use FaultKind::*;
    let [warning, critical] = [Some(Severity::Warning), Some(Severity::Critical)];
    let in_doubt = Fault { doubt: Some(FaultDoubt::DaemonRestarted), ..xid(79) };
    let mut unused = fault(Lost);
    unused.site.is_outside_slurm = true;
    let contained = [xid(48), xid(94), xid(63), fault(EccUncorrected), fault(RemapPending)];
    let again = |last_occurred| Fault { occurrences: 2, last_occurred, ..xid(48) };
    let just_now = Fault { span: Span::new(NOW, UnixMs::NEVER), last_occurred: NOW, ..xid(48) };
    for (case, faults, expected) in [
        ("lost", vec![fault(Lost)], critical),
        ("off the bus", vec![xid(79)], critical),
        ("a double-bit error", vec![xid(48)], critical),
        ("a failed remap", vec![fault(RemapFailed)], critical),
        ("the driver wants a reset", vec![fault(NeedsReset)], critical),
        ("a contained error and all that comes with it", contained.to_vec(), warning),
        ("a later one that was not contained", vec![again(UnixMs(60_000)), xid(94)], critical),
        ("two that were contained as one", vec![again(UnixMs(1000)), xid(94)], warning),
        ("a first one that may yet be contained", vec![just_now], warning),
        ("a later one that may yet be contained", vec![again(NOW), xid(94)], warning),
        ("a timeout, which a program may cause", vec![xid(109)], warning),
        ("work can go on", vec![fault(NeedsDrain)], warning),
        ("an unknown XID", vec![xid(999)], warning),
        ("an NVLink error", vec![xid(145)], warning),
        ("a hung card", vec![fault(Unreadable)], warning),
        ("a card that may have been taken out", vec![fault(Missing)], warning),
        ("perhaps repaired", vec![in_doubt], warning),
        ("not Slurm's card", vec![unused], warning),
        ("the program's own", vec![xid(31), xid(13), xid(43), xid(45)], None),
        ("a few corrected errors", vec![Fault { occurrences: 999, ..fault(EccCorrected) }], None),
        ("many", vec![Fault { occurrences: 1000, ..fault(EccCorrected) }], warning),
    ] {
        let (problem, reason) = judge(&faults, &HealthSettings::default());
        assert_eq!(problem.map(|problem| problem.severity), expected, "{case}");
        assert_eq!(reason.is_some(), expected == critical, "{case}");
    }
}

#[test]
fn a_setting_changes_the_class_of_an_xid() {
    let settings =
        HealthSettings { xids: [(109, XidClass::Harmless), (999, XidClass::Reset)].into() };
    assert_eq!(judge(&[xid(109)], &settings), (None, None));
    assert!(judge(&[xid(999)], &settings).1.is_some());
    let skipped = xids::not_of_hardware(&settings);
    assert_eq!(
        [13, 109, 154, 79, 999].map(|code| skipped.contains(&code)),
        [true, true, true, false, false]
    );
}

#[test]
fn an_acknowledged_fault_drains_nothing_until_it_occurs_again() {
    let settings = HealthSettings::default();
    for (occurrences, drains) in [(1, false), (2, true)] {
        let fault = Fault { occurrences, acknowledged: 1, ..xid(95) };
        assert_eq!(judge(&[fault], &settings).1.is_some(), drains);
    }
    let corrected =
        Fault { occurrences: 1500, acknowledged: 1000, ..fault(FaultKind::EccCorrected) };
    assert!(is_acknowledged(&corrected, &settings), "it takes as many again");
}

#[test]
fn the_reason_is_one_line_and_the_command_is_safe_to_paste() {
    let (problem, reason) = judge(&[xid(79), fault(FaultKind::Lost)], &HealthSettings::default());
    assert_eq!(reason.unwrap(), "sgpu: GPU 3 is lost (problem 000000000abc), and 1 more");
    let words = shell_words::split(&problem.unwrap().command.unwrap()).unwrap();
    let reason = "Reason=sgpu: GPU 3 reported XID 79 (fallen off the bus) (problem 000000000abc)";
    assert_eq!(words, ["scontrol", "update", "NodeName=n 1", "State=DRAIN", reason]);
}

#[test]
fn an_amd_card_gets_no_advice_about_nvidia() {
    use FaultKind::*;
    for kind in [Lost, Missing, Unreadable, EccCorrected, EccUncorrected, Slowed, PcieReplays] {
        let mut fault = Fault { occurrences: 1000, ..fault(kind) };
        fault.site.vendor = Some(Vendor::Amd);
        let problem = judge(&[fault], &HealthSettings::default()).0.unwrap();
        let text = format!("{} {}", problem.message, problem.action).to_lowercase();
        assert!(!text.contains("nvidia") && !text.contains("xid"), "{text}");
    }
}

#[test]
fn a_drain_goes_on_while_the_daemon_is_down() {
    let period = |start: i64, reason: Option<&str>| Uptime {
        span: Span::new(UnixMs(start), UnixMs(start + 5)),
        available: reason.is_none(),
        reason: reason.map(str::to_owned),
    };
    let uptime = [(0, None), (5, Some("fan")), (20, Some("fan")), (25, None), (30, Some("cable"))];
    let drains = history::of_drains("c", "n", &uptime.map(|(start, reason)| period(start, reason)));
    let found: Vec<_> = drains
        .iter()
        .map(|drain| (drain.span.start.0, drain.span.end, &drain.message[16..]))
        .collect();
    assert_eq!(found, [(5, UnixMs(25), "fan"), (30, UnixMs::NEVER, "cable")]);
}
