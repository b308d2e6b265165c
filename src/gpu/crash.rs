//! Tells the parent in which kind of call the driver's library crashed this process.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};

use super::nvidia::calls::Call;

thread_local! {
    static CURRENT_CALL: Cell<Option<Call>> = const { Cell::new(None) };
}

/// Makes a call, and lets the signal handler know its kind meanwhile.
pub fn during<T>(kind: Call, call: impl FnOnce() -> T) -> T {
    CURRENT_CALL.set(Some(kind));
    let result = call();
    CURRENT_CALL.set(None);
    result
}

pub fn report_crashes() {
    let flags = SaFlags::SA_RESETHAND | SaFlags::SA_NODEFER | SaFlags::SA_ONSTACK;
    let action = SigAction::new(SigHandler::Handler(report), flags, SigSet::empty());
    for signal in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGABRT, Signal::SIGILL, Signal::SIGFPE]
    {
        // SAFETY: the handler allocates nothing, takes no lock, and calls only write and raise.
        let _ = unsafe { sigaction(signal, &action) };
    }
}

/// This handler runs on the thread that crashed, and must not allocate. So it writes the JSON of
/// `ChildMessage::Crashed` by hand. The first newline ends any line of another thread.
extern "C" fn report(signal: c_int) {
    if let Some(call) = CURRENT_CALL.get() {
        let mut line = [0; 64];
        let mut length = 0;
        let bytes = ["\n{\"Crashed\":\"", call.word(), "\"}\n"].into_iter().flat_map(str::bytes);
        for (slot, byte) in line.iter_mut().zip(bytes) {
            *slot = byte;
            length += 1;
        }
        // SAFETY: standard output stays open for as long as the process lives.
        let output = unsafe { BorrowedFd::borrow_raw(nix::libc::STDOUT_FILENO) };
        let _ = nix::unistd::write(output, &line[..length]);
    }
    // The handler has been reset, so this ends the process as the crash would have.
    let _ = Signal::try_from(signal).and_then(raise);
}
