//! Calls libmunge. The library is loaded at run time, so that a site that uses a shared key does
//! not need it.

// This module calls into C. The signatures are those of munge.h, unchanged since 0.5.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, anyhow};
use libloading::Library;
use nix::libc::{free, gid_t, uid_t};

use crate::model::Uid;

const OPTION_SOCKET: c_int = 8;

// These are the values of `munge_err_t` for which sgpu has its own message.
const NO_SOCKET: c_int = 6;
const INVALID: c_int = 14;
const EXPIRED: c_int = 15;
const REWOUND: c_int = 16;
const REPLAYED: c_int = 17;

type Handle = *mut c_void;

/// The functions of libmunge, and the socket of the munged that they use.
pub struct Munge {
    socket: Option<CString>,
    create: unsafe extern "C" fn() -> Handle,
    destroy: unsafe extern "C" fn(Handle),
    set: unsafe extern "C" fn(Handle, c_int, ...) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    encode: unsafe extern "C" fn(*mut *mut c_char, Handle, *const c_void, c_int) -> c_int,
    decode: unsafe extern "C" fn(
        *const c_char,
        Handle,
        *mut *mut c_void,
        *mut c_int,
        *mut uid_t,
        *mut gid_t,
    ) -> c_int,
    /// The functions above are valid only while the library stays loaded.
    _library: Library,
}

impl Munge {
    pub fn load(socket: Option<&Path>) -> Result<Self> {
        let socket = socket.map(|path| CString::new(path.as_os_str().as_bytes())).transpose()?;
        // SAFETY: the library has no initialiser, and each symbol is given its type in munge.h.
        unsafe {
            let library = Library::new("libmunge.so.2").context(
                "MUNGE is not installed: install it, or set `key_file` under [collector]",
            )?;
            Ok(Self {
                socket,
                create: *library.get(b"munge_ctx_create\0")?,
                destroy: *library.get(b"munge_ctx_destroy\0")?,
                set: *library.get(b"munge_ctx_set\0")?,
                strerror: *library.get(b"munge_strerror\0")?,
                encode: *library.get(b"munge_encode\0")?,
                decode: *library.get(b"munge_decode\0")?,
                _library: library,
            })
        }
    }

    fn call(&self, function: impl FnOnce(Handle) -> c_int) -> Result<()> {
        // SAFETY: the context lives for this call alone, and a null one stands for the defaults.
        let (code, explanation) = unsafe {
            let context = (self.create)();
            if let Some(socket) = &self.socket
                && !context.is_null()
            {
                (self.set)(context, OPTION_SOCKET, socket.as_ptr());
            }
            let code = function(context);
            (self.destroy)(context);
            (code, CStr::from_ptr((self.strerror)(code)).to_string_lossy())
        };
        Err(match code {
            0 => return Ok(()),
            NO_SOCKET => {
                anyhow!("munged does not answer: start it, or set `munge_socket` under [collector]")
            }
            INVALID => anyhow!(
                "the two hosts have different MUNGE keys: give them the same key, or set \
                 `key_file` under [collector]"
            ),
            EXPIRED | REWOUND => anyhow!(
                "the two hosts' clocks differ by minutes, so MUNGE refuses the request: set \
                 both clocks to the right time with NTP"
            ),
            REPLAYED => anyhow!("the request is a replay of an earlier one"),
            _ => anyhow!("MUNGE says: {explanation}"),
        })
    }

    /// Makes a credential for this process's user, which is valid for one use.
    pub fn encode(&self, payload: &[u8]) -> Result<String> {
        let mut credential = null_mut();
        let length = c_int::try_from(payload.len())?;
        // SAFETY: the payload outlives the call, which on success gives a C string from malloc.
        unsafe {
            self.call(|context| {
                (self.encode)(&raw mut credential, context, payload.as_ptr().cast(), length)
            })?;
            let text = CStr::from_ptr(credential).to_string_lossy().into_owned();
            free(credential.cast());
            Ok(text)
        }
    }

    /// Verifies a credential, and returns the user who made it and its payload.
    pub fn decode(&self, credential: &str) -> Result<(Uid, Vec<u8>)> {
        let credential = CString::new(credential)?;
        let mut buffer = null_mut();
        let mut length = 0;
        let mut uid = uid_t::MAX;
        let mut gid = 0;
        // SAFETY: the buffer stays null or is `length` bytes from malloc, after some errors too.
        unsafe {
            let decoded = self.call(|context| {
                (self.decode)(
                    credential.as_ptr(),
                    context,
                    &raw mut buffer,
                    &raw mut length,
                    &raw mut uid,
                    &raw mut gid,
                )
            });
            let payload = if buffer.is_null() {
                Vec::new()
            } else {
                std::slice::from_raw_parts(buffer.cast::<u8>(), length.unsigned_abs() as usize)
                    .to_vec()
            };
            free(buffer);
            decoded.map(|()| (Uid(uid), payload))
        }
    }
}
