//! Searches for a placement in which every service keeps its share and few services move. This
//! module does no I/O.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::rc::Rc;

use super::devices::GivenGpus;
use super::host::{GpuId, TargetHost};
use super::plan::{Fraction, MemoryReservation};
use crate::model::{Mib, Vendor};

/// Bin packing is NP-hard, so the search stops after it has looked at this many GPUs.
const MAX_STEPS: usize = 2_000_000;
/// The search recurses once for each GPU of each service.
const MAX_DEPTH: usize = 1000;

#[derive(Debug, PartialEq)]
pub enum Proposal {
    Fits(Vec<Move>),
    /// No placement fits on this many GPUs. `is_restricted` says that some moves were not tried.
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
    pub vendor: Vendor,
    pub from: Vec<GpuId>,
    pub to: Vec<GpuId>,
}

/// A GPU, as the search sees it.
struct Bin {
    id: GpuId,
    load: Fraction,
    memory: Option<Mib>,
    vendor: Option<Vendor>,
    /// This is false for a part of a card, and for a GPU on which an unknown amount is in use.
    accepts_moves: bool,
    /// True if a service that cannot move is on this GPU.
    has_fixed: bool,
    /// True if any service is on this GPU now.
    is_used: bool,
}

/// A service whose share is known, as the search sees it.
struct ItemToPlace<'a> {
    reservation: &'a MemoryReservation,
    size: Fraction,
    /// A share of a smaller card might not hold the model.
    min_memory: Option<Mib>,
}

/// Makes an empty bin for each GPU that the host has or the project names.
fn empty_bins(
    reservations: &[Rc<MemoryReservation>],
    unplanned: &GivenGpus,
    host: &TargetHost,
) -> Vec<Bin> {
    let mut ids: BTreeSet<GpuId> = (0..host.count.unwrap_or(0)).map(GpuId::card).collect();
    let mut closed: BTreeSet<GpuId> = unplanned.ids(host).into_iter().collect();
    for reservation in reservations {
        ids.extend(reservation.gpus.iter().cloned());
        if let GivenGpus::These(given) = &reservation.given {
            ids.extend(given.iter().cloned());
        }
        if reservation.fraction.is_none() {
            closed.extend(reservation.gpus.iter().cloned());
        }
    }
    // A card that is split into MIG instances cannot be used as a whole.
    closed.extend(ids.iter().filter_map(|id| match id {
        GpuId::Index(card, Some(_)) => Some(GpuId::Index(*card, None)),
        _ => None,
    }));
    // An unresolved UUID may be any of the indexes, so the two kinds are not mixed.
    let has_uuids_and_indexes = ids.iter().any(GpuId::is_uuid) && !ids.iter().all(GpuId::is_uuid);
    closed.extend(
        ids.iter()
            .filter(|id| id.is_mig_instance() || (has_uuids_and_indexes && id.is_uuid()))
            .cloned(),
    );
    let bin = |id: GpuId| Bin {
        load: Fraction::NONE,
        memory: host.memory(&id),
        vendor: host.device(&id).and_then(|device| device.vendor),
        is_used: reservations.iter().any(|reservation| reservation.gpus.contains(&id)),
        has_fixed: reservations
            .iter()
            .any(|reservation| !reservation.can_move && reservation.gpus.contains(&id)),
        accepts_moves: !closed.contains(&id)
            && host.device(&id).map_or(!host.is_measured(), |card| card.instances.is_empty()),
        id,
    };
    let mut bins: Vec<Bin> = ids.into_iter().map(bin).collect();
    // Of two equal choices, the search tries the GPU that is emptier now.
    bins.sort_by_cached_key(|bin| {
        let on_gpu = reservations.iter().filter(|reservation| reservation.gpus.contains(&bin.id));
        on_gpu.filter_map(|reservation| reservation.fraction).sum::<Fraction>()
    });
    bins
}

/// `unplanned` has the GPUs of the services that are left out of the plan.
pub fn propose(
    reservations: &[Rc<MemoryReservation>],
    unplanned: &GivenGpus,
    host: &TargetHost,
) -> Proposal {
    let bins = empty_bins(reservations, unplanned, host);
    let mut items: Vec<ItemToPlace> = reservations
        .iter()
        .filter_map(|reservation| {
            let min_memory = reservation.gpus.iter().filter_map(|id| host.memory(id)).min();
            Some(ItemToPlace { reservation, size: reservation.fraction?, min_memory })
        })
        .collect();
    items.sort_by_key(|item| Reverse(item.size));

    let demand: Fraction =
        items.iter().map(|item| item.size.times(item.reservation.gpus.len() as u32)).sum();
    if demand > Fraction::WHOLE.times(bins.len() as u32) {
        return Proposal::Impossible { gpus: bins.len(), is_restricted: false };
    }
    if items.iter().map(|item| item.reservation.gpus.len()).sum::<usize>() > MAX_DEPTH {
        return Proposal::Undecided;
    }
    let mut search = Search {
        items: &items,
        bins,
        chosen: Vec::new(),
        best: None,
        steps: 0,
        max_moves: items.len(),
    };
    // Find any placement first, and then look for placements with fewer and fewer moves.
    while search.place_from(0) && search.max_moves > 1 {
        search.max_moves -= 1;
    }
    match search.best {
        Some(moves) => Proposal::Fits(moves),
        None if search.steps > MAX_STEPS => Proposal::Undecided,
        None => Proposal::Impossible {
            gpus: search.bins.len(),
            is_restricted: search.bins.iter().any(|bin| {
                !bin.accepts_moves || bin.has_fixed || bin.memory != search.bins[0].memory
            }),
        },
    }
}

struct Search<'a> {
    items: &'a [ItemToPlace<'a>],
    bins: Vec<Bin>,
    /// The moves of the items that are placed.
    chosen: Vec<Move>,
    max_moves: usize,
    best: Option<Vec<Move>>,
    steps: usize,
}

impl Search<'_> {
    /// Places the items from `index` on, and leaves the bins as it found them.
    fn place_from(&mut self, index: usize) -> bool {
        let Some(item) = self.items.get(index) else {
            self.max_moves = self.chosen.len();
            self.best = Some(self.chosen.clone());
            return true;
        };
        self.steps += self.bins.len();
        let may_move = item.reservation.can_move && self.chosen.len() < self.max_moves;
        let is_current = |bin: &Bin| item.reservation.gpus.contains(&bin.id);
        // A server's image is built for one make.
        let suits = |bin: &Bin| {
            bin.memory >= item.min_memory
                && bin.vendor.is_none_or(|vendor| vendor == item.reservation.vendor)
        };
        let has_room = |bin: &Bin| {
            bin.load + item.size <= Fraction::WHOLE
                && (is_current(bin) || (may_move && bin.accepts_moves && suits(bin)))
        };
        let mut options: Vec<usize> =
            (0..self.bins.len()).filter(|index| has_room(&self.bins[*index])).collect();
        options.sort_by_key(|index| !is_current(&self.bins[*index]));
        self.pick(index, &options, &mut Vec::new())
    }

    /// Picks the rest of an item's GPUs from `options`.
    fn pick(&mut self, index: usize, options: &[usize], picked: &mut Vec<GpuId>) -> bool {
        let ItemToPlace { reservation, size, .. } = self.items[index];
        if picked.len() == reservation.gpus.len() {
            let moves_before = self.chosen.len();
            if !picked.iter().all(|id| reservation.gpus.contains(id)) {
                let mut to = picked.clone();
                to.sort();
                self.chosen.push(Move {
                    service: reservation.name.clone(),
                    vendor: reservation.vendor,
                    from: reservation.gpus.clone(),
                    to,
                });
            }
            let fits = self.place_from(index + 1);
            self.chosen.truncate(moves_before);
            return fits;
        }
        // Bins with the same load and memory lead to the same result, so only one is tried.
        let mut tried: Vec<(Fraction, Option<Mib>)> = Vec::new();
        for (nth, option) in options.iter().enumerate() {
            self.steps += 1;
            if self.steps > MAX_STEPS || options.len() - nth < reservation.gpus.len() - picked.len()
            {
                break;
            }
            let bin = &mut self.bins[*option];
            // When moves are being minimised, a bin that has a service now differs from the others.
            if bin.accepts_moves && !bin.has_fixed && (self.best.is_none() || !bin.is_used) {
                if tried.contains(&(bin.load, bin.memory)) {
                    continue;
                }
                tried.push((bin.load, bin.memory));
            }
            bin.load = bin.load + size;
            picked.push(bin.id.clone());
            let fits = self.pick(index, &options[nth + 1..], picked);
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

    fn reservation(number: usize, percent: i64, gpus: &BTreeSet<u32>) -> Rc<MemoryReservation> {
        Rc::new(MemoryReservation {
            name: number.to_string(),
            server: "vLLM",
            vendor: Vendor::Nvidia,
            copies: 1,
            fraction: Some(Fraction::percent(percent)),
            gpus: gpus.iter().copied().map(GpuId::card).collect(),
            given: GivenGpus::All,
            can_move: true,
            warning_if_shared: None,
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
            services in prop::collection::vec(
                (
                    (1..15_i64).prop_map(|size| size * 5),
                    prop::collection::btree_set(0..3_u32, 1..3),
                ),
                1..7,
            )
        ) {
            let reservations: Vec<Rc<MemoryReservation>> = services
                .iter()
                .enumerate()
                .map(|(index, (size, gpus))| reservation(index, *size, gpus))
                .collect();
            let proposal = propose(&reservations, &GivenGpus::NONE, &TargetHost::with_count(3));
            let Proposal::Fits(moves) = proposal else {
                prop_assert_eq!(proposal, Proposal::Impossible { gpus: 3, is_restricted: false });
                prop_assert!(!can_fit(&services, [0; 3]));
                return Ok(());
            };
            let mut loads = [0; 3];
            for (reservation, (size, _)) in reservations.iter().zip(&services) {
                let moved = moves.iter().find(|step| step.service == reservation.name);
                let gpus = moved.map_or(&reservation.gpus, |step| &step.to);
                let taken: Vec<u32> =
                    (0..3).filter(|gpu| gpus.contains(&GpuId::card(*gpu))).collect();
                prop_assert_eq!(taken.len(), reservation.gpus.len());
                for gpu in taken {
                    loads[gpu as usize] += size;
                }
            }
            prop_assert!(loads.iter().all(|load| *load <= 100));
        }
    }

    #[test]
    fn a_search_too_long_to_finish_does_not_claim_that_nothing_fits() {
        // No three fit on a GPU, and no two are alike.
        let reservations: Vec<Rc<MemoryReservation>> =
            (0..17).map(|index| reservation(index, 34 + index as i64, &[0].into())).collect();
        assert_eq!(
            propose(&reservations, &GivenGpus::NONE, &TargetHost::with_count(8)),
            Proposal::Undecided
        );
    }
}
