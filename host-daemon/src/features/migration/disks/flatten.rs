//! Has a disk copied together with its base images, if the destination has other contents at the path
//! of one of those.

use std::path::Path;

use yagura_vmm::{DiskFile, DiskRole};

/// Marks the images that are stacked on `base`, and removes the files that are then no longer needed.
/// `None` if a drive that is not mirrored uses `base`.
pub fn flatten(mut files: Vec<DiskFile>, base: &Path) -> Option<Vec<DiskFile>> {
    let Some(base) = files.iter().find(|file| file.path == base).cloned() else {
        return Some(files);
    };
    let mut flattened = Vec::new();
    for file in &mut files {
        let DiskRole::Writable(Ok(image)) = &mut file.role else { continue };
        image.is_flattened |= base.drives.contains(&image.node);
        flattened.extend(image.is_flattened.then(|| image.node.clone()));
    }
    files.retain(|file| {
        file.role != DiskRole::ReadOnly || file.drives.iter().any(|it| !flattened.contains(it))
    });
    files.iter().all(|file| file.path != base.path).then_some(files)
}

#[cfg(test)]
mod tests {
    use yagura_vmm::TopImage;

    use super::*;

    #[test]
    fn only_the_base_images_that_no_other_drive_needs_are_left_out() {
        let file = |path: &str, role, drives: &str| DiskFile {
            path: path.into(),
            role,
            drives: drives.split(' ').map(Into::into).collect(),
        };
        let top = |node: &str| {
            let image = TopImage { node: node.into(), ..TopImage::default() };
            file(node, DiskRole::Writable(Ok(image)), node)
        };
        let base = |path, drives| file(path, DiskRole::ReadOnly, drives);
        let files =
            [top("a"), top("b"), base("middle", "a"), base("base", "a b"), base("iso", "cd")];
        let outline = |path: &str| {
            let name = |file: &DiskFile| match &file.role {
                DiskRole::Writable(Ok(image)) if image.is_flattened => image.node.to_uppercase(),
                _ => file.path.display().to_string(),
            };
            flatten(files.to_vec(), path.as_ref())
                .map(|files| files.iter().map(name).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(outline("middle").unwrap(), "A b base iso");
        assert_eq!(outline("base").unwrap(), "A B iso");
        assert_eq!([outline("iso"), outline("a")], [None, None]);
    }
}
