//! One machine with stand-in GPUs and no Slurm, whose hooks the test calls.

use super::*;

pub struct Node {
    folder: TempDir,
    has_amd_cards: bool,
}

impl Node {
    /// `gpus` is the stand-in's state, and `settings` follow the config's first keys.
    pub fn new(gpus: &str, settings: &str) -> Self {
        let node = Self { folder: open_folder(), has_amd_cards: false };
        fs::write(node.path("gpus"), format!("{gpus}\n")).unwrap();
        fs::write(node.path("slurm.conf"), "ClusterName=lab\n").unwrap();
        node.configure(settings);
        node
    }

    /// A node whose commands see the AMD stand-in's `cards` in /sys. That needs root.
    #[cfg(feature = "rig")]
    pub fn amd(cards: &str, settings: &str) -> Self {
        let node = Self { has_amd_cards: true, ..Self::new("", settings) };
        fs::write(node.path("amd-cards"), format!("{cards}\n")).unwrap();
        node
    }

    /// A node with both makes. `nvidia` and `amd` are the states of the two stand-ins.
    #[cfg(feature = "rig")]
    pub fn both_makes(nvidia: &str, amd: &str, settings: &str) -> Self {
        let node = Self::amd(&format!("driver nvidia=1\n{amd}"), settings);
        fs::write(node.path("gpus"), format!("{nvidia}\n")).unwrap();
        node
    }

    #[cfg(feature = "rig")]
    pub fn script_amd(&self, lines: &str) {
        script_gpus(&self.path("amd-cards"), lines);
    }

    /// Writes files of an InfiniBand port, such as `("counters/link_downed", "3")`. A new port is
    /// active, and its counters are 0. The first call must come before `start`. That needs root.
    #[cfg(feature = "rig")]
    pub fn script_infiniband(&self, adapter: &str, files: &[(&str, &str)]) {
        let port = self.path(&format!("class/infiniband/{adapter}/ports/1"));
        // The daemon must never find a file empty, so a text is padded and written over the last.
        let write = |name: &str, text: &str| {
            let mut options = fs::File::options();
            let file = options.create(true).write(true).truncate(false).open(port.join(name));
            file.unwrap().write_all(format!("{text:<24}\n").as_bytes()).unwrap();
        };
        if !port.exists() {
            fs::create_dir_all(port.join("counters")).unwrap();
            write("link_layer", "InfiniBand");
            write("state", "4: ACTIVE");
            for name in ["port_xmit_data", "port_rcv_data", "link_downed", "symbol_error"] {
                write(&format!("counters/{name}"), "0");
            }
        }
        for (name, text) in files {
            write(name, text);
        }
    }

    pub fn configure(&self, settings: &str) {
        let [state, socket] = ["state", "socket"].map(|name| self.path(name));
        let config = format!("state_dir = {state:?}\nsocket = {socket:?}\n{settings}\n");
        fs::write(self.path("sgpu.toml"), config).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// It reaches neither Slurm nor this machine's own Docker.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&*SGPU);
        if self.has_amd_cards {
            command = Command::new(repo("tests/rig/amd/run"));
            command.arg(&*AMD).arg(self.path("amd-cards")).arg(&*SGPU);
        } else if self.path("class").exists() {
            command = Command::new(repo("tests/rig/with-infiniband"));
            command.arg(self.path("class")).arg(&*SGPU);
        }
        command.args(arguments).env_clear().env("TZ", "UTC").env("PATH", self.folder.path());
        command
            .env("SGPU_CONFIG", self.path("sgpu.toml"))
            .env("SLURM_CONF", self.path("slurm.conf"));
        command.env("DOCKER_HOST", format!("unix://{}", self.path("docker.sock").display()));
        command.env("LD_LIBRARY_PATH", &*NVML).env("NVML_STANDIN_STATE", self.path("gpus"));
        command
    }

    pub fn sgpu(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments))
    }

    /// An answer from the daemon's own file, whatever a collector has.
    pub fn own(&self, arguments: &[&str]) -> Value {
        run(self.command(arguments).args(["--json", "--db"]).arg(self.path("state/sgpu.db"))).json()
    }

    pub fn start(&self) -> Service {
        let daemon = Service::start(&mut self.command(&["daemon"]), self.path("log"));
        wait_until("the daemon", || {
            // Until it listens, a collector would answer in its place.
            let listens = std::os::unix::net::UnixStream::connect(self.path("socket")).is_ok();
            let ran = self.sgpu(&["history"]);
            listens && ran.code == Some(0) && !ran.err.contains("still starting")
        });
        daemon
    }

    pub fn script(&self, lines: &str) {
        script_gpus(&self.path("gpus"), lines);
    }

    /// The hook of one of alice's jobs, with the variables of Slurm 22.05.
    pub fn hook_command(&self, kind: &str, job: u32, gpus: &str) -> Command {
        let mut command = self.command(&["hook", kind]);
        command.env("SLURM_JOB_ID", job.to_string()).env("SLURM_JOB_GPUS", gpus);
        command.env("CUDA_VISIBLE_DEVICES", gpus).env("SLURM_JOB_RESTART_COUNT", "0");
        command.env("SLURM_JOB_UID", "61001").env("SLURM_JOB_USER", "alice");
        command.env("SLURM_JOB_ACCOUNT", "vision").env("SLURM_JOB_PARTITION", "main");
        command
    }

    pub fn hook(&self, kind: &str, job: u32, gpus: &str) {
        succeed(&mut self.hook_command(kind, job, gpus));
    }

    /// Waits for the job's newest run to pass a test.
    #[track_caller]
    pub fn run_when(&self, job: u32, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || {
            let answer = self.sgpu(&["job", &job.to_string(), "--json"]).json();
            answer["runs"].as_array()?.last().filter(|run| test(run)).cloned()
        })
    }

    /// Runs a job until so many GPU-seconds are booked, and gives its run.
    pub fn hold(&self, job: u32, gpus: &str, gpu_seconds: f64) -> Value {
        self.hook("prolog", job, gpus);
        self.run_when(job, "its time", |run| number(&run["gpu_seconds"]) >= gpu_seconds);
        self.finish(job, gpus)
    }

    pub fn finish(&self, job: u32, gpus: &str) -> Value {
        self.hook("epilog", job, gpus);
        self.run_when(job, "its end", |run| !run["end"].is_null())
    }
}
