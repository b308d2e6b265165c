//! The job, container or user that a cgroup's path names.

use crate::model::{RawJobId, Uid};

const SLUID_LENGTH: usize = 14;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CgroupJob {
    Id(RawJobId),
    /// Slurm 26.05 and later name a job's cgroup by its SLUID.
    Sluid(String),
}

/// Gives the job in a cgroup path, and the path up to the job's own folder. Sites rename the slice
/// and containers add a prefix, so this matches single components and not the whole path.
pub fn job_in(path: &str) -> Option<(CgroupJob, String)> {
    let parts: Vec<&str> = path.split('/').collect();
    // Users can make folders of any name under their own slice.
    if parts.contains(&"user.slice") {
        return None;
    }
    let slurm_part = parts.iter().position(|part| {
        (part.starts_with("slurm") && !part.ends_with(".slice"))
            || part.ends_with("slurmstepd.scope")
    })?;
    let job_part =
        (slurm_part + 1..parts.len()).find(|job_part| !parts[*job_part].starts_with("uid_"))?;
    let name = match parts[job_part].strip_prefix("job_") {
        Some(id) => CgroupJob::Id(id.parse().ok()?),
        None if parts[job_part].len() == SLUID_LENGTH && parts[job_part].starts_with('s') => {
            CgroupJob::Sluid(parts[job_part].to_owned())
        }
        None => return None,
    };
    Some((name, parts[..=job_part].join("/").trim_start_matches('/').to_owned()))
}

/// Gives the short id of the container in a cgroup path. The path may have `docker/ID`,
/// `docker-ID.scope` or `libpod-ID.scope`.
pub fn container_in(path: &str) -> Option<String> {
    let is_id = |word: &&str| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    path.split(['/', '-', '.']).find(is_id).map(|id| id[..12].to_owned())
}

/// The user whose slice a cgroup is in.
pub fn user_in(path: &str) -> Option<Uid> {
    path.split('/')
        .find_map(|part| part.strip_prefix("user-")?.strip_suffix(".slice")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_known_by_its_id() {
        let id = "0123456789abcdef".repeat(4);
        for path in [
            format!("/docker/{id}"),
            format!("/system.slice/docker-{id}.scope"),
            format!("/user.slice/libpod-{id}.scope/container"),
        ] {
            assert_eq!(container_in(&path).as_deref(), Some("0123456789ab"));
        }
        assert_eq!(container_in("/system.slice/docker.service"), None);
    }

    #[test]
    fn the_job_is_found_in_every_layout() {
        let id = |id| Some(CgroupJob::Id(RawJobId(id)));
        for (path, job) in [
            ("/slurm/uid_61001/job_4/step_batch/task_0", id(4)),
            ("/slurm_dgx1/uid_61001/job_1/step_0", id(1)),
            ("/system.slice/slurmstepd.scope/job_12/step_0/user/task_0", id(12)),
            (
                "/docker/ab/slurm.slice/dgx1_slurmstepd.scope/job_7/step_extern/user/task_special",
                id(7),
            ),
            (
                "/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0",
                Some(CgroupJob::Sluid("sEKNKTV3WPV500".into())),
            ),
            ("/system.slice/slurmstepd.scope/system", None),
            ("/system.slice/slurmd.service", None),
            ("/user.slice/user-1000.slice/user@1000.service/slurm/job_4", None),
            ("/", None),
        ] {
            assert_eq!(job_in(path).map(|(name, _)| name), job, "{path}");
        }
    }
}
