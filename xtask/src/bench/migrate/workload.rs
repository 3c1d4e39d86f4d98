//! A guest process that works on a skewed set of pages, and whose progress the host can read.

use std::thread::sleep;
use std::time::{Duration, Instant};

use yagura_testkit::Monitor;

use super::MigrationGuest;

#[derive(Clone, Copy)]
pub struct Workload {
    /// The guest-physical address of its count of accesses.
    address: u64,
}

/// The count at some moment.
#[derive(Clone, Copy)]
pub struct Reading(Instant, u64);

impl Workload {
    /// It holds `used` MiB, works on `set` MiB of them, and writes in so many percent of its accesses.
    pub fn start(guest: &MigrationGuest, used: u64, set: u64, write_percent: u32) -> Self {
        guest.clear();
        let address = guest.run(&format!("client toil {used} {set} {write_percent}"));
        Self { address: address.trim().parse().unwrap() }
    }

    pub fn read(self, qemu: &mut Monitor) -> Reading {
        Reading(Instant::now(), qemu.read_word(self.address))
    }

    /// Accesses a second.
    pub fn rate(self, qemu: &mut Monitor, length: Duration) -> f64 {
        let Reading(start, before) = self.read(qemu);
        sleep(length);
        let Reading(end, after) = self.read(qemu);
        (after - before) as f64 / (end - start).as_secs_f64()
    }
}

impl Reading {
    /// By how many seconds the work since an earlier reading falls short of `rate`.
    pub fn lost_since(self, Self(start, before): Self, rate: f64) -> f64 {
        (self.0 - start).as_secs_f64() - (self.1 - before) as f64 / rate
    }
}
