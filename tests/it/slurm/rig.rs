//! `tests/rig/slurm-rig`, with sgpu installed on it. Each host has its own config and state.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

pub struct Rig {
    folder: TempDir,
    /// False for the machine's own Slurm.
    has_own_slurm: bool,
}

/// Where each host of the rig sees Slurm's `bin` and `sbin`.
pub const SLURM_PREFIX: &str = "/run/slurm-prefix";

/// The prefix of Debian 13's Slurm, which is downloaded on first use.
static SLURM_24_11: LazyLock<String> = LazyLock::new(|| {
    let prefix = format!("{}/slurm-24.11", env!("CARGO_TARGET_TMPDIR"));
    succeed(Command::new(repo("tests/rig/slurm-trixie")).arg(&prefix));
    prefix
});

impl Rig {
    /// Starts the machine's own Slurm, or the one that `SGPU_TEST_SLURM` names: `24.11`, or the
    /// prefix of any build. `options` are slurm-rig's variables.
    pub fn up(options: &[(&str, &str)]) -> Self {
        match std::env::var("SGPU_TEST_SLURM").as_deref() {
            Ok("24.11") => Self::start(&SLURM_24_11, options),
            Ok("") | Err(_) => Self::start("/usr", options),
            Ok(prefix) => Self::start(prefix, options),
        }
    }

    /// Starts the machine's own Slurm, for a test that needs one of its plugins.
    pub fn up_installed(options: &[(&str, &str)]) -> Self {
        Self::start("/usr", options)
    }

    /// As [`Self::up`], but dgx2 has AMD cards.
    pub fn up_with_amd(options: &[(&str, &str)]) -> Self {
        Self::up(&[&[("RIG_AMD", AMD.to_str().unwrap())], options].concat())
    }

    /// As [`Self::up`], for a test that needs Slurm 24.11 or later.
    pub fn up_recent(options: &[(&str, &str)]) -> Self {
        match std::env::var("SGPU_TEST_SLURM").as_deref() {
            Ok("") | Err(_) => Self::start(&SLURM_24_11, options),
            Ok(_) => Self::up(options),
        }
    }

    fn start(prefix: &str, options: &[(&str, &str)]) -> Self {
        let rig = Self { folder: open_folder(), has_own_slurm: prefix != "/usr" };
        fs::create_dir_all(rig.path("rig/etc/sgpu")).unwrap();
        symlink("/run/sgpu.toml", rig.path("rig/etc/sgpu/sgpu.toml")).unwrap();
        // A copy made by this process would be open for writing in the children of other tests.
        let programs = [SGPU.as_str().into(), repo("slurm/sgpu-hook"), repo("tests/rig/gpu-work")];
        succeed(Command::new("install").args(programs).arg(rig.path("")));
        let hook = rig.path("sgpu-hook");
        let mut up = rig.script("up", &[]);
        up.env("RIG_PREFIX", prefix);
        succeed(up.env("RIG_PROLOG", &hook).env("RIG_EPILOG", &hook).envs(options.iter().copied()));
        for host in ["head", "dgx1", "dgx2"] {
            rig.configure(host, "");
        }
        for node in ["dgx1", "dgx2"] {
            fs::create_dir_all(rig.run_file(node, "gpus")).unwrap();
            // An AMD node has its cards from the start, since slurmd may look for them.
            if !rig.run_file(node, "gpus/state").exists() {
                rig.set_gpus(node, "gpu 0-7");
            }
        }
        rig
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A file in a host's /run.
    pub fn run_file(&self, host: &str, name: &str) -> PathBuf {
        self.path(&format!("rig/{host}/run/{name}"))
    }

    pub fn configure(&self, host: &str, settings: &str) {
        let config = format!("state_dir = \"/run/sgpu-state\"\n{settings}\n");
        fs::write(self.run_file(host, "sgpu.toml"), config).unwrap();
    }

    pub fn set_gpus(&self, node: &str, state: &str) {
        let file = self.run_file(node, "gpus/state");
        fs::write(&file, format!("{state}\n")).unwrap();
        fs::set_permissions(file, fs::Permissions::from_mode(0o666)).unwrap();
    }

    fn script(&self, verb: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(repo("tests/rig/slurm-rig"));
        command.arg(verb).arg(self.path("rig")).args(arguments).current_dir(self.path(""));
        command
    }

    /// `stop` or `start` for one of Slurm's daemons.
    pub fn control(&self, verb: &str, daemon: &str) {
        succeed(&mut self.script(verb, &[daemon]));
    }

    /// A command on a host. Its process is the program's own, so it can be signalled.
    pub fn command(&self, host: &str, user: &str, words: &[&str]) -> Command {
        let holder = fs::read_to_string(self.path(&format!("rig/{host}/holder"))).unwrap();
        let home = if user == "root" { self.path("") } else { self.path("rig/home").join(user) };
        let mut command = Command::new("nsenter");
        command.args(["--target", holder.split(' ').next().unwrap(), "--net", "--uts", "--mount"]);
        command.arg(format!("--wdns={}", home.display()));
        command.args(["setpriv", "--reuid", user, "--regid", user, "--init-groups"]).args(words);
        command.env_clear().env("HOME", home).env("USER", user).env("TZ", "UTC");
        let mut path = self.path("").display().to_string();
        if self.has_own_slurm {
            path += &format!(":{SLURM_PREFIX}/sbin:{SLURM_PREFIX}/bin");
        }
        command.env("PATH", format!("{path}:/usr/local/bin:/usr/sbin:/usr/bin:/bin"));
        command.env("SLURM_CONF", self.path("rig/slurm.conf")).env("SLURM_TIME_FORMAT", "%s");
        command
    }

    /// Runs a command line, split at spaces, as root on the head node.
    #[track_caller]
    pub fn slurm(&self, line: &str) -> String {
        succeed(&mut self.command("head", "root", &line.split(' ').collect::<Vec<_>>()))
    }

    pub fn sgpu(&self, host: &str, user: &str, arguments: &str) -> Ran {
        run(self.command(host, user, &["sgpu"]).args(arguments.split_whitespace()))
    }

    /// Runs curl on the head node, inside the rig's network.
    pub fn curl(&self, arguments: &[&str]) -> String {
        run(self.command("head", "root", &["curl", "--silent"]).args(arguments)).out
    }

    /// Starts a daemon, and does not wait for it.
    pub fn start_daemon(&self, host: &str) -> Service {
        let mut command = self.command(host, "root", &["sgpu", "daemon"]);
        command.env("LD_LIBRARY_PATH", &*NVML).env("NVML_STANDIN_STATE", "/run/gpus/state");
        Service::start(&mut command, self.path(&format!("{host}.log")))
    }

    pub fn daemon(&self, host: &str) -> Service {
        let daemon = self.start_daemon(host);
        wait_until("the daemon", || {
            // Until it listens, a collector would answer in its place.
            let listens = UnixStream::connect(self.run_file(host, "sgpu/sgpu.sock")).is_ok();
            let ran = self.sgpu(host, "root", "history");
            listens && ran.code == Some(0) && !ran.err.contains("still starting")
        });
        daemon
    }

    /// Gives the job's id.
    #[track_caller]
    pub fn submit(&self, user: &str, flags: &str, script: &str) -> String {
        let mut command = self.command("head", user, &["sbatch", "--parsable", "--wrap", script]);
        succeed(command.args(flags.split(' '))).trim().to_owned()
    }

    pub fn await_state(&self, job: &str, state: &str) {
        let line = format!("squeue -h -t all -j {job} -o %T");
        wait_until(state, || self.slurm(&line).lines().all(|line| line == state));
    }

    /// Waits for the job's runs, as root sees them on a host, to pass a test.
    #[track_caller]
    pub fn runs_when(
        &self,
        host: &str,
        job: &str,
        what: &str,
        test: impl Fn(&[Value]) -> bool,
    ) -> Value {
        let mut last = Shown(Value::Null);
        wait_until(what, || {
            last.0 = self.sgpu(host, "root", &format!("job {job} --json")).json()["runs"].take();
            last.0.as_array().is_some_and(|runs| !runs.is_empty() && test(runs))
        });
        last.0.take()
    }

    /// Waits until so many GPU-seconds are booked to the job's newest run, and gives that.
    #[track_caller]
    pub fn running(&self, host: &str, job: &str, gpu_seconds: f64) -> Value {
        let ready = |run: &Value| {
            run["end"].is_null()
                && run["name"].is_string()
                && number(&run["gpu_seconds"]) >= gpu_seconds
        };
        let runs =
            self.runs_when(host, job, "a running job", |runs| runs.last().is_some_and(ready));
        runs.as_array().unwrap().last().unwrap().clone()
    }

    /// Waits until the job has at least so many runs, all with their end and final state.
    #[track_caller]
    pub fn ended_runs(&self, host: &str, job: &str, count: usize) -> Value {
        let is_over = |run: &Value| run["end"].is_string() && run["state"].is_string();
        let runs = self.runs_when(host, job, "the end", |runs| {
            runs.len() >= count && runs.iter().all(is_over)
        });
        assert_eq!(runs.as_array().unwrap().len(), count, "{runs:#}");
        runs
    }

    #[track_caller]
    pub fn ended(&self, host: &str, job: &str) -> Value {
        self.ended_runs(host, job, 1)[0].take()
    }

    /// This week's books, which must balance.
    #[track_caller]
    pub fn report(&self, host: &str) -> Value {
        let report = self.sgpu(host, "root", "report --since yesterday --json").json();
        assert_balanced(&report);
        report
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        run(&mut self.script("down", &[]));
        for log in ["slurmctld", "dgx1", "dgx2"].iter().filter(|_| std::thread::panicking()) {
            let text =
                fs::read_to_string(self.path(&format!("rig/log/{log}.log"))).unwrap_or_default();
            text.lines()
                .filter(|line| line.contains("error"))
                .for_each(|line| eprintln!("{log}: {line}"));
        }
    }
}

/// Printed if the wait for it fails.
struct Shown(Value);

impl Drop for Shown {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the last answer: {}", self.0);
        }
    }
}
