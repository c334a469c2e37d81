//! The source of tokens: one small file for the whole store, which outlives every key's file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::layout::{self, At, Layout};
use super::lock::{self, Mode};
use super::pause::Pause;
use crate::values::format::{self, Unreadable};
use crate::{Error, Token};

/// The file keeps one size, so that a write lies in one sector and syncing it commits no metadata.
const SIZE: usize = 128;

#[derive(Serialize, Deserialize)]
pub(super) struct Counter {
    last: Token,
}

/// A token that has been counted but may not be on disk yet.
pub(super) struct Unsynced {
    pub(super) token: Token,
    layout: Arc<Layout>,
    file: File,
    is_first: bool,
    /// False if the disk was full.
    is_written: bool,
    /// The clock moves on by itself, so such a token may be used even if a full disk keeps it from being noted.
    is_from_clock: bool,
}

/// Counts a token. The clock keeps tokens rising if the file is removed; the file, if the clock is set back.
///
/// On a disk too full for the file's first block, its modification time stands in for its contents.
pub(super) async fn next(layout: &Arc<Layout>) -> Result<Unsynced, Error> {
    let path = &layout.counter;
    let (file, _) = match layout::open(path, true)? {
        Some(opened) => opened,
        None => layout.open_or_create(path)?,
    };
    let mut pause = Pause::default();
    while !lock::try_lock(&file, Mode::Exclusive, lock::byte(0)).at(path)? {
        pause.briefly(path).await?;
    }

    let mut bytes = [0; SIZE];
    let length = file.read_at(&mut bytes, 0).at(path)?;
    let is_first = length == 0;
    let last = match format::decode::<Counter>(&bytes[..length]) {
        Ok(counter) => counter.last.into(),
        Err(_) if is_first => micros(file.metadata().and_then(|m| m.modified()).at(path)?),
        Err(damage @ Unreadable::Damaged(_)) => {
            return Err(format!("{damage}; make sure the clock is right, then remove it")).at(path);
        }
        Err(other) => return Err(other).at(path),
    };
    let now = micros(SystemTime::now());
    let next = last.checked_add(1).ok_or("it has no tokens left").at(path)?;
    let token = Token::from(next.max(now));

    let line = format!("{:<1$}\n", format::encode(&Counter { last: token }), SIZE - 1);
    let (mut is_written, is_from_clock) = (true, now >= next);
    if let Err(error) = file.write_all_at(line.as_bytes(), 0) {
        // A write that was cut short must not leave half of one number and half of another.
        file.write_all_at(&bytes[..length], 0).ok();
        file.set_len(length as u64).ok();
        let time = u64::try_from(next.max(now)).map(Duration::from_micros).ok();
        let time = time.and_then(|time| SystemTime::UNIX_EPOCH.checked_add(time));
        let is_noted = || is_first && time.is_some_and(|time| file.set_modified(time).is_ok());
        if !(layout::is_full(&error) && (is_noted() || is_from_clock)) {
            return Err(error).at(path);
        }
        is_written = false;
    }
    // Before the sync, so that other keys do not wait for the disk.
    lock::unlock(&file, lock::byte(0)).at(path)?;
    Ok(Unsynced { token, layout: Arc::clone(layout), file, is_first, is_written, is_from_clock })
}

fn micros(time: SystemTime) -> u128 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros()
}

impl Unsynced {
    pub(super) fn sync(self) -> Result<(), Error> {
        if !self.is_written {
            self.file.sync_all().ok();
            return Ok(());
        }
        match self.file.sync_data() {
            // Network and copy-on-write file systems may find the disk full only now.
            Err(e) if layout::is_full(&e) && self.is_from_clock => return Ok(()),
            result => result.at(&self.layout.counter)?,
        }
        if self.is_first { self.layout.sync_root() } else { Ok(()) }
    }
}
