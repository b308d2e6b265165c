use super::*;
use crate::accounting::redating::{Redating, Shift};
use crate::model::fault::{Fault, FaultDoubt, FaultKind, FaultSelection, FaultSite, NodeFault};
use crate::model::health::ProblemId;
use crate::model::health::Severity;

on_both!(
    a_fault_keeps_its_id_and_its_acknowledgement_when_it_is_redated,
    an_older_collector_gets_a_fault_after_its_upgrade,
    events_from_before_faults_were_followed_are_faults_with_their_jobs,
);

fn at(minute: i64) -> UnixMs {
    minutes(minute, minute).start
}

fn put_fault(lab: &Lab, minute: i64) {
    let fault = Fault::new(ProblemId(7), FaultKind::Lost, FaultSite::default(), at(minute));
    lab.store.put_fault(lab.epoch.id, &Fault { acknowledged: 1, ..fault }).unwrap();
}

fn open_faults(store: &Store) -> Vec<NodeFault> {
    store.faults(&Scope::default(), Span::ALWAYS, FaultSelection::OpenExcept(&[13])).unwrap()
}

fn a_fault_keeps_its_id_and_its_acknowledgement_when_it_is_redated(kind: Kind) {
    let (server, mut lab) = (Server::new(kind), lab("n1"));
    let central = server.open();
    put_fault(&lab, MINUTES - 150);
    lab.push(&central);
    let redating = Redating(vec![Shift { since: at(MINUTES - 180), by: Millis::HOUR }]);
    lab.epoch = lab.store.write(|| lab.store.redate(&lab.epoch, &redating, &[])).unwrap();
    lab.push(&central);
    for store in [&lab.store, &central] {
        let [NodeFault { fault, .. }] = &open_faults(store)[..] else { panic!("not one fault") };
        let expected = (ProblemId(7), at(MINUTES - 90), 1);
        assert_eq!((fault.id, fault.span.start, fault.acknowledged), expected);
    }
}

fn an_older_collector_gets_a_fault_after_its_upgrade(kind: Kind) {
    let (server, lab) = (Server::new(kind), lab("n1"));
    let central = server.open();
    lab.store.note_collector_version(BatchVersion::FIRST, 0).unwrap();
    put_fault(&lab, 10);
    lab.push(&central);
    assert_eq!(open_faults(&central).len(), 0);
    lab.store.note_collector_version(BatchVersion::CURRENT, 0).unwrap();
    lab.push(&central);
    assert_eq!(open_faults(&central).len(), 1);
}

fn events_from_before_faults_were_followed_are_faults_with_their_jobs(kind: Kind) {
    let (server, lab) = (Server::new(kind), lab("n1"));
    let central = server.open();
    // Job 2 runs between the two XIDs, and job 4 on the other card.
    for (job, device, start) in [(1, 0, 0), (2, 0, 60), (3, 0, 120), (4, 1, 0)] {
        lab.put(job, job as u32, device, minutes(start, start + 60));
    }
    for minute in [30, 150, 210] {
        let between = minutes(minute, minute + 1);
        let kind = HardwareEventKind::Xid;
        let event = HardwareEvent { device: DeviceId(0), between, kind, value: 95, count: 2 };
        lab.store.put_event(lab.epoch.id, &event).unwrap();
    }
    put_fault(&lab, 200);
    lab.push(&central);

    let everywhere = Scope::default();
    let faults = |acknowledged_at| {
        central.unfollowed_faults(&everywhere, Span::ALWAYS, |_| acknowledged_at).unwrap()
    };
    let [found] = &faults(None)[..] else { panic!("not one fault") };
    assert_eq!((found.fault.occurrences, found.fault.doubt), (4, Some(FaultDoubt::NotFollowed)));
    assert_eq!([100, 160].map(|minute| faults(Some(at(minute)))[0].fault.acknowledged), [0, 4]);
    let only_user_3 = Visibility::Only(Uid(3), Vec::new());
    let hit = central.jobs_hit(found, Severity::Warning, &everywhere, Span::ALWAYS, &only_user_3);
    let hit = hit.unwrap().unwrap();
    let expected = (2, Millis::seconds(7200), vec![JobId::Plain(RawJobId(3))]);
    assert_eq!((hit.count, hit.gpu_time, hit.newest), expected);
}
