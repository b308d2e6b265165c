//! slurm.conf and gres.conf, read as slurmd reads them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{SlurmNode, gres, hostlist, site, text};
use crate::config;
use crate::model::{DetectionOrder, GresConf, GresPool, Mib, MigInstance, Minor, SlurmGpu};

/// Where builds of Slurm keep it, then where a configless slurmd caches it.
const PLACES: [&str; 5] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/opt/slurm/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
];
const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";
const MAX_BYTES: u64 = 64 << 20;
const MAX_INCLUDE_DEPTH: u32 = 8;
const MAX_GPUS: u64 = 4096;

/// The pairs of one line, with keys in lower case.
type Line = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlurmConf {
    slurm: Vec<Line>,
    gres: Vec<Line>,
    /// slurm.conf, and what it includes.
    files: Vec<PathBuf>,
}

/// The slurm.conf in force, if this machine has one.
pub fn find(settings: &config::Slurm) -> Option<PathBuf> {
    let named = settings.conf.clone().or_else(|| std::env::var_os("SLURM_CONF").map(PathBuf::from));
    named.or_else(|| PLACES.iter().map(PathBuf::from).find(|path| path.exists()))
}

/// True for the copy that a configless slurmd keeps, or sackd on a login host.
pub fn is_cache(path: &Path) -> bool {
    path.canonicalize().is_ok_and(|real| {
        real.starts_with("/run/slurm/conf") || real.iter().any(|part| part == "conf-cache")
    })
}

/// True for a line that sets one key and no other.
pub(super) fn sets_only(line: &str, key: &str) -> bool {
    let text = line.split('#').next().unwrap_or_default().trim();
    !text.ends_with('\\') && pairs(text).into_keys().eq([key.to_lowercase()])
}

fn get<'a>(line: &'a Line, key: &str) -> Option<&'a str> {
    line.get(key).map(String::as_str)
}

impl SlurmConf {
    /// That of this machine; an empty one if it has none.
    pub fn of(settings: &config::Slurm) -> Result<Self> {
        find(settings).map_or_else(|| Ok(Self::default()), |path| Self::load(&path))
    }

    fn load(path: &Path) -> Result<Self> {
        Self::load_with(path, str::to_owned)
    }

    /// As it would be if each file's text were first altered.
    pub(super) fn load_with(path: &Path, alter: fn(&str) -> String) -> Result<Self> {
        let mut reading = Reading { alter, cluster: None, lines: Vec::new(), files: Vec::new() };
        reading.read(path, 0)?;
        let conf = Self {
            slurm: std::mem::take(&mut reading.lines),
            files: std::mem::take(&mut reading.files),
            gres: Vec::new(),
        };
        let gres = path.with_file_name("gres.conf");
        if gres.exists() {
            reading.cluster = conf.cluster();
            reading.read(&gres, 0)?;
        }
        Ok(Self { gres: reading.lines, ..conf })
    }

    pub(super) fn files(&self) -> &[PathBuf] {
        &self.files
    }

    pub(super) fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        let key = key.to_lowercase();
        self.slurm.iter().filter_map(move |line| get(line, &key))
    }

    pub fn cluster(&self) -> Option<String> {
        self.slurm.iter().rev().find_map(|line| get(line, "clustername")).map(str::to_lowercase)
    }

    pub fn hides_jobs(&self) -> bool {
        self.slurm
            .iter()
            .rev()
            .find_map(|line| get(line, "privatedata"))
            .is_some_and(site::hides_jobs)
    }

    /// True if a job's TRES say how many GPUs it has.
    pub fn counts_gpus(&self) -> bool {
        let tres = self.values("AccountingStorageTRES").last().unwrap_or_default();
        tres.split(',').any(|name| name.eq_ignore_ascii_case("gres/gpu"))
    }

    /// The nodes with `State=CLOUD`.
    pub fn cloud_nodes(&self) -> Vec<String> {
        let mut default_state = None;
        let mut nodes = Vec::new();
        for line in &self.slurm {
            let Some(names) = get(line, "nodename") else { continue };
            let state = get(line, "state").or(default_state);
            if names.eq_ignore_ascii_case("default") {
                default_state = state;
            } else if state.is_some_and(|state| state.eq_ignore_ascii_case("cloud")) {
                nodes.extend(hostlist::expand(names).unwrap_or_default());
            }
        }
        nodes
    }

    /// What a job that names no memory gets on a node, unless its partition says otherwise.
    pub fn default_memory(&self, cpus: u32, gpus: u32) -> Option<Mib> {
        let global = |key: &str| {
            self.slurm
                .iter()
                .rev()
                .filter(|line| !line.contains_key("partitionname"))
                .find_map(|line| text::memory(get(line, key)?))
        };
        [("defmempercpu", cpus), ("defmempergpu", gpus), ("defmempernode", 1)]
            .into_iter()
            .find_map(|(key, times)| Some(Mib(global(key)?.0.checked_mul(times.into())?)))
    }

    /// The name under which Slurm knows a host.
    pub fn node_of_host(&self, host: &str) -> Option<String> {
        let is_host = |name: &String| name == host || host.split('.').next() == Some(name);
        self.slurm.iter().find_map(|line| {
            let mut names = hostlist::expand(get(line, "nodename")?).ok()?;
            let hosts = get(line, "nodehostname")
                .and_then(|hosts| hostlist::expand(hosts).ok())
                .unwrap_or_default();
            let at = hosts.iter().position(is_host).or(names.iter().position(is_host))?;
            (at < names.len()).then(|| names.swap_remove(at))
        })
    }

    fn node_gres(&self, node: &str) -> Option<&str> {
        let mut default = None;
        for line in &self.slurm {
            match get(line, "nodename") {
                Some(names) if names.eq_ignore_ascii_case("default") => {
                    default = get(line, "gres").or(default)
                }
                Some(names) if hostlist::contains(names, node) => {
                    return get(line, "gres").or(default);
                }
                _ => {}
            }
        }
        None
    }

    /// slurmd's view of a node's GPUs. `listed` supplies a node that slurm.conf lacks.
    pub fn gres(&self, node: &str, listed: Option<&SlurmNode>) -> GresConf {
        let mig_minors = std::fs::read_to_string(MIG_MINORS).unwrap_or_default();
        self.gres_with(node, listed.map(|node| node.gres.as_str()), &mig_minors)
    }

    fn gres_with(&self, node: &str, listed: Option<&str>, mig_minors: &str) -> GresConf {
        let is_ours = |line: &&Line| {
            get(line, "nodename").is_none_or(|names| hostlist::contains(names, node))
        };
        let lines: Vec<&Line> = self.gres.iter().filter(is_ours).collect();
        let named = |name: &'static str| {
            lines.iter().copied().filter(move |line| {
                get(line, "name").is_some_and(|own| own.eq_ignore_ascii_case(name))
            })
        };
        let declared = gres::parse(self.node_gres(node).or(listed).unwrap_or_default());

        // slurm.conf's types come in its order, and each takes gres.conf's lines in theirs.
        let mut left: Vec<SlurmGpu> =
            named("gpu").flat_map(|line| gpus_of(line, mig_minors)).collect();
        let mut gpus = Vec::new();
        for entry in declared.iter().filter(|entry| entry.name == "gpu") {
            let fits = |gpu: &SlurmGpu| {
                entry.kind.is_none_or(|kind| {
                    gpu.kind.as_deref().is_some_and(|own| own.eq_ignore_ascii_case(kind))
                })
            };
            for _ in 0..entry.count.min(MAX_GPUS) {
                let bare =
                    || SlurmGpu { kind: entry.kind.map(str::to_owned), ..SlurmGpu::default() };
                gpus.push(left.iter().position(fits).map_or_else(bare, |at| left.remove(at)));
            }
        }
        if declared.is_empty() {
            gpus = left;
        }

        let pool = |name: &'static str| {
            let mut counts: BTreeMap<Minor, u64> = BTreeMap::new();
            for line in named(name) {
                let minors: Vec<Minor> =
                    gpus_of(line, mig_minors).iter().filter_map(|gpu| gpu.minor).collect();
                let count = get(line, "count").and_then(text::count).unwrap_or(minors.len() as u64);
                counts.extend(minors.iter().map(|minor| (*minor, count / minors.len() as u64)));
            }
            match gres::total(&declared, name) {
                _ if !counts.is_empty() => GresPool::ByMinor(counts),
                total => total.map_or(GresPool::Empty, GresPool::Spread),
            }
        };
        // A node's own AutoDetect beats the global one.
        let detects = lines.iter().filter(|line| line.contains_key("autodetect"));
        let detect = detects
            .max_by_key(|line| line.contains_key("nodename"))
            .and_then(|line| get(line, "autodetect"));
        let detect = match detect.map(str::to_ascii_lowercase).as_deref() {
            Some("nvidia") => Some(DetectionOrder::ByMinor),
            Some("off") | None => None,
            Some(_) => Some(DetectionOrder::ByIndex),
        };
        GresConf { gpus, detect, shards: pool("shard"), mps: pool("mps") }
    }
}

/// One GPU for each of a line's `File`s, or one MIG instance for its `MultipleFiles`.
fn gpus_of(line: &Line, mig_minors: &str) -> Vec<SlurmGpu> {
    let files =
        |key: &str| get(line, key).and_then(|list| hostlist::expand(list).ok()).unwrap_or_default();
    let minor = |file: &String| file.strip_prefix("/dev/nvidia")?.parse().ok();
    let gpu = |minor: Option<Minor>, instance: Option<MigInstance>| SlurmGpu {
        kind: get(line, "type").map(str::to_owned),
        minor,
        instance,
    };
    let several = files("multiplefiles");
    if several.is_empty() {
        return files("file").iter().map(|file| gpu(minor(file), None)).collect();
    }
    let caps: Vec<&str> = several
        .iter()
        .filter_map(|file| file.strip_prefix("/dev/nvidia-caps/nvidia-cap"))
        .collect();
    // Lines read `gpu0/gi2/ci0/access 22`.
    let instance = mig_minors.lines().find_map(|entry| {
        let (path, _) = entry.split_once(' ').filter(|(_, cap)| caps.contains(&cap.trim()))?;
        let mut parts = path.split('/').skip(1);
        let gpu = parts.next()?.strip_prefix("gi")?.parse().ok()?;
        Some(MigInstance { gpu, compute: parts.next()?.strip_prefix("ci")?.parse().ok()? })
    });
    // An instance that cannot be placed must not pass for its whole card.
    vec![gpu(
        several.iter().find_map(minor).filter(|_| caps.is_empty() || instance.is_some()),
        instance,
    )]
}

struct Reading {
    alter: fn(&str) -> String,
    cluster: Option<String>,
    lines: Vec<Line>,
    files: Vec<PathBuf>,
}

impl Reading {
    fn read(&mut self, path: &Path, depth: u32) -> Result<()> {
        ensure!(depth <= MAX_INCLUDE_DEPTH, "{} includes itself", path.display());
        let text = config::read_text(path, MAX_BYTES)
            .with_context(|| format!("cannot read {}", path.display()))?;
        self.files.push(path.to_owned());
        let mut pending = String::new();
        for line in (self.alter)(&text).lines() {
            let comment =
                line.match_indices('#').map(|(at, _)| at).find(|at| !line[..*at].ends_with('\\'));
            let line = line[..comment.unwrap_or(line.len())].trim_end();
            pending.push_str(line.strip_suffix('\\').unwrap_or(line));
            if line.ends_with('\\') {
                continue;
            }
            let whole = std::mem::take(&mut pending);
            match whole.split_whitespace().collect::<Vec<&str>>()[..] {
                [word, file] if word.eq_ignore_ascii_case("include") => {
                    let own = self
                        .lines
                        .iter()
                        .find_map(|line| get(line, "clustername"))
                        .map(str::to_lowercase);
                    let file =
                        file.replace("%c", &own.or(self.cluster.clone()).unwrap_or_default());
                    self.read(&path.with_file_name("").join(file), depth + 1)?;
                }
                _ => self.lines.push(pairs(&whole)),
            }
        }
        Ok(())
    }
}

/// `Key=value Key = "two words"`.
fn pairs(mut rest: &str) -> Line {
    let mut line = Line::new();
    while let Some((key, after)) = rest.split_once('=') {
        let after = after.trim_start();
        let split = after
            .strip_prefix('"')
            .map_or(after.split_once(char::is_whitespace), |quoted| quoted.split_once('"'));
        let (value, after) = split.unwrap_or((after, ""));
        line.insert(key.trim().to_ascii_lowercase(), value.to_owned());
        rest = after;
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conf(slurm: &str, gres: &str) -> SlurmConf {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("slurm.conf"), "ClusterName=Lab # ours\ninclude %c.nodes\n")
            .unwrap();
        std::fs::write(dir.path().join("lab.nodes"), slurm).unwrap();
        std::fs::write(dir.path().join("gres.conf"), gres).unwrap();
        SlurmConf::load(&dir.path().join("slurm.conf")).unwrap()
    }

    #[test]
    fn the_list_is_in_slurmds_order() {
        for (declared, gres, minors) in [
            ("gpu:4", "Name=gpu File=/dev/nvidia[1,3,6-7]", "1367"),
            (
                "gpu:8",
                "Name=gpu File=/dev/nvidia[0-1,4-7]\r\nname = GPU \\\r\n file=/dev/nvidia[2-3]\r\n",
                "01456723",
            ),
            (
                "gpu:a100:2,gpu:h100:2",
                "Name=gpu Type=h100 File=/dev/nvidia[0,2]\nName=gpu Type=A100 File=/dev/nvidia[1,3]",
                "1302",
            ),
            (
                "gpu:2",
                "NodeName=n1 Name=gpu File=/dev/nvidia[0-3]\nNodeName=n[2-3] Name=gpu File=/dev/nvidia[4-7]",
                "45",
            ),
            ("gpu:2", "AutoDetect=nvml", "??"),
        ] {
            let conf = conf(
                &format!(
                    "NodeName=DEFAULT Gres={declared}\nNodeName=n1 Gres=gpu:1\nNodeName=n[2-3] CPUs=4"
                ),
                gres,
            );
            let gpus = conf.gres("n2", None).gpus;
            let found: String = gpus
                .iter()
                .map(|gpu| gpu.minor.map_or("?".into(), |minor| minor.to_string()))
                .collect();
            assert_eq!(found, minors, "{gres}");
        }
    }

    #[test]
    fn detection_shards_and_host_names_are_read() {
        let conf = conf(
            "NodeName=n[1-2] NodeHostname=dgx[7-8] Gres=gpu:2,shard:8,mps:200 Reason=\"a b\"",
            "NodeName=n2 AutoDetect=off\nAutoDetect=nvml\nNodeName=n2 Name=shard Count=8 File=/dev/nvidia[0-1]",
        );
        let (first, second) = (conf.gres("n1", None), conf.gres("n2", None));
        assert_eq!(
            (first.detect, first.shards, first.mps),
            (Some(DetectionOrder::ByIndex), GresPool::Spread(8), GresPool::Spread(200))
        );
        assert_eq!(
            (second.detect, second.shards),
            (None, GresPool::ByMinor([(Minor(0), 4), (Minor(1), 4)].into()))
        );
        assert_eq!(conf.node_of_host("dgx8.example.org").as_deref(), Some("n2"));
        assert_eq!(conf.cluster().as_deref(), Some("lab"));
    }

    #[test]
    fn a_mig_instance_is_placed_by_its_capability_files() {
        let conf = conf(
            "NodeName=n Gres=gpu:1",
            "Name=gpu MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap[156-157]",
        );
        let gpus = conf
            .gres_with("n", None, "config 1\ngpu1/gi2/access 156\ngpu1/gi2/ci0/access 157\n")
            .gpus;
        assert_eq!(
            (gpus[0].minor, gpus[0].instance),
            (Some(Minor(1)), Some(MigInstance { gpu: 2, compute: 0 }))
        );
        assert_eq!(conf.gres_with("n", None, "").gpus[0].minor, None);
    }
}
