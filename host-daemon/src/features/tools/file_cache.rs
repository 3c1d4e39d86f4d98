//! Caches a guest's large files, such as its BTF, so that only the first tool has to fetch them.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_get_seals, memfd_create};

use crate::host::error::Error;
use crate::host::sync::lock;
use crate::vm::events::Subscriber;
use crate::vm::feature::Feature;
use crate::vm::machine::Machine;

const MAX_FILES: usize = 8;

/// Each entry has a path, a version and a memfd with the contents.
#[derive(Default)]
pub struct FileCache(Mutex<VecDeque<(Vec<u8>, u64, OwnedFd)>>);

impl FileCache {
    /// Returns a memfd. If it has the write seal, it has the contents. Otherwise it is empty, and
    /// the tool must fill and seal it.
    pub fn file(&self, path: Vec<u8>, version: u64) -> io::Result<OwnedFd> {
        let mut files = lock(&self.0);
        let is_complete =
            |file| fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::WRITE));
        if let Some((.., file)) = files.iter().find(|(cached_path, cached_version, file)| {
            (cached_path, *cached_version) == (&path, version) && is_complete(file)
        }) {
            return file.try_clone();
        }
        let file = memfd_create("yagura-kept", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        files.retain(|(cached_path, ..)| *cached_path != path);
        files.truncate(MAX_FILES - 1);
        files.push_front((path, version, file.try_clone()?));
        Ok(file)
    }
}

impl Subscriber for FileCache {}

/// The feature, which gives each VM a [`FileCache`].
pub struct FileCaches;

#[async_trait]
impl Feature for FileCaches {
    async fn subscribe(&self, _: &Arc<Machine>) -> Result<Vec<Arc<dyn Subscriber>>, Error> {
        Ok(vec![Arc::new(FileCache::default())])
    }
}
