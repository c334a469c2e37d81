//! Fenced claims between processes.
