//! What the host alone can do to a VM's share of a core, which stands in for Xen's caps and weights.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";
const PERIOD_US: u32 = 100_000;

/// A control group with one process, which goes back to its earlier group on drop.
pub struct CpuGroup {
    dir: PathBuf,
    earlier: PathBuf,
    pid: u32,
    is_v1: bool,
}

fn write(file: PathBuf, value: impl ToString) {
    fs::write(&file, value.to_string()).unwrap_or_else(|error| {
        panic!("{}: {error}. This benchmark needs the cgroup controller `cpu`", file.display())
    });
}

impl CpuGroup {
    pub fn new(pid: u32) -> Self {
        let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
        let of = |controller: &str| {
            let mut each =
                groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
            each.find(|(names, _)| names.split(',').any(|name| name == controller)).map(|it| it.1)
        };
        let is_v1 = of("cpu").is_some();
        let root = Path::new(ROOT).join(if is_v1 { "cpu" } else { "" });
        let (dir, earlier) =
            (root.join(format!("yagura-bench-{pid}")), root.join(of("cpu").or(of("")).unwrap()));
        fs::create_dir(&dir).unwrap();
        let group = Self { dir, earlier, pid, is_v1 };
        write(group.dir.join("cgroup.procs"), pid);
        group
    }

    /// Limits it to a percentage of one core.
    pub fn cap(self, percent: u32) -> Self {
        let quota = PERIOD_US / 100 * percent;
        match self.is_v1 {
            true => write(self.dir.join("cpu.cfs_quota_us"), quota),
            false => write(self.dir.join("cpu.max"), format!("{quota} {PERIOD_US}")),
        }
        self
    }

    pub fn weight(self, weight: u32) -> Self {
        write(self.dir.join(if self.is_v1 { "cpu.shares" } else { "cpu.weight" }), weight);
        self
    }
}

impl Drop for CpuGroup {
    fn drop(&mut self) {
        let _ = fs::write(self.earlier.join("cgroup.procs"), self.pid.to_string());
        let _ = fs::remove_dir(&self.dir);
    }
}
