//! Reservations, as `scontrol` lists them.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::Result;

use super::client::SlurmCommand;
use super::{SlurmNode, gres, hostlist, text};
use crate::model::{Span, UnixMs};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reservation {
    pub name: String,
    pub span: Span,
    pub nodes: Vec<String>,
    /// The users that the reservation names. It may admit others too, by account or group.
    pub users: Vec<String>,
    /// The total over all its nodes.
    pub cpus: Option<u32>,
    /// The total over all its nodes. Slurm can reserve single GPUs from 23.11.
    pub gpus: u32,
    /// The reserved CPUs on each node. It is empty unless Slurm lists the reserved cores.
    pub cpus_by_node: BTreeMap<String, u32>,
}

/// What a reservation takes of one node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReservedPart {
    pub cpus: u32,
    pub gpus: u32,
}

impl Reservation {
    /// Returns None if the reservation takes the whole node. Where Slurm gives only a total, all
    /// of it may be on this node.
    pub fn part_of(&self, node: &SlurmNode) -> Option<ReservedPart> {
        let cpus = self.cpus_by_node.get(&node.name).copied().or(self.cpus)?;
        (cpus < node.cpus?).then_some(ReservedPart { cpus, gpus: self.gpus })
    }
}

impl SlurmNode {
    /// Returns the node as a user without a reservation sees it. Slurm calls a node reserved even
    /// if only some of its cores are. Its other cores and its GPUs are then still free.
    pub fn outside_reservations(&self, reservations: &[Reservation], now: UnixMs) -> Self {
        let mut node = self.clone();
        if !self.only_reserved {
            return node;
        }
        let is_active = |reservation: &&Reservation| {
            reservation.span.contains(now) && reservation.nodes.contains(&self.name)
        };
        let parts: Option<Vec<ReservedPart>> = reservations
            .iter()
            .filter(is_active)
            .map(|reservation| reservation.part_of(self))
            .collect();
        if let Some(parts) = parts
            && !parts.is_empty()
            && parts.iter().all(|part| part.gpus == 0)
        {
            let reserved: u32 = parts.iter().map(|part| part.cpus).sum();
            node.cpus = self.cpus.map(|all| all.saturating_sub(reserved));
            node.available = true;
            node.only_reserved = false;
        }
        node
    }
}

pub(super) fn request() -> SlurmCommand {
    SlurmCommand::plain("scontrol", &["--oneliner", "show", "reservation"])
}

pub(super) fn read(_: &SlurmCommand, output: &mut dyn Read) -> Result<Vec<Reservation>> {
    let mut bytes = Vec::new();
    output.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).lines().filter_map(parse_line).collect())
}

fn parse_line(line: &str) -> Option<Reservation> {
    let values = |key: &'static str| line.split(' ').filter_map(move |pair| pair.strip_prefix(key));
    let get = |key: &'static str| text::word(values(key).next()?);
    let tres = get("TRES=").unwrap_or_default();
    let cpus: Option<u32> =
        tres.split(',').find_map(|pair| pair.strip_prefix("cpu=")?.parse().ok());
    let cores: Option<u32> = get("CoreCnt=").and_then(|count| count.parse().ok());

    let mut cpus_by_node = BTreeMap::new();
    if let (Some(cpus), Some(cores @ 1..)) = (cpus, cores) {
        let threads_per_core = cpus.div_ceil(cores);
        for (node, list) in values("NodeName=").zip(values("CoreIDs=")) {
            if let Ok(ids) = hostlist::expand(&format!("[{list}]")) {
                let count = threads_per_core.saturating_mul(ids.len() as u32);
                cpus_by_node.insert(node.to_owned(), count);
            }
        }
    }
    let gpus = gres::allocated(&gres::parse(&tres), "gpu").unwrap_or(0);
    let users = match get("Users=") {
        Some(list) => list.split(',').map(str::to_owned).collect(),
        None => Vec::new(),
    };
    Some(Reservation {
        name: get("ReservationName=")?,
        span: Span::new(text::instant(&get("StartTime=")?)?, text::instant(&get("EndTime=")?)?),
        nodes: hostlist::expand(&get("Nodes=")?).ok()?,
        users,
        cpus,
        gpus: gpus.try_into().unwrap_or(u32::MAX),
        cpus_by_node,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservation_of_cores_or_gpus_takes_only_a_part_of_a_node() {
        let node = SlurmNode { name: "a".into(), cpus: Some(64), ..SlurmNode::default() };
        for (fields, expected) in [
            ("Nodes=a CoreCnt=64 TRES=cpu=64", None),
            ("Nodes=a,b CoreCnt=64 TRES=cpu=128", None),
            ("Nodes=a CoreCnt=2 TRES=(null)", None),
            ("Nodes=a CoreCnt=2 TRES=cpu=2", Some((2, 0))),
            ("Nodes=a CoreCnt=2 TRES=cpu=2,gres/gpu=3,gres/gpu:h100=3", Some((2, 3))),
            (
                "Nodes=a,b CoreCnt=35  NodeName=a CoreIDs=0-1,5  \
                 NodeName=b CoreIDs=0-31 TRES=cpu=70",
                Some((6, 0)),
            ),
        ] {
            let line = format!("ReservationName=r StartTime=10 EndTime=20 {fields} Users=bob");
            let part = parse_line(&line).unwrap().part_of(&node);
            assert_eq!(part.map(|part| (part.cpus, part.gpus)), expected, "{fields}");
        }
    }
}
