//! Where a hypervisor that another program has started keeps its guest's memory.

use serde::{Deserialize, Serialize};
use yagura_guest_ram::{Extent, GuestAddress, Piece, Region};

/// Why memory cannot be mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum UnsharedReason {
    Private,
    SeveralBackEnds,
    HugePages,
}

impl std::fmt::Display for UnsharedReason {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::Private => "its RAM is not shared",
            Self::SeveralBackEnds => "its RAM is in several back ends (NUMA nodes or DIMMs)",
            Self::HugePages => "its RAM is in huge pages",
        })
    }
}

/// The back ends count as one file, end to end. Those of DIMMs are not among them, since they can be unplugged.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Memory {
    pub bytes: u64,
    /// Each region's guest address, offset and length.
    pub regions: Vec<[u64; 3]>,
    pub unshared: Option<UnsharedReason>,
    /// For memory that is not shared, each back end's address in the hypervisor, offset and length.
    pub pieces: Vec<[u64; 3]>,
    /// Each back end's name in the migration stream, and its length. Release 0.1.0 did not store them.
    #[serde(default)]
    pub blocks: Vec<RamBlock>,
}

pub type RamBlock = (String, u64);

impl Memory {
    pub fn regions(&self) -> Vec<Region> {
        let region = |&[start, offset, len]: &[u64; 3]| Region {
            start: GuestAddress(start),
            extent: Extent { offset, len },
        };
        self.regions.iter().map(region).collect()
    }

    pub fn pieces(&self) -> Vec<Piece> {
        self.pieces
            .iter()
            .map(|&[address, offset, len]| (Extent { offset, len }, address))
            .collect()
    }
}
