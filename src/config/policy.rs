//! The settings of findings, reports, mail and the idle policy.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lettre::message::Mailbox;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use super::{CENTURY, seconds_between};
use crate::config::schedule::Schedule;
use crate::model::Millis;

/// A table whose keys can be set again under `partitions.NAME`.
#[derive(Clone, Debug, Default)]
pub struct ByPartition<T> {
    pub general: T,
    pub partitions: BTreeMap<String, T>,
}

impl<T> ByPartition<T> {
    pub fn of(&self, partition: Option<&str>) -> &T {
        partition.and_then(|name| self.partitions.get(name)).unwrap_or(&self.general)
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        [&self.general].into_iter().chain(self.partitions.values())
    }
}

pub trait Checked: DeserializeOwned {
    /// What is wrong with settings that are each right alone.
    fn fault(&self) -> Option<&'static str>;

    /// Completes a partition's table from the general one.
    fn inherit(general: &toml::Table, own: toml::Table) -> Result<toml::Table, &'static str> {
        Ok(general.clone().into_iter().chain(own).collect())
    }
}

impl<'de, T: Checked> Deserialize<'de> for ByPartition<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let read = |table: toml::Table| {
            let settings: T =
                table.try_into().map_err(|error| error.to_string().trim().replace('\n', " "))?;
            settings.fault().map_or(Ok(settings), |fault| Err(fault.to_owned()))
        };
        let mut general = toml::Table::deserialize(input)?;
        let own: Option<BTreeMap<String, toml::Table>> = general
            .remove("partitions")
            .map(toml::Value::try_into)
            .transpose()
            .map_err(D::Error::custom)?;
        let merged = own.into_iter().flatten().map(|(name, table)| {
            let settings = T::inherit(&general, table).map_err(str::to_owned).and_then(read);
            settings
                .map(|settings| (name.clone(), settings))
                .map_err(|fault| format!("in partition {name}: {fault}"))
        });
        let both = || {
            Ok::<Self, String>(Self {
                general: read(general.clone())?,
                partitions: merged.collect::<Result<_, _>>()?,
            })
        };
        both().map_err(D::Error::custom)
    }
}

/// docs/findings.md gives the rule that uses each.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Thresholds {
    #[serde(deserialize_with = "seconds_between::<_, 0, CENTURY>")]
    pub least_time: Millis,
    #[serde(deserialize_with = "seconds_between::<_, 1, CENTURY>")]
    pub went_idle: Millis,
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
    fn fault(&self) -> Option<&'static str> {
        let percents = [
            self.measured_percent,
            self.low_utilization_percent,
            self.lag_percent,
            self.starved_cpu_percent,
            self.starved_gpu_percent,
            self.small_utilization_percent,
            self.full_memory_percent,
            self.busy_percent,
            self.idle_sm_percent,
            self.throttled_percent,
            self.time_limit_percent,
        ];
        percents
            .iter()
            .any(|percent| !(0.0..=100.0).contains(percent))
            .then_some("give each `_percent` from 0 to 100")
    }
}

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
    /// A GPU that draws more than this part of its power limit is not idle.
    pub max_idle_power_percent: f64,
    pub exempt_users: Vec<String>,
    pub exempt_accounts: Vec<String>,
    pub exempt_qos: Vec<String>,
    pub exempt_partitions: Vec<String>,
    /// Hostlists.
    pub exempt_nodes: Vec<String>,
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
        }
    }
}

impl Idle {
    pub fn grace(&self) -> Option<Millis> {
        Some(self.cancel_after? - self.warn_after?)
    }
}

impl Checked for Idle {
    /// Whoever is exempt everywhere stays so.
    fn inherit(general: &toml::Table, own: toml::Table) -> Result<toml::Table, &'static str> {
        let mut merged = general.clone();
        for (key, mut value) in own {
            match (key.as_str(), &mut value) {
                ("interval" | "most_cancellations", _) => {
                    return Err("set `interval` and `most_cancellations` under [idle] only");
                }
                ("warn_after", toml::Value::String(time)) if time == "never" => {
                    drop(merged.remove("cancel_after"))
                }
                (_, toml::Value::Array(list)) => list.extend(
                    general
                        .get(&key)
                        .and_then(toml::Value::as_array)
                        .into_iter()
                        .flatten()
                        .cloned(),
                ),
                _ => {}
            }
            merged.insert(key, value);
        }
        Ok(merged)
    }

    fn fault(&self) -> Option<&'static str> {
        if !(0.0..=100.0).contains(&self.max_idle_power_percent) {
            return Some("give `max_idle_power_percent` from 0 to 100");
        }
        let unwarned = self
            .cancel_after
            .is_some_and(|cancel| self.warn_after.is_none_or(|warn| warn >= cancel));
        unwarned.then_some(
            "no job is cancelled unwarned: set a `warn_after` that is shorter than `cancel_after`",
        )
    }
}

fn time_or_never<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Millis>, D::Error> {
    let given = toml::Value::deserialize(input)?;
    if given.as_str() == Some("never") {
        return Ok(None);
    }
    seconds_between::<_, 1, CENTURY>(given)
        .map(Some)
        .map_err(|_| D::Error::custom("give a time such as \"2h\", or \"never\""))
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Report {
    pub schedule: Schedule,
    pub folder: Option<PathBuf>,
    #[serde(deserialize_with = "addresses")]
    pub mail_to: Vec<Mailbox>,
    /// Who gets each account's own report.
    pub accounts: BTreeMap<String, Recipients>,
    #[serde(deserialize_with = "rate")]
    pub cost_per_gpu_hour: Option<f64>,
    #[serde(deserialize_with = "rate")]
    pub cost_per_kwh: Option<f64>,
    pub currency: Option<String>,
    #[serde(deserialize_with = "rate")]
    pub co2_kg_per_kwh: Option<f64>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Recipients(#[serde(deserialize_with = "addresses")] pub Vec<Mailbox>);

fn rate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let rate = Some(f64::deserialize(input)?).filter(|rate| (0.0..f64::INFINITY).contains(rate));
    rate.map(Some).ok_or_else(|| D::Error::custom("give a rate of 0 or more"))
}

fn addresses<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Mailbox>, D::Error> {
    let read = |value: &toml::Value| value.as_str()?.parse().ok();
    super::one_or_list(&toml::Value::deserialize(input)?, read).ok_or_else(|| {
        D::Error::custom("give an address such as \"carol@example.org\", or a list of them")
    })
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mail {
    /// With none, mail goes to `sendmail`.
    pub smtp: Option<String>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
    pub sendmail: Option<PathBuf>,
    pub from: Option<String>,
    /// Of users' addresses.
    pub domain: Option<String>,
}
