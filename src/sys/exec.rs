//! Runs other programs, always with a timeout and a limit on their output.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

const MAX_OUTPUT_MIB: u64 = 256;
const MAX_ERROR_BYTES: u64 = 4096;
/// Output that nobody wants is read at this many bytes between pauses, so that a flood of it costs
/// little CPU in either process.
const DISCARDED_BYTES: u64 = 65_536;
const DISCARD_PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug, thiserror::Error)]
pub enum ExecError {
    #[error("cannot run {program}: {cause}")]
    Start { program: String, cause: io::Error },
    #[error("{program} failed ({status}): {message}")]
    Failed { program: String, status: ExitStatus, message: String },
    #[error("{program} gave no answer within {} s", deadline.as_secs())]
    Hung { program: String, deadline: Duration },
    #[error("{program} printed more than {max_mib} MiB")]
    TooLarge { program: String, max_mib: u64 },
}

/// Reads up to `limit` bytes, then closes the pipe.
fn read_up_to(pipe: Option<impl Read>, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(limit).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// Runs a future to its end on this thread, in a runtime of its own.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Waits for a thread and returns its result. If the thread panicked, this thread panics too.
pub fn joined<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Kills a command when this guard is dropped, unless the command has already exited.
pub struct KillGuard(mpsc::Sender<Ending>);

impl Drop for KillGuard {
    fn drop(&mut self) {
        // Nobody receives this if the command has already exited.
        let _ = self.0.send(Ending::Killed);
    }
}

/// How a command ended.
enum Ending {
    Exited {
        status: io::Result<ExitStatus>,
        stderr: Vec<u8>,
    },
    /// The command passed its deadline, or its kill guard was dropped.
    Killed,
}

/// A running command, whose output is read as it comes.
pub struct OutputStream {
    program: String,
    deadline: Duration,
    to_watchdog: mpsc::Sender<Ending>,
    from_watchdog: mpsc::Receiver<Ending>,
    stdout: Option<ChildStdout>,
}

impl OutputStream {
    pub fn start(command: Command, deadline: Duration) -> Result<Self, ExecError> {
        Self::start_with_input(command, None, deadline)
    }

    fn start_with_input(
        mut command: Command,
        input: Option<Vec<u8>>,
        deadline: Duration,
    ) -> Result<Self, ExecError> {
        let program = command.get_program().to_string_lossy().into_owned();
        command
            .stdin(if input.is_some() { Stdio::piped() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // The command gets its own process group, so that the deadline also kills whatever a
        // wrapper script has started.
        let mut child = command
            .process_group(0)
            .spawn()
            .map_err(|cause| ExecError::Start { program: program.clone(), cause })?;
        let group = Pid::from_raw(child.id().cast_signed());
        let stdout = child.stdout.take();
        if let Some((mut pipe, bytes)) = child.stdin.take().zip(input) {
            thread::spawn(move || pipe.write_all(&bytes));
        }

        let (to_watchdog, watchdog_inbox) = mpsc::channel();
        let report_exit = to_watchdog.clone();
        thread::spawn(move || report_exit.send(wait_for_exit(child)));

        let (watchdog_outbox, from_watchdog) = mpsc::channel();
        thread::spawn(move || {
            let ending = watchdog_inbox.recv_timeout(deadline).unwrap_or(Ending::Killed);
            if matches!(ending, Ending::Killed) {
                // This fails only if the group has just exited, or is not ours to kill.
                let _ = killpg(group, Signal::SIGKILL);
            }
            watchdog_outbox.send(ending)
        });
        Ok(Self { program, deadline, to_watchdog, from_watchdog, stdout })
    }

    pub fn kill_guard(&self) -> KillGuard {
        KillGuard(self.to_watchdog.clone())
    }

    /// Stops reading, and returns an error unless the command succeeded.
    pub fn finish(self) -> Result<(), ExecError> {
        let Self { program, deadline, stdout, from_watchdog, .. } = self;
        drop(stdout);
        match from_watchdog.recv().unwrap_or(Ending::Killed) {
            Ending::Killed => Err(ExecError::Hung { program, deadline }),
            Ending::Exited { status: Err(cause), .. } => Err(ExecError::Start { program, cause }),
            Ending::Exited { status: Ok(status), .. } if status.success() => Ok(()),
            Ending::Exited { status: Ok(status), stderr } => {
                Err(ExecError::Failed { program, status, message: one_line(&stderr) })
            }
        }
    }

    /// Returns the whole output of a command that succeeds. It does not wait past the deadline,
    /// even for a command that is stuck in the kernel and cannot be killed.
    pub fn collect(mut self, max_mib: u64) -> Result<String, ExecError> {
        let program = self.program.clone();
        let deadline = self.deadline;
        let max_bytes = max_mib << 20;
        let stdout = self.stdout.take();
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || sender.send(read_up_to(stdout, max_bytes)));

        let output = receiver.recv_timeout(deadline);
        if matches!(&output, Ok(Ok(bytes)) if bytes.len() as u64 >= max_bytes) {
            return Err(ExecError::TooLarge { program, max_mib });
        }
        self.finish()?;
        match output {
            Ok(Ok(bytes)) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            Ok(Err(cause)) => Err(ExecError::Start { program, cause }),
            Err(_) => Err(ExecError::Hung { program, deadline }),
        }
    }
}

impl Read for OutputStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stdout.as_mut().map_or(Ok(0), |pipe| pipe.read(buffer))
    }
}

/// Waits for a child to exit, and keeps the start of its standard error.
fn wait_for_exit(mut child: Child) -> Ending {
    let mut pipe = child.stderr.take();
    let stderr = read_up_to(pipe.as_mut(), MAX_ERROR_BYTES).unwrap_or_default();
    if let Some(mut rest) = pipe {
        // The rest must be read too, or the child would block on a full pipe.
        let _ = io::copy(&mut rest, &mut io::sink());
    }
    Ending::Exited { status: child.wait(), stderr }
}

/// Runs a command, and returns its standard output if it succeeds.
pub fn run(command: Command, deadline: Duration) -> Result<String, ExecError> {
    OutputStream::start(command, deadline)?.collect(MAX_OUTPUT_MIB)
}

/// Works like [`run`], and also writes `input` to the command's standard input.
pub fn feed(command: Command, input: Vec<u8>, deadline: Duration) -> Result<String, ExecError> {
    OutputStream::start_with_input(command, Some(input), deadline)?.collect(MAX_OUTPUT_MIB)
}

/// Gives `input` to a command whose output is not wanted. Only the start of the output is kept, to
/// explain a failure. The exit status alone decides, even if the command leaves a process behind.
/// Whatever still has the output open at the deadline is killed.
pub fn hand_over(
    mut command: Command,
    input: Vec<u8>,
    deadline: Duration,
) -> Result<(), ExecError> {
    let program = command.get_program().to_string_lossy().into_owned();
    let end = Instant::now() + deadline;
    let start = move || {
        let (output, writer) = io::pipe()?;
        let spare = output.try_clone()?;
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let child = command.spawn();
        // The output ends only once our own ends of the pipe are closed too.
        drop(command);
        Ok((child?, output, spare))
    };
    // If the pipe closed at the deadline, a script could get past its flood before it is killed.
    let (mut child, mut output, _open_until_killed) =
        start().map_err(|cause| ExecError::Start { program: program.clone(), cause })?;
    let group = Pid::from_raw(child.id().cast_signed());
    if let Some(mut pipe) = child.stdin.take() {
        thread::spawn(move || pipe.write_all(&input));
    }
    let (report_exit, exit) = mpsc::channel();
    thread::spawn(move || report_exit.send(child.wait()));
    let (report_output, first_output) = mpsc::channel();
    thread::spawn(move || {
        let start = read_up_to(Some(&mut output), MAX_ERROR_BYTES).unwrap_or_default();
        while Instant::now() < end
            && read_up_to(Some(&mut output), DISCARDED_BYTES).is_ok_and(|bytes| !bytes.is_empty())
        {
            thread::sleep(DISCARD_PAUSE);
        }
        report_output.send(start)
    });

    let time_left = || end.saturating_duration_since(Instant::now());
    let status = exit.recv_timeout(time_left());
    let output = first_output.recv_timeout(time_left());
    if status.is_err() || time_left().is_zero() {
        // This fails only if the group has just exited, or is not ours to kill.
        let _ = killpg(group, Signal::SIGKILL);
    }
    match status {
        Err(_) => Err(ExecError::Hung { program, deadline }),
        Ok(Err(cause)) => Err(ExecError::Start { program, cause }),
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => {
            let message = one_line(&output.unwrap_or_default());
            Err(ExecError::Failed { program, status, message })
        }
    }
}

fn one_line(output: &[u8]) -> String {
    String::from_utf8_lossy(output).trim().replace('\n', "; ")
}

/// Re-executes this program in the same process. That is the only way to close every connection
/// to a database. The function returns only if the re-execution fails.
pub fn reexec_self() -> anyhow::Error {
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    Command::new("/proc/self/exe").arg0(name).args(arguments).exec().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sh(script: &str, deadline: Duration) -> Result<String, ExecError> {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        run(command, deadline)
    }

    #[test]
    fn not_starting_failing_and_hanging_give_different_errors() {
        let long = Duration::from_secs(60);
        assert_eq!(sh("seq 100000 >&2; echo fine", long).unwrap(), "fine\n");
        let missing = run(Command::new("no-such-program"), long);
        assert!(matches!(missing, Err(ExecError::Start { .. })));
        let failed = sh("echo why >&2; exit 3", long).unwrap_err().to_string();
        assert_eq!(failed, "sh failed (exit status: 3): why");
        let hung = sh("sleep 600", Duration::from_millis(50));
        assert!(matches!(hung, Err(ExecError::Hung { .. })));
    }

    #[test]
    fn a_command_that_is_handed_its_input_is_judged_by_its_exit_status() {
        let sh = |script: &str, deadline| {
            let mut command = Command::new("sh");
            command.args(["-c", script]);
            hand_over(command, vec![b'x'; 1 << 20], deadline)
        };
        let long = Duration::from_secs(60);
        sh("test $(wc -c) = 1048576", long).unwrap();
        sh("seq 200000; seq 200000 >&2", long).unwrap();
        sh("sleep 600 &", Duration::from_secs(5)).unwrap();
        let failed = sh("echo why; echo not >&2; exit 3", long).unwrap_err().to_string();
        assert_eq!(failed, "sh failed (exit status: 3): why; not");
        assert!(sh("seq 200000; exit 1", long).unwrap_err().to_string().len() < 10_000);
        for endless in ["sleep 600", "yes", "yes >&2"] {
            let hung = sh(endless, Duration::from_millis(200));
            assert!(matches!(hung, Err(ExecError::Hung { .. })), "{endless}");
        }
    }
}
