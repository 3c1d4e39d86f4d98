//! The guest's end of a virtio-serial port.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::Duration;

use crate::backoff::Backoff;

/// Serves the port called `name` for ever, through hot-plugs and host restarts.
pub fn serve_port(name: &str, mut accept: impl FnMut(UnixStream)) -> ! {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(3));
    loop {
        if let Some(port) = open(name) {
            // The port reads as closed while no host is connected, and cannot be waited on.
            while super::run_guest(port.as_fd(), &mut accept).is_ok() {
                thread::sleep(Duration::from_millis(100));
            }
        }
        thread::sleep(backoff.next_delay());
    }
}

/// Looks through sysfs, since not every guest has udev to make /dev/virtio-ports.
fn open(name: &str) -> Option<File> {
    let port = fs::read_dir("/sys/class/virtio-ports").ok()?.flatten().find(|port| {
        fs::read_to_string(port.path().join("name")).is_ok_and(|text| text.trim_end() == name)
    })?;
    File::options().read(true).write(true).open(Path::new("/dev").join(port.file_name())).ok()
}
