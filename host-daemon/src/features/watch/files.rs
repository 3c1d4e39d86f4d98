//! A watch's settings, findings and baseline, in the VM's folder.

use std::path::PathBuf;

use yagura_config::atomic::Durability;
use yagura_vmm::VmDir;
use yagura_watchdog::{BASELINE_FILE, History};

use crate::host::error::Error;
use crate::host::stored;

pub const FORMAT: u32 = 1;

pub fn file(dir: &VmDir) -> PathBuf {
    dir.0.join("watch.json")
}

pub fn load(dir: &VmDir) -> Result<Option<History>, Error> {
    file(dir).exists().then(|| stored::load(&file(dir), FORMAT)).transpose()
}

pub fn save(dir: &VmDir, history: &History) -> Result<(), Error> {
    stored::save(&file(dir), FORMAT, history, Durability::Host)
}

pub fn baseline(dir: &VmDir) -> PathBuf {
    dir.0.join(BASELINE_FILE)
}
