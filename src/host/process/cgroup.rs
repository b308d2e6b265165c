//! The job, container or user that a cgroup's path names.

use crate::model::{RawJobId, Uid};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobName {
    Id(RawJobId),
    /// From Slurm 26.05.
    Sluid(String),
}

/// The job in a cgroup path, and the path up to the job's own folder. Sites rename the slice
/// and containers add a prefix, so components are matched and not the whole.
pub fn job_in(path: &str) -> Option<(JobName, String)> {
    let parts: Vec<&str> = path.split('/').collect();
    // Users can make folders of any name under their own slice.
    if parts.contains(&"user.slice") {
        return None;
    }
    let slurm = parts.iter().position(|part| {
        part.starts_with("slurm") && !part.ends_with(".slice") || part.ends_with("slurmstepd.scope")
    })?;
    let at = (slurm + 1..parts.len()).find(|at| !parts[*at].starts_with("uid_"))?;
    let name = match parts[at].strip_prefix("job_") {
        Some(id) => JobName::Id(id.parse().ok()?),
        None if parts[at].len() == 14 && parts[at].starts_with('s') => {
            JobName::Sluid(parts[at].to_owned())
        }
        None => return None,
    };
    Some((name, parts[..=at].join("/").trim_start_matches('/').to_owned()))
}

/// The short id of the container in a cgroup path: `docker/ID`, `docker-ID.scope`, `libpod-ID.scope`.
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
        let id = |id| Some(JobName::Id(RawJobId(id)));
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
                Some(JobName::Sluid("sEKNKTV3WPV500".into())),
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
