//! Shows AMD's device files and a CDI spec to a command, through `tests/rig/amd/with-devices`.

use std::fs;
use std::process::Command;

use super::*;

/// The command also sees what [`cdi_spec`] has written.
pub fn sgpu_with_device_files(node: &Node, arguments: &[&str]) -> Command {
    let sgpu = node.command(arguments);
    let mut command = Command::new(repo("tests/rig/amd/with-devices"));
    command.arg(sgpu.get_program()).args(sgpu.get_args()).env_clear();
    command.envs(sgpu.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("AMD_STANDIN_CDI", node.path("cdi")).current_dir(node.path(""));
    command
}

/// Writes a spec in the form of `amd-ctk cdi generate`. Each name comes with its render nodes.
pub fn cdi_spec(node: &Node, names: &[(&str, &[u32])]) {
    let device = |(name, minors): &(&str, &[u32])| {
        let paths = minors.iter().map(|minor| format!("/dev/dri/renderD{minor}"));
        let nodes: Value =
            paths.chain(["/dev/kfd".to_owned()]).map(|path| json!({"path": path})).collect();
        json!({"name": name, "containerEdits": {"deviceNodes": nodes}})
    };
    let devices: Value = names.iter().map(device).collect();
    let spec = json!({"cdiVersion": "0.6.0", "kind": "amd.com/gpu", "devices": devices});
    fs::create_dir_all(node.path("cdi")).unwrap();
    fs::write(node.path("cdi/amd.json"), spec.to_string()).unwrap();
}
