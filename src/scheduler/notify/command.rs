//! Runs the site's notify command. It runs as the service does, which is as root, so it gets an
//! event only on its standard input, and nothing of the service's environment but its proxies.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::config::NotifyCommand;
use crate::model::Millis;
use crate::sys::exec;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// These variables are passed on, in lower and in upper case.
const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];

const EXECUTABLE: u32 = 0o111;
const GROUP_WRITES: u32 = 0o020;
const OTHERS_WRITE: u32 = 0o002;
const STICKY: u32 = 0o1000;

pub fn run(settings: &NotifyCommand, json: &str, timeout: Millis) -> Result<()> {
    check_program(&settings.program)?;
    let is_proxy = |name: &str| PROXY_VARIABLES.contains(&name.to_lowercase().as_str());
    let proxies = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_proxy));
    let mut command = Command::new(&settings.program);
    command.args(&settings.arguments).current_dir("/");
    command.env_clear().env("PATH", PATH).env("LANG", "C.UTF-8").envs(proxies);
    Ok(exec::hand_over(command, format!("{json}\n").into_bytes(), timeout.to_duration())?)
}

/// Fails unless the program can be run, and only root or the service's own user can replace it.
pub fn check_program(program: &Path) -> Result<()> {
    let shown = program.display();
    let real = program
        .canonicalize()
        .with_context(|| format!("cannot find {shown}, the `command` under [notify]"))?;
    let file = real.metadata()?;
    ensure!(
        file.is_file() && file.mode() & EXECUTABLE != 0,
        "{shown} is not a program that can be run: use `chmod +x` on it, or correct `command` \
         under [notify]"
    );
    for path in real.ancestors().chain(program.ancestors()) {
        let found = path.metadata()?;
        let is_ours = [0, nix::unistd::geteuid().as_raw()].contains(&found.uid());
        let our_groups = [0, nix::unistd::getegid().as_raw()];
        let writers = if our_groups.contains(&found.gid()) { 0 } else { GROUP_WRITES };
        // In a sticky folder, such as /tmp, users can replace only their own files.
        let is_sticky = found.is_dir() && found.mode() & STICKY != 0;
        ensure!(
            is_ours && (is_sticky || found.mode() & (writers | OTHERS_WRITE) == 0),
            "sgpu does not run {shown}, because another user could change {} and so act as \
             root: use `chown root` and `chmod go-w` on it, or move the program",
            path.display()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_program_that_others_could_replace_is_refused() {
        let top = tempfile::tempdir_in("/tmp").unwrap();
        let [folder, program, link] = ["bin", "bin/to-chat", "link"].map(|to| top.path().join(to));
        fs::create_dir(&folder).unwrap();
        let fault = |path: &Path| check_program(path).err().map(|error| format!("{error:#}"));
        assert!(fault(&program).unwrap().contains("cannot find"));

        fs::write(&program, "").unwrap();
        symlink(&program, &link).unwrap();
        for (folder_mode, program_mode, expected) in [
            (0o755, 0o755, None),
            (0o1777, 0o755, None),
            (0o755, 0o644, Some("chmod +x")),
            (0o755, 0o757, Some("bin/to-chat and so act as root")),
            (0o777, 0o755, Some("bin and so act as root")),
        ] {
            fs::set_permissions(&folder, Permissions::from_mode(folder_mode)).unwrap();
            fs::set_permissions(&program, Permissions::from_mode(program_mode)).unwrap();
            for fault in [fault(&program), fault(&link)] {
                assert_eq!(fault.is_some(), expected.is_some(), "{fault:?}");
                assert!(fault.unwrap_or_default().contains(expected.unwrap_or_default()));
            }
        }
    }
}
