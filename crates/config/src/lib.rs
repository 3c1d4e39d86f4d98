//! The files that Yagura reads and writes, and the units that people use in them.

#![forbid(unsafe_code)]

pub mod atomic;
mod parse;
mod units;

pub use parse::{FileError, parse, text};
pub use units::{Size, TimeSpan};
