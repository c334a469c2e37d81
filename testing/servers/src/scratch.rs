//! A temporary folder that does not outlive the test process.

use std::path::{Path, PathBuf};
use std::process::Child;

use crate::process::watchdog;

/// Servers that die with the test may still be writing, so removal waits for them and is repeated.
const REMOVE: &str = r#"for _ in 1 2 3 4 5; do sleep 0.2; rm -rf --one-file-system -- "$1"; done"#;

/// A temporary folder, removed on drop or when the test process ends.
#[derive(Debug)]
pub struct Scratch {
    folder: tempfile::TempDir,
    watchdog: Child,
}

impl Scratch {
    /// Makes an empty folder.
    pub fn new() -> Self {
        let folder = tempfile::Builder::new()
            .prefix("perkey-test-")
            .tempdir()
            .expect("make a temporary folder");
        let watchdog = watchdog(REMOVE, folder.path());
        Self { folder, watchdog }
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The path of `name` in the folder.
    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }

    /// Writes a file in the folder and returns its path.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.join(name);
        std::fs::write(&path, contents)
            .unwrap_or_else(|error| panic!("write {}: {error}", path.display()));
        path
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(self.path());
        let _ = self.watchdog.kill();
        let _ = self.watchdog.wait();
    }
}
