//! The scheduling priority of the watcher and its monitor.

/// Raises this thread's priority above that of any vCPU, if permitted. Returns whether it did.
pub fn take_priority() -> bool {
    rustix::process::setpriority_process(Some(rustix::thread::gettid()), -15).is_ok()
}
