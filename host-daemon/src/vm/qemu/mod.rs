//! The only part of this layer that knows that the hypervisor is QEMU: it launches one, or finds one
//! to adopt.

pub mod examine;
mod initramfs;
pub mod launch;

use crate::host::error::{About, Error};

impl<T> About<T> for Result<T, yagura_qemu::Error> {
    fn about(self, name: &str) -> Result<T, Error> {
        self.map_err(|error| Error::Vmm(name.into(), error.into()))
    }
}
