//! Where an AMD card's power and energy are read.

use super::sysfs::CardFolder;
use super::table;
use super::topology::{CardLayout, Family};
use crate::gpu::energy::Sensors;
use crate::gpu::pci::PciAddress;
use crate::model::{BootMs, Millis};
use crate::sys::clock;

const COUNTS_PER_JOULE: u128 = 65_536;
/// Table 1.3 is also that of MI100 and of Radeons, whose energy counters stick or stay at 0.
const FIRST_REVISION_WITH_ENERGY: u8 = 4;

pub struct PowerSensors {
    folder: CardFolder,
    /// The number of GPUs that the sensors cover. Each is given an equal part.
    gpus: u32,
    is_mi200: bool,
}

impl PowerSensors {
    /// Returns None for an MI250 die whose other half cannot be found.
    pub fn of(layout: &CardLayout) -> Option<Self> {
        let is_mi200 = matches!(layout.family, Family::Mi210 | Family::Mi250);
        if layout.family != Family::Mi250 {
            return Some(Self { folder: CardFolder::of(layout.address), gpus: 1, is_mi200 });
        }
        // The first die of a module reports the power of both. The second follows it on the bus,
        // and has a power limit of 0.
        let is_first_die = |address: PciAddress| {
            let folder = CardFolder::of(address);
            if folder.is_asleep() {
                return None;
            }
            Some(folder.power_limit_milliwatts()? > 0.0)
        };
        let (first, is_paired) = if is_first_die(layout.address)? {
            (layout.address, !is_first_die(layout.next_die?)?)
        } else {
            (layout.previous_die?, is_first_die(layout.previous_die?)?)
        };
        is_paired.then(|| Self { folder: CardFolder::of(first), gpus: 2, is_mi200 })
    }

    fn awake_folder(&self) -> Option<&CardFolder> {
        if self.folder.is_asleep() { None } else { Some(&self.folder) }
    }

    pub fn limit_milliwatts(&self) -> Option<f64> {
        let limit = self.awake_folder()?.power_limit_milliwatts().filter(|limit| *limit > 0.0)?;
        Some(limit / f64::from(self.gpus))
    }
}

impl Sensors for PowerSensors {
    fn millijoules(&self) -> Option<u64> {
        let table = table::decode(&self.awake_folder()?.metrics_table().ok()?).ok()?;
        let counts = table.energy?.value;
        if counts == 0 || (table.revision < FIRST_REVISION_WITH_ENERGY && !self.is_mi200) {
            return None;
        }
        (1000 * u128::from(counts) / COUNTS_PER_JOULE / u128::from(self.gpus)).try_into().ok()
    }

    fn milliwatts(&self) -> Option<f64> {
        Some(self.awake_folder()?.milliwatts()? / f64::from(self.gpus))
    }

    fn now(&self) -> BootMs {
        clock::boot()
    }

    fn sleep(&self, time: Millis) {
        std::thread::sleep(time.to_duration());
    }
}
