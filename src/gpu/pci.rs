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

/// Returns true if the bus has such a device, and it is not passed to a virtual machine.
fn has_device(vendor_id: &str, classes: &[&str]) -> bool {
    let is_match = |folder: PathBuf| {
        let text = |file: &str| fs::read_to_string(folder.join(file)).unwrap_or_default();
        text("vendor").trim() == vendor_id
            && classes.iter().any(|class| text("class").starts_with(class))
            && !fs::read_link(folder.join("driver")).is_ok_and(|link| link.ends_with("vfio-pci"))
    };
    fs::read_dir(DEVICES).into_iter().flatten().flatten().any(|entry| is_match(entry.path()))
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
