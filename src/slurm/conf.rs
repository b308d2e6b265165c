//! slurm.conf and gres.conf, read as slurmd reads them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::conf_file::{ConfFile, ConfLine, get};
use super::gres::Gres;
use super::{SlurmNode, gres, hostlist, site, text};
use crate::config;
use crate::model::{DetectionOrder, DeviceFile, GresConf, GresPool, Mib, MigInstance, SlurmGpu};

/// Where builds of Slurm keep it, then where a configless slurmd caches it.
const USUAL_PATHS: [&str; 5] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/opt/slurm/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
];
const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";
const MAX_GPUS: u64 = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlurmConf {
    slurm: Vec<ConfLine>,
    gres: Vec<ConfLine>,
    /// The paths of slurm.conf and of the files that it includes.
    files: Vec<PathBuf>,
}

/// The slurm.conf in force, if this machine has one.
pub fn find(settings: &config::Slurm) -> Option<PathBuf> {
    let named = settings.conf.clone().or_else(|| std::env::var_os("SLURM_CONF").map(PathBuf::from));
    named.or_else(|| USUAL_PATHS.iter().map(PathBuf::from).find(|path| path.exists()))
}

/// True for the copy that a configless slurmd keeps, or sackd on a login host.
pub fn is_cache(path: &Path) -> bool {
    path.canonicalize().is_ok_and(|real| {
        real.starts_with("/run/slurm/conf") || real.iter().any(|part| part == "conf-cache")
    })
}

impl SlurmConf {
    /// Loads this machine's config. It is empty if the machine has no slurm.conf.
    pub fn of(settings: &config::Slurm) -> Result<Self> {
        match find(settings) {
            Some(path) => Self::load(&path),
            None => Ok(Self::default()),
        }
    }

    pub(super) fn load(path: &Path) -> Result<Self> {
        Self::load_with(path, str::to_owned)
    }

    /// Passes each file's text through `alter` before it is parsed.
    pub(super) fn load_with(path: &Path, alter: fn(&str) -> String) -> Result<Self> {
        let main = ConfFile::load(path, alter, None)?;
        let mut conf = Self { slurm: main.lines, gres: Vec::new(), files: main.paths };
        let gres_path = path.with_file_name("gres.conf");
        if gres_path.exists() {
            conf.gres = ConfFile::load(&gres_path, alter, conf.cluster())?.lines;
        }
        Ok(conf)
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

    pub fn uses_slurmdbd(&self) -> bool {
        self.values("AccountingStorageType").last().is_some_and(|name| name.ends_with("slurmdbd"))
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

    /// Returns the memory that a job without `--mem` gets on a node. A partition's own default is
    /// not considered.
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
            let names = hostlist::expand(get(line, "nodename")?).ok()?;
            let hosts = get(line, "nodehostname")
                .and_then(|hosts| hostlist::expand(hosts).ok())
                .unwrap_or_default();
            let position = hosts.iter().position(is_host).or(names.iter().position(is_host))?;
            names.get(position).cloned()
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

    /// Returns a node's GPUs as slurmd sees them. `listed` is what sinfo says about the node, and
    /// is used if slurm.conf gives it no GRES.
    pub fn gres(&self, node: &str, listed: Option<&SlurmNode>) -> GresConf {
        // The file is missing on a machine without NVIDIA's driver.
        let mig_minors = std::fs::read_to_string(MIG_MINORS).unwrap_or_default();
        self.gres_with(node, listed.map(|node| node.gres.as_str()), &mig_minors)
    }

    fn gres_with(&self, node: &str, listed: Option<&str>, mig_minors: &str) -> GresConf {
        let applies = |line: &&ConfLine| {
            get(line, "nodename").is_none_or(|names| hostlist::contains(names, node))
        };
        let lines: Vec<&ConfLine> = self.gres.iter().filter(applies).collect();
        let declared = gres::parse(self.node_gres(node).or(listed).unwrap_or_default());
        let in_gres_conf = lines_named(&lines, "gpu").flat_map(|line| gpus_of(line, mig_minors));
        GresConf {
            gpus: in_slurmd_order(in_gres_conf.collect(), &declared),
            detect: detection_order(&lines),
            shards: pool("shard", &lines, &declared, mig_minors),
            mps: pool("mps", &lines, &declared, mig_minors),
        }
    }
}

fn lines_named<'a>(lines: &[&'a ConfLine], name: &str) -> impl Iterator<Item = &'a ConfLine> {
    lines
        .iter()
        .copied()
        .filter(move |line| get(line, "name").is_some_and(|value| value.eq_ignore_ascii_case(name)))
}

/// slurmd takes the GPU types in the order of slurm.conf (`declared`), and the GPUs of each type
/// in the order of gres.conf.
fn in_slurmd_order(mut in_gres_conf: Vec<SlurmGpu>, declared: &[Gres]) -> Vec<SlurmGpu> {
    if declared.is_empty() {
        return in_gres_conf;
    }
    let mut gpus = Vec::new();
    for entry in declared.iter().filter(|entry| entry.name == "gpu") {
        let has_type = |gpu: &SlurmGpu| {
            entry.kind.is_none_or(|wanted| {
                gpu.kind.as_deref().is_some_and(|kind| kind.eq_ignore_ascii_case(wanted))
            })
        };
        for _ in 0..entry.count.min(MAX_GPUS) {
            gpus.push(match in_gres_conf.iter().position(has_type) {
                Some(position) => in_gres_conf.remove(position),
                None => SlurmGpu { kind: entry.kind.map(str::to_owned), ..SlurmGpu::default() },
            });
        }
    }
    gpus
}

/// Works out how a node's shards or MPS units are divided among its GPUs.
fn pool(name: &str, lines: &[&ConfLine], declared: &[Gres], mig_minors: &str) -> GresPool {
    let mut counts: BTreeMap<DeviceFile, u64> = BTreeMap::new();
    for line in lines_named(lines, name) {
        let files: Vec<DeviceFile> =
            gpus_of(line, mig_minors).iter().filter_map(|gpu| gpu.file).collect();
        let count = get(line, "count").and_then(text::count).unwrap_or(files.len() as u64);
        counts.extend(files.iter().map(|file| (*file, count / files.len() as u64)));
    }
    if counts.is_empty() {
        gres::total(declared, name).map_or(GresPool::Empty, GresPool::Spread)
    } else {
        GresPool::ByFile(counts)
    }
}

fn detection_order(lines: &[&ConfLine]) -> Option<DetectionOrder> {
    // A node's own AutoDetect overrides the global one.
    let line = lines
        .iter()
        .filter(|line| line.contains_key("autodetect"))
        .max_by_key(|line| line.contains_key("nodename"))?;
    match get(line, "autodetect")?.to_ascii_lowercase().as_str() {
        "off" => None,
        "nvidia" => Some(DetectionOrder::ByMinor),
        "nvml" => Some(DetectionOrder::ByIndex),
        "rsmi" => Some(DetectionOrder::Rsmi(None)),
        _ => Some(DetectionOrder::AnyVendor),
    }
}

/// Returns one GPU for each of a line's `File`s, or one MIG instance for its `MultipleFiles`.
fn gpus_of(line: &ConfLine, mig_minors: &str) -> Vec<SlurmGpu> {
    let files =
        |key: &str| get(line, key).and_then(|list| hostlist::expand(list).ok()).unwrap_or_default();
    let gpu = |file: Option<DeviceFile>, instance: Option<MigInstance>| SlurmGpu {
        kind: get(line, "type").map(str::to_owned),
        file,
        instance,
    };
    let multiple_files = files("multiplefiles");
    if multiple_files.is_empty() {
        return files("file").iter().map(|file| gpu(DeviceFile::parse(file), None)).collect();
    }
    let caps: Vec<&str> = multiple_files
        .iter()
        .filter_map(|file| file.strip_prefix("/dev/nvidia-caps/nvidia-cap"))
        .collect();
    // The lines of mig-minors look like `gpu0/gi2/ci0/access 22`.
    let instance = mig_minors.lines().find_map(|entry| {
        let (path, _) = entry.split_once(' ').filter(|(_, cap)| caps.contains(&cap.trim()))?;
        let mut parts = path.split('/').skip(1);
        let gpu = parts.next()?.strip_prefix("gi")?.parse().ok()?;
        Some(MigInstance { gpu, compute: parts.next()?.strip_prefix("ci")?.parse().ok()? })
    });
    // An instance that cannot be identified must not be mistaken for its whole card.
    if !caps.is_empty() && instance.is_none() {
        return vec![gpu(None, None)];
    }
    vec![gpu(multiple_files.iter().find_map(|file| DeviceFile::parse(file)), instance)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nvidia(minor: u32) -> DeviceFile {
        DeviceFile::parse(&format!("/dev/nvidia{minor}")).unwrap()
    }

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
                "Name=gpu File=/dev/nvidia[0-1,4-7]\r\n\
                 name = GPU \\\r\n file=/dev/nvidia[2-3]\r\n",
                "01456723",
            ),
            (
                "gpu:a100:2,gpu:h100:2",
                "Name=gpu Type=h100 File=/dev/nvidia[0,2]\n\
                 Name=gpu Type=A100 File=/dev/nvidia[1,3]",
                "1302",
            ),
            (
                "gpu:2",
                "NodeName=n1 Name=gpu File=/dev/nvidia[0-3]\n\
                 NodeName=n[2-3] Name=gpu File=/dev/nvidia[4-7]",
                "45",
            ),
            ("gpu:2", "AutoDetect=nvml", "??"),
            ("gpu:2", "Name=gpu File=/dev/dri/renderD[136,128]", "136128"),
            ("gpu:1", "Name=gpu MultipleFiles=/dev/dri/card1,/dev/dri/renderD129", "129"),
        ] {
            let conf = conf(
                &format!(
                    "NodeName=DEFAULT Gres={declared}\nNodeName=n1 Gres=gpu:1\n\
                     NodeName=n[2-3] CPUs=4"
                ),
                gres,
            );
            let gpus = conf.gres("n2", None).gpus;
            let found: String = gpus
                .iter()
                .map(|gpu| gpu.file.map_or("?".into(), |file| file.minor.to_string()))
                .collect();
            assert_eq!(found, minors, "{gres}");
        }
    }

    #[test]
    fn detection_shards_and_host_names_are_read() {
        let conf = conf(
            "NodeName=n[1-2] NodeHostname=dgx[7-8] Gres=gpu:2,shard:8,mps:200 Reason=\"a b\"",
            "NodeName=n2 AutoDetect=off\nAutoDetect=nvml\n\
             NodeName=n2 Name=shard Count=8 File=/dev/nvidia[0-1]",
        );
        let first = conf.gres("n1", None);
        let second = conf.gres("n2", None);
        assert_eq!(
            (first.detect, first.shards, first.mps),
            (Some(DetectionOrder::ByIndex), GresPool::Spread(8), GresPool::Spread(200))
        );
        assert_eq!(
            (second.detect, second.shards),
            (None, GresPool::ByFile([(nvidia(0), 4), (nvidia(1), 4)].into()))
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
            (gpus[0].file, gpus[0].instance),
            (Some(nvidia(1)), Some(MigInstance { gpu: 2, compute: 0 }))
        );
        assert_eq!(conf.gres_with("n", None, "").gpus[0].file, None);
    }
}
