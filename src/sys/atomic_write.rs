//! Writes a file under a hidden name and then renames it, so that no reader sees half of it.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The content is on the disk before the file gets its name.
    Synced,
    /// The writer does not wait for the disk, so a power cut can leave the file empty.
    Unsynced,
}

/// A file that is being written. It is removed if it is dropped before [`Draft::publish`].
pub struct Draft {
    pub file: File,
    path: PathBuf,
    target: PathBuf,
}

impl Draft {
    /// Creates an empty file in the folder of `target`, with exactly the given permissions.
    pub fn new(target: &Path, mode: u32) -> io::Result<Self> {
        // The random part is seeded from the clock, so two hooks that start together can share it.
        let name = format!(".sgpu-{}-{:016x}.part", std::process::id(), fastrand::u64(..));
        let path = target.with_file_name(name);
        // The folder may be a user's. `create_new` refuses a link that they have put in this place.
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let draft = Self { file, path, target: target.to_owned() };
        draft.file.set_permissions(Permissions::from_mode(mode))?;
        Ok(draft)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Gives the file its final name, in place of any file that has it.
    pub fn publish(self, durability: Durability) -> io::Result<()> {
        if durability == Durability::Synced {
            self.file.sync_all()?;
        }
        fs::rename(&self.path, &self.target)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // After `publish` there is nothing to remove.
        let _ = fs::remove_file(&self.path);
    }
}

pub fn write(target: &Path, content: &[u8], mode: u32, durability: Durability) -> io::Result<()> {
    let mut draft = Draft::new(target, mode)?;
    draft.file.write_all(content)?;
    draft.publish(durability)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_replaces_the_target_only_when_it_is_published() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("report.txt");
        write(&target, b"first", 0o644, Durability::Synced).unwrap();

        let mut abandoned = Draft::new(&target, 0o600).unwrap();
        abandoned.file.write_all(b"second").unwrap();
        drop(abandoned);

        assert_eq!(fs::read(&target).unwrap(), b"first");
        assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o644);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
