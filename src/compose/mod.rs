//! Works out the GPU memory that a Compose project promises to its model servers. This module uses
//! neither Docker's engine nor a GPU's driver: the caller passes in the host's GPUs.
//!
//! Variables hold secrets, so a message quotes a value only as it is written in the YAML, or
//! through [`quoted`].

mod amd;
mod devices;
mod dotenv;
mod files;
#[cfg(test)]
mod fuzz_tests;
mod host;
mod load;
mod placement;
mod plan;
mod server;
mod service;
mod shell;
mod variables;
mod yaml;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};

pub use host::{GpuId, MAX_GPUS, TargetHost};
pub use placement::{Move, Proposal};
pub use plan::{ComposePlan, FitStatus, Fraction, GpuPlan, MemoryReservation};

use crate::model::Vendor;
use devices::GivenGpus;
use plan::PlacedService;

/// The arguments and the environment that `docker compose` would be started with.
pub struct PlanRequest<'a> {
    pub files: &'a [PathBuf],
    pub env_files: &'a [PathBuf],
    pub profiles: &'a [String],
    pub environment: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Remarks {
    /// A warning means that the plan may be wrong, or that a server may refuse its settings.
    pub warnings: Vec<String>,
    /// A note is for information, and does not fail `--check`.
    pub notes: Vec<String>,
}

/// The error lists the services that cannot start. The remarks may explain why.
pub fn plan(request: PlanRequest, host: &TargetHost, remarks: &mut Remarks) -> Result<ComposePlan> {
    let mut reader = files::ProjectReader::default();
    let services = load::running_services(request, &mut reader).map(|services| {
        let read = |(name, node)| service::read(name, &node, host, &mut reader, remarks);
        services.into_iter().map(read).collect::<Vec<_>>()
    });
    // An unset variable may be why loading failed, so these notes are kept before the `?`.
    remarks.notes.extend(reader.unset_notes());
    let mut placed = Vec::new();
    let mut errors = Vec::new();
    for service in services? {
        match service {
            Ok(service) => placed.extend(service),
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    errors.truncate(MAX_ERRORS);
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    if !host.is_measured() {
        leave_out_second_vendor(&mut placed, remarks);
    }
    Ok(ComposePlan::of(placed, host, remarks))
}

const MAX_ERRORS: usize = 20;

/// Each make numbers its GPUs from 0, and only the host knows how many of each it has.
fn leave_out_second_vendor(services: &mut [PlacedService], remarks: &mut Remarks) {
    let is_on_nvidia = |service: &PlacedService| match service {
        PlacedService::Planned(planned) => planned.vendor == Vendor::Nvidia,
        PlacedService::LeftOut(..) => false,
    };
    if !services.iter().any(is_on_nvidia) {
        return;
    }
    for service in services {
        if let PlacedService::Planned(MemoryReservation { name, vendor: Vendor::Amd, .. }) = service
        {
            remarks.warnings.push(format!(
                "service {name} uses AMD GPUs and others do not, so it is left out: \
                 run `sgpu compose` on the host that has both makes"
            ));
            *service = PlacedService::LeftOut(name.clone(), GivenGpus::NONE);
        }
    }
}

/// Quotes a GPU setting for a message. A value that does not look like a GPU setting is hidden,
/// because it may be a secret that was put there by mistake.
fn quoted(value: &str) -> String {
    let is_plain = |part: &str| {
        let is_number = part.len() < 8 && part.chars().all(|c| "0123456789.-% ".contains(c));
        is_number || part == "all" || GpuId::parse(part).is_some()
    };
    if value.len() < 200 && value.split(',').all(is_plain) {
        format!("{value:?}")
    } else {
        "(value not shown)".to_owned()
    }
}
