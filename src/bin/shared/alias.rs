// The whole of `gpu-graph` and `container-inspect`, for `cargo install`, which makes no links.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let (name, sgpu) = (
        env!("CARGO_BIN_NAME"),
        std::env::current_exe().unwrap_or_default().with_file_name("sgpu"),
    );
    let error = Command::new(&sgpu).arg0(name).args(std::env::args_os().skip(1)).exec();
    eprintln!("{name}: cannot run {}: {error}", sgpu.display());
    ExitCode::FAILURE
}
