//! Changes to the disks in a domain's XML.

use std::path::{Path, PathBuf};

use roxmltree::{Document, Node};

use crate::xml::child;
use crate::{Error, Result};

/// Removes the backing chain of each disk that is stacked directly on one of `bases`. Also returns how
/// many disks that were.
pub fn without_backing_chains(xml: &str, bases: &[PathBuf]) -> Result<(String, usize)> {
    let document = Document::parse(xml).map_err(|_| Error::MalformedReply)?;
    let is_listed = |chain: &Node| {
        let path =
            child(*chain, "source").and_then(|it| it.attribute("file").or(it.attribute("dev")));
        path.is_some_and(|path| bases.iter().any(|base| base == Path::new(path)))
    };
    let disks = document.descendants().filter(|node| node.has_tag_name("disk"));
    let chains = disks.filter_map(|disk| child(disk, "backingStore")).filter(is_listed);
    let (mut edited, chains) = (xml.to_owned(), Vec::from_iter(chains));
    chains.iter().rev().for_each(|chain| edited.replace_range(chain.range(), ""));
    Ok((edited, chains.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_chains_that_begin_with_a_listed_image_are_removed() {
        let chain =
            |path, below| format!("<backingStore><source file='{path}'/>{below}</backingStore>");
        let xml = |first: &str| {
            let second = chain("/other", chain("/middle", String::new()));
            format!("<domain><devices><disk>{first}</disk><disk>{second}</disk></devices></domain>")
        };
        let before = xml(&chain("/middle", chain("/base", String::new())));
        assert_eq!(without_backing_chains(&before, &["/middle".into()]).unwrap(), (xml(""), 1));
    }
}
