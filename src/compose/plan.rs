//! Adds up what the services promise on each GPU. This module does no I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Sub};
use std::rc::Rc;

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use super::Remarks;
use super::devices::GivenGpus;
use super::host::{GpuId, TargetHost};
use super::placement::{self, Proposal};
use crate::model::{DeviceFile, GpuStatus, Mib, Vendor};

/// Part of one GPU's memory. In binary floats, 0.33 + 0.56 + 0.11 would be over the whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fraction(Decimal);

impl Fraction {
    pub const NONE: Self = Self(Decimal::ZERO);
    pub const WHOLE: Self = Self(Decimal::ONE);

    pub fn percent(percent: i64) -> Self {
        Self(Decimal::new(percent, 2))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        text.parse().or_else(|_| Decimal::from_scientific(text)).ok().map(Self)
    }

    pub fn times(self, factor: u32) -> Self {
        Self(self.0 * Decimal::from(factor))
    }

    pub fn hundredth(self) -> Self {
        Self(self.0 / Decimal::ONE_HUNDRED)
    }

    pub fn to_f64(self) -> Option<f64> {
        self.0.to_f64()
    }

    pub fn of(self, memory: Mib) -> Option<Mib> {
        self.0.checked_mul(memory.0.into())?.round().to_i64().map(Mib)
    }
}

impl Add for Fraction {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Sub for Fraction {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl Sum for Fraction {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::NONE, Add::add)
    }
}

impl fmt::Display for Fraction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.normalize().fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FitStatus {
    Over,
    High,
    Ok,
    Low,
}

impl FitStatus {
    pub const ALL: [Self; 4] = [Self::Over, Self::High, Self::Ok, Self::Low];

    fn of(total: Fraction) -> Self {
        if total > Fraction::WHOLE {
            Self::Over
        } else if total > Fraction::percent(90) {
            Self::High
        } else if total > Fraction::percent(50) {
            Self::Ok
        } else {
            Self::Low
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Over => "over",
            Self::High => "high",
            Self::Ok => "ok",
            Self::Low => "low",
        }
    }
}

/// A service that has GPUs.
pub enum PlacedService {
    Planned(MemoryReservation),
    /// The name and the GPUs of a service whose use of those GPUs is unknown.
    LeftOut(String, GivenGpus),
}

pub struct MemoryReservation {
    pub name: String,
    pub server: &'static str,
    pub vendor: Vendor,
    pub copies: u32,
    /// The share of each of its GPUs, for all copies together.
    pub fraction: Option<Fraction>,
    pub gpus: Vec<GpuId>,
    /// Every GPU that the container is given, whether or not the server uses it.
    pub(super) given: GivenGpus,
    pub(super) can_move: bool,
    /// A warning that applies only if the service shares a GPU.
    pub(super) warning_if_shared: Option<String>,
}

pub struct GpuPlan {
    pub id: GpuId,
    pub reservations: Vec<Rc<MemoryReservation>>,
    /// The current reading of the GPU, if the plan is for this host.
    pub device: Option<GpuStatus>,
}

impl GpuPlan {
    /// The sum of the shares that are known.
    pub fn known(&self) -> Fraction {
        self.reservations.iter().filter_map(|reservation| reservation.fraction).sum()
    }

    pub fn total(&self) -> Option<Fraction> {
        self.reservations.iter().map(|reservation| reservation.fraction).sum()
    }

    pub fn remaining(&self) -> Option<Fraction> {
        Some(Fraction::WHOLE - self.total()?)
    }

    /// The status is unknown if a share is unknown, unless the known shares are already over.
    pub fn status(&self) -> Option<FitStatus> {
        let status = FitStatus::of(self.known());
        if status == FitStatus::Over || self.total().is_some() { Some(status) } else { None }
    }

    pub fn memory(&self, fraction: Option<Fraction>) -> Option<Mib> {
        fraction?.of(self.device.as_ref()?.memory_total?)
    }
}

pub struct ComposePlan {
    pub gpus: Vec<GpuPlan>,
    /// The number of planned services. A service on several GPUs counts once.
    pub services: usize,
    /// The services whose GPUs or memory are unknown.
    pub left_out: Vec<String>,
    pub host_gpus: Option<u32>,
    /// A placement is proposed only if a GPU is over-allocated.
    pub proposal: Option<Proposal>,
    /// The device file of each of the host's AMD cards. A move to such a card must name it.
    pub render_nodes: BTreeMap<GpuId, DeviceFile>,
}

impl ComposePlan {
    pub(super) fn of(
        services: Vec<PlacedService>,
        host: &TargetHost,
        remarks: &mut Remarks,
    ) -> Self {
        let mut reservations = Vec::new();
        let mut left_out = Vec::new();
        let mut unplanned = Vec::new();
        for service in services {
            match service {
                PlacedService::Planned(reservation) => reservations.push(Rc::new(reservation)),
                PlacedService::LeftOut(name, given) => {
                    left_out.push(name);
                    unplanned.push(given);
                }
            }
        }
        let mut by_gpu: BTreeMap<&GpuId, Vec<Rc<MemoryReservation>>> = BTreeMap::new();
        for reservation in &reservations {
            for id in &reservation.gpus {
                by_gpu.entry(id).or_default().push(reservation.clone());
            }
        }
        let is_sharing = |reservation: &&Rc<MemoryReservation>| {
            reservation.copies > 1 || reservation.gpus.iter().any(|id| by_gpu[id].len() > 1)
        };
        remarks.warnings.extend(
            reservations
                .iter()
                .filter(is_sharing)
                .filter_map(|reservation| reservation.warning_if_shared.clone()),
        );
        let gpu = |(id, reservations): (&GpuId, _)| GpuPlan {
            id: id.clone(),
            reservations,
            device: host.device(id).cloned(),
        };
        let gpus: Vec<GpuPlan> = by_gpu.into_iter().map(gpu).collect();
        let is_over = gpus.iter().any(|gpu| gpu.status() == Some(FitStatus::Over));
        let proposal =
            is_over.then(|| placement::propose(&reservations, &GivenGpus::union(unplanned), host));
        let amd_cards = host.cards().iter().filter(|card| card.is_amd());
        let render_nodes =
            amd_cards.filter_map(|card| Some((GpuId::of_amd(card), card.file()?))).collect();
        Self {
            gpus,
            services: reservations.len(),
            left_out,
            host_gpus: host.count,
            proposal,
            render_nodes,
        }
    }

    /// Returns true if any planned service uses GPUs of this make.
    pub fn uses(&self, vendor: Vendor) -> bool {
        self.gpus.iter().flat_map(|gpu| &gpu.reservations).any(|service| service.vendor == vendor)
    }

    pub fn with_status(&self, status: FitStatus) -> impl Iterator<Item = &GpuPlan> {
        self.gpus.iter().filter(move |gpu| gpu.status() == Some(status))
    }

    /// The mean of the listed GPUs' totals. It is unknown if any total is unknown.
    pub fn mean(&self) -> Option<f64> {
        let sum = self.gpus.iter().map(GpuPlan::total).sum::<Option<Fraction>>()?;
        sum.0.checked_div(self.gpus.len().into())?.to_f64()
    }
}
