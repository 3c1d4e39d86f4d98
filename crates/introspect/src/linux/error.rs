//! Why a Linux kernel's symbols or types cannot be read.

use std::sync::Arc;

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub enum MetadataError {
    #[error(
        "the guest kernel has no BTF. Use a kernel built with CONFIG_DEBUG_INFO_BTF and CONFIG_KALLSYMS_ALL"
    )]
    NoBtf,
    #[error(
        "the guest kernel's BTF is damaged: {0}. Try again, and reboot the guest if this persists"
    )]
    BadBtf(&'static str),
    #[error(
        "the guest kernel's kallsyms is damaged: {0}. Try again, and reboot the guest if this \
         persists"
    )]
    BadKallsyms(&'static str),
}

impl From<MetadataError> for Error {
    #[cold]
    fn from(error: MetadataError) -> Self {
        Self::Metadata(Arc::new(error))
    }
}
