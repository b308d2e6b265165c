//! Finds where a request would start now, or by when the running jobs' time limits make room for
//! it. Nothing here calls Slurm.

use std::collections::BTreeMap;

use super::exclusive::KeptFor;
use super::reservations::{Reservation, ReservedPart};
use super::{GpuModelCount, Overview, QueueJob, SlurmNode};
use crate::model::{Mib, Millis, Portion, Span, UnixMs};

/// `gpus` is the total over all nodes. `cpus` and `memory` are for each node.
#[derive(Clone, Debug)]
pub struct ResourceRequest {
    pub gpus: u32,
    /// Part of a model's name, in upper or lower case.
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
    /// These three are the smallest amounts that any of the nodes has free now.
    pub gpus_free: u32,
    pub cpus_free: Option<u32>,
    pub memory_free: Option<Mib>,
    /// None if the job would start now.
    pub start_by: Option<UnixMs>,
    /// When the job must end, because a reservation starts or the caller's own ends.
    pub until: Option<UnixMs>,
    /// A reservation that the caller may use.
    pub reservation: Option<String>,
    /// Slurm must first power up one of the nodes.
    pub needs_boot: bool,
}

/// A request without a time is taken to need this long.
const MIN_TIME: Millis = Millis::seconds(60);

/// One node's GPUs of one model, and what is asked of them.
struct NodeGpus<'a> {
    node: &'a SlurmNode,
    model: &'a GpuModelCount,
    /// The jobs that run on the node.
    jobs: &'a [&'a QueueJob],
    gpus_needed: u32,
    request: &'a ResourceRequest,
    now: UnixMs,
}

/// Gives the soonest first, then nodes that are up, and then the tightest fit, which leaves whole
/// nodes to those who need them.
pub fn placements(cluster: &Overview, request: &ResourceRequest, now: UnixMs) -> Vec<Placement> {
    let candidates: Vec<(&SlurmNode, &GpuModelCount)> = cluster
        .nodes
        .iter()
        .flat_map(|node| node.models.iter().flatten().map(move |model| (node, model)))
        .filter(|(_, model)| request.accepts(model))
        .collect();
    let max_per_node = candidates.iter().map(|(_, model)| model.total).max().unwrap_or(1).max(1);
    let node_count = request.gpus.div_ceil(max_per_node).max(1);
    let gpus_needed = request.gpus.div_ceil(node_count);

    let mut jobs_by_node: BTreeMap<&str, Vec<&QueueJob>> = BTreeMap::new();
    for job in &cluster.jobs {
        for node in &job.nodes {
            jobs_by_node.entry(node).or_default().push(job);
        }
    }
    let mut single_nodes = Vec::new();
    for (node, model) in candidates {
        if model.total - model.lost < gpus_needed || !(node.available || node.only_reserved) {
            continue;
        }
        let jobs = jobs_by_node.get(node.name.as_str()).map_or(&[][..], Vec::as_slice);
        let gpus = NodeGpus { node, model, jobs, gpus_needed, request, now };
        if let Some(placement) = gpus.placement(cluster) {
            single_nodes.push((node, placement));
        }
    }
    single_nodes.sort_by_key(|(_, placement)| rank(placement));

    let mut placements = if node_count == 1 {
        let in_first_partition = |(node, placement): (&SlurmNode, Placement)| {
            Some(Placement { partition: request.partitions_on(node).next()?.clone(), ..placement })
        };
        single_nodes.into_iter().filter_map(in_first_partition).collect()
    } else {
        combine_nodes(&single_nodes, node_count as usize, request)
    };
    placements.sort_by_key(rank);
    placements.dedup_by(|a, b| a.nodes == b.nodes && a.model == b.model);
    placements
}

impl ResourceRequest {
    fn accepts(&self, model: &GpuModelCount) -> bool {
        let Some(wanted) = &self.model else { return true };
        model.name.as_ref().is_some_and(|name| name.to_lowercase().contains(&wanted.to_lowercase()))
    }

    /// The node's partitions that are open to the caller, and allow the requested time.
    fn partitions_on<'a>(&self, node: &'a SlurmNode) -> impl Iterator<Item = &'a String> {
        node.open_partitions.iter().filter(|partition| {
            node.limits.iter().all(|(name, limit)| name != *partition || self.time <= Some(*limit))
        })
    }
}

/// What the nodes of one job must have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NodeGroup<'a> {
    /// The partition is not the node's first. Such groups are offered last.
    is_second_choice: bool,
    partition: &'a str,
    model: Option<&'a str>,
    reservation: Option<&'a str>,
}

/// Joins the best `node_count` nodes of each group that has so many. The nodes come best first.
fn combine_nodes(
    single_nodes: &[(&SlurmNode, Placement)],
    node_count: usize,
    request: &ResourceRequest,
) -> Vec<Placement> {
    let mut groups: BTreeMap<NodeGroup, Vec<Placement>> = BTreeMap::new();
    for (node, placement) in single_nodes {
        for (position, partition) in request.partitions_on(node).enumerate() {
            let group = NodeGroup {
                is_second_choice: position > 0,
                partition,
                model: placement.model.as_deref(),
                reservation: placement.reservation.as_deref(),
            };
            groups
                .entry(group)
                .or_default()
                .push(Placement { partition: partition.clone(), ..placement.clone() });
        }
    }
    groups
        .into_values()
        .filter(|group| group.len() >= node_count)
        .filter_map(|group| group.into_iter().take(node_count).reduce(join))
        .collect()
}

fn rank(placement: &Placement) -> impl Ord + use<> {
    (placement.start_by, placement.needs_boot, placement.gpus_free)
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

impl NodeGpus<'_> {
    fn placement(&self, cluster: &Overview) -> Option<Placement> {
        let node = self.node;
        let mut start = self.time_of_room(ReservedPart::default())?;
        if cluster
            .kept_nodes
            .get(&node.name)
            .is_some_and(|kept_for| self.is_kept_from_caller(kept_for))
        {
            start = start.max(self.last_end()?);
        }
        let mut reservations: Vec<&Reservation> = cluster
            .reservations
            .iter()
            .filter(|reservation| reservation.nodes.contains(&node.name))
            .collect();
        reservations.sort_by_key(|reservation| reservation.span.start);
        // Under PrivateData the reservation itself may be hidden.
        if node.only_reserved
            && !reservations.iter().any(|reservation| reservation.span.contains(self.now))
        {
            return None;
        }
        let mut placement = Placement {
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
        for reservation in &reservations {
            // A reservation of some cores blocks the request only until there is room for both.
            let mut end = reservation.span.end;
            if reservation.part_of(node).is_some()
                && let Some(room) =
                    self.time_of_room(self.reserved(&reservations, reservation.span))
            {
                end = end.min(room);
            }
            if end <= start.max(reservation.span.start) {
                continue;
            }
            let needed = Span::new(start, start + self.request.time.unwrap_or(MIN_TIME));
            if reservation.span.contains(start) && self.may_use(reservation) {
                placement.reservation = Some(reservation.name.clone());
                placement.until = Some(reservation.span.end);
            } else if !reservation.span.within(needed).is_empty() {
                start = end;
            } else if reservation.span.start > start {
                placement.until.get_or_insert(reservation.span.start);
            }
        }
        if placement.reservation.is_none() {
            let this_second = Span::new(self.now, self.now + Millis::SECOND);
            let reserved = self.reserved(&reservations, this_second);
            placement.gpus_free = placement.gpus_free.saturating_sub(reserved.gpus);
            placement.cpus_free =
                placement.cpus_free.map(|cpus| cpus.saturating_sub(reserved.cpus));
        }
        placement.start_by = (start > self.now).then_some(start);
        Some(placement)
    }

    /// True if the node is kept for someone else until its jobs have ended.
    fn is_kept_from_caller(&self, kept_for: &KeptFor) -> bool {
        let user = &self.request.user;
        match kept_for {
            KeptFor::User(owner) => owner != user,
            // Slurm does not tell users their MCS label, but a user with a job here has the node's.
            KeptFor::McsLabel => self.jobs.iter().all(|job| job.job.user.as_ref() != Some(user)),
        }
    }

    /// When the node's last job reaches its time limit. None if the jobs are hidden, or if one
    /// has no limit.
    fn last_end(&self) -> Option<UnixMs> {
        let ends: Option<Vec<UnixMs>> = self.jobs.iter().map(|job| self.end_of(job)).collect();
        ends?.into_iter().max()
    }

    fn end_of(&self, job: &QueueJob) -> Option<UnixMs> {
        // A job that is past its limit is about to be killed.
        Some(job.expected_end?.max(self.now + Millis::SECOND))
    }

    /// True if the reservation names the caller, and is large enough.
    fn may_use(&self, reservation: &Reservation) -> bool {
        let is_enough = |part: ReservedPart| {
            self.request.cpus <= part.cpus && (part.gpus == 0 || self.gpus_needed <= part.gpus)
        };
        reservation.users.contains(&self.request.user)
            && reservation.part_of(self.node).is_none_or(is_enough)
    }

    /// The sum of the parts of the node that are reserved at some time in a span.
    fn reserved(&self, reservations: &[&Reservation], span: Span) -> ReservedPart {
        let mut sum = ReservedPart::default();
        let overlapping =
            reservations.iter().filter(|reservation| !reservation.span.within(span).is_empty());
        for part in overlapping.filter_map(|reservation| reservation.part_of(self.node)) {
            sum.cpus = sum.cpus.saturating_add(part.cpus);
            sum.gpus = sum.gpus.saturating_add(part.gpus);
        }
        sum
    }

    /// When the node has room for the request and for `reserved`, if its jobs run to their limits.
    /// None if the limits do not show that it ever will.
    fn time_of_room(&self, reserved: ReservedPart) -> Option<UnixMs> {
        let node = self.node;
        let gpus_needed = self.gpus_needed.saturating_add(reserved.gpus);
        let cpus_needed = self.request.cpus.saturating_add(reserved.cpus);
        let mut gpus = self.model.free()?;
        let mut cpus = node.cpus_idle().unwrap_or(u32::MAX);
        let mut memory = node.memory_idle.map_or(i64::MAX, |mib| mib.0);
        let mut jobs = self.jobs.to_vec();
        jobs.sort_by_key(|job| std::cmp::Reverse(job.expected_end.unwrap_or(UnixMs::NEVER)));
        let has_one_model = node.models.as_ref().is_some_and(|models| models.len() == 1);
        // Any job may hold a lost GPU, so as many GPUs as are lost do not count when released.
        let mut lost_and_held = self.model.lost - self.model.lost_unallocated;
        let mut at = self.now;
        while gpus < gpus_needed || cpus < cpus_needed || memory < self.request.memory.0 {
            let job = jobs.pop()?;
            at = self.end_of(job)?;
            let nodes = job.nodes.len().max(1) as u32;
            let has_this_model = has_one_model || job.models.iter().eq(&self.model.name);
            let released = match job.portion {
                Portion::Whole if has_this_model => job.job.gpus.map_or(0, |count| count / nodes),
                // A shared GPU is sure to be free only when the last job with a share has gone.
                _ if has_this_model && jobs.iter().all(|other| other.portion == Portion::Whole) => {
                    node.shared.len() as u32
                }
                _ => 0,
            };
            gpus += released.saturating_sub(lost_and_held);
            lost_and_held = lost_and_held.saturating_sub(released);
            cpus = cpus.saturating_add(job.job.cpus.map_or(0, |count| count / nodes));
            let job_memory = job.job.memory.map_or(0, |mib| mib.0 / i64::from(nodes));
            memory = memory.saturating_add(job_memory);
            // When all CPUs are idle, no job is left, so GPUs that were not counted are free too.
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

    /// Node a has 2 of 4 GPUs free, but only 4 CPUs. All GPUs of node b are held. Node c is idle,
    /// and reserved from hour 2 to 9.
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
            let request = ResourceRequest {
                model: model.map(Into::into),
                time: hours.map(|n: i64| Millis(n * HOUR)),
                ..request_for(gpus, cpus)
            };
            assert_eq!(offered(&cluster(), &request), expected, "{request:?}");
        }
    }

    fn request_for(gpus: u32, cpus: u32) -> ResourceRequest {
        ResourceRequest { gpus, model: None, cpus, memory: Mib(1), time: None, user: "me".into() }
    }

    /// Each place's nodes, and the hour by which it starts.
    fn offered(cluster: &Overview, request: &ResourceRequest) -> String {
        let shown = |placement: &Placement| {
            format!(
                "{} {}",
                placement.nodes.join("+"),
                placement.start_by.map_or(0, |at| at.0 / HOUR)
            )
        };
        placements(cluster, request, UnixMs(0)).iter().map(shown).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn a_lost_gpu_does_not_become_free_when_its_job_ends() {
        let mut cluster = cluster();
        cluster.nodes[1].models.as_mut().unwrap()[0].lost = 1;
        assert_eq!(offered(&cluster, &request_for(2, 1)), "a 0, c 0, b 1");
        // The third sound GPU of b may be held by the job that has no limit.
        assert_eq!(offered(&cluster, &request_for(3, 1)), "c 0, a 5");
    }

    #[test]
    fn a_node_that_must_boot_comes_after_those_that_are_up() {
        let mut cluster = cluster();
        cluster.nodes[0].needs_boot = true;
        assert_eq!(offered(&cluster, &request_for(2, 1)), "c 0, a 0, b 1");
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
            assert_eq!(offered(&cluster, &request_for(2, 1)), expected, "{:?}", cluster.kept_nodes);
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
            let request = ResourceRequest { model: Some("a40".into()), ..request_for(gpus, cpus) };
            assert_eq!(offered(&cluster, &request), expected, "{request:?}");
        }
    }
}
