//! The one way to run another program: with a deadline, and a cap on what it may print.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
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
    #[error("{program} printed more than {MAX_OUTPUT_MIB} MiB")]
    TooLarge { program: String },
}

/// Reads up to `limit` bytes, then closes the pipe.
fn drain(pipe: Option<impl Read>, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.map_or(Ok(0), |pipe| pipe.take(limit).read_to_end(&mut bytes))?;
    Ok(bytes)
}

/// What a thread gives. Its panic is passed on.
pub fn joined<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Gives the standard output of a command that succeeds.
pub fn run(mut command: Command, deadline: Duration) -> Result<String, ExecError> {
    let program = command.get_program().to_string_lossy().into_owned();
    let io_error = |cause: io::Error| ExecError::Start { program: program.clone(), cause };
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // Its own group, so that the deadline also ends what a wrapper script started.
    let mut child = command.process_group(0).spawn().map_err(io_error)?;
    let group = Pid::from_raw(child.id().cast_signed());

    let (done, outcome) = mpsc::channel();
    thread::spawn(move || {
        let (stdout, mut stderr) = (child.stdout.take(), child.stderr.take());
        let errors = thread::spawn(move || {
            let first = drain(stderr.as_mut(), MAX_ERROR_BYTES);
            stderr.map(|mut rest| io::copy(&mut rest, &mut io::sink()));
            first
        });
        let output = drain(stdout, MAX_OUTPUT_MIB << 20);
        let errors = errors.join().ok().and_then(Result::ok).unwrap_or_default();
        // The caller is gone if the deadline passed.
        let _ = done.send((output, errors, child.wait()));
    });
    let Ok((output, errors, status)) = outcome.recv_timeout(deadline) else {
        let _ = killpg(group, Signal::SIGKILL);
        return Err(ExecError::Hung { program, deadline });
    };

    let (output, status) = (output.map_err(io_error)?, status.map_err(io_error)?);
    if output.len() as u64 >= MAX_OUTPUT_MIB << 20 {
        return Err(ExecError::TooLarge { program });
    }
    if !status.success() {
        let message = String::from_utf8_lossy(&errors).trim().replace('\n', "; ");
        return Err(ExecError::Failed { program, status, message });
    }
    Ok(String::from_utf8_lossy(&output).into_owned())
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
