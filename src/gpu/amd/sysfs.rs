//! The files in one card's PCI folder.
//!
//! Most reads ask the card's firmware, so they can hang, and can wake a card that sleeps.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::str::FromStr;

use crate::gpu::pci::PciAddress;
use crate::gpu::sysfs::{entries, read_from_start, read_number, read_text, to_number, to_text};
use crate::model::{CardNumber, Celsius, Mib};

const MAX_MILLIDEGREES: u32 = 200_000;
const MAX_MICROWATTS: u64 = 5_000_000_000;
/// A fan's speed is given from 0 to this.
const MAX_PWM: u32 = 255;

#[derive(Debug)]
pub struct CardFolder {
    path: PathBuf,
    /// The folder of the card's sensors.
    hwmon: Option<PathBuf>,
    /// Opening a file costs more than reading it. An open file holds up nothing in the driver.
    open_files: RefCell<HashMap<PathBuf, File>>,
}

impl CardFolder {
    pub fn of(address: PciAddress) -> Self {
        let path = address.folder();
        let hwmon = entries(&path.join("hwmon")).map(|(_, folder)| folder).next();
        Self { path, hwmon, open_files: RefCell::default() }
    }

    /// Reads a file that is read often, and keeps it open.
    fn read(&self, path: PathBuf) -> io::Result<Vec<u8>> {
        let mut open_files = self.open_files.borrow_mut();
        // If that fails, the driver may have replaced the file.
        if let Some(Ok(bytes)) = open_files.get(&path).map(read_from_start) {
            return Ok(bytes);
        }
        let file = File::open(&path)?;
        let bytes = read_from_start(&file)?;
        open_files.insert(path, file);
        Ok(bytes)
    }

    fn number<T: FromStr>(&self, file: &str) -> io::Result<T> {
        to_number(&self.read(self.path.join(file))?)
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// This does not wake the card, and must be asked before any read that could.
    pub fn is_asleep(&self) -> bool {
        let status = self.read(self.path.join("power/runtime_status"));
        status.is_ok_and(|status| ["suspended", "suspending"].contains(&to_text(&status).as_str()))
    }

    pub fn card_number(&self) -> Option<CardNumber> {
        entries(&self.path.join("drm"))
            .find_map(|(name, _)| name.strip_prefix("card")?.parse().ok())
    }

    pub fn product_name(&self) -> Option<String> {
        read_text(&self.path.join("product_name")).ok().filter(|name| !name.is_empty())
    }

    /// Returns a mode such as `SPX` or `CPX`, or None if the card cannot be partitioned.
    pub fn partition_mode(&self) -> io::Result<Option<String>> {
        match read_text(&self.path.join("current_compute_partition")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            mode => mode.map(Some),
        }
    }

    /// Returns None if the card has no id.
    pub fn unique_id(&self) -> io::Result<Option<u64>> {
        match read_text(&self.path.join("unique_id")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => Ok(u64::from_str_radix(&text?, 16).ok().filter(|id| *id != 0)),
        }
    }

    pub fn metrics_table(&self) -> io::Result<Vec<u8>> {
        self.read(self.path.join("gpu_metrics"))
    }

    pub fn busy_percent(&self) -> io::Result<f64> {
        self.percent("gpu_busy_percent")
    }

    pub fn memory_busy_percent(&self) -> io::Result<f64> {
        self.percent("mem_busy_percent")
    }

    fn percent(&self, file: &str) -> io::Result<f64> {
        let percent: u32 = self.number(file)?;
        if percent > 100 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it is above 100%"));
        }
        Ok(percent.into())
    }

    pub fn memory_total(&self) -> io::Result<Mib> {
        read_number(&self.path.join("mem_info_vram_total")).map(Mib::from_bytes)
    }

    pub fn memory_used(&self) -> io::Result<Mib> {
        self.number("mem_info_vram_used").map(Mib::from_bytes)
    }

    fn sensor<T: FromStr>(&self, file: &str) -> Option<T> {
        to_number(&self.read(self.hwmon.as_ref()?.join(file)).ok()?).ok()
    }

    fn sensor_milliwatts(&self, file: &str) -> Option<f64> {
        let microwatts: u64 = self.sensor(file)?;
        (microwatts <= MAX_MICROWATTS).then_some(microwatts as f64 / 1000.0)
    }

    /// A card has one of these two files, or both.
    pub fn milliwatts(&self) -> Option<f64> {
        self.sensor_milliwatts("power1_input").or_else(|| self.sensor_milliwatts("power1_average"))
    }

    /// The second die of an MI250X gives 0.
    pub fn power_limit_milliwatts(&self) -> Option<f64> {
        self.sensor_milliwatts("power1_cap")
    }

    pub fn fan_percent(&self) -> Option<f64> {
        let pwm: u32 = self.sensor("pwm1")?;
        (pwm <= MAX_PWM).then(|| (100.0 * f64::from(pwm) / f64::from(MAX_PWM)).round())
    }

    /// Finds the file of the hottest point of the chip, or else of its edge.
    pub fn temperature_file(&self) -> Option<String> {
        let labels: Vec<(String, String)> = entries(self.hwmon.as_ref()?)
            .filter(|(name, _)| name.starts_with("temp"))
            .filter_map(|(name, path)| {
                let sensor = name.strip_suffix("_label")?;
                Some((read_text(&path).ok()?, format!("{sensor}_input")))
            })
            .collect();
        let labelled = |wanted: &str| labels.iter().find(|(label, _)| label == wanted);
        labelled("junction").or(labelled("edge")).map(|(_, file)| file.clone())
    }

    pub fn temperature(&self, file: &str) -> Option<Celsius> {
        let millidegrees: u32 = self.sensor(file)?;
        (millidegrees <= MAX_MILLIDEGREES).then(|| Celsius(((millidegrees + 500) / 1000).into()))
    }

    /// Adds up the corrected and the uncorrected errors of all the card's blocks. If one block
    /// cannot be read the sums are unknown, because its return would look like new errors.
    pub fn ecc_errors(&self) -> [Option<u64>; 2] {
        let blocks =
            entries(&self.path.join("ras")).filter(|(name, _)| name.ends_with("_err_count"));
        let texts: Option<Vec<String>> = blocks.map(|(_, path)| read_text(&path).ok()).collect();
        let Some(texts) = texts.filter(|texts| !texts.is_empty()) else { return [None, None] };
        ["ce:", "ue:"].map(|label| {
            texts.iter().try_fold(0_u64, |sum, text| {
                let count = text.lines().find_map(|line| line.strip_prefix(label))?;
                sum.checked_add(count.trim().parse().ok()?)
            })
        })
    }
}
