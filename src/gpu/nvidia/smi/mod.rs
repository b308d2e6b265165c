//! Reads saved output of nvidia-smi: its table, of any generation, or its `-q -x` XML. A cell that
//! holds no number is unknown, and the other cells are still read.

#[cfg(test)]
mod fuzz_tests;
mod table;
mod xml;

use anyhow::{Result, bail};

use crate::gpu::GpuListing;
use crate::model::{Celsius, Mib};

/// Gives the GPUs, and what nvidia-smi said of those that it could not read.
pub fn read(text: &str) -> Result<GpuListing> {
    let lines = || text.lines().map(str::trim);
    let GpuListing { gpus, mut warnings } = match text.find("<nvidia_smi_log") {
        Some(start) => GpuListing { gpus: xml::read(&text[start..])?, warnings: Vec::new() },
        None => table::read(text),
    };
    if gpus.is_empty() {
        let failures = [
            "Failed to initialize",
            "NVIDIA-SMI has failed",
            "No devices were found",
            "Unable to determine",
        ];
        match lines().find(|line| failures.iter().any(|failure| line.contains(failure))) {
            Some(line) => bail!("nvidia-smi itself failed: {line}"),
            None => bail!(
                "it holds no table of GPUs: save the output of `nvidia-smi` or `nvidia-smi -q -x`"
            ),
        }
    }
    warnings.extend(
        lines()
            .filter(|line| line.starts_with("Unable to determine the device handle"))
            .map(str::to_owned),
    );
    Ok(GpuListing { gpus, warnings })
}

/// The number in `73%` or `241.37 W`.
fn amount(text: &str, unit: &str) -> Option<f64> {
    text.trim().strip_suffix(unit)?.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

fn mib(text: &str) -> Option<Mib> {
    amount(text, "MiB").or_else(|| amount(text, "MB")).map(|mib| Mib(mib as i64))
}

fn celsius(text: &str) -> Option<Celsius> {
    amount(text, "C").map(|degrees| Celsius(degrees as i64))
}

/// None for the words that nvidia-smi prints in place of a value.
fn name(text: &str) -> Option<String> {
    let text = text.trim();
    (!matches!(text, "" | "N/A" | "ERR!" | "Unknown Error" | "[Unknown Error]"))
        .then(|| text.to_owned())
}
