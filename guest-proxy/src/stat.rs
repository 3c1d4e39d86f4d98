//! Parses /proc/PID/stat and /proc/PID/status.

pub struct Stat {
    pub name: Vec<u8>,
    pub start_ticks: u64,
    pub in_kernel: bool,
}

pub fn read(pid: u32) -> Option<Stat> {
    const PF_KTHREAD: u64 = 0x0020_0000;
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let (open, close) =
        (stat.iter().position(|&byte| byte == b'(')?, stat.iter().rposition(|&byte| byte == b')')?);
    let fields: Vec<_> = str::from_utf8(&stat[close + 1..]).ok()?.split_whitespace().collect();
    // Numbered as in proc(5).
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    Some(Stat {
        name: stat.get(open + 1..close)?.into(),
        start_ticks: field(22)?,
        in_kernel: field(9)? & PF_KTHREAD != 0,
    })
}

/// The named numeric fields of a thread's status file.
pub fn status<const N: usize>(tid: u32, names: [&str; N], radix: u32) -> [Option<u64>; N] {
    let status = std::fs::read(format!("/proc/{tid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    names.map(|name| {
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        u64::from_str_radix(value.split_ascii_whitespace().next()?, radix).ok()
    })
}
