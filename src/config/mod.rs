//! The settings file. Everyone can read it, so it holds no secret.

mod bad_argument;
#[cfg(test)]
mod fuzz_tests;
mod policy;
pub mod schedule;
pub mod time_parse;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

pub use bad_argument::BadArgument;
pub use policy::{ByPartition, Idle, Mail, Report, Thresholds};

use crate::model::{Millis, Zone};

pub const PATH_VARIABLE: &str = "SGPU_CONFIG";
const DEFAULT_PATH: &str = "/etc/sgpu/sgpu.toml";
const TABLES: [&str; 13] = [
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
    "idle",
    "report",
    "mail",
];
const MAX_BYTES: u64 = 1 << 20;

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
    /// Overrides Slurm's `PrivateData`.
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
    pub idle: ByPartition<Idle>,
    pub report: Report,
    pub mail: Mail,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sampling {
    #[serde(deserialize_with = "seconds_between::<_, 1, 300>")]
    pub interval: Millis,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    /// Where squeue and its siblings are, if not on `PATH`.
    pub bin_dir: Option<PathBuf>,
    /// slurm.conf, if not where Slurm would look.
    pub conf: Option<PathBuf>,
    /// How often to ask the controller when no hook gives a reason to.
    #[serde(deserialize_with = "seconds_between::<_, 1, 3600>")]
    pub interval: Millis,
    /// The device behind each Slurm index.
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

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Collector {
    #[serde(deserialize_with = "urls")]
    url: Vec<String>,
    pub listen: Option<String>,
    /// The longest that a node waits between batches.
    #[serde(deserialize_with = "seconds_between::<_, 1, 30>")]
    pub interval: Millis,
    /// The most that a node keeps of samples that are past their retention and not yet sent.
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
    /// With no `url`, the address at which it listens.
    pub fn urls(&self) -> Vec<String> {
        let scheme = if self.cert_file.is_some() { "https" } else { "http" };
        let own = self
            .listen
            .iter()
            .filter(|_| self.url.is_empty())
            .map(|listen| format!("{scheme}://{listen}"));
        self.url.iter().cloned().chain(own).collect()
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Containers {
    /// In place of Docker's and Podman's usual ones.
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

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    pub listen: Option<String>,
    /// Labels name jobs and accounts even where those are private.
    pub name_private_jobs: bool,
    pub job_map_dir: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpu {
    /// False for a driver that GPM's calls make unstable.
    pub gpm: bool,
}

impl Default for Gpu {
    fn default() -> Self {
        Self { gpm: true }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Dcgm {
    /// The host engine's address. With none, DCGM is not used.
    pub host: Option<String>,
    pub program: PathBuf,
}

impl Default for Dcgm {
    fn default() -> Self {
        Self { host: None, program: "dcgmi".into() }
    }
}

/// Another cluster for `-a`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    pub name: String,
    /// A destination as ssh takes it. With none, Slurm's `-M` is used.
    pub ssh: Option<String>,
    /// Where its squeue is, if ssh's `PATH` lacks it.
    pub bin_dir: Option<String>,
}

/// Who sees more than their own jobs, where those are private. Users are names or uids.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    pub admins: Vec<String>,
    /// By account.
    pub coordinators: BTreeMap<String, Vec<String>>,
}

const CENTURY: u64 = 3_155_760_000;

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
            idle: ByPartition::default(),
            report: Report::default(),
            mail: Mail::default(),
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
        Self { bin_dir: None, conf: None, interval: Millis::seconds(10), gpu_map: Vec::new() }
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self { samples: Millis(90 * Millis::DAY.0), quarter_hours: Millis(730 * Millis::DAY.0) }
    }
}

impl Config {
    /// Reads the named file, or the default one if there is one.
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

    fn parse(text: &str) -> Result<Self, String> {
        toml::from_str(text).map_err(|error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start));
            let number = before.unwrap_or_default().matches('\n').count();
            let line = text.lines().nth(number).unwrap_or_default().trim();
            let line: String = line.chars().take(120).collect();
            let cause = error.message().trim().replace("unknown field", "there is no setting");
            let key = line.split('=').next().unwrap_or_default().trim();
            let known_in = |table: &&str| {
                let error = toml::from_str::<Self>(&format!("[{table}]\n{key} = 0")).err();
                error.is_none_or(|error| !error.message().contains("unknown field"))
            };
            let homes: Vec<&str> = TABLES
                .into_iter()
                .filter(|_| cause.contains("no setting") && line.contains('='))
                .filter(known_in)
                .collect();
            let cause = if homes.is_empty() {
                cause
            } else {
                format!("`{key}` belongs under [{}]", homes.join("] or ["))
            };
            format!("line {}: {cause}\n    {line}", number + 1)
        })
    }

    /// The state folder alone, whatever else is wrong with the file: a hook must not be lost
    /// to a slip in another setting.
    pub fn state_dir_despite_errors(named: Option<&Path>) -> PathBuf {
        let text =
            read_text(named.unwrap_or(Path::new(DEFAULT_PATH)), MAX_BYTES).unwrap_or_default();
        let (table, _errors) = toml::de::DeTable::parse_recoverable(&text);
        let folder = table.get_ref().get("state_dir").and_then(|value| value.get_ref().as_str());
        let folder = folder.map(PathBuf::from).filter(|folder| folder.is_absolute());
        folder.unwrap_or_else(|| Self::default().state_dir)
    }
}

/// Reads a file that a person wrote, and refuses one past `limit` bytes.
pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    decode(File::open(path)?, limit)
}

/// As [`read_text`], with `-` for standard input.
pub fn read_input(path: &Path, limit: u64) -> io::Result<String> {
    if path == Path::new("-") { decode(io::stdin(), limit) } else { read_text(path, limit) }
}

fn decode(source: impl Read, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {} KiB", limit >> 10)));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Reads a key or a password, without the blanks and the line end around it.
pub fn read_secret(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let file = File::open(path)?;
        ensure!(
            file.metadata()?.mode() & 0o077 == 0,
            "other users can read it: run `chmod 600` on it"
        );
        let mut bytes = Vec::new();
        file.take(MAX_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii().to_vec())
    };
    read().with_context(|| format!("cannot use the secret in {}", path.display()))
}

fn one_or_list<T>(given: &toml::Value, read: impl Fn(&toml::Value) -> Option<T>) -> Option<Vec<T>> {
    given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice).iter().map(read).collect()
}

fn urls<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let given = toml::Value::deserialize(input)?;
    let read = |value: &toml::Value| {
        let url = reqwest::Url::parse(value.as_str()?)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))?;
        Some(url.as_str().trim_end_matches('/').to_owned())
    };
    one_or_list(&given, read).ok_or_else(|| {
        D::Error::custom("give an address such as \"http://head:9410\", or a list of them")
    })
}

fn workspaces<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let read = |value: &toml::Value| {
        Some(value.as_str()?.to_owned())
            .filter(|path| path.starts_with('/') && path.matches("NAME").count() == 1)
    };
    one_or_list(&toml::Value::deserialize(input)?, read).ok_or_else(|| {
        D::Error::custom("give full paths with NAME for the user, such as \"/cluster/home/NAME\"")
    })
}

fn postgres_url<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let url = String::deserialize(input)?;
    if url.starts_with("postgres://") || url.starts_with("postgresql://") {
        return Ok(Some(url));
    }
    Err(D::Error::custom(
        "give \"postgres://USER@HOST/NAME\", or leave it out for SQLite in `state_dir`",
    ))
}

fn absolute<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    let path = PathBuf::deserialize(input)?;
    if path.is_absolute() {
        return Ok(path);
    }
    Err(D::Error::custom("give a full path, beginning with /: hooks run in another folder"))
}

fn zone<'de, D: Deserializer<'de>>(input: D) -> Result<Zone, D::Error> {
    let name = String::deserialize(input)?;
    Zone::named(&name).ok_or_else(|| {
        D::Error::custom(format!(
            "{name:?} is no time zone in /usr/share/zoneinfo: give a name such as \"Europe/Oslo\""
        ))
    })
}

fn seconds_between<'de, D: Deserializer<'de>, const LEAST: u64, const MAX_COUNT: u64>(
    input: D,
) -> Result<Millis, D::Error> {
    let [least, most] = [LEAST, MAX_COUNT].map(std::time::Duration::from_secs);
    let given = toml::Value::deserialize(input)?;
    // To humantime `M` is a month, and someone who writes `10S` or `90D` means no such thing.
    let text =
        given.as_str().map(|text| text.replace('S', "s").replace('H', "h").replace('D', "d"));
    let duration = text.and_then(|text| humantime::parse_duration(&text).ok());
    duration.filter(|duration| (least..=most).contains(duration)).map(Millis::from).ok_or_else(
        || {
            let [least, most] = [least, most].map(humantime::format_duration);
            D::Error::custom(format!(
                "give a time with its unit, in quotes, from \"{least}\" to \"{most}\""
            ))
        },
    )
}

fn gpu_map<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(input)?;
    let is_device = |name: &str| {
        let minor = name.strip_prefix("/dev/nvidia").is_some_and(|n| n.parse::<u32>().is_ok());
        minor || name.starts_with("GPU-") || name.starts_with("MIG-")
    };
    for (position, name) in names.iter().enumerate() {
        if !is_device(name) {
            let fix = "give a UUID from `nvidia-smi -L` or a file such as \"/dev/nvidia0\"";
            return Err(D::Error::custom(format!("{name:?} names no GPU: {fix}")));
        }
        if names[..position].contains(name) {
            return Err(D::Error::custom(format!("{name:?} is listed twice: give each GPU once")));
        }
    }
    Ok(names)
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
