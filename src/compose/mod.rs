//! The GPU memory that a Compose project promises to its model servers. Knows nothing of Docker's
//! engine or of NVML: the host's GPUs are passed in.
//!
//! Variables hold secrets, so a message quotes a value only as it is written in the YAML, or
//! through [`quoted`].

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
pub use plan::{FitStatus, Fraction, GpuPlan, MemoryReservation, Plan};

/// What `docker compose` would be started with.
pub struct PlanRequest<'a> {
    pub files: &'a [PathBuf],
    pub env_files: &'a [PathBuf],
    pub profiles: &'a [String],
    pub environment: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Remarks {
    /// The plan may be wrong, or a server may refuse its settings.
    pub warnings: Vec<String>,
    /// Worth knowing, and no fault.
    pub notes: Vec<String>,
}

/// Fails with every service that cannot start. The remarks may explain why.
pub fn plan(request: PlanRequest, host: &TargetHost, remarks: &mut Remarks) -> Result<Plan> {
    let mut reader = files::Reader::default();
    let services = load::running_services(request, &mut reader).map(|services| {
        let read = |(name, node)| service::read(name, &node, host, &mut reader, remarks);
        services.into_iter().map(read).collect::<Vec<Result<Option<plan::PlacedService>>>>()
    });
    remarks.notes.extend(reader.unset_notes());
    let (mut tenants, mut faults) = (Vec::new(), Vec::new());
    for service in services? {
        match service {
            Ok(tenant) => tenants.extend(tenant),
            Err(fault) => faults.push(format!("{fault:#}")),
        }
    }
    faults.truncate(MAX_FAULTS);
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(Plan::of(tenants, host, remarks))
}

const MAX_FAULTS: usize = 20;

/// A GPU setting, for a message. What does not look like one may be a secret that slipped into
/// its place.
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
