//! The makes of GPU, and the device files by which Slurm and containers name their GPUs.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Minor, words};

words! {
    /// The maker of a GPU.
    Vendor {
        Nvidia = "nvidia",
        Amd = "amd",
    }
}

impl Vendor {
    /// Returns what an admin should look for in the kernel's log when a GPU fails.
    pub fn kernel_log_hint(self) -> &'static str {
        match self {
            Self::Nvidia => "an XID in `dmesg`",
            Self::Amd => "amdgpu's errors in `dmesg`",
        }
    }

    fn device_file_prefix(self) -> &'static str {
        match self {
            Self::Nvidia => "/dev/nvidia",
            Self::Amd => "/dev/dri/renderD",
        }
    }
}

/// A GPU's file under `/dev`, such as `/dev/nvidia0` or `/dev/dri/renderD128`. Its number can
/// change at boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceFile {
    pub vendor: Vendor,
    pub minor: Minor,
}

impl DeviceFile {
    /// Returns None for any other file, such as `/dev/nvidiactl` or `/dev/kfd`.
    pub fn parse(path: &str) -> Option<Self> {
        Vendor::ALL.iter().find_map(|&vendor| {
            let minor = path.strip_prefix(vendor.device_file_prefix())?.parse().ok()?;
            Some(Self { vendor, minor })
        })
    }

    /// Returns None unless both parts are known.
    pub fn of(vendor: Option<Vendor>, minor: Option<Minor>) -> Option<Self> {
        Some(Self { vendor: vendor?, minor: minor? })
    }
}

impl fmt::Display for DeviceFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.vendor.device_file_prefix(), self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gpus_own_file_is_a_device_file() {
        for path in ["/dev/nvidia0", "/dev/nvidia12", "/dev/dri/renderD136"] {
            assert_eq!(DeviceFile::parse(path).unwrap().to_string(), path);
        }
        for path in ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/kfd", "/dev/dri", "/dev/dri/card1"]
        {
            assert_eq!(DeviceFile::parse(path), None, "{path}");
        }
    }
}
