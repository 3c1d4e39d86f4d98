//! The `[[tool]]` tables of the config, which name the standing tools.

use serde::Deserialize;
use yagura_scheduler::Pattern;
use yagura_vmm::spec::{NAME_RULE, is_valid_name};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tool {
    pub name: String,
    vm: Option<Pattern>,
    command: Vec<String>,
    /// Options for `yagura bpf`.
    #[serde(default)]
    options: Vec<String>,
    /// Lines per second, so that one guest cannot flood the system journal through its tool.
    #[serde(default = "default_max_lines")]
    pub max_lines: u32,
}

impl Tool {
    /// The arguments of the `yagura` that runs it.
    pub fn line(&self, vm: &str) -> Vec<String> {
        let start = ["bpf", vm, "--syslog"].map(String::from);
        [&start[..], &self.options, &["--".into()], &self.command].concat()
    }

    pub fn matches_vm(&self, vm: &str) -> bool {
        self.vm.as_ref().is_none_or(|pattern| pattern.matches(vm))
    }
}

fn default_max_lines() -> u32 {
    2000
}

pub fn check(tools: &[Tool]) -> Result<(), String> {
    for (index, Tool { name, command, .. }) in tools.iter().enumerate() {
        let problem = match () {
            () if !is_valid_name(name) => NAME_RULE,
            () if command.is_empty() => {
                "its command is empty. Set `command` to the program and its arguments"
            }
            () if tools[..index].iter().any(|other| other.name == *name) => {
                "another [[tool]] has the same name. Rename one of them"
            }
            () => continue,
        };
        return Err(format!("[[tool]] {name:?}: {problem}"));
    }
    Ok(())
}
