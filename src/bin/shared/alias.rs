// This is the whole program of `gpu-graph` and of `container-inspect`. It runs sgpu under that
// name. A package installs links instead, but `cargo install` cannot make links.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let name = env!("CARGO_BIN_NAME");
    let sgpu = std::env::current_exe().unwrap_or_default().with_file_name("sgpu");
    let error = Command::new(&sgpu).arg0(name).args(std::env::args_os().skip(1)).exec();
    eprintln!("{name}: cannot run {}: {error}", sgpu.display());
    ExitCode::FAILURE
}
