//! The properties of this store's parsers.

use std::os::unix::fs::FileExt;

use perkey_fuzz::Parser;

use super::cell::{CELL_BYTES, Cell, UNDESCRIBED, mark};
use super::counter::Counter;
use super::lasting::Lasting;
use super::record::decode_history;
use crate::fuzz::{HOLDER, LASTING_HOLDER, assert_same, history_sample, round_trip};

pub(crate) fn values() -> [Parser; 5] {
    let entry = format!(r#"{{"format":1,"key":"k","slots":2,"holder":{HOLDER},"shared":true}}"#);
    let cells = [format!("{entry:<2008}{}", mark(1_772_330_400_250_000_u64)), entry];
    let lasting = format!(r#"{{"format":1,"key":"k","slots":1,"holder":{LASTING_HOLDER}}}"#);
    let file = tempfile::tempfile().unwrap();
    [
        Parser::of_bytes("folder cell", &cells, move |bytes| cell(&file, bytes)),
        Parser::of_text("folder lock", &["1772330400250000 413", "4503599627370497 1"], lock),
        Parser::of_bytes("folder counter", &[r#"{"format":1,"last":"1772330400250000"} "#], |it| {
            round_trip::<Counter>(it).map(drop)
        }),
        Parser::of_bytes("folder lasting claim", &[lasting], |it| {
            round_trip::<Lasting>(it).map(drop)
        }),
        Parser::of_bytes("folder history", &[format!("{0}\n{0}\n", history_sample())], history),
    ]
}

fn cell(file: &std::fs::File, bytes: &[u8]) -> Option<()> {
    let (cell, mut whole) = (Cell(0), bytes.to_vec());
    whole.resize(CELL_BYTES, b' ');
    file.write_all_at(&whole, 0).unwrap();
    let read = cell.read(file).unwrap().ok()?;
    cell.write(file, &read, true).ok()?;
    assert_same(&read.holder, &cell.read(file).unwrap().unwrap().holder);
    Some(())
}

/// The text is a lock's offset among those that describe a holder, and its length.
fn lock(text: &str) -> Option<()> {
    let (offset, length) = text.split_once(' ')?;
    let start = UNDESCRIBED.start.checked_add_unsigned(offset.parse().ok()?)?;
    let bytes = start..start.checked_add_unsigned(length.parse().ok()?)?;
    let (cell, holder) = Cell::from_lock(bytes.clone())?;
    assert_eq!(cell.lock_for(&holder)?, bytes);
    Some(())
}

/// The line that counts is a whole history by itself.
fn history(bytes: &[u8]) -> Option<()> {
    let (key, line) = decode_history(bytes).ok()?;
    assert_eq!(round_trip::<crate::values::history::History>(line).unwrap().key, key);
    Some(())
}
