//! A key's successes and its history: a file each, changed under the key's [`UpdateLock`].
//!
//! A file is replaced whole, which takes two syncs. The start of a run takes only one: the new history is appended as a
//! second line, which counts if it is complete.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use tempfile::NamedTempFile;

use super::layout::{self, At, Layout};
use super::update_lock::UpdateLock;
use crate::protocol::recording::{Edit, Recording};
use crate::values::format::{self, Unreadable};
use crate::values::history::History;
use crate::values::key::Key;
use crate::values::records::{BadRecord, RecordKind, Records};
use crate::{Error, RunStatus, Success};

/// More than one success or one run takes, even if every byte of its text needs escaping.
const ITEM_BYTES: u64 = 4096;
/// For the runs that other holders of the key start meanwhile.
const SHARED_GROWTH_BYTES: u64 = 64 * 1024;
const MAX_SUCCESS_BYTES: u64 = 64 * 1024;
/// Two lines, each with a run for every holder that a key can have.
const MAX_HISTORY_BYTES: u64 = 32 * 1024 * 1024;
const ADVICE: &str = "find out whether the work was done, then forget the key or remove the file";

/// One file's value, which is known to be readable.
pub(super) struct Stored {
    pub(super) key: String,
    pub(super) bytes: std::sync::Arc<[u8]>,
}

pub(super) fn read(
    layout: &Layout,
    digest: &str,
    kind: RecordKind,
) -> Result<Option<Stored>, Error> {
    let path = &layout.record(digest, kind);
    let Some((file, metadata)) = layout::open(path, false)? else { return Ok(None) };
    let limit = if kind == RecordKind::Runs { MAX_HISTORY_BYTES } else { MAX_SUCCESS_BYTES };
    if metadata.len() > limit {
        return Err(format!("it is over {limit} bytes, which no record is; {ADVICE}")).at(path);
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize + 1);
    file.take(limit).read_to_end(&mut bytes).at(path)?;
    let decoded = match kind {
        RecordKind::Success => {
            format::decode::<Success>(&bytes).map(|it| (it.key.to_string(), &bytes[..]))
        }
        RecordKind::Runs => decode_history(&bytes),
    };
    match decoded {
        Ok((key, value)) if Key::new(&key).is_ok_and(|key| key.digest() == digest) => {
            Ok(Some(Stored { key, bytes: value.trim_ascii_end().into() }))
        }
        Ok(_) => Err(format!("it is the record of another key; {ADVICE}")).at(path),
        Err(damage @ Unreadable::Damaged(_)) => Err(format!("{damage}; {ADVICE}")).at(path),
        Err(other) => Err(other).at(path),
    }
}

/// The key, and the part of the file that counts.
pub(super) fn decode_history(bytes: &[u8]) -> Result<(String, &[u8]), Unreadable> {
    let decode = |line| format::decode::<History>(line).map(|history| (history.key, line));
    let first_end = bytes.iter().position(|byte| *byte == b'\n').unwrap_or(bytes.len());
    let (first, second) = bytes.split_at(first_end);
    match decode(second) {
        Err(Unreadable::Damaged(_)) => decode(first),
        result => result,
    }
}

/// The records that `recording` goes by. The other may be damaged without stopping it.
pub(super) fn read_for(
    layout: &Layout,
    digest: &str,
    recording: &Recording,
) -> Result<Records, Error> {
    let read_if = |is_needed: bool, kind| {
        let stored = if is_needed { read(layout, digest, kind)? } else { None };
        Ok::<_, Error>(stored.map(|stored| stored.bytes))
    };
    let reads_successes = recording.once.is_some() || recording.min_interval.is_some();
    Ok(Records {
        success: read_if(reads_successes, RecordKind::Success)?,
        runs: read_if(recording.history, RecordKind::Runs)?,
    })
}

pub(super) fn error(layout: &Layout, digest: &str, fault: BadRecord) -> Error {
    Error::unusable(layout.record(digest, fault.kind).display(), fault.why)
}

/// Disk space for the ending of a run, set aside before the work starts. Dropping it gives the space back.
#[derive(Debug, Default)]
pub(super) struct Drafts {
    success: Option<NamedTempFile>,
    runs: Option<NamedTempFile>,
}

impl Drafts {
    pub(super) fn reserve(
        layout: &Layout,
        key: &Key,
        recording: &Recording,
        is_only_holder: bool,
    ) -> Result<Self, Error> {
        layout.prepare_done()?;
        let digest = key.digest();
        let reserve = |kind, growth| {
            let path = layout.record(&digest, kind);
            let length = path.symlink_metadata().map_or(0, |stored| stored.len());
            let explain =
                |cause| format!("{cause}; the work is not started if it cannot be recorded");
            allocate(layout, &digest, length + growth).map_err(explain).at(&path)
        };
        // A history gains the run, and may gain a last failure and a last success.
        let growth = 3 * ITEM_BYTES + if is_only_holder { 0 } else { SHARED_GROWTH_BYTES };
        let success = recording.once.as_ref().map(|_| reserve(RecordKind::Success, ITEM_BYTES));
        let runs = recording.history.then(|| reserve(RecordKind::Runs, growth));
        Ok(Self { success: success.transpose()?, runs: runs.transpose()? })
    }
}

fn allocate(layout: &Layout, digest: &str, length: u64) -> io::Result<NamedTempFile> {
    let draft = layout.draft_for(digest)?;
    let mut file = draft.as_file();
    match fallocate(file, FallocateFlags::empty(), 0, length) {
        // A network file system reports a full disk only when the data is synced.
        Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::PERM | Errno::INVAL | Errno::INTR) => {
            io::copy(&mut io::repeat(b' ').take(length), &mut file)?;
            file.sync_data()?;
        }
        result => result?,
    }
    Ok(draft)
}

/// Applies `edit` durably, if `still_held` passes once the new files are ready.
pub(super) fn update(
    lock: &UpdateLock,
    edit: &Edit,
    drafts: Drafts,
    still_held: impl Fn() -> Result<(), Error>,
) -> Result<(), Error> {
    let (layout, digest) = (&*lock.file.layout, &edit.key.digest());
    layout.revalidate_done();
    let before = read_for(layout, digest, &edit.recording)?;
    // Only a start looks for lost runs. No holder can record its ending and leave while we have the lock.
    let is_start = edit.run.status == RunStatus::Running;
    let holders = if is_start && before.runs.is_some() { lock.file.tokens()? } else { vec![] };
    let after = edit.apply(&before, &holders).map_err(|fault| error(layout, digest, fault))?;

    // The success first: a crash in between must not make finished work run again.
    let changes = [
        (RecordKind::Success, &before.success, &after.success, drafts.success),
        (RecordKind::Runs, &before.runs, &after.runs, drafts.runs),
    ];
    let mut is_folder_changed = false;
    let written = changes.into_iter().try_for_each(|(kind, old, new, draft)| {
        let path = &layout.record(digest, kind);
        if old == new {
            return Ok(());
        }
        let Some(new) = new else {
            still_held()?;
            is_folder_changed = true;
            return remove(path).map(drop);
        };
        if let Some(old) = old.as_ref().filter(|_| is_start && kind == RecordKind::Runs) {
            still_held()?;
            if append(path, old, new)? {
                return Ok(());
            }
        }
        let draft = draft.map_or_else(|| layout.draft_for(digest), Ok).at(path)?;
        layout::fill(draft.as_file(), new).at(path)?;
        still_held()?;
        layout.prepare_done()?;
        is_folder_changed = true;
        draft.persist(path).map(drop).map_err(|failure| failure.error).at(path)
    });
    let synced = if is_folder_changed { layout::sync_folder(&layout.done) } else { Ok(()) };
    written.and(synced.at(&layout.done))
}

/// Adds `new` as a second line if the file holds only the line `old`, and says whether it did.
fn append(path: &Path, old: &[u8], new: &[u8]) -> Result<bool, Error> {
    let end = old.len() as u64 + 1;
    // Replacing a file takes no right to write it.
    let opened = layout::open(path, true).ok().flatten();
    let Some((file, _)) = opened.filter(|(_, metadata)| metadata.len() == end) else {
        return Ok(false);
    };
    let written = file.write_all_at(&[new, b"\n"].concat(), end).and_then(|()| file.sync_data());
    if written.is_err() {
        // A run that does not start must not read as lost.
        file.set_len(end).ok();
    }
    written.map(|()| true).at(path)
}

const KINDS: [RecordKind; 2] = [RecordKind::Success, RecordKind::Runs];

/// False only if it is certain that the key has no record.
pub(super) fn has_any(layout: &Layout, key: &Key) -> bool {
    layout.revalidate_done();
    KINDS.into_iter().any(|kind| !layout::is_missing(&layout.record(&key.digest(), kind)))
}

/// Says whether there were any.
pub(super) fn remove_all(layout: &Layout, key: &Key) -> Result<bool, Error> {
    let [success, runs] = KINDS.map(|kind| remove(&layout.record(&key.digest(), kind)));
    let synced = layout::sync_folder(&layout.done).at(&layout.done);
    let is_found = success? | runs?;
    synced.map(|()| is_found)
}

fn remove(path: &Path) -> Result<bool, Error> {
    match fs::remove_file(path) {
        Err(e) if e.kind() == ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true).map_err(layout::explain).at(path),
    }
}
