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
/// AMD's cards for data centres have these classes. Its display adapters do not.
const ACCELERATOR_CLASSES: [&str; 2] = ["0x0380", "0x1200"];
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

/// Returns the name of the driver of each such device on the bus. It is empty if there is none.
fn drivers_of(vendor_id: &str, classes: &[&str]) -> Vec<String> {
    let mut drivers = Vec::new();
    for entry in fs::read_dir(DEVICES).into_iter().flatten().flatten() {
        let text = |file: &str| fs::read_to_string(entry.path().join(file)).unwrap_or_default();
        if text("vendor").trim() == vendor_id
            && classes.iter().any(|class| text("class").starts_with(class))
        {
            let link = fs::read_link(entry.path().join("driver")).unwrap_or_default();
            drivers.push(link.file_name().unwrap_or_default().to_string_lossy().into_owned());
        }
    }
    drivers
}

fn has_device(vendor_id: &str, classes: &[&str]) -> bool {
    drivers_of(vendor_id, classes).iter().any(|driver| !OTHER_DRIVERS.contains(&driver.as_str()))
}

/// Counts the cards that NVIDIA's driver has taken, even if NVML does not answer.
pub fn nvidia_card_count() -> u32 {
    let drivers = drivers_of(NVIDIA_ID, &[DISPLAY_CLASS]);
    drivers.iter().filter(|driver| *driver == "nvidia").count() as u32
}

fn has_amd_gpu() -> bool {
    topology::has_gpu() || has_device(AMD_ID, &ACCELERATOR_CLASSES)
}

/// Returns true if the machine has a GPU, even one that cannot be read now.
pub fn machine_has_gpus() -> bool {
    Path::new("/dev/nvidia0").exists() || has_amd_gpu()
}

/// Returns the makes whose drivers are worth asking. Without AMD's cards that is always NVIDIA,
/// whose GPUs need not be on the PCI bus.
pub fn vendors() -> Vec<Vendor> {
    if !has_amd_gpu() {
        vec![Vendor::Nvidia]
    } else if has_device(NVIDIA_ID, &[DISPLAY_CLASS]) {
        vec![Vendor::Nvidia, Vendor::Amd]
    } else {
        vec![Vendor::Amd]
    }
}
