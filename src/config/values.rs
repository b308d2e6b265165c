//! Parses and checks the values of single settings. Each error says what to write instead.
//! `Config::parse` adds the line of the file, which shows the wrong value.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::model::DeviceFile;
use crate::model::{Millis, Zone};

/// The upper limit, in seconds, of a time that needs no real limit.
pub const CENTURY: u64 = 3_155_760_000;

/// Reads a setting that is one value or a list. Returns None if `read` refuses any value.
pub fn one_or_list<T>(
    given: &toml::Value,
    read: impl Fn(&toml::Value) -> Option<T>,
) -> Option<Vec<T>> {
    given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice).iter().map(read).collect()
}

pub fn urls<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let given = toml::Value::deserialize(input)?;
    let read = |value: &toml::Value| {
        let url = reqwest::Url::parse(value.as_str()?)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))?;
        Some(url.as_str().trim_end_matches('/').to_owned())
    };
    one_or_list(&given, read).ok_or_else(|| {
        D::Error::custom(
            "this is not an http or https URL: give an address such as \"http://head:9410\", \
             or a list of them",
        )
    })
}

pub fn workspaces<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let read = |value: &toml::Value| {
        Some(value.as_str()?.to_owned())
            .filter(|path| path.starts_with('/') && path.matches("NAME").count() == 1)
    };
    one_or_list(&toml::Value::deserialize(input)?, read).ok_or_else(|| {
        D::Error::custom(
            "each workspace must be a full path with NAME in it once, for the user's name: write \
             one such as \"/cluster/home/NAME\"",
        )
    })
}

pub fn tensor_clocks<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<BTreeMap<String, u32>, D::Error> {
    let clocks: Option<BTreeMap<String, u32>> = toml::Value::deserialize(input)?.try_into().ok();
    clocks.filter(|clocks| clocks.values().all(|mhz| (100..=10_000).contains(mhz))).ok_or_else(|| {
        D::Error::custom(
            "give each model's name, as `sgpu gpus --json` shows it, and its clock in MHz, from \
             100 to 10000: write a table such as { \"NVIDIA H100 PCIe\" = 1620 }",
        )
    })
}

pub fn postgres_url<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let url = String::deserialize(input)?;
    if url.starts_with("postgres://") || url.starts_with("postgresql://") {
        return Ok(Some(url));
    }
    Err(D::Error::custom(
        "this is not a PostgreSQL URL: give \"postgres://USER@HOST/NAME\", or leave it out \
         to use SQLite in `state_dir`",
    ))
}

pub fn absolute<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    let path = PathBuf::deserialize(input)?;
    if path.is_absolute() {
        return Ok(path);
    }
    Err(D::Error::custom(
        "a relative path cannot be used, because hooks run in another folder: give a full path, \
         beginning with /",
    ))
}

pub fn zone<'de, D: Deserializer<'de>>(input: D) -> Result<Zone, D::Error> {
    let name = String::deserialize(input)?;
    Zone::named(&name).ok_or_else(|| {
        D::Error::custom(format!(
            "there is no time zone {name:?} in /usr/share/zoneinfo: give a name such as \
             \"Europe/Oslo\""
        ))
    })
}

/// Parses a time with a unit, such as `"10s"`, which must be from `MIN` to `MAX` seconds.
pub fn seconds_between<'de, D: Deserializer<'de>, const MIN: u64, const MAX: u64>(
    input: D,
) -> Result<Millis, D::Error> {
    let allowed = Duration::from_secs(MIN)..=Duration::from_secs(MAX);
    let given = toml::Value::deserialize(input)?;
    // `10S` and `90D` are accepted. `M` stays in upper case, because humantime reads it as months.
    let text =
        given.as_str().map(|text| text.replace('S', "s").replace('H', "h").replace('D', "d"));
    let problem = match text.and_then(|text| humantime::parse_duration(&text).ok()) {
        Some(duration) if allowed.contains(&duration) => return Ok(Millis::from(duration)),
        Some(_) => "this time is out of range",
        None => "cannot read this as a time",
    };
    let min = humantime::format_duration(*allowed.start());
    let max = humantime::format_duration(*allowed.end());
    Err(D::Error::custom(format!(
        "{problem}: give a time with its unit, in quotes, from \"{min}\" to \"{max}\""
    )))
}

pub fn gpu_map<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(input)?;
    let is_device = |name: &str| {
        DeviceFile::parse(name).is_some() || name.starts_with("GPU-") || name.starts_with("MIG-")
    };
    for (position, name) in names.iter().enumerate() {
        if !is_device(name) {
            let fix = "give a UUID from `sgpu gpus --json`, or a file such as \"/dev/nvidia0\" or \
                \"/dev/dri/renderD128\"";
            return Err(D::Error::custom(format!("cannot read {name:?} as a GPU: {fix}")));
        }
        if names[..position].contains(name) {
            return Err(D::Error::custom(format!("{name:?} is listed twice: give each GPU once")));
        }
    }
    Ok(names)
}
