//! Inspects a guest from its RAM alone: no agent, no profile, no table of versions.
//!
//! [`discover`] and [`open_file`] return a [`GuestOs`], which identifies one boot and gives access to
//! the capabilities that its back end has:
//!
//! | Capability | What it does |
//! |---|---|
//! | [`Processes`] | Lists processes and threads |
//! | [`ProcessMemory`] | Reads a process's memory |
//! | [`PageUsage`] | Classifies pages, and finds the free ones |
//! | [`PageOwners`] | Finds the processes that map a page |
//! | [`SystemLog`] | Reads the system's log |
//! | [`Meter`] | Tracks the CPU time of each process |
//! | [`ProcessControl`] | Stops and continues processes |
//!
//! None of these is specific to an operating system. The only back end is [`linux`], for x86-64. Code
//! that works on Linux alone takes a [`linux::Linux`].
//!
//! The guest keeps running during a query, so an answer is exact only for what did not change
//! meanwhile. Every query fails once its deadline has passed. Names and other text are the guest's
//! raw bytes: escape them for display.
#![forbid(unsafe_code)]

mod control;
mod error;
mod file;
pub mod linux;
mod log;
mod memory;
mod meter;
mod os;
mod owners;
mod pages;
mod processes;
mod query;

pub use control::{Mailbox, ProcessControl, Signal, TargetTask};
pub use error::{Error, Result};
pub use file::open_file;
pub use log::{LogLine, SystemLog};
pub use memory::ProcessMemory;
pub use meter::{Activity, Identity, Meter};
pub use os::{Capability, GuestOs, discover};
pub use owners::{Owner, PageKind, PageKinds, PageOwners, PageUser, Survey};
pub use pages::{PageClass, PageRun, PageUsage};
pub use processes::{Process, Processes, Thread};
pub use query::Query;
pub use yagura_walk::Fault;
