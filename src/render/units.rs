//! Writes amounts for people, each with its unit.

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use crate::model::{Mib, Millis};

#[derive(Clone, Copy)]
pub(super) struct Unit {
    /// How many of the base unit (seconds, MiB or joules) make one of this.
    size: f64,
    suffix: &'static str,
    /// The decimals of a value under 10. Larger values get fewer.
    decimals: usize,
}

impl Unit {
    /// Tables always give GPU time in this unit, so that any two values can be compared.
    pub const GPU_HOURS: Self = Self { size: 3600.0, suffix: "h", decimals: 2 };

    pub fn for_time(time: Millis) -> Self {
        if time >= Millis::HOUR {
            Self { size: 3600.0, suffix: "h", decimals: 1 }
        } else if time >= Millis::seconds(60) {
            Self { size: 60.0, suffix: "min", decimals: 1 }
        } else {
            Self { size: 1.0, suffix: "s", decimals: usize::from(time < Millis(9950)) }
        }
    }

    pub const MINUTES: Self = Self { size: 60.0, suffix: "m", decimals: 0 };

    pub fn for_memory(memory: Mib) -> Self {
        if memory.0 >= 1024 {
            Self { size: 1024.0, suffix: "G", decimals: 1 }
        } else {
            Self { size: 1.0, suffix: "M", decimals: 0 }
        }
    }

    pub fn for_energy(joules: f64) -> Self {
        if joules >= 3.6e6 {
            Self { size: 3.6e6, suffix: "kWh", decimals: 1 }
        } else {
            Self { size: 3600.0, suffix: "Wh", decimals: 1 }
        }
    }

    /// Takes an amount in the base unit. An amount above zero is never written as 0.
    pub fn format(self, amount: f64) -> String {
        let Self { size, suffix, decimals } = self;
        let value = amount / size;
        let smallest = 1.0 / 10_f64.powi(decimals as i32);
        if value == 0.0 {
            format!("0{suffix}")
        } else if 0.0 < value && value < smallest {
            format!("<{smallest:.decimals$}{suffix}")
        } else if value < 9.995 {
            format!("{value:.decimals$}{suffix}")
        } else if value < 99.95 {
            format!("{value:.*}{suffix}", decimals.min(1))
        } else {
            format!("{}{suffix}", with_commas(value.round() as u64))
        }
    }
}

fn with_commas(number: u64) -> String {
    if number < 1000 {
        return number.to_string();
    }
    format!("{},{:03}", with_commas(number / 1000), number % 1000)
}

/// Writes a number such as `1,234.50`, with all of its decimals.
pub(super) fn decimal_with_commas(number: Decimal) -> String {
    let text = number.to_string();
    let Some(whole) = number.abs().trunc().to_u64().filter(|whole| *whole >= 1000) else {
        return text;
    };
    text.replacen(&whole.to_string(), &with_commas(whole), 1)
}

/// Writes a duration as Slurm does: `HH:MM:SS`, or `D-HH:MM:SS`.
pub(super) fn slurm_duration(time: Millis) -> String {
    let seconds = (time.0 + 500) / 1000;
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    if seconds < 86_400 { clock } else { format!("{}-{clock}", seconds / 86_400) }
}

/// Writes "1 job" or "2 jobs".
pub fn counted(count: u32, noun: &str) -> String {
    if count == 1 { format!("1 {noun}") } else { format!("{count} {noun}s") }
}
