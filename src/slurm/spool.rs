//! The files through which the hooks report jobs to the daemon.
//! A file is kept until its event is in the database.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::text;
use crate::config;
use crate::model::{Clocks, Grant, Hook, HookKind, Job, Portion};
use crate::sys::atomic_write::{self, Durability};

/// Only these variables are stored: the rest of an environment may hold secrets.
const VARIABLES: [&str; 14] = [
    "SLURM_JOB_ID",
    "SLURM_JOB_UID",
    "SLURM_JOB_USER",
    "SLURM_JOB_ACCOUNT",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_GPUS",
    "SLURM_JOB_RESTART_COUNT",
    "SLURM_JOB_START_TIME",
    "SLURM_JOB_SLUID",
    "SLURM_JOB_EXIT_CODE2",
    "SLURMD_NODENAME",
    "SLURM_CLUSTER_NAME",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
];
const MAX_VALUE_BYTES: usize = 8192;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// One hook event, as it is written to disk. A newer daemon must be able to read an older hook's
/// file, so never rename a field, and give each new field a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpoolFile {
    pub kind: HookKind,
    pub clocks: Clocks,
    pub boot_id: Option<String>,
    variables: BTreeMap<String, String>,
}

impl SpoolFile {
    pub fn from_environment(kind: HookKind, clocks: Clocks, boot_id: Option<String>) -> Self {
        let value =
            |name: &str| std::env::var_os(name).filter(|value| value.len() <= MAX_VALUE_BYTES);
        let variables = VARIABLES.iter().filter_map(|name| {
            Some(((*name).to_owned(), value(name)?.to_string_lossy().into_owned()))
        });
        Self { kind, clocks, boot_id, variables: variables.collect() }
    }

    fn get(&self, name: &str) -> &str {
        self.variables.get(name).map_or("", String::as_str)
    }

    /// True if the hook's environment lists any GPU.
    pub fn names_gpus(&self) -> bool {
        ["SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"].iter().any(|name| !self.get(name).is_empty())
    }

    pub fn node(&self) -> Option<String> {
        text::word(self.get("SLURMD_NODENAME"))
    }

    pub fn cluster(&self) -> Option<String> {
        text::word(self.get("SLURM_CLUSTER_NAME"))
    }

    pub fn hook(&self) -> Result<Hook> {
        // After a requeue, an Epilog already has the next run's count.
        let restart = if self.kind == HookKind::Prolog {
            self.get("SLURM_JOB_RESTART_COUNT").parse().ok()
        } else {
            None
        };
        let job = Job {
            raw_id: self
                .get("SLURM_JOB_ID")
                .parse()
                .ok()
                .context("SLURM_JOB_ID is not a job id")?,
            uid: self.get("SLURM_JOB_UID").parse().ok(),
            user: text::word(self.get("SLURM_JOB_USER")),
            account: text::word(self.get("SLURM_JOB_ACCOUNT")),
            partition: text::word(self.get("SLURM_JOB_PARTITION")),
            restart,
            slurm_start: text::instant(self.get("SLURM_JOB_START_TIME")),
            // Slurm also gives 0:0 for a job that was cancelled or timed out.
            exit_code: text::exit_code(self.get("SLURM_JOB_EXIT_CODE2"))
                .filter(|code| code != "0:0"),
            ..Job::default()
        };
        let grants = self.grants()?;
        let percent = self
            .get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
            .parse()
            .ok()
            .filter(|percent| (1..=100).contains(percent));
        Ok(Hook {
            kind: self.kind,
            job,
            grants,
            portion: percent.map(Portion::MpsPercent),
            sluid: text::word(self.get("SLURM_JOB_SLUID")),
        })
    }

    fn grants(&self) -> Result<Vec<Grant>> {
        let list = |name: &str| text::split_outside_brackets(self.get(name)).collect::<Vec<&str>>();
        let indices = list("SLURM_JOB_GPUS");
        let names = list("CUDA_VISIBLE_DEVICES");
        // The two lists can be paired only if they are equally long.
        let is_paired = names.len() == indices.len();
        let mut grants: Vec<Grant> = Vec::new();
        for (position, index) in indices.iter().enumerate() {
            let index =
                Some(index.parse().ok().context("SLURM_JOB_GPUS is not a list of numbers")?);
            let visible_as = if is_paired { Some(names[position].to_owned()) } else { None };
            if grants.iter().all(|grant| grant.index != index) {
                grants.push(Grant { index, visible_as });
            }
        }
        Ok(grants)
    }
}

pub struct Spool {
    state_dir: PathBuf,
}

impl Spool {
    pub fn new(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.to_owned() }
    }

    fn folder(&self) -> PathBuf {
        self.state_dir.join("spool")
    }

    /// The socket through which a hook wakes the daemon when there is a new file.
    pub fn wake_socket(&self) -> PathBuf {
        self.state_dir.join("bell")
    }

    pub fn has_listener(&self) -> bool {
        UnixDatagram::unbound()
            .and_then(|wake_socket| wake_socket.connect(self.wake_socket()))
            .is_ok()
    }

    /// Stops reading the folder once it has counted that many files.
    pub fn has_at_least(&self, files: usize) -> bool {
        fs::read_dir(self.folder()).is_ok_and(|entries| entries.take(files).count() == files)
    }

    /// There is no fsync: a busy disk must not delay a job, and the daemon commits the event
    /// within a second.
    pub fn write(&self, file: &SpoolFile) -> io::Result<()> {
        let folder = self.folder();
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let path = folder.join(format!("{}-{}.json", file.clocks.wall, std::process::id()));
        atomic_write::write(&path, &serde_json::to_vec(file)?, 0o600, Durability::Unsynced)?;
        // The error is ignored: if no daemon is running, the next one will find the file.
        let _ = UnixDatagram::unbound().and_then(|wake_socket| {
            wake_socket.set_nonblocking(true)?;
            wake_socket.send_to(&[0], self.wake_socket())
        });
        Ok(())
    }

    pub fn files(&self) -> io::Result<Vec<PathBuf>> {
        let entries = match fs::read_dir(self.folder()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let files = entries
            .filter_map(Result::ok)
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        Ok(files
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
            .collect())
    }

    pub fn read(path: &Path) -> Result<SpoolFile> {
        Ok(serde_json::from_str(&config::read_text(path, MAX_FILE_BYTES)?)?)
    }

    /// Renames a file that cannot be used, so that it is not read again. Returns its new path.
    pub fn set_aside(path: &Path) -> io::Result<PathBuf> {
        let aside = path.with_extension("bad");
        fs::rename(path, &aside).map(|()| aside)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{BootMs, UnixMs};

    fn hook(kind: HookKind, variables: &[(&str, &str)]) -> Result<Hook> {
        let variables = [("SLURM_JOB_ID", "7")]
            .iter()
            .chain(variables)
            .map(|(name, value)| (name.to_string(), value.to_string()));
        let clocks = Clocks { wall: UnixMs(0), boot: BootMs(0) };
        SpoolFile { kind, clocks, boot_id: None, variables: variables.collect() }.hook()
    }

    #[test]
    fn uuids_pair_with_indices_and_an_epilogs_restart_count_is_ignored() {
        let variables = [
            ("SLURM_JOB_GPUS", "2,4"),
            ("CUDA_VISIBLE_DEVICES", "2,MIG-x"),
            ("SLURM_JOB_RESTART_COUNT", "1"),
        ];
        let prolog = hook(HookKind::Prolog, &variables).unwrap();
        let grants: Vec<_> =
            prolog.grants.iter().map(|grant| (grant.index.unwrap().0, grant.uuid())).collect();
        assert_eq!((grants, prolog.job.restart), (vec![(2, None), (4, Some("MIG-x"))], Some(1)));
        assert_eq!(hook(HookKind::Epilog, &variables).unwrap().job.restart, None);
    }

    #[test]
    fn malformed_variables_are_refused() {
        assert!(hook(HookKind::Prolog, &[("SLURM_JOB_ID", "../x")]).is_err());
        assert!(hook(HookKind::Prolog, &[("SLURM_JOB_GPUS", "0,-1")]).is_err());
    }
}
