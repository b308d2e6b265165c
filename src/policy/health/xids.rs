//! What each XID means, after NVIDIA's catalogue.

use crate::config::HealthSettings;
use crate::model::health::XidClass;

const LAST_IN_CATALOGUE: i64 = 154;

fn catalogue(code: i64) -> Option<(XidClass, &'static str)> {
    use XidClass::{Contained, Harmless, Link, Program, Reboot, Reset, Warning};

    Some(match code {
        13 => (Program, "graphics engine exception"),
        31 => (Program, "memory page fault"),
        32 => (Program, "bad command stream"),
        68 => (Program, "video decoder exception"),
        43 => (Harmless, "a program was stopped"),
        45 => (Harmless, "clean-up after an earlier error"),
        63 => (Harmless, "memory row remapped"),
        92 => (Harmless, "many corrected ECC errors"),
        121 => (Harmless, "corrected C2C error"),
        137 => (Harmless, "NVLink privilege error"),
        // The recovery action that this announces is read from the driver itself.
        154 => (Harmless, "the recovery action has changed"),
        94 => (Contained, "contained memory error"),
        74 | 144..=150 => (Link, "NVLink error"),
        // Sources differ on this one, and it may follow a program's hang. If the card does need a
        // reset, the driver's recovery action says so.
        109 => (Warning, "context switch timeout"),
        48 => (Reset, "double-bit ECC error"),
        62 => (Reset, "internal controller halted"),
        64 => (Reset, "memory row remap failed"),
        95 => (Reset, "uncontained memory error"),
        119 => (Reset, "GSP timeout"),
        120 => (Reset, "GSP error"),
        140 => (Reset, "unrecovered ECC error"),
        143 => (Reset, "initialization error"),
        79 => (Reboot, "fallen off the bus"),
        _ => return None,
    })
}

/// Returns None for an XID that neither the settings nor the catalogue know.
pub fn class(code: i64, settings: &HealthSettings) -> Option<XidClass> {
    settings.xids.get(&code).copied().or(catalogue(code).map(|(class, _)| class))
}

/// Returns false for an XID that says nothing against the hardware. An unknown one may.
pub fn may_be_hardware(code: i64, settings: &HealthSettings) -> bool {
    !matches!(class(code, settings), Some(XidClass::Program | XidClass::Harmless))
}

/// Returns true for an XID after which the card needs a reset or the node a reboot.
pub fn is_critical(code: i64, settings: &HealthSettings) -> bool {
    matches!(class(code, settings), Some(XidClass::Reset | XidClass::Reboot))
}

/// Returns a text such as `XID 79 (fallen off the bus)`.
pub fn in_words(code: i64) -> String {
    format!("XID {code} ({})", catalogue(code).map_or("unknown", |(_, meaning)| meaning))
}

/// Returns the XIDs that are never a problem, so that a query need not read them.
pub fn not_of_hardware(settings: &HealthSettings) -> Vec<i64> {
    let known = (0..=LAST_IN_CATALOGUE).chain(settings.xids.keys().copied());
    known.filter(|code| !may_be_hardware(*code, settings)).collect()
}
