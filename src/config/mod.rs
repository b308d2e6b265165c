//! The settings file. Everyone can read it, so it holds no secret.

mod bad_argument;
mod billing;
mod budget;
mod files;
#[cfg(test)]
mod fuzz_tests;
mod health;
mod notify;
mod policy;
pub mod schedule;
pub mod time_parse;
mod values;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;

pub use bad_argument::BadArgument;
pub use billing::{Billing, RateRule};
pub use files::{read_input, read_secret, read_text};
pub use health::HealthSettings;
pub use notify::{Notify, NotifyCommand};
pub use policy::{ByPartition, Idle, Mail, ReportSettings, Thresholds};
use values::{CENTURY, absolute, gpu_map, postgres_url, seconds_between, urls, workspaces, zone};

use crate::model::{Millis, Zone};

pub const PATH_VARIABLE: &str = "SGPU_CONFIG";
const DEFAULT_PATH: &str = "/etc/sgpu/sgpu.toml";
/// The tables of the settings file. They are searched for a key that is under the wrong table.
const TABLES: [&str; 16] = [
    "sampling",
    "gpu",
    "slurm",
    "retention",
    "collector",
    "access",
    "containers",
    "metrics",
    "dcgm",
    "findings",
    "health",
    "idle",
    "report",
    "billing",
    "mail",
    "notify",
];
const MAX_BYTES: u64 = 1 << 20;

/// All the settings. docs/configuration.md describes each key.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "absolute")]
    pub state_dir: PathBuf,
    #[serde(deserialize_with = "absolute")]
    pub socket: PathBuf,
    #[serde(deserialize_with = "zone")]
    pub timezone: Zone,
    pub cluster: Option<String>,
    pub node: Option<String>,
    /// If set, this overrides Slurm's `PrivateData`.
    pub private_data: Option<bool>,
    pub sampling: Sampling,
    pub gpu: Gpu,
    pub slurm: Slurm,
    pub retention: Retention,
    pub collector: Collector,
    pub access: Access,
    pub containers: Containers,
    pub metrics: Metrics,
    pub dcgm: Dcgm,
    pub clusters: Vec<Cluster>,
    pub findings: ByPartition<Thresholds>,
    pub health: HealthSettings,
    pub idle: ByPartition<Idle>,
    pub report: ReportSettings,
    pub billing: Billing,
    pub mail: Mail,
    pub notify: Notify,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sampling {
    #[serde(deserialize_with = "seconds_between::<_, 1, 300>")]
    pub interval: Millis,
}

/// The settings under `[slurm]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    /// The folder with squeue and Slurm's other commands, if they are not on `PATH`.
    pub bin_dir: Option<PathBuf>,
    /// The path of slurm.conf, if it is not where Slurm would look.
    pub conf: Option<PathBuf>,
    /// How often to ask the controller when no hook gives a reason to.
    #[serde(deserialize_with = "seconds_between::<_, 1, 3600>")]
    pub interval: Millis,
    /// How often to read the accounts and their coordinators from slurmdbd.
    #[serde(deserialize_with = "seconds_between::<_, 1, 1200>")]
    pub accounts_interval: Millis,
    /// The device of each Slurm index, as a UUID or a device file.
    #[serde(deserialize_with = "gpu_map")]
    pub gpu_map: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    #[serde(deserialize_with = "seconds_between::<_, 86_400, CENTURY>")]
    pub samples: Millis,
    #[serde(deserialize_with = "seconds_between::<_, 86_400, CENTURY>")]
    pub quarter_hours: Millis,
}

/// The settings under `[collector]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Collector {
    #[serde(deserialize_with = "urls")]
    url: Vec<String>,
    pub listen: Option<String>,
    /// The longest time that a node waits between batches.
    #[serde(deserialize_with = "seconds_between::<_, 1, 30>")]
    pub interval: Millis,
    /// The limit on the samples that a node keeps past their retention because they are not sent
    /// yet.
    pub backlog_mib: u32,
    #[serde(deserialize_with = "postgres_url")]
    pub database: Option<String>,
    pub password_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub munge_socket: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub cert_key_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
}

impl Default for Collector {
    fn default() -> Self {
        Self {
            url: Vec::new(),
            listen: None,
            interval: Millis::seconds(30),
            backlog_mib: 1024,
            database: None,
            password_file: None,
            key_file: None,
            munge_socket: None,
            cert_file: None,
            cert_key_file: None,
            ca_file: None,
        }
    }
}

impl Collector {
    /// Returns the collector's URLs. If `url` is not set, the address in `listen` is used.
    pub fn urls(&self) -> Vec<String> {
        match &self.listen {
            Some(listen) if self.url.is_empty() => {
                let scheme = if self.cert_file.is_some() { "https" } else { "http" };
                vec![format!("{scheme}://{listen}")]
            }
            _ => self.url.clone(),
        }
    }
}

/// The settings under `[containers]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Containers {
    /// If set, these sockets are used instead of the usual ones of Docker and Podman.
    pub sockets: Option<Vec<PathBuf>>,
    pub rootless: bool,
    #[serde(deserialize_with = "workspaces")]
    pub workspaces: Vec<String>,
}

impl Default for Containers {
    fn default() -> Self {
        let workspaces = ["/home/NAME", "/cluster/home/NAME", "/cluster/data/NAME"];
        Self { sockets: None, rootless: true, workspaces: workspaces.map(str::to_owned).into() }
    }
}

/// The settings under `[metrics]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    pub listen: Option<String>,
    /// If true, labels name jobs and accounts even if those are private.
    pub name_private_jobs: bool,
    pub job_map_dir: Option<PathBuf>,
}

/// The settings under `[gpu]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpu {
    /// Set this to false for a driver that becomes unstable when GPM is called.
    pub gpm: bool,
    /// The top clock of the tensor cores, by the model's name. FLOP utilization needs it.
    #[serde(deserialize_with = "values::tensor_clocks")]
    pub tensor_clock_mhz: BTreeMap<String, u32>,
}

impl Default for Gpu {
    fn default() -> Self {
        Self { gpm: true, tensor_clock_mhz: BTreeMap::new() }
    }
}

/// The settings under `[dcgm]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Dcgm {
    /// The address of DCGM's host engine. If it is not set, DCGM is not used.
    pub host: Option<String>,
    pub program: PathBuf,
}

impl Default for Dcgm {
    fn default() -> Self {
        Self { host: None, program: "dcgmi".into() }
    }
}

/// Another cluster, which `-a` includes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    pub name: String,
    /// A destination for ssh. If it is not set, Slurm's `-M` flag is used.
    pub ssh: Option<String>,
    /// The folder with that cluster's squeue, if it is not on the `PATH` of an ssh session.
    pub bin_dir: Option<String>,
}

/// The users who may see more than their own jobs when jobs are private, by name or by uid.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    pub admins: Vec<String>,
    /// The coordinators of each account.
    pub coordinators: BTreeMap<String, Vec<String>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/sgpu".into(),
            socket: "/run/sgpu/sgpu.sock".into(),
            timezone: Zone::Local,
            cluster: None,
            node: None,
            private_data: None,
            sampling: Sampling::default(),
            gpu: Gpu::default(),
            slurm: Slurm::default(),
            retention: Retention::default(),
            collector: Collector::default(),
            access: Access::default(),
            containers: Containers::default(),
            metrics: Metrics::default(),
            dcgm: Dcgm::default(),
            clusters: Vec::new(),
            findings: ByPartition::default(),
            health: HealthSettings::default(),
            idle: ByPartition::default(),
            report: ReportSettings::default(),
            billing: Billing::default(),
            mail: Mail::default(),
            notify: Notify::default(),
        }
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self { interval: Millis::seconds(10) }
    }
}

impl Default for Slurm {
    fn default() -> Self {
        Self {
            bin_dir: None,
            conf: None,
            interval: Millis::seconds(10),
            accounts_interval: Millis::seconds(300),
            gpu_map: Vec::new(),
        }
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self { samples: Millis(90 * Millis::DAY.0), quarter_hours: Millis(730 * Millis::DAY.0) }
    }
}

impl Config {
    /// Reads the named file. With no name it reads the default file, which may be absent.
    pub fn load(named: Option<&Path>) -> Result<Self> {
        let path = named.unwrap_or(Path::new(DEFAULT_PATH));
        match read_text(path, MAX_BYTES) {
            Err(error) if named.is_none() && error.kind() == io::ErrorKind::NotFound => {
                Ok(Self::default())
            }
            text => {
                let text =
                    text.with_context(|| format!("cannot read the config {}", path.display()))?;
                Self::parse(&text).map_err(|error| anyhow!("{}, {error}", path.display()))
            }
        }
    }

    /// The currency of every rate.
    pub fn currency(&self) -> Option<&str> {
        self.billing.currency.as_deref().or(self.report.currency.as_deref())
    }

    fn parse(text: &str) -> Result<Self, String> {
        toml::from_str(text).map_err(|error| Self::explain_error(text, &error))
    }

    /// Describes a mistake in the settings, with the number and the text of its line.
    fn explain_error(text: &str, error: &toml::de::Error) -> String {
        let text_before = error.span().and_then(|span| text.get(..span.start));
        let line_index = text_before.unwrap_or_default().matches('\n').count();
        let line = text.lines().nth(line_index).unwrap_or_default().trim();
        let line: String = line.chars().take(120).collect();
        let mut cause = error.message().trim().replace("unknown field", "there is no setting");
        if cause.contains("no setting")
            && let Some((key, _)) = line.split_once('=')
        {
            let key = key.trim();
            let tables: Vec<&str> =
                TABLES.into_iter().filter(|table| Self::table_has_key(table, key)).collect();
            if !tables.is_empty() {
                cause = format!("`{key}` belongs under [{}]", tables.join("] or ["));
            }
        }
        format!("line {}: {cause}\n    {line}", line_index + 1)
    }

    /// Finds out by parsing a trial setting. Its value may be wrong, but its key must be known.
    fn table_has_key(table: &str, key: &str) -> bool {
        let error = toml::from_str::<Self>(&format!("[{table}]\n{key} = 0")).err();
        error.is_none_or(|error| !error.message().contains("unknown field"))
    }

    /// Reads only `state_dir`, and ignores every error in the file. A hook event must not be lost
    /// because of a mistake in another setting.
    pub fn state_dir_despite_errors(named: Option<&Path>) -> PathBuf {
        let text =
            read_text(named.unwrap_or(Path::new(DEFAULT_PATH)), MAX_BYTES).unwrap_or_default();
        let (table, _errors) = toml::de::DeTable::parse_recoverable(&text);
        let folder = table.get_ref().get("state_dir").and_then(|value| value.get_ref().as_str());
        let folder = folder.map(PathBuf::from).filter(|folder| folder.is_absolute());
        folder.unwrap_or_else(|| Self::default().state_dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_setting_names_its_line_and_the_fix() {
        for (text, line, fix) in [
            ("\nstate_dri = '/x'", 2, "`state_dir`"),
            ("[sampling]\n\nintervall = '5s'", 3, "`interval`"),
            ("[sampling]\ninterval = '0s'", 2, "from \"1s\" to \"5m\""),
            ("[sampling]\ninterval = 10", 2, "with its unit, in quotes"),
            ("timezone = 'Mars/Olympus'", 1, "Europe/Oslo"),
            ("state_dir = 'state'", 1, "full path"),
            ("cluster = dgx", 1, "quoted"),
            ("[idle.partitions.low]\nmost_cancellations = 0", 1, "partition low: set `interval`"),
            ("[report]\ncost_per_kwh = -1", 2, "0 or more"),
            ("[findings]\nlag_percent = 2500", 1, "0 to 100"),
            ("[gpu]\ntensor_clock_mhz = 1620", 2, "{ \"NVIDIA H100 PCIe\" = 1620 }"),
            ("[gpu]\ntensor_clock_mhz = { B200 = 2 }", 2, "from 100 to 10000"),
            ("[slurm]\ngpu_map = ['3']", 2, "/dev/nvidia0"),
        ] {
            let error = Config::parse(text).unwrap_err();
            assert!(error.starts_with(&format!("line {line}: ")), "{error}");
            assert!(error.contains(fix), "{error}");
        }
    }

    #[test]
    fn a_partition_adds_to_the_exemptions_and_can_opt_out() {
        let text = "[idle]\nwarn_after = '1h'\ncancel_after = '2h'\nexempt_users = ['bob']\n\
            partitions.low.exempt_users = ['carol']\npartitions.free.warn_after = 'never'";
        let rules = Config::parse(text).unwrap().idle;
        assert_eq!(rules.of(Some("low")).exempt_users, ["carol", "bob"]);
        assert_eq!(rules.of(Some("free")).cancel_after, None);
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let text = "state_dir = '/srv/sgpu'\r\n\r\n[sampling]\r\ninterval = '2S'\r\n";
        let utf16 = [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes);
        for bytes in [format!("\u{feff}{text}").into_bytes(), utf16.collect()] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            let config = Config::load(Some(file.path())).unwrap();
            assert_eq!(config.state_dir, Path::new("/srv/sgpu"));
            assert_eq!(config.sampling.interval, Millis(2000));
        }
    }

    #[test]
    fn the_hook_finds_the_state_folder_in_a_broken_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "state_dir = '/srv/sgpu'\ncluster = dgx\n[sampling\n").unwrap();
        assert_eq!(Config::state_dir_despite_errors(Some(file.path())), Path::new("/srv/sgpu"));
    }
}
