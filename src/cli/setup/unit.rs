//! The daemon's systemd unit, for an sgpu that was installed without a package.

use std::fs;
use std::path::{Path, PathBuf};

use crate::slurm::hook_config::Wanted;

const TEMPLATE: &str = include_str!("../../../deploy/systemd/sgpu.service");
const OWN: &str = "etc/systemd/system/sgpu.service";
const PACKAGED: &str = "usr/lib/systemd/system/sgpu.service";

/// What setup does about the unit. An earlier one is renamed and not deleted, since an admin may have edited it.
#[derive(Default)]
pub struct Plan {
    pub set_aside: Option<PathBuf>,
    pub write: Option<Wanted>,
}

pub fn backup_of(unit: &Path) -> PathBuf {
    unit.with_added_extension("sgpu-old")
}

/// Setup puts the program's path in quotes. The packages' scripts know its unit by that too.
/// One to which an admin has added flags or an environment is theirs.
fn is_from_setup(unit: &str) -> bool {
    unit.lines().any(|line| line.starts_with("ExecStart=\"/") && line.ends_with("\" daemon"))
        && !unit.lines().any(|line| line.starts_with("Environment"))
}

/// A unit that setup wrote, which systemd runs in place of the package's.
pub fn shadowing(root: &Path) -> Option<PathBuf> {
    let own = root.join(OWN);
    let text = fs::read_to_string(&own).ok()?;
    (is_from_setup(&text) && root.join(PACKAGED).exists()).then_some(own)
}

pub fn plan(root: &Path, program: &Path) -> Plan {
    if !root.join("run/systemd/system").exists() {
        return Plan::default();
    }
    if root.join(PACKAGED).exists() {
        return Plan { set_aside: shadowing(root), write: None };
    }
    let own = root.join(OWN);
    let text = TEMPLATE.replace("/usr/bin/sgpu", &format!("{program:?}"));
    let set_aside = match fs::read_to_string(&own) {
        Ok(old) if old != text && is_from_setup(&old) => Some(own.clone()),
        // It is up to date, or the site's own, or masked.
        _ if own.symlink_metadata().is_ok() => return Plan::default(),
        _ => None,
    };
    Plan { set_aside, write: Some(Wanted { path: own, text, is_program: false }) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setups_unit_gives_way_to_a_newer_one_and_the_sites_own_stays() {
        let stale = "[Service]\nExecStart=\"/usr/local/bin/sgpu\" daemon\n";
        let sites = "[Service]\nExecStart=/opt/sgpu daemon\n";
        let current = TEMPLATE.replace("/usr/bin/sgpu", "\"/opt/sgpu\"");
        assert!(is_from_setup(&current) && !is_from_setup(TEMPLATE));
        let with_flags = stale.replace("daemon", "daemon --config /opt/sgpu.toml");
        let with_environment = format!("{stale}Environment=PATH=/opt/slurm/bin\n");
        for (case, own, has_package, sets_aside, writes) in [
            ("a first setup", None, false, false, true),
            ("a second one", Some(current.as_str()), false, false, false),
            ("an upgrade without a package", Some(stale), false, true, true),
            ("a package came later", Some(stale), true, true, false),
            ("an admin added flags", Some(with_flags.as_str()), true, false, false),
            ("or an environment", Some(with_environment.as_str()), true, false, false),
            ("a package alone", None, true, false, false),
            ("the site's own", Some(sites), false, false, false),
            ("the site's own over a package", Some(sites), true, false, false),
        ] {
            let root = tempfile::tempdir().unwrap();
            let packaged = has_package.then_some(TEMPLATE);
            for (path, text) in [(OWN, own), (PACKAGED, packaged), ("run/systemd/system/x", None)] {
                let path = root.path().join(path);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                if let Some(text) = text {
                    fs::write(path, text).unwrap();
                }
            }
            let plan = plan(root.path(), "/opt/sgpu".as_ref());
            assert_eq!(plan.set_aside.is_some(), sets_aside, "{case}");
            assert_eq!(plan.write.is_some(), writes, "{case}");
        }
    }
}
