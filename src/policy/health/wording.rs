//! What an admin reads about each kind of fault.

use super::xids;
use crate::config::HealthSettings;
use crate::model::Vendor;
use crate::model::fault::{Fault, FaultDoubt, FaultEnding, FaultKind, FaultSite};
use crate::model::health::XidClass;

fn name(site: &FaultSite) -> String {
    match (&site.port, site.index) {
        (Some(port), _) => format!("InfiniBand {port}"),
        (None, Some(index)) => format!("GPU {index}"),
        (None, None) => "A GPU".to_owned(),
    }
}

fn errors(count: i64, adjective: &str) -> String {
    format!("{count} {adjective} ECC {}", if count == 1 { "error" } else { "errors" })
}

/// Says what is wrong, in a short sentence with no full stop.
pub fn summary(fault: &Fault) -> String {
    let name = name(&fault.site);
    let detail = fault.detail.as_deref().unwrap_or("unknown");
    let is_of_node = fault.site == FaultSite::default();
    match fault.kind {
        FaultKind::Lost => format!("{name} is lost"),
        FaultKind::Missing if is_of_node => {
            format!("The driver has never shown {detail} that Slurm lists")
        }
        FaultKind::Missing => format!("{name} is listed in Slurm, but the driver does not show it"),
        FaultKind::Unreadable if is_of_node => "Some or all GPUs cannot be read".to_owned(),
        FaultKind::Unreadable => format!("{name} does not answer: the driver's calls hang or fail"),
        FaultKind::Xid => {
            format!("{name} reported {}", fault.xid.map_or("an XID".to_owned(), xids::in_words))
        }
        FaultKind::EccCorrected => format!("{name} had {}", errors(fault.occurrences, "corrected")),
        FaultKind::EccUncorrected => {
            format!("{name} had {}", errors(fault.occurrences, "uncorrected"))
        }
        FaultKind::Slowed => format!("{name} was slowed by {detail}"),
        FaultKind::RemapPending => {
            format!("{name} has a bad row of memory that is not remapped yet")
        }
        FaultKind::RemapFailed => format!("{name} failed to remap a bad row of memory"),
        FaultKind::NeedsReset => format!("{name} needs a reset, says the driver"),
        FaultKind::NeedsReboot => format!("{name} needs a reboot of the node, says the driver"),
        FaultKind::NeedsDrain => format!("{name} needs a reset after its work, says the driver"),
        FaultKind::NvLinkDown => format!("{name} has NVLink {detail} down"),
        FaultKind::PcieReplays => format!("{name} had to repeat many PCIe packets within an hour"),
        FaultKind::InfinibandDown => format!("{name} was active, and is down"),
        FaultKind::InfinibandErrors => {
            format!("{name} had many symbol errors or link failures within an hour")
        }
    }
}

/// Says what is wrong and how often, in whole sentences.
pub fn evidence(fault: &Fault) -> String {
    let summary = summary(fault);
    match (fault.kind, fault.occurrences) {
        (FaultKind::Lost, _) => format!("{summary}: the driver can no longer reach it."),
        (FaultKind::Xid, count @ 2..) => format!("{summary} {count} times."),
        (FaultKind::Slowed, count @ 2..) => format!("{summary}. It was slowed in {count} periods."),
        _ => format!("{summary}."),
    }
}

pub fn why_not_critical(fault: &Fault) -> Option<&'static str> {
    if fault.site.is_outside_slurm {
        return Some("Slurm does not give this GPU to jobs.");
    }
    Some(match fault.doubt? {
        FaultDoubt::DaemonRestarted => {
            "The daemon has restarted since, and no reading shows whether this was repaired."
        }
        FaultDoubt::GpusReleased => {
            "The GPUs have been released since, and no reading shows whether this was repaired."
        }
        FaultDoubt::NotFollowed => {
            "An older release of sgpu recorded this, so it is not known whether it was repaired."
        }
    })
}

pub fn ending(ending: FaultEnding) -> &'static str {
    match ending {
        FaultEnding::Recovered => "It cleared when the readings were normal again.",
        FaultEnding::Reset => "It cleared when the GPU was reset or released.",
        FaultEnding::Reboot => "It cleared with a reboot.",
        FaultEnding::Removed => "The GPU then left the node.",
        FaultEnding::Lost => "The GPU was then lost.",
        FaultEnding::RecordsEnded => "The node's records end there.",
    }
}

fn how_to_reset(site: &FaultSite) -> String {
    let tool = match (site.vendor, site.index) {
        (Some(Vendor::Nvidia), Some(index)) => format!("`nvidia-smi --gpu-reset -i {index}`"),
        // On a node with both makes, sgpu's index is not amd-smi's.
        (Some(Vendor::Amd), _) => "`amd-smi reset --gpureset`".to_owned(),
        _ => "the reset".to_owned(),
    };
    format!(
        "Reset the GPU when no job uses it: run `sgpu admin release`, {tool} and \
         `sgpu admin resume`. A reboot works too."
    )
}

fn xid_advice(fault: &Fault, settings: &HealthSettings) -> String {
    match fault.xid.and_then(|code| xids::class(code, settings)) {
        Some(XidClass::Reset) => how_to_reset(&fault.site),
        Some(XidClass::Reboot) => {
            "Reboot the node. If it happens again, have the card and its slot checked.".to_owned()
        }
        Some(XidClass::Contained) => format!(
            "Only the program that met the error was stopped, and other work can go on. {}",
            how_to_reset(&fault.site)
        ),
        Some(XidClass::Link) => "Look at the links with `nvidia-smi nvlink --status`. If the \
             errors go on, reset the GPUs or reboot the node."
            .to_owned(),
        Some(_) => "Look up the XID in NVIDIA's catalogue, and read `dmesg`.".to_owned(),
        None => "sgpu does not know this XID. Look it up in NVIDIA's catalogue, and give it a \
             class under [health.xids]."
            .to_owned(),
    }
}

pub fn advice(fault: &Fault, settings: &HealthSettings) -> String {
    let log = fault.site.vendor.map_or("the driver's errors in `dmesg`", Vendor::kernel_log_hint);
    let reset = || how_to_reset(&fault.site);
    match fault.kind {
        FaultKind::Lost => format!(
            "Look for {log}, and reboot the node. If it happens again, have the card and its slot \
             checked."
        ),
        FaultKind::Missing => format!(
            "If a card was taken out on purpose, correct gres.conf. If not, drain the node and \
             look for {log}."
        ),
        FaultKind::Unreadable => format!(
            "Run `sgpu doctor` on the node, and look for {log}. If jobs hang there too, drain and \
             reboot it."
        ),
        FaultKind::Xid => xid_advice(fault, settings),
        FaultKind::EccCorrected => "No data was lost, but the memory may be wearing out. Have the \
             card tested at the next maintenance."
            .to_owned(),
        FaultKind::EccUncorrected => {
            format!("{} If the errors come back, have the card replaced.", reset())
        }
        FaultKind::Slowed => "Check the node's fans, airflow and power supplies.".to_owned(),
        FaultKind::RemapPending | FaultKind::NeedsReset | FaultKind::NeedsDrain => reset(),
        FaultKind::RemapFailed => "Have the card replaced.".to_owned(),
        FaultKind::NeedsReboot => "Reboot the node.".to_owned(),
        FaultKind::NvLinkDown => "Jobs on several GPUs may be slow or fail. Look at the links \
             with `nvidia-smi nvlink --status`, and reset the GPUs or reboot the node."
            .to_owned(),
        FaultKind::PcieReplays => "Have the card's seat, riser and slot checked.".to_owned(),
        FaultKind::InfinibandDown | FaultKind::InfinibandErrors => {
            "Look at the port with `ibstat`, and have its cable and its switch port checked."
                .to_owned()
        }
    }
}
