//! Podman as one user, with all its files in a folder.

use std::os::unix::fs::chown;

use super::*;

pub struct Podman {
    folder: PathBuf,
    uid: u32,
    has_amd_devices: bool,
}

impl Podman {
    pub fn new(node: &Node, uid: u32) -> Self {
        Self { folder: node.path("podman"), uid, has_amd_devices: false }.with_image()
    }

    /// This engine can give its containers `/dev/kfd` and the files under `/dev/dri`.
    pub fn with_amd_devices(node: &Node, uid: u32) -> Self {
        Self { folder: node.path("podman"), uid, has_amd_devices: true }.with_image()
    }

    fn with_image(self) -> Self {
        let sleep = self.folder.join("image/bin/sleep");
        succeed(Command::new("install").args(["-D", "/bin/busybox"]).arg(sleep));
        let to_archive = ["-C", "image", "-cf", "image.tar", "."];
        succeed(Command::new("tar").args(to_archive).current_dir(&self.folder));
        chown(&self.folder, Some(self.uid), Some(self.uid)).unwrap();
        succeed(&mut self.command("import image.tar tiny:1"));
        self
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new("setpriv");
        if self.has_amd_devices {
            command = Command::new(repo("tests/rig/amd/with-devices"));
            command.arg("setpriv");
        }
        command
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/bin")
            .env("HOME", &self.folder)
            .env("XDG_RUNTIME_DIR", &self.folder)
            .current_dir(&self.folder);
        let start = format!(
            "--reuid {0} --regid {0} --clear-groups podman --root store --runroot run \
             --storage-driver vfs --runtime runc --cgroup-manager cgroupfs --events-backend none \
             --tmpdir",
            self.uid
        );
        command.args(start.split(' ')).arg(self.folder.join("tmp")).args(line.split_whitespace());
        command
    }

    pub fn run(&self, name: &str, flags: &str) {
        succeed(&mut self.command(&format!(
            "run --detach --ulimit nofile=512:512 --ulimit nproc=512:512 --network none \
             --name {name} {flags} tiny:1 /bin/sleep 600"
        )));
    }

    pub fn pid(&self, name: &str) -> String {
        let line = format!("inspect --format {{{{.State.Pid}}}} {name}");
        succeed(&mut self.command(&line)).trim().to_owned()
    }

    /// Serves Podman's socket until `sgpu containers --json` has answered from it.
    pub fn listing(&self, node: &Node) -> Value {
        let host = format!("unix://{}", self.folder.join("sock").display());
        let mut serve = self.command(&format!("system service --time 60 {host}"));
        let _service = Service::start(&mut serve, node.path("log"));
        let ran = wait_for("Podman", || {
            Some(run(node.command(&["containers", "--json"]).env("DOCKER_HOST", &host)))
                .filter(|ran| ran.code == Some(0))
        });
        ran.json()
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        run(&mut self.command("rm --all --force --time 0"));
        // This ends the process that holds a rootless user's namespace.
        run(&mut self.command("system migrate"));
    }
}
