//! Stalls, from the samples of nodes to the runs and totals of a collector.

use super::*;
use crate::config::ByPartition;
use crate::model::breakdown::{BreakdownQuery, Dimension};

on_both!(
    a_job_on_two_nodes_is_stalled_only_while_both_wait,
    a_long_stall_is_the_same_live_and_from_a_backlog_and_outlives_its_samples,
    a_stall_shrinks_with_its_run_and_ends_with_its_work,
    a_run_with_a_gpu_that_cannot_be_judged_has_no_figure,
);

/// Utilization and memory activity in percent, and power in watts.
type Load = [i64; 3];
const WORK: Load = [100, 40, 400];
const SPIN: Load = [100, 0, 90];
const IDLE: Load = [0, 0, 60];

/// These tests begin where the samples of `lab` end.
fn later(start: i64, end: i64) -> Span {
    minutes(MINUTES + start, MINUTES + end)
}

fn from_minute(start: i64) -> Span {
    Span::new(later(start, start).start, UnixMs::NEVER)
}

fn judge(store: &Store, lab: &Lab) {
    store.write(|| store.find_stalls(&[&lab.epoch.token], &ByPartition::default())).unwrap();
}

impl Lab {
    /// Records card 0 under one load for some more minutes, as a daemon does.
    fn run_for(&mut self, length: i64, load: Load) {
        let from = self.epoch.known.end;
        self.epoch.known.end = from + Millis(length * MINUTE);
        let span = Span::new(from, self.epoch.known.end);
        let sample = |start: UnixMs| {
            let over = Millis(MINUTE);
            let mut sample = Sample { span: Span::new(start, start + over), ..Sample::default() };
            let metrics = [Metric::Utilization, Metric::MemoryActivity, Metric::Power];
            for (metric, value) in metrics.into_iter().zip(load) {
                sample.means[metric] = Some(Mean { over, value: 10 * value });
            }
            sample
        };
        let series = [(DeviceId(0).into(), span.ticks(Millis(MINUTE)).map(sample).collect())];
        let Self { store, epoch, .. } = &*self;
        let commit = || {
            store.put_epoch(epoch)?;
            store.put_samples(from, &series.into())?;
            store.recompute_ledger(epoch, &[span])?;
            store.seal(epoch.id, span.end)
        };
        store.write(commit).unwrap();
        judge(store, self);
    }

    fn report_to(&self, collector: &Store) {
        self.push(collector);
        judge(collector, self);
    }
}

/// The start and the end of each stall of the only run, in minutes.
fn stalls(store: &Store) -> Vec<[i64; 2]> {
    let minute = |at: UnixMs| (at - later(0, 0).start).0 / MINUTE;
    let run = runs(store).remove(0);
    run.stalls.iter().map(|stall| [stall.span.start, stall.span.end].map(minute)).collect()
}

fn stalled_minutes(usage: &Usage) -> Option<i64> {
    usage.stalled_time().map(|time| time.0 / MINUTE)
}

fn a_job_on_two_nodes_is_stalled_only_while_both_wait(kind: Kind) {
    let (server, [mut a, mut b]) = (Server::new(kind), ["n1", "n2"].map(lab));
    let central = server.open();
    for lab in [&mut a, &mut b] {
        lab.put_as(1, 5, 0, from_minute(0), |record| record.job.nodes = Some("n[1-2]".into()));
        lab.run_for(5, WORK);
    }
    a.run_for(45, SPIN);
    a.report_to(&central);
    for store in [&a.store, &central] {
        assert_eq!(stalled_minutes(&runs(store)[0].usage), None, "one node says nothing of a job");
    }
    b.run_for(15, WORK);
    b.report_to(&central);
    assert_eq!(stalled_minutes(&runs(&central)[0].usage), Some(0));

    // The node that reports last has no spinning GPU.
    b.run_for(30, IDLE);
    b.report_to(&central);
    assert_eq!(stalls(&central), [[20, 50]]);
    let run = runs(&central).remove(0);
    assert_eq!(run.ongoing_stall().unwrap().suspect.as_ref().unwrap().node, "n2");
    let holds = central.detail(run).unwrap().holds;
    let by_gpu: Vec<_> = holds.iter().map(|hold| stalled_minutes(&hold.usage)).collect();
    assert_eq!(by_gpu, [Some(30), Some(0)]);
    for (window, expected) in [(Span::ALWAYS, 30), (later(0, 30), 10), (later(22, 41), 19)] {
        for by in [GroupBy::User, GroupBy::Node] {
            assert_eq!(stalled_minutes(&totals_of(&central, window, by).usage), Some(expected));
            let by = [by.into(), Dimension::Type, Dimension::Qos];
            let query = BreakdownQuery::new(window, Scope::default(), &by);
            let total = central.breakdown(&query, &Visibility::All).unwrap().total();
            assert_eq!(stalled_minutes(&total), Some(expected));
        }
    }
    assert_sound(&central);
}

fn a_long_stall_is_the_same_live_and_from_a_backlog_and_outlives_its_samples(kind: Kind) {
    let (server, mut lab) = (Server::new(kind), lab("n1"));
    let central = server.open();
    lab.put(1, 5, 0, from_minute(0));
    lab.run_for(2, WORK);
    // This lasts longer than the ledger is searched for the earlier power level.
    (0..50).for_each(|_| lab.run_for(7, SPIN));
    lab.run_for(1, IDLE);
    (0..4).for_each(|_| lab.run_for(5, SPIN));
    lab.report_to(&central);
    for store in [&lab.store, &central] {
        assert_eq!(stalls(store), [[2, 352], [353, 373]]);
    }

    let mut epoch = central.epochs().unwrap().remove(0);
    central.write(|| central.expire_samples(&mut epoch, later(0, 330).end)).unwrap();
    lab.run_for(10, SPIN);
    lab.report_to(&central);
    assert_eq!(stalls(&central), [[2, 352], [353, 383]]);
    central.write(|| central.expire_quarters(later(0, 24 * 60).end)).unwrap();
    assert_eq!(stalled_minutes(&runs(&central)[0].usage), Some(380));
    assert_eq!(stalled_minutes(&totals_of(&central, Span::ALWAYS, GroupBy::User).usage), Some(380));
}

fn a_stall_shrinks_with_its_run_and_ends_with_its_work(kind: Kind) {
    let (server, mut lab) = (Server::new(kind), lab("n1"));
    let central = server.open();
    lab.put(1, 5, 0, from_minute(0));
    for (length, load, is_ongoing) in [(5, WORK, false), (85, SPIN, true), (1, WORK, false)] {
        lab.run_for(length, load);
        lab.report_to(&central);
        assert_eq!(runs(&central)[0].ongoing_stall().is_some(), is_ongoing);
    }
    // The Epilog was missed, and Slurm tells of the end later.
    for (end, expected) in [(40, &[[5, 40]][..]), (12, &[])] {
        lab.put(1, 5, 0, later(0, end));
        lab.report_to(&central);
        assert_eq!(stalls(&central), expected);
        let total = totals_of(&central, Span::ALWAYS, GroupBy::User).usage;
        assert_eq!(total.stalled, runs(&central)[0].usage.stalled);
    }
    assert_eq!(central.db.one("SELECT COUNT(*) FROM stall_due", &[]).unwrap(), Some(0_i64));
}

fn a_run_with_a_gpu_that_cannot_be_judged_has_no_figure(kind: Kind) {
    let (server, mut lab) = (Server::new(kind), lab("n1"));
    let central = server.open();
    lab.put_as(1, 5, 0, from_minute(0), |record| {
        record.holds.push(Hold { device: Some(DeviceId(1)), ..record.holds[0].clone() });
        record.gpus = 2;
    });
    lab.run_for(5, WORK);
    lab.run_for(30, SPIN);
    lab.report_to(&central);
    assert_eq!(stalled_minutes(&runs(&central)[0].usage), None);
}
