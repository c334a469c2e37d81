//! The library through its public interface.
#![allow(clippy::unwrap_used)]

#[macro_use]
mod conformance;
mod folder;
mod memory;
