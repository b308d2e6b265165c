//! Adds up what the services promise on each GPU. Pure.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Sub};
use std::rc::Rc;

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use super::Remarks;
use super::devices::Given;
use super::host::{GpuId, TargetHost};
use super::placement::{self, Proposal};
use crate::model::{GpuStatus, Mib};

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
        let floors = [(100, Self::Over), (90, Self::High), (50, Self::Ok)];
        let above = floors.into_iter().find(|(floor, _)| total > Fraction::percent(*floor));
        above.map_or(Self::Low, |(_, status)| status)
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
    /// Its name and what it is given. What it does with them cannot be told.
    LeftOut(String, Given),
}

pub struct MemoryReservation {
    pub name: String,
    pub server: &'static str,
    pub copies: u32,
    /// Of each of its GPUs, for all copies together.
    pub fraction: Option<Fraction>,
    pub gpus: Vec<GpuId>,
    /// All that it is given.
    pub(super) reach: Given,
    pub(super) can_move: bool,
    /// A warning that holds only if it is not alone on its GPUs.
    pub(super) if_shared: Option<String>,
}

pub struct GpuPlan {
    pub id: GpuId,
    pub claims: Vec<Rc<MemoryReservation>>,
    /// As measured now, if this is the host.
    pub device: Option<GpuStatus>,
}

impl GpuPlan {
    /// The sum of the shares that are known.
    pub fn known(&self) -> Fraction {
        self.claims.iter().filter_map(|claim| claim.fraction).sum()
    }

    pub fn total(&self) -> Option<Fraction> {
        self.claims.iter().map(|claim| claim.fraction).sum()
    }

    pub fn remaining(&self) -> Option<Fraction> {
        Some(Fraction::WHOLE - self.total()?)
    }

    /// An unknown share cannot mend a GPU that is over already.
    pub fn status(&self) -> Option<FitStatus> {
        Some(FitStatus::of(self.known()))
            .filter(|status| *status == FitStatus::Over || self.total().is_some())
    }

    pub fn memory(&self, fraction: Option<Fraction>) -> Option<Mib> {
        fraction?.of(self.device.as_ref()?.memory_total?)
    }
}

pub struct Plan {
    pub gpus: Vec<GpuPlan>,
    /// How many are planned, each counted once.
    pub services: usize,
    /// The services whose GPUs or memory cannot be told.
    pub left_out: Vec<String>,
    pub host_gpus: Option<u32>,
    /// Only if a GPU is over.
    pub proposal: Option<Proposal>,
}

impl Plan {
    pub(super) fn of(
        tenants: Vec<PlacedService>,
        host: &TargetHost,
        remarks: &mut Remarks,
    ) -> Self {
        let (mut claims, mut left_out, mut unplanned) = (Vec::new(), Vec::new(), Vec::new());
        for tenant in tenants {
            match tenant {
                PlacedService::Planned(claim) => claims.push(Rc::new(claim)),
                PlacedService::LeftOut(name, given) => {
                    left_out.push(name);
                    unplanned.push(given);
                }
            }
        }
        let mut by_gpu: BTreeMap<&GpuId, Vec<Rc<MemoryReservation>>> = BTreeMap::new();
        for claim in &claims {
            claim.gpus.iter().for_each(|id| by_gpu.entry(id).or_default().push(claim.clone()));
        }
        let is_sharing = |claim: &&Rc<MemoryReservation>| {
            claim.copies > 1 || claim.gpus.iter().any(|id| by_gpu[id].len() > 1)
        };
        remarks
            .warnings
            .extend(claims.iter().filter(is_sharing).filter_map(|claim| claim.if_shared.clone()));
        let gpu = |(id, claims): (&GpuId, _)| GpuPlan {
            id: id.clone(),
            claims,
            device: host.device(id).cloned(),
        };
        let gpus: Vec<GpuPlan> = by_gpu.into_iter().map(gpu).collect();
        let is_over = gpus.iter().any(|gpu| gpu.status() == Some(FitStatus::Over));
        let proposal = is_over.then(|| placement::propose(&claims, &Given::union(unplanned), host));
        Self { gpus, services: claims.len(), left_out, host_gpus: host.count, proposal }
    }

    pub fn with_status(&self, status: FitStatus) -> impl Iterator<Item = &GpuPlan> {
        self.gpus.iter().filter(move |gpu| gpu.status() == Some(status))
    }

    /// Over the GPUs listed. Unknown if any of them is.
    pub fn mean(&self) -> Option<f64> {
        let sum = self.gpus.iter().map(GpuPlan::total).sum::<Option<Fraction>>()?;
        sum.0.checked_div(self.gpus.len().into())?.to_f64()
    }
}
