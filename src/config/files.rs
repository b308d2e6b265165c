//! Reads small files that people write: settings, saved output, keys and passwords.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_SECRET_BYTES: u64 = 1 << 20;

/// Reads a text file in UTF-8 or UTF-16. It fails if the file has more than `limit` bytes.
pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    decode(File::open(path)?, limit)
}

/// Works like [`read_text`], and reads standard input if the path is `-`.
pub fn read_input(path: &Path, limit: u64) -> io::Result<String> {
    if path == Path::new("-") { decode(io::stdin(), limit) } else { read_text(path, limit) }
}

fn decode(source: impl Read, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {} KiB", limit >> 10)));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Reads a key or a password, without the white space around it. It fails if other users can read
/// the file.
pub fn read_secret(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let file = File::open(path)?;
        ensure!(
            file.metadata()?.mode() & 0o077 == 0,
            "other users can read it: run `chmod 600` on it"
        );
        let mut bytes = Vec::new();
        file.take(MAX_SECRET_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii().to_vec())
    };
    read().with_context(|| format!("cannot use the secret in {}", path.display()))
}
