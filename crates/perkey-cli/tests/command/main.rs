//! The command on the folder store, as its users run it.
#![allow(clippy::unwrap_used)]

mod as_root;
mod exclusion;
mod faults;
mod inspection;
mod once;
mod sandbox;
mod supervision;
mod terminal;
mod usage;
