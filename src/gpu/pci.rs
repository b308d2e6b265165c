//! Finds out which makes of GPU this machine has, without asking any card or loading any library.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use super::amd::topology;
use crate::model::Vendor;

const DEVICES: &str = "/sys/bus/pci/devices";
const NVIDIA_ID: &str = "0x10de";
const AMD_ID: &str = "0x1002";
const DISPLAY_CLASS: &str = "0x03";
/// MI300 and later have this class.
const ACCELERATOR_CLASS: &str = "0x1200";
/// MI100 and MI200 have the class of a display adapter, so they are known by their ids.
const OLDER_ACCELERATORS: [&str; 6] = ["0x738c", "0x738e", "0x7408", "0x740c", "0x740f", "0x7410"];
/// A card with one of these drivers belongs to a virtual machine, or only drives a display.
const OTHER_DRIVERS: [&str; 2] = ["vfio-pci", "nouveau"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    pub domain: u32,
    /// The bus in 8 bits, the slot in 5 and the function in 3.
    pub location: u16,
}

impl PciAddress {
    pub fn function(self) -> u16 {
        self.location & 0b111
    }

    pub fn first_function(self) -> Self {
        Self { location: self.location - self.function(), ..self }
    }

    pub fn folder(self) -> PathBuf {
        Path::new(DEVICES).join(self.to_string())
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bus = self.location >> 8;
        let slot = self.location >> 3 & 0b1_1111;
        write!(f, "{:04x}:{bus:02x}:{slot:02x}.{}", self.domain, self.function())
    }
}

/// A device on the bus. The ids are as sysfs spells them.
struct BusDevice {
    id: String,
    class: String,
    /// It is empty if no driver has taken the device.
    driver: String,
}

/// Lists a maker's devices, except those that one of [`OTHER_DRIVERS`] has taken.
fn devices_of(vendor_id: &str) -> Vec<BusDevice> {
    let mut devices = Vec::new();
    for entry in fs::read_dir(DEVICES).into_iter().flatten().flatten() {
        let text = |file: &str| fs::read_to_string(entry.path().join(file)).unwrap_or_default();
        if text("vendor").trim() != vendor_id {
            continue;
        }
        let link = fs::read_link(entry.path().join("driver")).unwrap_or_default();
        let driver = link.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if !OTHER_DRIVERS.contains(&driver.as_str()) {
            devices.push(BusDevice { id: text("device"), class: text("class"), driver });
        }
    }
    devices
}

fn nvidia_cards() -> impl Iterator<Item = BusDevice> {
    devices_of(NVIDIA_ID).into_iter().filter(|device| device.class.starts_with(DISPLAY_CLASS))
}

/// Counts the cards that NVIDIA's driver has taken, even if NVML does not answer.
pub fn nvidia_card_count() -> u32 {
    nvidia_cards().filter(|card| card.driver == "nvidia").count() as u32
}

/// These cards are worth a warning even while their driver is not loaded.
fn has_amd_accelerator() -> bool {
    devices_of(AMD_ID).iter().any(|device| {
        device.class.starts_with(ACCELERATOR_CLASS)
            || OLDER_ACCELERATORS.contains(&device.id.trim())
    })
}

/// Returns true if the machine has a GPU, even one that cannot be read now.
pub fn machine_has_gpus() -> bool {
    Path::new("/dev/nvidia0").exists() || topology::has_separate_card() || has_amd_accelerator()
}

/// Returns the makes whose drivers are worth asking. Without AMD's GPUs that is always NVIDIA,
/// whose GPUs need not be on the PCI bus. Beside NVIDIA's cards, a CPU's own graphics is left out.
pub fn vendors() -> Vec<Vendor> {
    let has_amd_card = topology::has_separate_card() || has_amd_accelerator();
    if !has_amd_card && !topology::has_gpu() {
        vec![Vendor::Nvidia]
    } else if nvidia_cards().next().is_none() {
        vec![Vendor::Amd]
    } else if has_amd_card {
        vec![Vendor::Nvidia, Vendor::Amd]
    } else {
        vec![Vendor::Nvidia]
    }
}
