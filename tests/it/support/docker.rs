//! `tests/rig/docker`, for as long as a test lasts.

use super::*;

pub struct Docker {
    pub folder: TempDir,
}

impl Docker {
    pub fn up() -> Self {
        let docker = Self { folder: open_folder() };
        succeed(Command::new(repo("tests/rig/docker")).arg("up").arg(docker.folder.path()));
        docker
    }

    /// This engine can give its containers `/dev/kfd` and the files under `/dev/dri`.
    pub fn up_with_amd_devices() -> Self {
        let docker = Self { folder: open_folder() };
        let mut command = Command::new(repo("tests/rig/amd/with-devices"));
        succeed(command.arg(repo("tests/rig/docker")).arg("up").arg(docker.folder.path()));
        docker
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("sock")
    }

    pub fn host(&self) -> String {
        format!("unix://{}", self.socket().display())
    }

    #[track_caller]
    pub fn command(&self, line: &str) -> String {
        succeed(
            Command::new("docker").env("DOCKER_HOST", self.host()).args(line.split_whitespace()),
        )
        .trim()
        .to_owned()
    }

    /// The arguments that start a container.
    pub fn run_line(name: &str, flags: &str) -> String {
        format!("run --detach --network none --name {name} {flags} tiny:1 /bin/sleep 600")
    }

    /// Gives its process's id.
    pub fn run(&self, name: &str, flags: &str) -> String {
        self.command(&Self::run_line(name, flags));
        self.pid(name)
    }

    pub fn pid(&self, name: &str) -> String {
        self.command(&format!("inspect --format {{{{.State.Pid}}}} {name}"))
    }
}

impl Drop for Docker {
    fn drop(&mut self) {
        run(Command::new(repo("tests/rig/docker")).arg("down").arg(self.folder.path()));
    }
}

/// Some fields of the container that has a name.
#[track_caller]
pub fn container(listing: &Value, name: &str, keys: &str) -> Value {
    let found = listing["containers"].as_array().unwrap().iter().find(|each| each["name"] == name);
    found.map_or(Value::Null, |found| keys.split(' ').map(|key| found[key].clone()).collect())
}
