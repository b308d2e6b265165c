//! Reads the small files in which drivers give their figures under `/sys`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// The driver gives at most one page, and gives it in one call.
const PAGE_BYTES: usize = 4096;

/// Reads a whole file with one call, since each further call could ask the firmware again. The
/// driver makes a file's content anew for each read from its start.
pub fn read_from_start(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = [0; PAGE_BYTES];
    let length = file.read_at(&mut bytes, 0)?;
    Ok(bytes[..length].to_vec())
}

pub fn to_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim().to_owned()
}

pub fn to_number<T: FromStr>(bytes: &[u8]) -> io::Result<T> {
    let not_a_number = || io::Error::new(io::ErrorKind::InvalidData, "it is not a number");
    to_text(bytes).parse().map_err(|_| not_a_number())
}

pub fn read_text(path: &Path) -> io::Result<String> {
    Ok(to_text(&read_from_start(&File::open(path)?)?))
}

pub fn read_number<T: FromStr>(path: &Path) -> io::Result<T> {
    to_number(&read_from_start(&File::open(path)?)?)
}

/// Returns the entries of a folder, in no order. A folder that cannot be read has none.
pub fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let readable = fs::read_dir(folder).into_iter().flatten().flatten();
    readable.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}
