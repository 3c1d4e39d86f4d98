//! What we read in a domain's XML, and the one thing that we add.

use std::path::PathBuf;

use roxmltree::{Document, Node};
use yagura_wire::endpoints::PROXY_PORT_NAME;

use crate::{Error, Result};

/// libvirt chooses the socket's place, and labels it.
pub const LINK_XML: &str = "<channel type='unix'><target type='virtio' name='org.yagura.proxy'/><alias name='ua-yagura-link'/></channel>";
pub(crate) const LINK_ALIAS: &str = "ua-yagura-link";

/// The settings that we need from a running domain's XML.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct DomainConfig {
    /// QEMU's socket for the proxy's serial port.
    pub link: Option<PathBuf>,
    pub vsock_cid: Option<u32>,
    pub has_serial_bus: bool,
    pub has_agent: bool,
    /// Whether its memory is encrypted.
    pub is_opaque: bool,
    pub never_reboots: bool,
}

pub(crate) fn child<'a>(of: Node<'a, 'a>, name: &str) -> Option<Node<'a, 'a>> {
    of.children().find(|node| node.has_tag_name(name))
}

impl DomainConfig {
    pub(crate) fn parse(xml: &str) -> Result<Self> {
        let document = Document::parse(xml).map_err(|_| Error::MalformedReply)?;
        let root = document.root_element();
        let devices = child(root, "devices").ok_or(Error::MalformedReply)?;
        let all = |name| devices.children().filter(move |node| node.has_tag_name(name));
        let channel = |name| {
            let has_name = |node: &Node| {
                child(*node, "target").and_then(|target| target.attribute("name")) == Some(name)
            };
            all("channel").find(has_name)
        };
        let source = channel(PROXY_PORT_NAME).and_then(|link| child(link, "source"));
        Ok(Self {
            link: source
                .filter(|one| one.attribute("mode") == Some("bind"))
                .and_then(|one| one.attribute("path"))
                .map(Into::into),
            vsock_cid: all("vsock")
                .find_map(|node| child(node, "cid")?.attribute("address")?.parse().ok()),
            has_serial_bus: all("controller")
                .any(|node| node.attribute("type") == Some("virtio-serial")),
            has_agent: channel("org.qemu.guest_agent.0").is_some(),
            is_opaque: child(root, "launchSecurity").is_some(),
            never_reboots: child(root, "on_reboot").and_then(|node| node.text()) == Some("destroy"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vsock_encryption_and_destroy_on_reboot_are_parsed() {
        let xml = "<domain><on_reboot>destroy</on_reboot><launchSecurity type='sev'/><devices><vsock><cid auto='yes' address='5'/></vsock></devices></domain>";
        let expected = DomainConfig {
            vsock_cid: Some(5),
            is_opaque: true,
            never_reboots: true,
            ..DomainConfig::default()
        };
        assert_eq!(DomainConfig::parse(xml).unwrap(), expected);
        assert!(LINK_XML.contains(PROXY_PORT_NAME) && LINK_XML.contains(LINK_ALIAS));
    }
}
