//! Reading files of settings and credentials.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::Error;

/// A kubeconfig of a thousand clusters with their certificates has about 6 MiB.
const LIMIT: u64 = 16 << 20;

/// The text of a file of up to 16 MiB, in UTF-8 or, after a byte order mark, in UTF-16.
///
/// # Errors
///
/// If it cannot be read, or is larger.
pub fn read_text(path: &Path) -> Result<String, Error> {
    read_if_present(path)?.ok_or_else(|| cannot_read(path, &io::ErrorKind::NotFound.into()))
}

pub(crate) fn read_if_present(path: &Path) -> Result<Option<String>, Error> {
    let mut bytes = Vec::new();
    match fs::File::open(path).and_then(|file| file.take(LIMIT + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(cannot_read(path, &error)),
        Ok(size) if size as u64 > LIMIT => Err(Error::new(too_large(path))),
        Ok(_) => Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())),
    }
}

/// Applies the same limit to the files of `SSL_CERT_FILE` and `SSL_CERT_DIR`. Call it before loading the system's
/// certificates, which reads each of them whole.
///
/// # Errors
///
/// If one is larger, or has no size. A missing one is left for its reader to report.
pub fn check_system_certificates() -> Result<(), Error> {
    let folders = env::var_os("SSL_CERT_DIR").unwrap_or_default();
    let entries = env::split_paths(&folders).flat_map(fs::read_dir).flatten().flatten();
    // A folder's other entries are not read.
    let in_folders = entries.map(|entry| entry.path()).filter(|path| path.is_file());
    let named = env::var_os("SSL_CERT_FILE").map(|file| ("SSL_CERT_FILE", PathBuf::from(file)));
    for (variable, path) in named.into_iter().chain(in_folders.map(|path| ("SSL_CERT_DIR", path))) {
        let Ok(metadata) = path.metadata() else { continue };
        let fault = if metadata.len() > LIMIT {
            too_large(&path)
        } else if metadata.is_file() || metadata.is_dir() || path == Path::new("/dev/null") {
            continue;
        } else {
            format!("{} is not a regular file; save its content to one", path.display())
        };
        return Err(Error::new(format!("cannot use {variable}: {fault}")));
    }
    Ok(())
}

fn too_large(path: &Path) -> String {
    format!("{} is over 16 MiB, the limit; is it the right file?", path.display())
}

fn cannot_read(path: &Path, error: &io::Error) -> Error {
    Error::new(format!("cannot read {}: {error}", path.display()))
}
