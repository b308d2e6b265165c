//! The settings of findings, reports, mail and the idle policy.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lettre::message::Mailbox;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use super::values::{CENTURY, one_or_list, seconds_between};
use crate::config::schedule::Schedule;
use crate::model::Millis;

/// A table whose keys can be set again under `partitions.NAME`.
#[derive(Clone, Debug, Default)]
pub struct ByPartition<T> {
    pub general: T,
    pub partitions: BTreeMap<String, T>,
}

impl<T> ByPartition<T> {
    /// Returns a partition's settings, or the general ones if it has none.
    pub fn of(&self, partition: Option<&str>) -> &T {
        partition.and_then(|name| self.partitions.get(name)).unwrap_or(&self.general)
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        [&self.general].into_iter().chain(self.partitions.values())
    }
}

/// Settings that are checked as a whole after each of their keys has been parsed.
pub trait Checked: DeserializeOwned {
    /// Returns what is wrong with the settings, and how to fix it.
    fn fault(&self) -> Option<String>;

    /// Completes a partition's table from the general one.
    fn inherit(general: &toml::Table, overrides: toml::Table) -> Result<toml::Table, &'static str> {
        Ok(general.clone().into_iter().chain(overrides).collect())
    }
}

impl<'de, T: Checked> Deserialize<'de> for ByPartition<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let read = |table: toml::Table| {
            let settings: T =
                table.try_into().map_err(|error| error.to_string().trim().replace('\n', " "))?;
            settings.fault().map_or(Ok(settings), Err)
        };
        let mut general_table = toml::Table::deserialize(input)?;
        let partition_tables: BTreeMap<String, toml::Table> =
            match general_table.remove("partitions") {
                Some(tables) => tables.try_into().map_err(D::Error::custom)?,
                None => BTreeMap::new(),
            };
        let general = read(general_table.clone()).map_err(D::Error::custom)?;
        let mut partitions = BTreeMap::new();
        for (name, table) in partition_tables {
            let settings = T::inherit(&general_table, table)
                .map_err(str::to_owned)
                .and_then(read)
                .map_err(|fault| D::Error::custom(format!("in partition {name}: {fault}")))?;
            partitions.insert(name, settings);
        }
        Ok(Self { general, partitions })
    }
}

/// The thresholds of the findings. docs/findings.md gives the rule that uses each one.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Thresholds {
    #[serde(deserialize_with = "seconds_between::<_, 0, CENTURY>")]
    pub least_time: Millis,
    #[serde(deserialize_with = "seconds_between::<_, 1, CENTURY>")]
    pub went_idle: Millis,
    #[serde(deserialize_with = "seconds_between::<_, 1, 86_400>")]
    pub stalled: Millis,
    pub measured_percent: f64,
    pub low_utilization_percent: f64,
    pub lag_percent: f64,
    pub starved_cpu_percent: f64,
    pub starved_gpu_percent: f64,
    pub small_memory_mib: i64,
    pub small_utilization_percent: f64,
    pub full_memory_percent: f64,
    pub busy_percent: f64,
    pub idle_sm_percent: f64,
    pub throttled_percent: f64,
    pub time_limit_percent: f64,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            least_time: Millis::seconds(300),
            went_idle: Millis::seconds(1800),
            stalled: Millis::seconds(600),
            measured_percent: 95.0,
            low_utilization_percent: 25.0,
            lag_percent: 30.0,
            starved_cpu_percent: 90.0,
            starved_gpu_percent: 60.0,
            small_memory_mib: 10_240,
            small_utilization_percent: 20.0,
            full_memory_percent: 95.0,
            busy_percent: 80.0,
            idle_sm_percent: 10.0,
            throttled_percent: 10.0,
            time_limit_percent: 10.0,
        }
    }
}

impl Checked for Thresholds {
    fn fault(&self) -> Option<String> {
        let percents = [
            ("measured_percent", self.measured_percent),
            ("low_utilization_percent", self.low_utilization_percent),
            ("lag_percent", self.lag_percent),
            ("starved_cpu_percent", self.starved_cpu_percent),
            ("starved_gpu_percent", self.starved_gpu_percent),
            ("small_utilization_percent", self.small_utilization_percent),
            ("full_memory_percent", self.full_memory_percent),
            ("busy_percent", self.busy_percent),
            ("idle_sm_percent", self.idle_sm_percent),
            ("throttled_percent", self.throttled_percent),
            ("time_limit_percent", self.time_limit_percent),
        ];
        percents.into_iter().find_map(|(key, percent)| percent_fault(key, percent))
    }
}

fn percent_fault(key: &str, percent: f64) -> Option<String> {
    if (0.0..=100.0).contains(&percent) {
        return None;
    }
    Some(format!("`{key} = {percent}` is not a percentage: give a number from 0 to 100"))
}

/// The settings of the idle policy.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Idle {
    #[serde(deserialize_with = "time_or_never")]
    pub warn_after: Option<Millis>,
    #[serde(deserialize_with = "time_or_never")]
    pub cancel_after: Option<Millis>,
    #[serde(deserialize_with = "seconds_between::<_, 1, 3600>")]
    pub interval: Millis,
    pub most_cancellations: u32,
    /// A GPU that draws more than this percentage of its power limit is not idle.
    pub max_idle_power_percent: f64,
    pub exempt_users: Vec<String>,
    pub exempt_accounts: Vec<String>,
    pub exempt_qos: Vec<String>,
    pub exempt_partitions: Vec<String>,
    /// Each entry is a hostlist.
    pub exempt_nodes: Vec<String>,
    /// If true, actions are recorded, but no owner is emailed and no job is cancelled.
    pub dry_run: bool,
    /// The site's own paragraph in the warning about idle GPUs.
    pub warning_text: Option<String>,
    /// If true, the owner of a stalled job is emailed. This does not need `warn_after`.
    pub warn_stalled: bool,
}

impl Default for Idle {
    fn default() -> Self {
        Self {
            warn_after: None,
            cancel_after: None,
            interval: Millis::seconds(60),
            most_cancellations: 5,
            max_idle_power_percent: 40.0,
            exempt_users: Vec::new(),
            exempt_accounts: Vec::new(),
            exempt_qos: Vec::new(),
            exempt_partitions: Vec::new(),
            exempt_nodes: Vec::new(),
            dry_run: false,
            warning_text: None,
            warn_stalled: false,
        }
    }
}

impl Idle {
    /// Returns the time between a warning and the cancellation.
    pub fn grace(&self) -> Option<Millis> {
        Some(self.cancel_after? - self.warn_after?)
    }
}

impl Checked for Idle {
    /// A partition's lists are added to the general ones, so that a general exemption holds in
    /// every partition.
    fn inherit(general: &toml::Table, overrides: toml::Table) -> Result<toml::Table, &'static str> {
        let mut merged = general.clone();
        for (key, mut value) in overrides {
            match (key.as_str(), &mut value) {
                ("interval" | "most_cancellations", _) => {
                    return Err("set `interval` and `most_cancellations` under [idle] only, \
                        since they apply to all partitions");
                }
                ("warn_after", toml::Value::String(time)) if time == "never" => {
                    // A partition that is never warned is never cancelled either.
                    merged.remove("cancel_after");
                }
                (_, toml::Value::Array(list)) => {
                    if let Some(toml::Value::Array(inherited)) = general.get(&key) {
                        list.extend(inherited.iter().cloned());
                    }
                }
                _ => {}
            }
            merged.insert(key, value);
        }
        Ok(merged)
    }

    fn fault(&self) -> Option<String> {
        if let Some(fault) = percent_fault("max_idle_power_percent", self.max_idle_power_percent) {
            return Some(fault);
        }
        let cancel_after = self.cancel_after?;
        if self.warn_after.is_some_and(|warn_after| warn_after < cancel_after) {
            return None;
        }
        let fault = "sgpu never cancels a job without a warning: set a `warn_after` that is shorter \
                     than `cancel_after`";
        Some(fault.to_owned())
    }
}

fn time_or_never<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Millis>, D::Error> {
    let given = toml::Value::deserialize(input)?;
    if given.as_str() == Some("never") {
        return Ok(None);
    }
    seconds_between::<_, 1, CENTURY>(given).map(Some).map_err(|_| {
        D::Error::custom("cannot use this as a time: give a time such as \"2h\", or \"never\"")
    })
}

/// The settings under `[report]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReportSettings {
    pub schedule: Schedule,
    pub folder: Option<PathBuf>,
    #[serde(deserialize_with = "addresses")]
    pub mail_to: Vec<Mailbox>,
    /// The recipients of each account's own report.
    pub accounts: BTreeMap<String, Recipients>,
    /// If true, a user who has something to act on is sent a report on their own jobs.
    pub mail_users: bool,
    /// The wasted GPU-hours from which they are sent one.
    pub mail_users_min_gpu_hours: Option<u32>,
    #[serde(deserialize_with = "rate")]
    pub cost_per_gpu_hour: Option<f64>,
    #[serde(deserialize_with = "rate")]
    pub cost_per_kwh: Option<f64>,
    pub currency: Option<String>,
    #[serde(deserialize_with = "rate")]
    pub co2_kg_per_kwh: Option<f64>,
}

impl ReportSettings {
    /// The wasted GPU time from which a user is sent their own report. It is None if no user is.
    pub fn min_waste_to_mail_user(&self) -> Option<Millis> {
        let hours = self.mail_users_min_gpu_hours.unwrap_or(24);
        self.mail_users.then(|| Millis(i64::from(hours) * Millis::HOUR.0))
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Recipients(#[serde(deserialize_with = "addresses")] pub Vec<Mailbox>);

fn rate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let rate = Some(f64::deserialize(input)?).filter(|rate| (0.0..f64::INFINITY).contains(rate));
    rate.map(Some).ok_or_else(|| {
        D::Error::custom("this rate is negative or not finite: give a rate of 0 or more")
    })
}

pub(super) fn addresses<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Mailbox>, D::Error> {
    let read = |value: &toml::Value| value.as_str()?.parse().ok();
    one_or_list(&toml::Value::deserialize(input)?, read).ok_or_else(|| {
        D::Error::custom(
            "this is not an email address: give an address such as \"carol@example.org\", \
             or a list of them",
        )
    })
}

/// The settings under `[mail]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mail {
    /// The URL of the SMTP server. If it is not set, mail is given to `sendmail`.
    pub smtp: Option<String>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
    pub sendmail: Option<PathBuf>,
    pub from: Option<String>,
    /// The domain of the users' email addresses.
    pub domain: Option<String>,
}
