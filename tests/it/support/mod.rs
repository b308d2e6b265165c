#[cfg(feature = "rig")]
mod docker;
#[cfg(feature = "rig")]
mod fake_clock;
mod node;
#[cfg(feature = "rig")]
mod podman;
#[cfg(feature = "rig")]
mod postgres;
#[cfg(feature = "rig")]
mod terminal;
pub mod wire;

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

#[cfg(feature = "rig")]
pub use docker::{Docker, container};
#[cfg(feature = "rig")]
pub use fake_clock::FakeClock;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
pub use node::Node;
#[cfg(feature = "rig")]
pub use podman::Podman;
#[cfg(feature = "rig")]
pub use postgres::Postgres;
use serde_json::Value;
use tempfile::TempDir;
#[cfg(feature = "rig")]
pub use terminal::{Terminal, dots};

/// The program under test. `SGPU_TEST_PROGRAM` names another build, such as an earlier release.
pub static SGPU: LazyLock<String> = LazyLock::new(|| {
    std::env::var("SGPU_TEST_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_sgpu").to_owned())
});

pub fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The folder of the stand-in NVML.
pub static NVML: LazyLock<PathBuf> = LazyLock::new(|| build_stand_in("nvml", "libnvidia-ml.so.1"));

/// The folder of the stand-in for AMD's files in /sys.
pub static AMD: LazyLock<PathBuf> = LazyLock::new(|| build_stand_in("amd", "amd-standin"));

fn build_stand_in(name: &str, file: &str) -> PathBuf {
    // Other test processes may be building it too.
    let draft = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    succeed(Command::new(repo(&format!("tests/rig/{name}/build"))).arg(draft.path()));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&folder).unwrap();
    fs::rename(draft.path().join(file), folder.join(file)).unwrap();
    folder
}

/// A folder that other users can enter, with a path short enough for sockets.
pub fn open_folder() -> TempDir {
    let folder = tempfile::Builder::new().prefix("sgpu").tempdir_in("/tmp").unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
    folder
}

pub fn write_secret(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
}

pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut test: impl FnMut() -> bool) {
    wait_for(what, || test().then_some(()));
}

pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok().out).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, code: i32, words: &[&str]) {
        assert_eq!(self.code, Some(code), "{}{}", self.out, self.err);
        says(&self.err, words);
    }
}

#[track_caller]
pub fn says(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

impl From<Output> for Ran {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [out, err] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: status.code(), out, err }
    }
}

pub fn run(command: &mut Command) -> Ran {
    command.stdin(Stdio::null()).output().unwrap().into()
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    run(command).ok().out
}

/// Adds lines to the stand-in's timeline, from now on. `gpu-work` takes the same lock.
pub fn script_gpus(state: &Path, lines: &str) {
    let mut file = fs::File::options().append(true).open(state).unwrap();
    file.lock().unwrap();
    file.write_all(format!("at {:.6}\n{lines}\n", now()).as_bytes()).unwrap();
}

/// A process that ends with the test. Its log is shown if the test fails.
pub struct Service {
    child: Child,
    log: PathBuf,
}

impl Service {
    pub fn start(command: &mut Command, log: PathBuf) -> Self {
        let file = fs::File::options().create(true).append(true).open(&log).unwrap();
        let command = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        Self { child: command.spawn().unwrap(), log }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Gives the exit code.
    pub fn stop(mut self, signal: Signal) -> Option<i32> {
        self.signal(signal);
        self.child.wait().unwrap().code()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.log.display(), self.log());
        }
    }
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[track_caller]
pub fn near(value: &Value, expected: f64, tolerance: f64) {
    assert!(
        (number(value) - expected).abs() <= tolerance,
        "{value} is not {expected} ± {tolerance}"
    );
}

/// A number, or each of a list, to the nearest whole: sums are kept in milliseconds.
pub fn whole(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(whole).collect(),
        _ => value.as_f64().map(|number| number.round() as i64).into(),
    }
}

/// An instant, in seconds since 1970.
#[track_caller]
pub fn seconds(value: &Value) -> f64 {
    let at = chrono::DateTime::parse_from_rfc3339(value.as_str().unwrap()).unwrap();
    at.timestamp_millis() as f64 / 1000.0
}

/// One field of each object in a list.
pub fn each(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

/// The two equations of the books, and that the groups add up to the total.
#[track_caller]
pub fn assert_balanced(report: &Value) {
    let total = &report["total"];
    let sum = |keys: [&str; 3]| keys.map(|key| number(&total[key])).iter().sum::<f64>();
    let parts = ["unavailable_gpu_seconds", "unallocated_gpu_seconds", "gpu_seconds"];
    near(&total["capacity_gpu_seconds"], sum(parts), 0.001);
    let held = ["busy_gpu_seconds", "idle_gpu_seconds", "unmeasured_gpu_seconds"];
    near(&total["gpu_seconds"], sum(held), 0.001);
    assert!(parts.iter().chain(&held).all(|key| number(&total[key]) >= 0.0), "{total}");
    let groups = report["groups"].as_array().unwrap().iter();
    near(&total["gpu_seconds"], groups.map(|group| number(&group["gpu_seconds"])).sum(), 0.001);
}

/// For what a user reads on a node that has only AMD cards.
#[cfg(feature = "rig")]
#[track_caller]
pub fn assert_no_word_of_nvidia(text: &str) {
    for word in ["NVIDIA", "nvidia", "NVML", "CUDA", "XID", "MIG", "GPM"] {
        assert!(!text.contains(word), "{word:?} is in:\n{text}");
    }
}
