//! They need root, and a kernel with transparent huge pages.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::mapping::{Advice, Mapping};
use crate::*;

const ALL: std::ops::Range<u64> = 0..PAGES_PER_HUGE_PAGE;

fn huge_file(contents: &[u8]) -> (File, Splitter) {
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    let writer = Writer::new(&file).unwrap();
    writer.make_huge(0).and_then(|()| writer.write(0, contents)).unwrap();
    let splitter = Splitter::new(&file).unwrap();
    assert!(splitter.large_pages(ALL).unwrap().into_iter().eq(ALL));
    (file, splitter)
}

fn contents(file: &File) -> Vec<u8> {
    let mut all = vec![0; HUGE_PAGE as usize];
    file.read_exact_at(&mut all, 0).unwrap();
    all
}

#[test]
fn a_huge_page_is_split_whether_or_not_its_owner_maps_it() {
    let (pattern, us) = (vec![7; HUGE_PAGE as usize], pidfd_open(getpid(), PidfdFlags::empty()));
    for is_mapped in [false, true] {
        let (file, splitter) = huge_file(&pattern);
        let owner = Mapping::new(&file, 0..HUGE_PAGE).unwrap();
        if is_mapped {
            owner.advise(0..HUGE_PAGE, Advice::PopulateRead).unwrap();
        }
        let base = owner.address(&(0..0)) as u64;
        splitter.split(5, (us.as_ref().unwrap().as_fd(), base)).unwrap();
        assert_eq!(splitter.large_pages(ALL).unwrap(), []);
        assert!(contents(&file) == pattern);
    }
}

#[test]
fn a_page_with_a_zero_byte_is_split_off_unchanged() {
    let mut pattern = vec![7; HUGE_PAGE as usize];
    pattern[5 * PAGE as usize + 9] = 0;
    let (file, splitter) = huge_file(&pattern);
    splitter.split_unchanging(4).unwrap();
    assert_eq!(splitter.large_pages(4..6).unwrap(), [4, 5]);
    splitter.split_unchanging(5).unwrap();
    assert_eq!(splitter.large_pages(5..6).unwrap(), []);
    assert!(contents(&file) == pattern);
}

#[test]
fn a_long_write_extends_the_file_and_reports_a_full_file_system() {
    let file = create_file(0, ["size=1M"]).unwrap();
    let (writer, data) = (Writer::new(&file).unwrap(), vec![7; 512 << 10]);
    writer.write(100, &data).unwrap();
    assert_eq!(file.metadata().unwrap().size(), 100 + data.len() as u64);
    file.set_len(HUGE_PAGE).unwrap();
    assert!(writer.make_huge(0).is_err());
    assert_eq!(writer.write(1 << 20, &data).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
}
