//! Prints what a tool writes to its private log directories, which end with its sandbox.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};

const INTERVAL: Duration = Duration::from_millis(100);

/// One directory's files by inode, so that a log is not printed again when it is rotated. Each has
/// its unfinished last line.
#[derive(Default)]
struct Follower(BTreeMap<u64, (BufReader<File>, Vec<u8>)>);

impl Follower {
    fn print_new_lines(&mut self, dir: &Path, output: &mut impl Write) {
        let mut present = Vec::new();
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            present.push(entry.ino());
            let is_log = entry.file_type().is_ok_and(|kind| kind.is_file())
                && entry.path().extension().is_none_or(|extension| extension != "gz");
            if is_log
                && !self.0.contains_key(&entry.ino())
                && let Ok(file) = File::open(entry.path())
            {
                self.0.insert(entry.ino(), (BufReader::new(file), Vec::new()));
            }
        }
        self.0.retain(|inode, (file, line)| {
            while file.read_until(b'\n', line).is_ok() && line.ends_with(b"\n") {
                let _ = output.write_all(&std::mem::take(line));
            }
            present.contains(inode)
        });
    }
}

/// Prints the lines that appear in `dirs` until `work` has ended.
pub fn print_during<T>(dirs: &[PathBuf], work: impl FnOnce() -> T) -> T {
    if dirs.is_empty() {
        return work();
    }
    let (is_working, has_ended) = mpsc::channel::<()>();
    let follow = move || {
        let mut followers = Vec::from_iter(dirs.iter().map(|dir| (dir, Follower::default())));
        let mut is_last = false;
        while !is_last {
            is_last = has_ended.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
            for (dir, follower) in &mut followers {
                follower.print_new_lines(dir, &mut io::stdout());
            }
        }
    };
    thread::scope(|scope| {
        // The thread must not take signals that `work` waits for.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
        scope.spawn(follow);
        let _ = mask.map(|mask| mask.thread_set_mask());
        let outcome = work();
        drop(is_working);
        outcome
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_is_printed_once_and_whole_across_a_rotation() {
        let (dir, mut follower, mut output) =
            (tempfile::tempdir().unwrap(), Follower::default(), Vec::new());
        let [log, old, packed] = ["log", "old", "old.gz"].map(|name| dir.path().join(name));
        let mut file = File::create(&log).unwrap();
        file.write_all(b"one\ntw").unwrap();
        follower.print_new_lines(dir.path(), &mut output);
        assert_eq!(output, b"one\n");
        file.write_all(b"o\n").and(fs::rename(&log, &old)).unwrap();
        follower.print_new_lines(dir.path(), &mut output);
        fs::write(packed, "junk\n")
            .and(fs::write(&log, "three\n"))
            .and(fs::remove_file(old))
            .unwrap();
        follower.print_new_lines(dir.path(), &mut output);
        assert_eq!(output, b"one\ntwo\nthree\n");
    }
}
