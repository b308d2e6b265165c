//! Where a request would start now, or by when the running jobs' limits make room for it. Pure.

use std::collections::BTreeMap;

use super::{Overview, QueueJob, SlurmNode};
use crate::model::{Mib, Millis, Portion, Span, UnixMs};

/// CPUs and memory are for each node.
#[derive(Clone, Debug)]
pub struct Want {
    pub gpus: u32,
    /// Part of a model's name, in any case.
    pub model: Option<String>,
    pub cpus: u32,
    pub memory: Mib,
    pub time: Option<Millis>,
    pub user: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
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
}

/// Soonest first, and then the tightest fit, which leaves whole nodes to those who need them.
pub fn places(cluster: &Overview, want: &Want, now: UnixMs) -> Vec<Place> {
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
    let mut singles: Vec<(&SlurmNode, Place)> = Vec::new();
    for (node, model) in pools()
        .filter(|(node, model)| model.total >= each && (node.available || node.only_reserved))
    {
        let jobs = running.get(node.name.as_str()).map_or(&[][..], Vec::as_slice);
        let free = model.total - model.allocated;
        let Some(room) = room_at(node, (model.name.as_deref(), free), jobs, (each, want), now)
        else {
            continue;
        };
        let place = Place {
            nodes: vec![node.name.clone()],
            partition: String::new(),
            model: model.name.clone(),
            gpus_each: each,
            gpus_free: free,
            cpus_free: node.cpus_idle(),
            memory_free: node.memory_idle,
            start_by: Some(room),
            until: None,
            reservation: None,
        };
        singles.extend(
            around_reservations(place, node, cluster, want, now).map(|place| (node, place)),
        );
    }
    singles.sort_by_key(|(_, place)| (place.start_by, place.gpus_free));

    let mut groups: BTreeMap<_, Vec<Place>> = BTreeMap::new();
    for (order, (node, place)) in singles.into_iter().enumerate() {
        let allows = |name: &&String| {
            node.limits.iter().all(|(own, limit)| own != *name || want.time <= Some(*limit))
        };
        for (partition, rank) in node
            .open_partitions
            .iter()
            .filter(allows)
            .zip(0..)
            .take(if count == 1 { 1 } else { usize::MAX })
        {
            let key = (
                (count == 1).then_some(order),
                rank > 0,
                partition,
                place.model.clone(),
                place.reservation.clone(),
            );
            groups
                .entry(key)
                .or_default()
                .push(Place { partition: partition.clone(), ..place.clone() });
        }
    }
    let whole = groups.into_values().filter(|group| group.len() >= count as usize);
    let mut places: Vec<Place> =
        whole.filter_map(|group| group.into_iter().take(count as usize).reduce(join)).collect();
    places.sort_by_key(|place| (place.start_by, place.gpus_free));
    places.dedup_by(|a, b| (&a.nodes, &a.model) == (&b.nodes, &b.model));
    places
}

fn join(first: Place, next: Place) -> Place {
    Place {
        nodes: [first.nodes, next.nodes].concat(),
        gpus_free: first.gpus_free.min(next.gpus_free),
        cpus_free: first.cpus_free.min(next.cpus_free),
        memory_free: first.memory_free.min(next.memory_free),
        start_by: first.start_by.max(next.start_by),
        until: first.until.into_iter().chain(next.until).min(),
        ..first
    }
}

/// When a node has room, if its jobs run to their limits. None if that never says.
fn room_at(
    node: &SlurmNode,
    (model, mut gpus): (Option<&str>, u32),
    jobs: &[&QueueJob],
    (needed, want): (u32, &Want),
    now: UnixMs,
) -> Option<UnixMs> {
    let (mut cpus, mut memory) =
        (node.cpus_idle().unwrap_or(u32::MAX), node.memory_idle.map_or(i64::MAX, |mib| mib.0));
    let mut jobs = jobs.to_vec();
    jobs.sort_by_key(|job| std::cmp::Reverse(job.expected_end.unwrap_or(UnixMs::NEVER)));
    let has_one_model = node.models.as_ref().is_some_and(|models| models.len() == 1);
    let mut at = now;
    while gpus < needed || cpus < want.cpus || memory < want.memory.0 {
        let job = jobs.pop()?;
        // One that is past its limit is about to be killed.
        at = job.expected_end?.max(now + Millis::SECOND);
        let nodes = job.nodes.len().max(1) as u32;
        let is_ours = has_one_model || job.models.iter().map(String::as_str).eq(model);
        gpus += match job.portion {
            // Once the only job on a node has ended, every GPU there is free.
            Portion::Whole if job.exclusive && jobs.is_empty() => needed,
            Portion::Whole if is_ours => job.job.gpus.map_or(0, |count| count / nodes),
            // A shared GPU is sure to be free only when the last job with a share has gone.
            _ if is_ours
                && job.portion != Portion::Whole
                && jobs.iter().all(|other| other.portion == Portion::Whole) =>
            {
                node.shared.len() as u32
            }
            _ => 0,
        };
        cpus = cpus.saturating_add(job.job.cpus.map_or(0, |count| count / nodes));
        memory = memory.saturating_add(job.job.memory.map_or(0, |mib| mib.0 / i64::from(nodes)));
    }
    Some(at)
}

/// Moves a start past others' reservations, or into the caller's own.
fn around_reservations(
    mut place: Place,
    node: &SlurmNode,
    cluster: &Overview,
    want: &Want,
    now: UnixMs,
) -> Option<Place> {
    let mut reservations: Vec<_> =
        cluster.reservations.iter().filter(|each| each.nodes.contains(&node.name)).collect();
    reservations.sort_by_key(|each| each.span.start);
    // Under PrivateData the reservation itself may be hidden.
    if node.only_reserved && !reservations.iter().any(|each| each.span.contains(now)) {
        return None;
    }
    let mut start = place.start_by?;
    for each in reservations {
        let needed = Span::new(start, start + want.time.unwrap_or(Millis::seconds(60)));
        if each.span.contains(start) && each.users.contains(&want.user) {
            (place.reservation, place.until) = (Some(each.name.clone()), Some(each.span.end));
        } else if !each.span.within(needed).is_empty() {
            start = each.span.end;
        } else if each.span.start > start {
            place.until.get_or_insert(each.span.start);
        }
    }
    Some(Place { start_by: Some(start).filter(|at| *at > now), ..place })
}

#[cfg(test)]
mod tests {
    use super::super::nodes::Model;
    use super::super::reservations::Reservation;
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
            models: Some(vec![Model { name: Some(model.into()), total: 4, allocated }]),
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
                users: vec![],
            }],
            live: None,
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
            let want = Want {
                gpus,
                model: model.map(Into::into),
                cpus,
                memory: Mib(1),
                time: hours.map(|n: i64| Millis(n * HOUR)),
                user: "me".into(),
            };
            let shown = |place: &Place| {
                format!("{} {}", place.nodes.join("+"), place.start_by.map_or(0, |at| at.0 / HOUR))
            };
            assert_eq!(
                places(&cluster(), &want, UnixMs(0))
                    .iter()
                    .map(shown)
                    .collect::<Vec<_>>()
                    .join(", "),
                expected,
                "{want:?}"
            );
        }
    }
}
