//! Reads the other names that this machine has for AMD's device files: the names in its Container
//! Device Interface (CDI) specs, and the links under `/dev/dri`.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::model::amd_access::{AMD_CDI_KIND, AmdDeviceAliases, DRI_FOLDER};

/// Docker and Podman look here by default. A spec in the second folder wins over one in the first.
const CDI_FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const MAX_SPEC_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct Spec {
    kind: String,
    devices: Vec<SpecDevice>,
    /// These apply to a container that has any of the spec's devices.
    #[serde(default, rename = "containerEdits")]
    edits: ContainerEdits,
}

#[derive(Deserialize)]
struct SpecDevice {
    name: String,
    #[serde(rename = "containerEdits")]
    edits: ContainerEdits,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerEdits {
    device_nodes: Vec<DeviceNode>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: String,
    host_path: Option<String>,
}

/// A file that cannot be read is skipped, so the GPUs behind its names are unknown.
pub fn read() -> AmdDeviceAliases {
    let dri = Path::new(DRI_FOLDER);
    let links = files_in(dri).chain(files_in(&dri.join("by-path"))).filter_map(|link| {
        let target = fs::canonicalize(&link).ok().filter(|target| *target != link)?;
        Some((link.to_str()?.to_owned(), vec![target.to_str()?.to_owned()]))
    });
    links.chain(cdi_names(&CDI_FOLDERS.map(PathBuf::from))).collect()
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn cdi_names(folders: &[PathBuf]) -> AmdDeviceAliases {
    let mut aliases = AmdDeviceAliases::new();
    for folder in folders {
        let mut in_folder = Vec::new();
        for spec in files_in(folder).filter_map(|path| read_amd_spec(&path)) {
            for device in &spec.devices {
                let nodes = device.edits.device_nodes.iter().chain(&spec.edits.device_nodes);
                let paths = nodes.map(|node| node.host_path.as_ref().unwrap_or(&node.path).clone());
                in_folder.push((format!("{AMD_CDI_KIND}={}", device.name), paths.collect()));
            }
        }
        for (name, paths) in &in_folder {
            // The engines refuse a name that is defined twice in one folder.
            if in_folder.iter().filter(|(other, _)| other == name).count() > 1 {
                aliases.remove(name);
            } else {
                aliases.insert(name.clone(), Vec::clone(paths));
            }
        }
    }
    aliases
}

fn read_amd_spec(path: &Path) -> Option<Spec> {
    fs::metadata(path).ok().filter(|file| file.is_file() && file.len() <= MAX_SPEC_BYTES)?;
    // NVIDIA's specs are long, and need not be parsed at every scan.
    let text = fs::read_to_string(path).ok().filter(|text| text.contains("amd.com"))?;
    let spec: Spec = match path.extension()?.to_str()? {
        "json" => serde_json::from_str(&text).ok()?,
        "yaml" => serde_saphyr::from_str(&text).ok()?,
        _ => return None,
    };
    (spec.kind == AMD_CDI_KIND).then_some(spec)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn spec(kind: &str, name: &str, path: &str) -> String {
        let device = json!({"name": name, "containerEdits": {"deviceNodes": [{"path": path}]}});
        json!({"cdiVersion": "0.6.0", "kind": kind, "devices": [device]}).to_string()
    }

    #[test]
    fn a_cdi_name_has_the_files_of_the_one_spec_that_the_engines_take() {
        let root = tempfile::tempdir().unwrap();
        let folders = ["etc", "run", "absent"].map(|name| root.path().join(name));
        let yaml = "kind: amd.com/gpu\n\
            containerEdits: {deviceNodes: [path: /dev/kfd]}\n\
            devices:\n\
            - name: '1'\n  containerEdits: {deviceNodes: [{path: /inside, hostPath: /outside}]}";
        for (name, text) in [
            ("etc/amd.json", spec(AMD_CDI_KIND, "0", "/overridden")),
            ("run/amd.json", spec(AMD_CDI_KIND, "0", "/newer")),
            ("etc/site.yaml", yaml.to_owned()),
            ("etc/once.json", spec(AMD_CDI_KIND, "2", "/once")),
            ("etc/twice.json", spec(AMD_CDI_KIND, "2", "/twice")),
            ("etc/amd.json.old", spec(AMD_CDI_KIND, "3", "/old")),
            ("etc/nic.json", spec("amd.com/nic", "4", "/nic")),
            ("etc/cut.json", spec(AMD_CDI_KIND, "5", "/cut").replace("]}", "")),
        ] {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(
            json!(cdi_names(&folders)),
            json!({"amd.com/gpu=0": ["/newer"], "amd.com/gpu=1": ["/outside", "/dev/kfd"]})
        );
    }
}
