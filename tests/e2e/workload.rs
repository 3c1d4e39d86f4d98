//! Shared by the migration tests: a self-checking workload, its disk, and a store that tests can
//! inspect.

use std::collections::HashMap;
use std::net::TcpListener;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use serde_json::Value;
use yagura_api::identity::Identity;
use yagura_page_store::{Error, Folder, Instance, Key, PAGE, Result, Store};
use yagura_testkit::{Guest, Lab, Run};

pub const MIB: u64 = 1 << 20;

#[track_caller]
pub fn as_u64(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a number"))
}

/// Makes a disk whose pages `client churn` can check.
pub fn write_pattern_disk(path: &Path) {
    let mut bytes = Vec::new();
    for mut seed in 0..2048u64 {
        for _ in 0..PAGE / 8 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            bytes.extend(seed.to_le_bytes());
        }
    }
    fs::write(path, bytes).unwrap();
}

/// Makes such a disk in the lab, and returns QEMU's arguments for it.
///
/// They leave room for a second vCPU, for the reason given at [`yagura_testkit::Image::xml`].
pub fn direct_io_disk(lab: &Lab) -> String {
    let path = lab.scratch().join("disk");
    write_pattern_disk(&path);
    format!(
        "-drive id=d,if=none,format=raw,cache=none,file={} -device virtio-blk-pci,drive=d \
         -smp maxcpus=2",
        path.display()
    )
}

/// Verifies every page of `client churn`. Returns its iterations and its disk reads so far.
#[track_caller]
pub fn verify_workload(vm: &Guest) -> (u64, u64) {
    let report = vm.sh("client audit").ok();
    let numbers: Vec<u64> = report.split_whitespace().map(|word| word.parse().unwrap()).collect();
    assert_eq!(numbers[0], 0, "the workload found bad pages");
    (numbers[1], numbers[2])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreFault {
    Flip,
    Swap,
    Replay,
    Withhold,
}

/// The real store, wrapped so that a test can make it return wrong pages.
pub struct TestStore {
    pub pages: Folder,
    pub fault: Mutex<Option<StoreFault>>,
    /// The first version of each page that was stored.
    first: Mutex<HashMap<u64, Vec<u8>>>,
}

impl TestStore {
    /// Returns the store and its address.
    pub fn start(lab: &Lab, capacity: u64) -> (Arc<Self>, String) {
        let file = lab.scratch().join(format!("witness-{capacity}.pem"));
        lab.yagura(&format!("enrol witness --store --out {}", file.display())).ok();
        let (listener, identity) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Identity::load(&file).unwrap());
        let store = Arc::new(Self {
            pages: Folder::open(&lab.store_dir(&format!("witness-{capacity}")), capacity).unwrap(),
            fault: None.into(),
            first: Mutex::default(),
        });
        let (address, served) = (listener.local_addr().unwrap().to_string(), store.clone());
        thread::spawn(move || yagura_page_store::serve(&listener, &identity, served));
        (store, address)
    }
}

impl Store for TestStore {
    fn instance(&self) -> Result<Instance> {
        self.pages.instance()
    }

    fn put(&self, space: &str, keys: &[Key], data: &[u8]) -> Result<()> {
        for (key, page) in keys.iter().zip(data.chunks(PAGE)) {
            self.first.lock().unwrap().entry(key.page).or_insert_with(|| page.into());
        }
        self.pages.put(space, keys, data)
    }

    fn get(&self, space: &str, keys: &[Key], data: &mut [u8]) -> Result<()> {
        self.pages.get(space, keys, data)?;
        let (first, page) = (self.first.lock().unwrap(), keys[0].page);
        match *self.fault.lock().unwrap() {
            None => {}
            Some(StoreFault::Flip) => data[PAGE / 2] ^= 1,
            Some(StoreFault::Swap) => data[..PAGE]
                .copy_from_slice(first.iter().find(|(other, _)| **other != page).unwrap().1),
            Some(StoreFault::Replay) => data[..PAGE].copy_from_slice(&first[&page]),
            Some(StoreFault::Withhold) => return Err(Error::Missing(vec![page])),
        }
        Ok(())
    }

    fn room(&self, space: &str) -> Result<u64> {
        self.pages.room(space)
    }

    fn reserve(&self, space: &str, pages: u64) -> Result<()> {
        self.pages.reserve(space, pages)
    }

    fn delete(&self, space: &str, keys: &[Key]) -> Result<()> {
        self.pages.delete(space, keys)
    }

    fn purge(&self, space: &str, versions: RangeInclusive<u64>) -> Result<()> {
        self.pages.purge(space, versions)
    }

    fn forget(&self, space: &str) -> Result<()> {
        self.pages.forget(space)
    }
}
