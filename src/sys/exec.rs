//! The one way to run another program: with a deadline, and a cap on what it may print.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

const MAX_OUTPUT_MIB: u64 = 256;
const MAX_ERROR_BYTES: u64 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum ExecError {
    #[error("cannot run {program}: {cause}")]
    Start { program: String, cause: io::Error },
    #[error("{program} failed ({status}): {message}")]
    Failed { program: String, status: ExitStatus, message: String },
    #[error("{program} gave no answer within {} s", deadline.as_secs())]
    Hung { program: String, deadline: Duration },
    #[error("{program} printed more than {most_mib} MiB")]
    TooLarge { program: String, most_mib: u64 },
}

/// Reads up to `limit` bytes, then closes the pipe.
fn drain(pipe: Option<impl Read>, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.map_or(Ok(0), |pipe| pipe.take(limit).read_to_end(&mut bytes))?;
    Ok(bytes)
}

/// Runs asynchronous work on this thread.
pub fn wait<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// What a thread gives. Its panic is passed on.
pub fn joined<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Ends a command when it is dropped, unless that has ended already.
pub struct Ender(mpsc::Sender<Outcome>);

impl Drop for Ender {
    fn drop(&mut self) {
        let _ = self.0.send(None);
    }
}

/// A command's status and what it said of errors; None if it had to be ended.
type Outcome = Option<(io::Result<ExitStatus>, Vec<u8>)>;

/// A running command, whose output is read as it comes.
pub struct OutputStream {
    program: String,
    deadline: Duration,
    ending: mpsc::Sender<Outcome>,
    output: Option<ChildStdout>,
    outcome: mpsc::Receiver<Outcome>,
}

impl OutputStream {
    pub fn start(command: Command, deadline: Duration) -> Result<Self, ExecError> {
        Self::fed(command, None, deadline)
    }

    fn fed(
        mut command: Command,
        input: Option<Vec<u8>>,
        deadline: Duration,
    ) -> Result<Self, ExecError> {
        let program = command.get_program().to_string_lossy().into_owned();
        command
            .stdin(if input.is_some() { Stdio::piped() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // Its own group, so that the deadline also ends what a wrapper script started.
        let mut child = command
            .process_group(0)
            .spawn()
            .map_err(|cause| ExecError::Start { program: program.clone(), cause })?;
        let (group, output) = (Pid::from_raw(child.id().cast_signed()), child.stdout.take());
        if let Some((mut pipe, bytes)) = child.stdin.take().zip(input) {
            thread::spawn(move || pipe.write_all(&bytes));
        }
        let ((ended, has_ended), (done, outcome)) = (mpsc::channel(), mpsc::channel());
        let ending = ended.clone();
        thread::spawn(move || {
            let mut stderr = child.stderr.take();
            let errors = drain(stderr.as_mut(), MAX_ERROR_BYTES).unwrap_or_default();
            stderr.map(|mut rest| io::copy(&mut rest, &mut io::sink()));
            ended.send(Some((child.wait(), errors)))
        });
        thread::spawn(move || {
            let ending = has_ended.recv_timeout(deadline).ok().flatten();
            if ending.is_none() {
                let _ = killpg(group, Signal::SIGKILL);
            }
            done.send(ending)
        });
        Ok(Self { program, deadline, ending, output, outcome })
    }

    pub fn ender(&self) -> Ender {
        Ender(self.ending.clone())
    }

    /// Stops reading, and says whether the command succeeded.
    pub fn finish(self) -> Result<(), ExecError> {
        let Self { program, deadline, output, outcome, .. } = self;
        drop(output);
        match outcome.recv().ok().flatten() {
            None => Err(ExecError::Hung { program, deadline }),
            Some((Err(cause), _)) => Err(ExecError::Start { program, cause }),
            Some((Ok(status), _)) if status.success() => Ok(()),
            Some((Ok(status), errors)) => Err(ExecError::Failed {
                program,
                status,
                message: String::from_utf8_lossy(&errors).trim().replace('\n', "; "),
            }),
        }
    }

    /// Gives the whole output of a command that succeeds. One that is stuck in the kernel is not waited for.
    pub fn collect(mut self, most_mib: u64) -> Result<String, ExecError> {
        let ((done, read), pipe, program) =
            (mpsc::channel(), self.output.take(), self.program.clone());
        thread::spawn(move || done.send(drain(pipe, most_mib << 20)));
        let output = read
            .recv_timeout(self.deadline)
            .map_err(|_| ExecError::Hung { program: program.clone(), deadline: self.deadline });
        if output
            .as_ref()
            .is_ok_and(|read| read.as_ref().is_ok_and(|bytes| bytes.len() as u64 >= most_mib << 20))
        {
            return Err(ExecError::TooLarge { program, most_mib });
        }
        self.finish()?;
        let output = output?.map_err(|cause| ExecError::Start { program, cause })?;
        Ok(String::from_utf8_lossy(&output).into_owned())
    }
}

impl Read for OutputStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.output.as_mut().map_or(Ok(0), |pipe| pipe.read(buffer))
    }
}

/// Gives the standard output of a command that succeeds.
pub fn run(command: Command, deadline: Duration) -> Result<String, ExecError> {
    OutputStream::start(command, deadline)?.collect(MAX_OUTPUT_MIB)
}

/// As [`run`], with something on its standard input.
pub fn feed(command: Command, input: Vec<u8>, deadline: Duration) -> Result<String, ExecError> {
    OutputStream::fed(command, Some(input), deadline)?.collect(MAX_OUTPUT_MIB)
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
    fn not_starting_failing_and_hanging_are_told_apart() {
        let long = Duration::from_secs(60);
        assert_eq!(sh("seq 100000 >&2; echo fine", long).unwrap(), "fine\n");
        let missing = run(Command::new("no-such-program"), long);
        assert!(matches!(missing, Err(ExecError::Start { .. })));
        let failed = sh("echo why >&2; exit 3", long).unwrap_err().to_string();
        assert_eq!(failed, "sh failed (exit status: 3): why");
        let hung = sh("sleep 600", Duration::from_millis(50));
        assert!(matches!(hung, Err(ExecError::Hung { .. })));
    }
}

/// Runs this program again in the same process, which is the one way to be rid of every connection
/// to a database. It returns only if that fails.
pub fn start_again() -> anyhow::Error {
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    Command::new("/proc/self/exe").arg0(name).args(arguments).exec().into()
}
