//! Looks for GPUs on which all the services fit with the shares that they have, moving few. Pure.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::rc::Rc;

use super::devices::Given;
use super::host::{GpuId, TargetHost};
use super::plan::{Fraction, MemoryReservation};
use crate::model::Mib;

/// Packing is NP-hard, so the search counts the GPUs that it looks at.
const MAX_STEPS: usize = 2_000_000;
/// It recurses once for each GPU of each service.
const MAX_DEPTH: usize = 1000;

#[derive(Debug, PartialEq)]
pub enum Proposal {
    Fits(Vec<Move>),
    /// There is none on this many GPUs. With `is_restricted`, some moves were ruled out.
    Impossible {
        gpus: usize,
        is_restricted: bool,
    },
    /// The search ended at its limit.
    Undecided,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    pub service: String,
    pub from: Vec<GpuId>,
    pub to: Vec<GpuId>,
}

struct Bin {
    id: GpuId,
    load: Fraction,
    memory: Option<Mib>,
    /// Nothing moves to a MIG instance, or to where an unknown amount is in use.
    is_open: bool,
    /// A service that cannot move is on it.
    has_fixed: bool,
    /// Any service is on it.
    is_used: bool,
}

struct Item<'a> {
    claim: &'a MemoryReservation,
    size: Fraction,
    /// A share of a smaller card might not hold the model.
    least_memory: Option<Mib>,
}

/// `unplanned` is what the services that are left out can reach.
pub fn propose(claims: &[Rc<MemoryReservation>], unplanned: &Given, host: &TargetHost) -> Proposal {
    let mut ids: BTreeSet<GpuId> = (0..host.count.unwrap_or(0)).map(GpuId::card).collect();
    let mut closed: BTreeSet<GpuId> = unplanned.ids(host).into_iter().collect();
    for claim in claims {
        ids.extend(claim.gpus.iter().cloned());
        if let Given::These(given) = &claim.reach {
            ids.extend(given.iter().cloned());
        }
        closed.extend(claim.gpus.iter().filter(|_| claim.fraction.is_none()).cloned());
    }
    // A card that is cut into instances is not to be had whole.
    closed.extend(ids.iter().filter_map(|id| match id {
        GpuId::Index(card, Some(_)) => Some(GpuId::Index(*card, None)),
        _ => None,
    }));
    // An unresolved UUID may be any of the indexes, so the two kinds are not mixed.
    let has_both = ids.iter().any(GpuId::is_uuid) && !ids.iter().all(GpuId::is_uuid);
    closed.extend(ids.iter().filter(|id| id.is_slice() || has_both && id.is_uuid()).cloned());
    let bin = |id: GpuId| Bin {
        load: Fraction::NONE,
        memory: host.memory(&id),
        is_used: claims.iter().any(|claim| claim.gpus.contains(&id)),
        has_fixed: claims.iter().any(|claim| !claim.can_move && claim.gpus.contains(&id)),
        is_open: !closed.contains(&id)
            && host.device(&id).map_or(!host.is_measured(), |card| card.instances.is_empty()),
        id,
    };
    let mut bins: Vec<Bin> = ids.into_iter().map(bin).collect();
    // Of two equal choices, the GPU that is now the emptier is tried.
    bins.sort_by_cached_key(|bin| {
        let here = claims.iter().filter(|claim| claim.gpus.contains(&bin.id));
        here.filter_map(|claim| claim.fraction).sum::<Fraction>()
    });
    let mut items: Vec<Item> = claims
        .iter()
        .filter_map(|claim| {
            let least_memory = claim.gpus.iter().filter_map(|id| host.memory(id)).min();
            Some(Item { claim, size: claim.fraction?, least_memory })
        })
        .collect();
    items.sort_by_key(|item| Reverse(item.size));

    let demand: Fraction =
        items.iter().map(|item| item.size.times(item.claim.gpus.len() as u32)).sum();
    if demand > Fraction::WHOLE.times(bins.len() as u32) {
        return Proposal::Impossible { gpus: bins.len(), is_restricted: false };
    }
    if items.iter().map(|item| item.claim.gpus.len()).sum::<usize>() > MAX_DEPTH {
        return Proposal::Undecided;
    }
    let mut search = Search {
        items: &items,
        bins,
        chosen: Vec::new(),
        best: None,
        steps: 0,
        may_move: items.len(),
    };
    // Any placement first, and then ones with ever fewer moves.
    while search.place(0) && search.may_move > 1 {
        search.may_move -= 1;
    }
    match search.best {
        Some(moves) => Proposal::Fits(moves),
        None if search.steps > MAX_STEPS => Proposal::Undecided,
        None => Proposal::Impossible {
            gpus: search.bins.len(),
            is_restricted: search
                .bins
                .iter()
                .any(|bin| !bin.is_open || bin.has_fixed || bin.memory != search.bins[0].memory),
        },
    }
}

struct Search<'a> {
    items: &'a [Item<'a>],
    bins: Vec<Bin>,
    /// The moves of the items that are placed.
    chosen: Vec<Move>,
    may_move: usize,
    best: Option<Vec<Move>>,
    steps: usize,
}

impl Search<'_> {
    /// Places the items from `at` on, and leaves the bins as it found them.
    fn place(&mut self, at: usize) -> bool {
        let Some(item) = self.items.get(at) else {
            self.may_move = self.chosen.len();
            self.best = Some(self.chosen.clone());
            return true;
        };
        self.steps += self.bins.len();
        let may_move = item.claim.can_move && self.chosen.len() < self.may_move;
        let is_home = |bin: &Bin| item.claim.gpus.contains(&bin.id);
        let takes = |bin: &Bin| {
            bin.load + item.size <= Fraction::WHOLE
                && (is_home(bin) || may_move && bin.is_open && bin.memory >= item.least_memory)
        };
        let mut options: Vec<usize> =
            (0..self.bins.len()).filter(|at| takes(&self.bins[*at])).collect();
        options.sort_by_key(|at| !is_home(&self.bins[*at]));
        self.pick(at, &options, &mut Vec::new())
    }

    /// Picks the rest of an item's GPUs from `options`.
    fn pick(&mut self, at: usize, options: &[usize], picked: &mut Vec<GpuId>) -> bool {
        let Item { claim, size, .. } = self.items[at];
        if picked.len() == claim.gpus.len() {
            let moves_before = self.chosen.len();
            if !picked.iter().all(|id| claim.gpus.contains(id)) {
                let mut to = picked.clone();
                to.sort();
                self.chosen.push(Move {
                    service: claim.name.clone(),
                    from: claim.gpus.clone(),
                    to,
                });
            }
            let fits = self.place(at + 1);
            self.chosen.truncate(moves_before);
            return fits;
        }
        // Bins that are alike to all later items lead to the same end.
        let mut tried: Vec<(Fraction, Option<Mib>)> = Vec::new();
        for (nth, option) in options.iter().enumerate() {
            self.steps += 1;
            if self.steps > MAX_STEPS || options.len() - nth < claim.gpus.len() - picked.len() {
                break;
            }
            let bin = &mut self.bins[*option];
            // To count moves, it also matters who is on them now.
            if bin.is_open && !bin.has_fixed && (self.best.is_none() || !bin.is_used) {
                if tried.contains(&(bin.load, bin.memory)) {
                    continue;
                }
                tried.push((bin.load, bin.memory));
            }
            bin.load = bin.load + size;
            picked.push(bin.id.clone());
            let fits = self.pick(at, &options[nth + 1..], picked);
            picked.pop();
            self.bins[*option].load = self.bins[*option].load - size;
            if fits {
                return true;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn claim(number: usize, percent: i64, gpus: &BTreeSet<u32>) -> Rc<MemoryReservation> {
        Rc::new(MemoryReservation {
            name: number.to_string(),
            server: "vLLM",
            copies: 1,
            fraction: Some(Fraction::percent(percent)),
            gpus: gpus.iter().copied().map(GpuId::card).collect(),
            reach: Given::All,
            can_move: true,
            if_shared: None,
        })
    }

    /// Tries every set of three GPUs for every service.
    fn can_fit(services: &[(i64, BTreeSet<u32>)], loads: [i64; 3]) -> bool {
        let [(size, gpus), rest @ ..] = services else {
            return loads.iter().all(|load| *load <= 100);
        };
        let mut sets = (1..8_i64).filter(|set| set.count_ones() as usize == gpus.len());
        sets.any(|set| can_fit(rest, [0, 1, 2].map(|gpu| loads[gpu] + size * (set >> gpu & 1))))
    }

    proptest! {
        #[test]
        fn a_placement_is_found_whenever_there_is_one_and_it_fits(
            services in prop::collection::vec(((1..15_i64).prop_map(|size| size * 5), prop::collection::btree_set(0..3_u32, 1..3)), 1..7)
        ) {
            let claims: Vec<Rc<MemoryReservation>> = services.iter().enumerate().map(|(at, (size, gpus))| claim(at, *size, gpus)).collect();
            let proposal = propose(&claims, &Given::NONE, &TargetHost::with_count(3));
            let Proposal::Fits(moves) = proposal else {
                prop_assert_eq!((proposal, can_fit(&services, [0; 3])), (Proposal::Impossible { gpus: 3, is_restricted: false }, false));
                return Ok(());
            };
            let mut loads = [0; 3];
            for (claim, (size, _)) in claims.iter().zip(&services) {
                let gpus = moves.iter().find(|step| step.service == claim.name).map_or(&claim.gpus, |step| &step.to);
                let taken: Vec<u32> = (0..3).filter(|gpu| gpus.contains(&GpuId::card(*gpu))).collect();
                prop_assert_eq!(taken.len(), claim.gpus.len());
                taken.into_iter().for_each(|gpu| loads[gpu as usize] += size);
            }
            prop_assert!(loads.iter().all(|load| *load <= 100));
        }
    }

    #[test]
    fn a_search_too_long_to_finish_does_not_claim_that_nothing_fits() {
        // No three fit on a GPU, and no two are alike.
        let claims: Vec<Rc<MemoryReservation>> =
            (0..17).map(|at| claim(at, 34 + at as i64, &[0].into())).collect();
        assert_eq!(propose(&claims, &Given::NONE, &TargetHost::with_count(8)), Proposal::Undecided);
    }
}
