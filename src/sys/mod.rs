//! What sgpu needs from the operating system: clocks, files, signals, subprocesses and sockets.

pub mod amd_aliases;
pub mod atomic_write;
pub mod clock;
pub mod exec;
pub mod listen;
pub mod panics;
pub mod signals;
pub mod state_dir;
pub mod systemd;
pub mod tls;
pub mod whoami;
