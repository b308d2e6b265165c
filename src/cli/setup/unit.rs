//! The daemon's systemd unit, for an sgpu that was installed without a package.

use std::fs;
use std::path::{Path, PathBuf};

use crate::slurm::hook_config::PlannedFile;

const TEMPLATE: &str = include_str!("../../../deploy/systemd/sgpu.service");
const LOCAL: &str = "etc/systemd/system/sgpu.service";
const PACKAGED: &str = "usr/lib/systemd/system/sgpu.service";

/// What setup does about the unit. An earlier unit is renamed and not deleted, since an admin may
/// have edited it.
#[derive(Default)]
pub struct UnitPlan {
    pub to_rename: Option<PathBuf>,
    pub write: Option<PlannedFile>,
}

pub fn backup_of(unit: &Path) -> PathBuf {
    unit.with_added_extension("sgpu-old")
}

/// Setup puts the program's path in quotes. The packages' scripts recognize its unit by that too.
/// A unit to which an admin has added flags or an environment counts as the admin's.
fn is_from_setup(unit: &str) -> bool {
    unit.lines().any(|line| line.starts_with("ExecStart=\"/") && line.ends_with("\" daemon"))
        && !unit.lines().any(|line| line.starts_with("Environment"))
}

/// Returns the unit that setup wrote, if systemd runs it in place of the package's.
pub fn shadowing(root: &Path) -> Option<PathBuf> {
    let local = root.join(LOCAL);
    let text = fs::read_to_string(&local).ok()?;
    (is_from_setup(&text) && root.join(PACKAGED).exists()).then_some(local)
}

pub fn plan(root: &Path, program: &Path) -> UnitPlan {
    if !root.join("run/systemd/system").exists() {
        return UnitPlan::default();
    }
    if root.join(PACKAGED).exists() {
        return UnitPlan { to_rename: shadowing(root), write: None };
    }
    let local = root.join(LOCAL);
    let text = TEMPLATE.replace("/usr/bin/sgpu", &format!("{program:?}"));
    let to_rename = match fs::read_to_string(&local) {
        Ok(old) if old != text && is_from_setup(&old) => Some(local.clone()),
        // The unit is up to date, or was written by the site, or is masked.
        _ if local.symlink_metadata().is_ok() => return UnitPlan::default(),
        _ => None,
    };
    UnitPlan { to_rename, write: Some(PlannedFile { path: local, text, is_program: false }) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setups_unit_is_replaced_by_a_newer_one_and_the_sites_own_stays() {
        let stale = "[Service]\nExecStart=\"/usr/local/bin/sgpu\" daemon\n";
        let sites = "[Service]\nExecStart=/opt/sgpu daemon\n";
        let current = TEMPLATE.replace("/usr/bin/sgpu", "\"/opt/sgpu\"");
        assert!(is_from_setup(&current) && !is_from_setup(TEMPLATE));
        let with_flags = stale.replace("daemon", "daemon --config /opt/sgpu.toml");
        let with_environment = format!("{stale}Environment=PATH=/opt/slurm/bin\n");
        for (case, local, has_package, renames, writes) in [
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
            for (path, text) in
                [(LOCAL, local), (PACKAGED, packaged), ("run/systemd/system/x", None)]
            {
                let path = root.path().join(path);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                if let Some(text) = text {
                    fs::write(path, text).unwrap();
                }
            }
            let plan = plan(root.path(), "/opt/sgpu".as_ref());
            assert_eq!(plan.to_rename.is_some(), renames, "{case}");
            assert_eq!(plan.write.is_some(), writes, "{case}");
        }
    }
}
