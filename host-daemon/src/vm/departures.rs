//! Where the VMs that were migrated away have gone, so that their tools can follow them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use yagura_wire::RESUME_TIMEOUT;

use crate::host::sync::lock;

pub struct Departure {
    /// The address of the VM's present host.
    address: Mutex<String>,
    /// How many tools follow the VM, and when that last changed.
    followers: Mutex<(usize, Instant)>,
}

/// Counts as a tool that follows the VM for as long as it lives.
pub struct Follower(Arc<Departure>);

impl Drop for Follower {
    fn drop(&mut self) {
        self.0.count_followers(-1);
    }
}

impl Departure {
    pub fn address(&self) -> String {
        lock(&self.address).clone()
    }

    pub fn redirect(&self, address: String) {
        *lock(&self.address) = address;
    }

    fn count_followers(&self, change: isize) {
        let mut followers = lock(&self.followers);
        *followers = (followers.0.saturating_add_signed(change), Instant::now());
    }

    pub fn follow(self: &Arc<Self>) -> Follower {
        self.count_followers(1);
        Follower(self.clone())
    }

    /// Whether a new session may be opened. That is for the child processes of a tool that has
    /// followed the VM. This host's users have no lasting claim to a VM that has left.
    pub fn is_followed(&self) -> bool {
        let (count, since) = *lock(&self.followers);
        count > 0 || since.elapsed() < RESUME_TIMEOUT
    }
}

/// By the VM's name. It does not outlive the daemon, and neither does any session.
#[derive(Default)]
pub struct Departures(Mutex<BTreeMap<String, Arc<Departure>>>);

impl Departures {
    pub fn record(&self, vm: &str, address: &str) {
        let (address, followers) = (Mutex::new(address.into()), Mutex::new((0, Instant::now())));
        lock(&self.0).insert(vm.into(), Departure { address, followers }.into());
    }

    pub fn get(&self, vm: &str) -> Option<Arc<Departure>> {
        lock(&self.0).get(vm).cloned()
    }

    pub fn forget(&self, vm: &str) {
        lock(&self.0).remove(vm);
    }
}
