//! Describes findings for the operator.

use yagura_checks::patches;
use yagura_checks::report::{Cause, Finding};
use yagura_guest_ram::GuestRam;
use yagura_introspect::{Query, SystemLog};
use yagura_wire::text::printable;

use crate::baseline::Baseline;
use crate::liveness::LivenessFailure;
use crate::profile::{Profile, deadline};

/// The check's name, and the detail.
pub type Description = (&'static str, String);

fn text(bytes: &[u8]) -> String {
    printable(&String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()))
}

/// Resolves the addresses in one boot's findings to symbols and process names.
pub struct Describer<'a> {
    pub log: &'a dyn SystemLog,
    pub ram: &'a GuestRam,
    pub profile: &'a Profile,
    pub baseline: &'a Baseline,
}

impl Describer<'_> {
    /// The symbol that contains an address, and the offset within it.
    fn symbol(&self, address: u64) -> Option<(String, u64)> {
        let unit = self
            .baseline
            .units()
            .iter()
            .find(|unit| unit.spans.iter().any(|span| span.contains(&address)))?;
        let module_symbols = unit.symbols.iter().map(|(name, start)| (name.as_bytes(), *start));
        let kernel_symbols = self.profile.symbols.iter().take_while(|_| unit.module == 0);
        // Of several names for one address, the first is the most likely.
        let (name, start) = kernel_symbols
            .chain(module_symbols)
            .filter(|&(_, start)| start <= address)
            .min_by_key(|&(_, start)| address - start)?;
        let module =
            if unit.module == 0 { String::new() } else { format!(" [{}]", printable(&unit.name)) };
        Some((text(name) + &module, address - start))
    }

    fn symbolize(&self, address: u64) -> String {
        match self.symbol(address) {
            Some((name, offset)) => match name.split_once(' ') {
                Some((name, module)) => format!("{name}+{offset:#x} {module}"),
                None => format!("{name}+{offset:#x}"),
            },
            None => format!("{address:#x}"),
        }
    }

    fn changed_bytes(&self, &Finding { address, len, .. }: &Finding) -> Description {
        let (memory, input) = (Query::new(self.ram, deadline()), self.baseline.check_input());
        let kernel = self.profile.kernel(&memory);
        let span = input.spans.iter().find(|span| address.wrapping_sub(span.address) < span.len);
        let was = |at| {
            input
                .original(at)
                .and_then(|bytes| bytes.first_chunk())
                .map_or(0, |word| u64::from_le_bytes(*word))
        };
        match self.symbol(address) {
            Some((name, offset)) if name.ends_with("sys_call_table") => {
                let [was, is] = [was(address & !7), kernel.u64(address & !7, 0).unwrap_or(0)]
                    .map(|to| self.symbolize(to));
                (
                    "syscall-table",
                    format!("entry {} of {name} points to {is} instead of {was}", offset / 8),
                )
            }
            Some((name, offset)) if name == "idt_table" => {
                ("idt", format!("vector {} of idt_table has changed", offset / 16))
            }
            _ => {
                let check = match span.map(|span| (span.module != 0, span.is_code != 0)) {
                    Some((false, true)) => "text",
                    Some((true, true)) => "module-text",
                    _ => "rodata",
                };
                let bytes =
                    if len == 1 { "1 byte has".into() } else { format!("{len} bytes have") };
                let now = patches::instruction(&kernel, address, 5).unwrap_or(0);
                let branch_note = match (now & 0xff, check) {
                    (0xe8 | patches::JUMP, "text" | "module-text") => {
                        format!(
                            ", and now branch to {}",
                            self.symbolize(patches::destination(address, now))
                        )
                    }
                    _ => String::new(),
                };
                (check, format!("{bytes} changed at {}{branch_note}", self.symbolize(address)))
            }
        }
    }

    pub fn describe(&self, cause: Cause, finding: &Finding) -> Description {
        let (name, uid) = (text(&finding.name), finding.len);
        let who = format!("{name} ({})", finding.pid);
        match cause {
            Cause::Bytes | Cause::Site => self.changed_bytes(finding),
            Cause::Unmapped => (
                "text",
                format!(
                    "{} is unmapped, or mapped to a different physical page",
                    self.symbolize(finding.address)
                ),
            ),
            Cause::TaskLink => ("links", format!("the list of processes is broken after {who}")),
            Cause::ModuleLink if name.is_empty() => {
                ("links", "the list of modules is broken at its start".into())
            }
            Cause::ModuleLink => ("links", format!("the list of modules is broken after {name}")),
            Cause::UnlistedProcess => {
                ("hidden-process", format!("{who} is missing from the list of processes"))
            }
            Cause::UnlistedThread => {
                ("hidden-process", format!("{who} is missing from its process's threads"))
            }
            Cause::MissingFromPidTable => {
                ("hidden-process", format!("{who} is missing from the table of pids"))
            }
            Cause::UnlistedModule => {
                ("hidden-module", format!("{name} is missing from the list of modules"))
            }
            Cause::ChangedAsleep => (
                "credentials",
                format!(
                    "the credentials of {who} changed while it was not running; its uid is {uid}"
                ),
            ),
            Cause::Escalated => (
                "credentials",
                format!(
                    "{who} has gained privileges that it was not entitled to, without an exec; its uid is {uid}"
                ),
            ),
            Cause::WrongUser => {
                ("credentials", format!("{who} has uid {uid}, but is accounted to another user"))
            }
            Cause::Shared => (
                "credentials",
                format!("{who} shares its credentials with process {}", finding.len),
            ),
            Cause::Unreadable => {
                let parts = ["run queues", "patch records", "modules", "tasks"];
                let part = parts.get(finding.address as usize).unwrap_or(&"structures");
                ("links", format!("the kernel's {part} contain an invalid pointer or a cycle"))
            }
        }
    }

    /// `instructions` has each vCPU's instruction pointer.
    pub fn describe_failure(&self, failure: LivenessFailure, instructions: &[u64]) -> Description {
        let logged = |start: &str| {
            let lines = self.log.lines(deadline()).unwrap_or_default();
            lines
                .iter()
                .rev()
                .find(|line| line.text.starts_with(start.as_bytes()))
                .map(|line| text(&line.text))
        };
        let at = |cpu: usize| {
            instructions.get(cpu).map_or("?".into(), |&address| self.symbolize(address))
        };
        match failure {
            LivenessFailure::Panic => {
                ("panic", logged("Kernel panic").unwrap_or("the kernel has panicked".into()))
            }
            LivenessFailure::Oops(count) => {
                let location = logged("RIP: 0010:").map(|line| format!(", at {}", &line[10..]));
                (
                    "oops",
                    format!("oops number {count} of this boot{}", location.unwrap_or_default()),
                )
            }
            LivenessFailure::StalledClock => {
                ("clock", format!("the kernel's clock has stalled, with CPU 0 at {}", at(0)))
            }
            LivenessFailure::StuckCpu { cpu, task } => {
                let (memory, o, mut name) =
                    (Query::new(self.ram, deadline()), &self.profile.plan.tasks, [0; 16]);
                let kernel = self.profile.kernel(&memory);
                let pid = kernel
                    .read(task.wrapping_add(o.name), &mut name)
                    .and_then(|()| kernel.u32(task, o.pid));
                let who = pid.map_or("nothing".into(), |pid| format!("{} ({pid})", text(&name)));
                ("stuck-cpu", format!("CPU {cpu} is stuck at {}, running {who}", at(cpu)))
            }
        }
    }
}
