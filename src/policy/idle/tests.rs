mod past_actions;
mod totals;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

use super::replay::replay;
use super::*;
use crate::config::Idle;
use crate::model::action::ActionKind;
use crate::model::*;

const STEP: Millis = Millis::seconds(10);

fn minute(minutes: i64) -> UnixMs {
    UnixMs(minutes * 60_000)
}

fn minutes(count: i64) -> Millis {
    Millis::seconds(count * 60)
}

fn idle_sample(start: UnixMs) -> Sample {
    let mut sample =
        Sample { span: Span::new(start, start + STEP), zero: STEP, ..Sample::default() };
    for (metric, value) in [(Metric::Utilization, 0), (Metric::Sm, 0), (Metric::Power, 1200)] {
        sample.means[metric] = Some(Mean { over: STEP, value });
    }
    sample
}

fn idle_gpu(node: &str, until: UnixMs) -> GpuHistory {
    let device = Device {
        id: DeviceId(0),
        uuid: None,
        parent: None,
        instance: None,
        index: Some(GpuIndex(0)),
        vendor: None,
        minor: None,
        model: None,
        memory: None,
        share: Share::WHOLE,
        gpu_type: None,
        has_shared_power: false,
        managed: true,
        present: Span::ALWAYS,
    };
    GpuHistory {
        node: node.to_owned(),
        device: Some(device),
        power_limit_watts: Some(700.0),
        samples: Span::new(UnixMs::EPOCH, until).ticks(STEP).map(idle_sample).collect(),
    }
}

/// A job that has been idle from the start, with one GPU on each node, and is due to be cancelled.
#[derive(Clone, Debug)]
struct Case {
    rules: IdleRules,
    job: Job,
    nodes: Vec<NodeEvidence>,
    gpus: Vec<GpuHistory>,
    other_work: Vec<OtherWork>,
    zero_since: UnixMs,
    now: UnixMs,
    warning: Option<LastWarning>,
    slurm: Option<SlurmView>,
    decided: Option<UnixMs>,
}

impl Case {
    fn idle(node_count: usize, warn_after: Millis, cancel_after: Millis) -> Self {
        let now = UnixMs::EPOCH + cancel_after;
        let settings = Idle {
            warn_after: Some(warn_after),
            cancel_after: Some(cancel_after),
            ..Idle::default()
        };
        let job = Job {
            name: Some("train".to_owned()),
            user: Some("alice".to_owned()),
            state: Some(JobState::Running),
            gpus: Some(node_count as u32),
            ..Job::default()
        };
        let node = |number: usize| NodeEvidence {
            name: format!("n{number}"),
            read_until: Some(now),
            processes_listed: Some(Span::new(UnixMs::EPOCH, now)),
        };
        let nodes: Vec<NodeEvidence> = (0..node_count).map(node).collect();
        let grace = cancel_after - warn_after;
        Self {
            rules: IdleRules { settings, exempt_nodes: Vec::new() },
            gpus: nodes.iter().map(|node| idle_gpu(&node.name, now)).collect(),
            nodes,
            other_work: Vec::new(),
            zero_since: UnixMs::EPOCH,
            now,
            warning: Some(LastWarning { age: grace, sent_age: Some(grace) }),
            slurm: Some(SlurmView {
                job: Some(job.clone()),
                state: "RUNNING".to_owned(),
                has_part_of_gpu: false,
                age: Millis::ZERO,
            }),
            decided: Some(now),
            job,
        }
    }

    fn verdict(&self) -> IdleVerdict {
        let evidence = IdleEvidence {
            job: &self.job,
            nodes: self.nodes.clone(),
            gpus: &self.gpus,
            other_work: &self.other_work,
            zero_since: self.zero_since,
            at: self.now,
            until: UnixMs::NEVER,
            warning: self.warning,
            slurm: self.slurm.clone(),
            decision: self.decided.map(|at| Decision { at, now: self.now }),
        };
        decide(&self.rules, &evidence)
    }

    fn replayed(&self) -> Vec<(ActionKind, UnixMs)> {
        let nodes: Vec<String> = self.nodes.iter().map(|node| node.name.clone()).collect();
        let actions = replay(&self.rules, &self.job, &nodes, &self.gpus, &self.other_work);
        actions.into_iter().map(|action| (action.kind, action.at)).collect()
    }

    fn slurm(&mut self) -> &mut SlurmView {
        self.slurm.as_mut().unwrap()
    }

    fn slurm_job(&mut self) -> &mut Job {
        self.slurm().job.as_mut().unwrap()
    }

    fn set_account(&mut self, account: &str) {
        self.job.account = Some(account.to_owned());
        self.slurm_job().account = Some(account.to_owned());
    }
}

/// One sign of work, or one hole in the readings. Times are in milliseconds.
#[derive(Clone, Copy, Debug)]
enum Flaw {
    Busy(i64),
    Signal(Metric, i64),
    Instant(i64),
    Unmeasured(i64),
    NoSample,
    OtherGpu { is_own_process: bool },
}

impl Flaw {
    fn any() -> impl Strategy<Value = Self> {
        prop_oneof![
            (1..=STEP.0).prop_map(Self::Busy),
            (1..=1000_i64).prop_map(|value| Self::Signal(Metric::Sm, value)),
            (1..=1000_i64).prop_map(|value| Self::Signal(Metric::Tensor, value)),
            (1..=1000_i64).prop_map(|value| Self::Signal(Metric::Graphics, value)),
            (10..=1000_i64).prop_map(|value| Self::Signal(Metric::MemoryActivity, value)),
            (2801..=7000_i64).prop_map(|value| Self::Signal(Metric::Power, value)),
            (1..=STEP.0).prop_map(Self::Instant),
            (51..=STEP.0).prop_map(Self::Unmeasured),
            Just(Self::NoSample),
            any::<bool>().prop_map(|is_own_process| Self::OtherGpu { is_own_process }),
        ]
    }

    fn apply(self, case: &mut Case, gpu: usize, step: usize) {
        let samples = &mut case.gpus[gpu].samples;
        let sample = &mut samples[step];
        match self {
            // The mean may still round to 0.
            Self::Busy(time) => sample.zero = sample.zero - Millis(time),
            Self::Signal(metric, value) => sample.means[metric] = Some(Mean { over: STEP, value }),
            Self::Instant(time) => sample.gauge = Millis(time),
            Self::Unmeasured(time) => {
                sample.zero = STEP - Millis(time);
                sample.means[Metric::Utilization] = Some(Mean { over: sample.zero, value: 0 });
            }
            Self::NoSample => {
                samples.remove(step);
            }
            Self::OtherGpu { is_own_process } => {
                let span = sample.span;
                case.other_work.push(OtherWork { gpu: "n0 GPU 7".into(), span, is_own_process });
            }
        }
    }
}

/// An idle job on cards with any idle power, and with or without each optional sensor.
fn idle_cases() -> impl Strategy<Value = Case> {
    let sensors = (any::<bool>(), prop::option::of(100..=2000_i64), any::<bool>());
    (1..4_usize, 1..6_i64, 1..6_i64, sensors).prop_map(|(nodes, warn, grace, sensors)| {
        let (has_sm, power, has_limit) = sensors;
        let mut case = Case::idle(nodes, minutes(warn), minutes(warn + grace));
        for gpu in &mut case.gpus {
            gpu.power_limit_watts = has_limit.then_some(700.0);
            for sample in &mut gpu.samples {
                sample.means[Metric::Sm] = has_sm.then_some(Mean { over: STEP, value: 0 });
                sample.means[Metric::Power] = power.map(|value| Mean { over: STEP, value });
            }
        }
        case
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 1000,
        rng_seed: RngSeed::Fixed(11),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_job_that_really_is_idle_is_cancelled(case in idle_cases()) {
        prop_assert_eq!(case.verdict(), IdleVerdict::Cancel);
        let warned = UnixMs::EPOCH + case.rules.settings.warn_after.unwrap();
        let actions = [(ActionKind::Warning, warned), (ActionKind::Cancellation, case.now)];
        prop_assert_eq!(case.replayed(), actions);
    }

    #[test]
    fn no_history_with_a_sign_of_work_or_a_gap_is_cancelled(
        mut case in idle_cases(),
        flaws in prop::collection::vec((Flaw::any(), any::<Index>(), any::<Index>()), 1..4),
    ) {
        for (flaw, gpu, step) in flaws {
            let gpu = gpu.index(case.gpus.len());
            let step = step.index(case.gpus[gpu].samples.len());
            flaw.apply(&mut case, gpu, step);
            let verdict = case.verdict();
            prop_assert!(matches!(verdict, IdleVerdict::Spare(_) | IdleVerdict::Leave), "{verdict:?}");
            prop_assert!(case.replayed().iter().all(|(kind, _)| *kind != ActionKind::Cancellation));
        }
    }

    #[test]
    fn work_before_the_idle_time_does_not_protect_a_job(
        mut case in idle_cases(),
        flaw in Flaw::any(),
    ) {
        for gpu in &mut case.gpus {
            let idle = gpu.samples[0];
            let at = |start| Sample { span: Span::new(UnixMs(start), UnixMs(start) + STEP), ..idle };
            gpu.samples.splice(..0, [-20_000, -10_000].map(at));
        }
        flaw.apply(&mut case, 0, 0);
        prop_assert_eq!(case.verdict(), IdleVerdict::Cancel);
    }
}

#[test]
fn each_doubt_spares_a_job_and_is_named() {
    type Change = fn(&mut Case);
    let cases: [(&str, Change); 17] = [
        ("process_on_other_gpu", |case| Flaw::OtherGpu { is_own_process: true }.apply(case, 0, 9)),
        ("unexplained_work", |case| Flaw::OtherGpu { is_own_process: false }.apply(case, 0, 9)),
        ("instant_readings", |case| Flaw::Instant(5000).apply(case, 1, 9)),
        ("activity", |case| Flaw::Signal(Metric::Sm, 850).apply(case, 1, 9)),
        ("power", |case| Flaw::Signal(Metric::Power, 6510).apply(case, 1, 9)),
        ("gap", |case| case.gpus[1].samples.clear()),
        ("silent_node", |case| case.nodes[1].read_until = None),
        ("unknown_gpus", |case| case.gpus[1].device = None),
        ("unknown_gpus", |case| case.gpus[1].node = "n0".to_owned()),
        ("unknown_gpus", |case| case.slurm_job().gpus = Some(3)),
        ("processes_not_listed", |case| case.nodes[1].processes_listed = None),
        ("processes_not_listed", |case| {
            case.nodes[1].processes_listed = Some(Span::new(minute(5), case.now));
        }),
        ("not_running", |case| case.slurm().state = "STOPPED".to_owned()),
        ("not_running", |case| {
            case.slurm().state = "A_FUTURE_STATE".to_owned();
            case.slurm_job().state = None;
        }),
        ("no_gpu_in_slurm", |case| case.slurm_job().gpus = None),
        ("heterogeneous", |case| case.job.id = JobId::parse("7+1")),
        ("warning_not_sent", |case| case.warning.as_mut().unwrap().sent_age = None),
    ];
    for (code, change) in cases {
        let mut case = Case::idle(2, minutes(10), minutes(20));
        change(&mut case);
        let verdict = case.verdict();
        assert!(
            matches!(&verdict, IdleVerdict::Spare(doubt) if doubt.code() == code),
            "{code}: {verdict:?}"
        );
    }
}

#[test]
fn a_cancellation_waits_for_its_warning_for_slurm_and_for_a_fresh_reading() {
    fn sent(age: i64, sent_age: i64) -> Option<LastWarning> {
        Some(LastWarning { age: minutes(age), sent_age: Some(minutes(sent_age)) })
    }
    type Change = fn(&mut Case);
    let cases: [(&str, IdleVerdict, Change); 16] = [
        ("not idle for long", IdleVerdict::Leave, |case| case.zero_since = minute(11)),
        ("never warned", IdleVerdict::Warn, |case| case.warning = None),
        ("an older node's job is warned", IdleVerdict::Warn, |case| {
            case.warning = None;
            case.nodes[0].processes_listed = None;
        }),
        ("the mail was late", IdleVerdict::Leave, |case| case.warning = sent(10, 9)),
        ("worked since its warning", IdleVerdict::Leave, |case| case.zero_since = minute(1)),
        ("warned hours ago", IdleVerdict::Cancel, |case| case.warning = sent(600, 600)),
        ("warned days ago", IdleVerdict::Warn, |case| case.warning = sent(5000, 5000)),
        ("Slurm not asked", IdleVerdict::AskSlurm, |case| case.slurm = None),
        ("Slurm asked long ago", IdleVerdict::AskSlurm, |case| case.slurm().age = STEP),
        ("requeued", IdleVerdict::Leave, |case| case.slurm_job().slurm_start = Some(minute(19))),
        ("it has shards", IdleVerdict::Cancel, |case| {
            case.slurm_job().gpus = None;
            case.slurm().has_part_of_gpu = true;
        }),
        ("the first decision", IdleVerdict::ReadAgain, |case| case.decided = None),
        ("read before the decision", IdleVerdict::ReadAgain, |case| {
            case.nodes[1].read_until = Some(case.now - Millis(1));
        }),
        ("read after it, but 15 s ago", IdleVerdict::ReadAgain, |case| {
            case.decided = Some(minute(19));
            case.nodes[1].read_until = Some(case.now - Millis::seconds(15));
        }),
        ("a node's clock is ahead", IdleVerdict::ReadAgain, |case| {
            case.nodes[1].read_until = Some(minute(21));
        }),
        ("the last sample is still being read", IdleVerdict::Cancel, |case| {
            case.gpus[0].samples.push(idle_sample(case.now));
            Flaw::Unmeasured(900).apply(case, 0, 120);
        }),
    ];
    for (name, expected, change) in cases {
        let mut case = Case::idle(2, minutes(10), minutes(20));
        change(&mut case);
        assert_eq!(case.verdict(), expected, "{name}");
    }
}

#[test]
fn exemptions_compare_names_as_slurm_does() {
    let mut case = Case::idle(1, minutes(10), minutes(20));
    case.rules.settings.exempt_accounts = vec!["Vision".to_owned(), "visoin".to_owned()];
    case.rules.settings.exempt_partitions = vec!["Debug".to_owned()];
    assert_eq!(case.verdict(), IdleVerdict::Cancel, "a job with no account is not exempt");
    case.set_account("vision");
    assert_eq!(case.verdict(), IdleVerdict::Leave);

    let known = KnownNames {
        accounts: ["vision".to_owned()].into(),
        partitions: ["debug".to_owned()].into(),
        ..KnownNames::default()
    };
    let unmatched = case.rules.unmatched(&known).into_iter().flat_map(|(_, entries)| entries);
    assert_eq!(unmatched.collect::<Vec<String>>(), ["visoin", "Debug"]);
}

#[test]
fn a_replay_keeps_a_warning_when_the_job_works_in_between() {
    let mut case = Case::idle(2, minutes(60), minutes(120));
    case.gpus = ["n0", "n1"].map(|node| idle_gpu(node, minute(300))).into();
    Flaw::Busy(1).apply(&mut case, 0, 40 * 6 - 1);
    Flaw::Busy(1).apply(&mut case, 1, 120 * 6 - 1);
    let actions = [(ActionKind::Warning, minute(100)), (ActionKind::Cancellation, minute(240))];
    assert_eq!(case.replayed(), actions);
}

#[test]
fn a_signal_that_drops_out_is_a_gap_and_one_that_the_gpu_lacks_is_not() {
    for metric in [Metric::Sm, Metric::Power] {
        let mut case = Case::idle(1, minutes(10), minutes(20));
        case.gpus[0].samples[30..].iter_mut().for_each(|sample| sample.means[metric] = None);
        assert!(matches!(case.verdict(), IdleVerdict::Spare(Doubt::Gap { .. })), "{metric:?}");
        case.gpus[0].samples.iter_mut().for_each(|sample| sample.means[metric] = None);
        assert_eq!(case.verdict(), IdleVerdict::Cancel, "{metric:?}");
    }
}
