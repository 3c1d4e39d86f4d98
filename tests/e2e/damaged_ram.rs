//! Corrupts a copy of a real guest's RAM in one way at a time, and checks the errors.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use rustix::process::Signal;
use yagura_testkit::{Run, eventually, signal};

use crate::introspect::boot_without_proxy;
use crate::{assert_contains, new_lab};

#[test]
fn each_kind_of_corruption_gives_a_specific_error() {
    let lab = new_lab();
    let vm = boot_without_proxy(&lab, "--kernel 6.1 --memory 256MiB --with bpftool");
    let symbols = vm.sh("grep -E ' (_stext|init_task|__start_BTF|__log_buf)$' /proc/kallsyms").ok();
    let hex = |text: &str| u64::from_str_radix(text.trim(), 16).unwrap();
    let symbol =
        |name: &str| hex(&symbols.lines().find(|line| line.ends_with(name)).unwrap()[..16]);
    let find_text = || vm.sh("awk -F- '/Kernel code/ {print $1}' /proc/iomem");
    let text = hex(&find_text().ok());
    let physical = |address: u64| address - symbol("_stext") + text;
    let fields = vm.sh("bpftool btf dump file /sys/kernel/btf/vmlinux | grep -A300 -m1 \"STRUCT 'task_struct'\" | grep \"'tasks'\"").ok();
    let tasks =
        symbol("init_task") + fields.trim().rsplit('=').next().unwrap().parse::<u64>().unwrap() / 8;

    let copy = lab.scratch().join("copy.ram");
    let qemu = vm.qemu_pid();
    signal(qemu, Signal::STOP);
    Command::new("cp").arg(vm.ram_file()).arg(&copy).ok();
    signal(qemu, Signal::CONT);
    let ps = || lab.yagura(&format!("ps --ram {}", copy.display()));
    assert_contains(ps().ok(), "kthreadd");

    let image = yagura_fuzz::ram::Image::copy(&copy);
    (0..60).map(yagura_fuzz::random_input).for_each(|edits| image.walk(&edits));
    (0..6).map(yagura_fuzz::random_input).for_each(|edits| image.discover(&edits));
    drop(image);

    let ram = fs::read(&copy).unwrap();
    let info = String::from_utf8_lossy(
        ram.chunks(4096).find(|page| page.starts_with(b"OSRELEASE=")).unwrap(),
    );
    let table =
        |name: &str| hex(&info.split_once(&format!("SYMBOL(kallsyms_{name})=")).unwrap().1[..16]);
    let (btf, spare) = (symbol("__start_BTF"), symbol("__log_buf") + 0x8000);
    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();

    let file = File::options().write(true).open(&copy).unwrap();
    for (changes, expected) in [
        (vec![(tasks, words(&[0xdead_0000_0000_0100]))], "invalid pointer"),
        (vec![(tasks, words(&[spare])), (spare, words(&[spare, spare]))], "contains a cycle"),
        (vec![(btf, vec![0; 2])], "BTF is damaged: it does not start"),
        (vec![(btf + 12, vec![0xff; 4])], "BTF is damaged: it is truncated"),
        (vec![(btf + 24, vec![0xff; 4096])], "BTF is damaged: it has a type of an unknown kind"),
        (vec![(table("num_syms"), vec![0xff; 4])], "kallsyms is damaged: it claims millions"),
        (vec![(table("names"), vec![0xff; 1 << 20])], "kallsyms is damaged"),
        (vec![(table("relative_base"), vec![0; 8])], "kallsyms is damaged: no encoding"),
        // Only symbols of code are left, as in a kernel without BTF.
        (vec![(table("num_syms"), 9000u32.to_le_bytes().into())], "has no BTF"),
    ] {
        for (address, bytes) in &changes {
            file.write_all_at(bytes, physical(*address)).unwrap();
        }
        assert_contains(ps().fails(), expected);
        for (at, len) in changes.iter().map(|(address, bytes)| (physical(*address), bytes.len())) {
            file.write_all_at(&ram[at as usize..][..len], at).unwrap();
        }
    }

    // An intact old kernel, with the first megabyte of a later boot whose kernel is at another
    // address.
    eventually("the guest has rebooted to another address", || {
        vm.sh("reboot -f").start().finish();
        hex(&find_text().ok()) != text
    });
    let mut low = vec![0; 1 << 20];
    File::open(vm.ram_file()).unwrap().read_exact_at(&mut low, 0).unwrap();
    file.write_all_at(&low, 0).unwrap();
    assert_contains(ps().fails(), "no running Linux kernel");

    fs::write(lab.scratch().join("copy.ram.split"), "").unwrap();
    assert_contains(ps().fails(), "belongs to a split VM");
    fs::remove_file(lab.scratch().join("copy.ram.split")).unwrap();
    // Truncated, empty, and a terabyte of zeros.
    for len in [8 << 20, 0, 1 << 40] {
        file.set_len(len).unwrap();
        assert_contains(ps().fails(), "copy.ram: no running Linux kernel");
    }
}
