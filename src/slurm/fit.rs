//! Where a request would start now, or by when the running jobs' limits make room for it. Pure.

use std::collections::BTreeMap;

use super::exclusive::KeptFor;
use super::reservations::{Reservation, ReservedPart};
use super::{GpuModelCount, Overview, QueueJob, SlurmNode};
use crate::model::{Mib, Millis, Portion, Span, UnixMs};

/// CPUs and memory are for each node.
#[derive(Clone, Debug)]
pub struct ResourceRequest {
    pub gpus: u32,
    /// Part of a model's name, in any case.
    pub model: Option<String>,
    pub cpus: u32,
    pub memory: Mib,
    pub time: Option<Millis>,
    pub user: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub nodes: Vec<String>,
    pub partition: String,
    pub model: Option<String>,
    pub gpus_each: u32,
    /// What the poorest of its nodes has now.
    pub gpus_free: u32,
    pub cpus_free: Option<u32>,
    pub memory_free: Option<Mib>,
    /// None for now.
    pub start_by: Option<UnixMs>,
    /// When a reservation takes it.
    pub until: Option<UnixMs>,
    /// The caller's own.
    pub reservation: Option<String>,
    /// Slurm must first power up one of its nodes.
    pub needs_boot: bool,
}

/// The shortest time that a job is taken to need.
const LEAST_TIME: Millis = Millis::seconds(60);

/// One node's GPUs of one model, and what is asked of them.
struct Pool<'a> {
    node: &'a SlurmNode,
    model: &'a GpuModelCount,
    /// The jobs that run on the node.
    jobs: &'a [&'a QueueJob],
    gpus_needed: u32,
    want: &'a ResourceRequest,
    now: UnixMs,
}

/// Soonest first, then nodes that are up, and then the tightest fit,
/// which leaves whole nodes to those who need them.
pub fn places(cluster: &Overview, want: &ResourceRequest, now: UnixMs) -> Vec<Placement> {
    let fits = |name: &Option<String>| {
        want.model.as_ref().is_none_or(|part| {
            name.as_ref().is_some_and(|name| name.to_lowercase().contains(&part.to_lowercase()))
        })
    };
    let pools = || {
        cluster
            .nodes
            .iter()
            .flat_map(|node| node.models.iter().flatten().map(move |model| (node, model)))
            .filter(|(_, model)| fits(&model.name))
    };
    let count =
        want.gpus.div_ceil(pools().map(|(_, model)| model.total).max().unwrap_or(1).max(1)).max(1);
    let each = want.gpus.div_ceil(count);

    let mut running: BTreeMap<&str, Vec<&QueueJob>> = BTreeMap::new();
    for job in &cluster.jobs {
        job.nodes.iter().for_each(|node| running.entry(node).or_default().push(job));
    }
    let mut singles: Vec<(&SlurmNode, Placement)> = Vec::new();
    for (node, model) in pools().filter(|(node, model)| {
        model.total - model.lost >= each && (node.available || node.only_reserved)
    }) {
        let jobs = running.get(node.name.as_str()).map_or(&[][..], Vec::as_slice);
        let pool = Pool { node, model, jobs, gpus_needed: each, want, now };
        singles.extend(pool.place(cluster).map(|place| (node, place)));
    }
    singles.sort_by_key(|(_, place)| rank(place));

    let mut groups: BTreeMap<_, Vec<Placement>> = BTreeMap::new();
    for (order, (node, place)) in singles.into_iter().enumerate() {
        let allows = |name: &&String| {
            node.limits.iter().all(|(own, limit)| own != *name || want.time <= Some(*limit))
        };
        for (partition, nth) in node
            .open_partitions
            .iter()
            .filter(allows)
            .zip(0..)
            .take(if count == 1 { 1 } else { usize::MAX })
        {
            let key = (
                (count == 1).then_some(order),
                nth > 0,
                partition,
                place.model.clone(),
                place.reservation.clone(),
            );
            groups
                .entry(key)
                .or_default()
                .push(Placement { partition: partition.clone(), ..place.clone() });
        }
    }
    let whole = groups.into_values().filter(|group| group.len() >= count as usize);
    let mut places: Vec<Placement> =
        whole.filter_map(|group| group.into_iter().take(count as usize).reduce(join)).collect();
    places.sort_by_key(rank);
    places.dedup_by(|a, b| (&a.nodes, &a.model) == (&b.nodes, &b.model));
    places
}

fn rank(place: &Placement) -> impl Ord + use<> {
    (place.start_by, place.needs_boot, place.gpus_free)
}

fn join(first: Placement, next: Placement) -> Placement {
    Placement {
        nodes: [first.nodes, next.nodes].concat(),
        gpus_free: first.gpus_free.min(next.gpus_free),
        cpus_free: first.cpus_free.min(next.cpus_free),
        memory_free: first.memory_free.min(next.memory_free),
        start_by: first.start_by.max(next.start_by),
        until: first.until.into_iter().chain(next.until).min(),
        needs_boot: first.needs_boot || next.needs_boot,
        ..first
    }
}

impl Pool<'_> {
    fn place(&self, cluster: &Overview) -> Option<Placement> {
        let node = self.node;
        let mut start = self.room_beside(ReservedPart::default())?;
        if cluster.kept_nodes.get(&node.name).is_some_and(|kept| self.is_shut_out(kept)) {
            start = start.max(self.last_end()?);
        }
        let mut reservations: Vec<&Reservation> =
            cluster.reservations.iter().filter(|each| each.nodes.contains(&node.name)).collect();
        reservations.sort_by_key(|each| each.span.start);
        // Under PrivateData the reservation itself may be hidden.
        if node.only_reserved && !reservations.iter().any(|each| each.span.contains(self.now)) {
            return None;
        }
        let mut place = Placement {
            nodes: vec![node.name.clone()],
            partition: String::new(),
            model: self.model.name.clone(),
            gpus_each: self.gpus_needed,
            gpus_free: self.model.free()?,
            cpus_free: node.cpus_idle(),
            memory_free: node.memory_idle,
            start_by: None,
            until: None,
            reservation: None,
            needs_boot: node.needs_boot,
        };
        for each in &reservations {
            // A reservation of some cores is in the way only until there is room beside it.
            let mut end = each.span.end;
            if each.part_of(node).is_some()
                && let Some(room) = self.room_beside(self.reserved(&reservations, each.span))
            {
                end = end.min(room);
            }
            if end <= start.max(each.span.start) {
                continue;
            }
            let needed = Span::new(start, start + self.want.time.unwrap_or(LEAST_TIME));
            if each.span.contains(start) && self.may_use(each) {
                place.reservation = Some(each.name.clone());
                place.until = Some(each.span.end);
            } else if !each.span.within(needed).is_empty() {
                start = end;
            } else if each.span.start > start {
                place.until.get_or_insert(each.span.start);
            }
        }
        if place.reservation.is_none() {
            let this_second = Span::new(self.now, self.now + Millis::SECOND);
            let reserved = self.reserved(&reservations, this_second);
            place.gpus_free = place.gpus_free.saturating_sub(reserved.gpus);
            place.cpus_free = place.cpus_free.map(|cpus| cpus.saturating_sub(reserved.cpus));
        }
        place.start_by = (start > self.now).then_some(start);
        Some(place)
    }

    fn is_shut_out(&self, kept: &KeptFor) -> bool {
        let user = &self.want.user;
        match kept {
            KeptFor::User(owner) => owner != user,
            // Slurm does not tell users their own label, but one who has a job there has the node's.
            KeptFor::McsLabel => self.jobs.iter().all(|job| job.job.user.as_ref() != Some(user)),
        }
    }

    /// When the node's last job reaches its limit. None if its jobs are hidden, or one has no limit.
    fn last_end(&self) -> Option<UnixMs> {
        let ends: Option<Vec<UnixMs>> = self.jobs.iter().map(|job| self.end_of(job)).collect();
        ends?.into_iter().max()
    }

    fn end_of(&self, job: &QueueJob) -> Option<UnixMs> {
        // One that is past its limit is about to be killed.
        Some(job.expected_end?.max(self.now + Millis::SECOND))
    }

    /// True if it names the caller, and is large enough.
    fn may_use(&self, reservation: &Reservation) -> bool {
        let is_enough = |part: ReservedPart| {
            self.want.cpus <= part.cpus && (part.gpus == 0 || self.gpus_needed <= part.gpus)
        };
        reservation.users.contains(&self.want.user)
            && reservation.part_of(self.node).is_none_or(is_enough)
    }

    /// The sum of the parts of the node that are reserved at some time in a span.
    fn reserved(&self, reservations: &[&Reservation], span: Span) -> ReservedPart {
        let mut sum = ReservedPart::default();
        let overlapping = reservations.iter().filter(|each| !each.span.within(span).is_empty());
        for part in overlapping.filter_map(|each| each.part_of(self.node)) {
            sum.cpus = sum.cpus.saturating_add(part.cpus);
            sum.gpus = sum.gpus.saturating_add(part.gpus);
        }
        sum
    }

    /// When the node has room for the request and for `reserved`, if its jobs run to their limits.
    /// None if that never says.
    fn room_beside(&self, reserved: ReservedPart) -> Option<UnixMs> {
        let node = self.node;
        let gpus_needed = self.gpus_needed.saturating_add(reserved.gpus);
        let cpus_needed = self.want.cpus.saturating_add(reserved.cpus);
        let mut gpus = self.model.free()?;
        let mut cpus = node.cpus_idle().unwrap_or(u32::MAX);
        let mut memory = node.memory_idle.map_or(i64::MAX, |mib| mib.0);
        let mut jobs = self.jobs.to_vec();
        jobs.sort_by_key(|job| std::cmp::Reverse(job.expected_end.unwrap_or(UnixMs::NEVER)));
        let has_one_model = node.models.as_ref().is_some_and(|models| models.len() == 1);
        // Any job may be the one that holds a lost GPU, so the first GPUs to be released do not count.
        let mut lost_and_held = self.model.lost - self.model.lost_unallocated;
        let mut at = self.now;
        while gpus < gpus_needed || cpus < cpus_needed || memory < self.want.memory.0 {
            let job = jobs.pop()?;
            at = self.end_of(job)?;
            let nodes = job.nodes.len().max(1) as u32;
            let is_ours = has_one_model || job.models.iter().eq(&self.model.name);
            let released = match job.portion {
                Portion::Whole if is_ours => job.job.gpus.map_or(0, |count| count / nodes),
                // A shared GPU is sure to be free only when the last job with a share has gone.
                _ if is_ours && jobs.iter().all(|other| other.portion == Portion::Whole) => {
                    node.shared.len() as u32
                }
                _ => 0,
            };
            gpus += released.saturating_sub(lost_and_held);
            lost_and_held = lost_and_held.saturating_sub(released);
            cpus = cpus.saturating_add(job.job.cpus.map_or(0, |count| count / nodes));
            let job_memory = job.job.memory.map_or(0, |mib| mib.0 / i64::from(nodes));
            memory = memory.saturating_add(job_memory);
            // Once all its CPUs are idle no job is left, whatever each was known to hold.
            if jobs.is_empty() && node.cpus.is_some_and(|all| cpus >= all) {
                gpus = self.model.total - self.model.lost;
            }
        }
        Some(at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Job;

    const HOUR: i64 = Millis::HOUR.0;

    /// Node a: 2 of 4 GPUs free, but only 4 CPUs. Node b: all held. Node c: idle, and reserved from hour 2 to 9.
    fn cluster() -> Overview {
        let node = |name: &str, model: &str, allocated, cpus| SlurmNode {
            name: name.into(),
            open_partitions: vec!["main".into()],
            available: true,
            limits: vec![("main".into(), Millis::DAY)],
            cpus: Some(64),
            cpus_allocated: Some(cpus),
            memory_idle: Some(Mib(1000)),
            models: Some(vec![GpuModelCount {
                lost: 0,
                lost_unallocated: 0,
                name: Some(model.into()),
                total: 4,
                allocated: Some(allocated),
            }]),
            ..SlurmNode::default()
        };
        let job = |node: &str, gpus, cpus, end: Option<i64>| {
            let job = Job { gpus: Some(gpus), cpus: Some(cpus), ..Job::default() };
            QueueJob {
                nodes: vec![node.into()],
                expected_end: end.map(|hours| UnixMs(hours * HOUR)),
                ..job.into()
            }
            .into()
        };
        let span = Span::new(UnixMs(2 * HOUR), UnixMs(9 * HOUR));
        Overview {
            nodes: vec![node("a", "h100", 2, 60), node("b", "h100", 4, 8), node("c", "a40", 0, 0)],
            jobs: vec![job("a", 2, 60, Some(5)), job("b", 1, 4, None), job("b", 3, 4, Some(1))],
            reservations: vec![Reservation {
                name: "r".into(),
                span,
                nodes: vec!["c".into()],
                ..Reservation::default()
            }],
            ..Overview::default()
        }
    }

    #[test]
    fn a_request_goes_where_there_is_room_or_waits_for_limits() {
        for (gpus, model, cpus, hours, expected) in [
            (2, None, 1, None, "a 0, c 0, b 1"),
            (2, Some("H1"), 8, None, "b 1, a 5"),
            (4, Some("h100"), 1, None, "a 5"),
            (4, Some("a40"), 1, Some(3), "c 9"),
            (6, None, 1, None, "b+a 5"),
            (1, Some("v100"), 1, None, ""),
            (1, None, 65, None, ""),
            (1, None, 1, Some(25), ""),
        ] {
            let want = ResourceRequest {
                model: model.map(Into::into),
                time: hours.map(|n: i64| Millis(n * HOUR)),
                ..want(gpus, cpus)
            };
            assert_eq!(offered(&cluster(), &want), expected, "{want:?}");
        }
    }

    fn want(gpus: u32, cpus: u32) -> ResourceRequest {
        ResourceRequest { gpus, model: None, cpus, memory: Mib(1), time: None, user: "me".into() }
    }

    /// Each place's nodes, and the hour by which it starts.
    fn offered(cluster: &Overview, want: &ResourceRequest) -> String {
        let shown = |place: &Placement| {
            format!("{} {}", place.nodes.join("+"), place.start_by.map_or(0, |at| at.0 / HOUR))
        };
        places(cluster, want, UnixMs(0)).iter().map(shown).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn a_lost_gpu_does_not_become_free_when_its_job_ends() {
        let mut cluster = cluster();
        cluster.nodes[1].models.as_mut().unwrap()[0].lost = 1;
        assert_eq!(offered(&cluster, &want(2, 1)), "a 0, c 0, b 1");
        // The third sound GPU of b may be held by the job that has no limit.
        assert_eq!(offered(&cluster, &want(3, 1)), "c 0, a 5");
    }

    #[test]
    fn a_node_that_must_boot_comes_after_those_that_are_up() {
        let mut cluster = cluster();
        cluster.nodes[0].needs_boot = true;
        assert_eq!(offered(&cluster, &want(2, 1)), "c 0, a 0, b 1");
    }

    #[test]
    fn a_node_that_is_kept_for_another_waits_for_its_last_job() {
        for (node, kept_for, expected) in [
            ("a", KeptFor::User("me".into()), "a 0, c 0, b 1"),
            ("a", KeptFor::User("bob".into()), "c 0, b 1, a 5"),
            ("a", KeptFor::McsLabel, "c 0, b 1, a 5"),
            // One job on b has no limit, and those on c are hidden.
            ("b", KeptFor::User("bob".into()), "a 0, c 0"),
            ("c", KeptFor::User("bob".into()), "a 0, b 1"),
        ] {
            let cluster = Overview { kept_nodes: [(node.into(), kept_for)].into(), ..cluster() };
            assert_eq!(offered(&cluster, &want(2, 1)), expected, "{:?}", cluster.kept_nodes);
        }
    }

    #[test]
    fn a_reservation_of_a_part_leaves_the_rest_of_its_node() {
        for (gpus, cpus, expected) in [(3, 62, "c 0"), (3, 63, "c 9"), (4, 1, "c 9")] {
            let mut cluster = cluster();
            let reservation = &mut cluster.reservations[0];
            reservation.span.start = UnixMs(0);
            reservation.cpus = Some(2);
            reservation.gpus = 1;
            let want = ResourceRequest { model: Some("a40".into()), ..want(gpus, cpus) };
            assert_eq!(offered(&cluster, &want), expected, "{want:?}");
        }
    }
}
