//! The storage pools that a domain's disks name.

use roxmltree::Document;

use crate::rpc::{Procedure, remote};
use crate::xdr::Encoder;
use crate::{Error, Hypervisor, Result};

const REFRESH: Procedure = remote(83, "StoragePoolRefresh");
const LOOKUP_BY_NAME: Procedure = remote(84, "StoragePoolLookupByName");

impl Hypervisor {
    /// Has libvirt find the volumes of a domain that were created without it.
    pub async fn refresh_pools_of(&self, xml: &str) -> Result<()> {
        let document = Document::parse(xml).map_err(|_| Error::MalformedReply)?;
        let sources = document.descendants().filter(|node| node.has_tag_name("source"));
        let pools: Vec<_> = sources.filter_map(|source| source.attribute("pool")).collect();
        for name in pools {
            let mut pool = self.call(LOOKUP_BY_NAME, Encoder::default().bytes(name)).await?;
            let pool = Encoder::default().bytes(pool.bytes()?).fixed(&pool.fixed::<16>()?);
            self.call(REFRESH, pool.word(0)).await?;
        }
        Ok(())
    }
}
