//! Which of the host's files are a tool's own. General rules cover most tools, and [`KNOWN_TOOLS`] has
//! everything that is particular to one.

use std::path::{Path, PathBuf};

/// What the general rules cannot tell about a tool.
pub struct KnownTool {
    /// The program that does the monitoring.
    pub program: &'static str,
    /// Other programs that talk to a running instance.
    pub client_programs: &'static [&'static str],
    /// The arguments with which `program` itself does that.
    pub client_arguments: &'static [&'static str],
    /// Whether a client finds the instance by listing /proc.
    pub finds_instance_in_proc: bool,
    /// Whether it starts by creating a socket, and looking for the event with its own thread ID.
    pub calibrates_with_socket: bool,
    /// Parts of its installation that only root may be able to read. Each instance gets a copy.
    pub installation: &'static [&'static str],
    /// Where an instance keeps its state. Each gets empty directories of its own.
    pub state: &'static [&'static str],
    /// Directories that it creates for its output.
    pub logs: &'static [&'static str],
}

const ORDINARY: KnownTool = KnownTool {
    program: "",
    client_programs: &[],
    client_arguments: &[],
    finds_instance_in_proc: false,
    calibrates_with_socket: false,
    installation: &[],
    state: &[],
    logs: &[],
};

pub const KNOWN_TOOLS: &[KnownTool] = &[
    KnownTool { program: "falco", calibrates_with_socket: true, ..ORDINARY },
    KnownTool {
        program: "sysmon",
        client_arguments: &["-c", "-u"],
        finds_instance_in_proc: true,
        installation: &["/opt/sysinternalsEBPF"],
        state: &["/opt/sysmon"],
        ..ORDINARY
    },
    KnownTool {
        program: "tetragon",
        client_programs: &["tetra"],
        state: &["/run/tetragon"],
        logs: &["/var/log/tetragon"],
        ..ORDINARY
    },
];

/// The directories in which a tool writes to one that is named after it.
pub const STATE_PARENTS: [&str; 5] = ["/opt", "/run", "/var/cache", "/var/lib", "/var/log"];
/// The same for what it only reads, below `/`, `/usr`, `/usr/local` and the program's own prefix.
const INSTALLATION_PARENTS: [&str; 4] = ["etc", "lib", "libexec", "share"];

/// Where services are installed and enabled. No tool sees these on the host.
pub const SERVICE_PATHS: &[&str] = &[
    "/etc/init",
    "/etc/init.d",
    "/etc/rc*",
    "/etc/systemd/system",
    "/lib/systemd/system",
    "/run/systemd/system",
    "/usr/lib/systemd/system",
];

/// Finds a tool by the path of its program, or of one of its clients.
pub fn find(program: &Path) -> Option<&'static KnownTool> {
    let name = program.file_name()?.to_str()?;
    KNOWN_TOOLS.iter().find(|tool| tool.program == name || tool.client_programs.contains(&name))
}

impl KnownTool {
    /// Whether this command line is meant for a running instance, rather than starting one.
    pub fn is_client(&self, program: &Path, arguments: &[impl AsRef<std::ffi::OsStr>]) -> bool {
        let is_listed = |word: &std::ffi::OsStr| {
            self.client_arguments.iter().any(|listed| word.eq_ignore_ascii_case(listed))
        };
        !program.ends_with(self.program) || arguments.iter().map(AsRef::as_ref).any(is_listed)
    }
}

/// The program at this absolute path, and the directories of its installation and its state.
pub fn own_paths(program: &Path) -> Vec<PathBuf> {
    let known = find(program);
    let Some(name) = known.map(|tool| tool.program.as_ref()).or(program.file_name()) else {
        return Vec::new();
    };
    let prefixes =
        ["/", "/usr", "/usr/local"].map(Path::new).into_iter().chain(program.ancestors().nth(2));
    let installed = prefixes.flat_map(|prefix| INSTALLATION_PARENTS.map(|dir| prefix.join(dir)));
    let parents = installed.chain(STATE_PARENTS.into_iter().chain(["/var/run"]).map(PathBuf::from));
    let listed =
        known.into_iter().flat_map(|tool| [tool.installation, tool.state, tool.logs]).flatten();
    let named = parents.map(|parent| parent.join(name));
    named.chain(listed.map(PathBuf::from)).chain([program.into()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_owns_the_directories_that_are_named_after_it_and_those_in_the_table() {
        let owns = |program: &str, path: &str| own_paths(program.as_ref()).contains(&path.into());
        assert!(owns("/usr/bin/falco", "/etc/falco") && owns("/usr/bin/falco", "/usr/share/falco"));
        assert!(owns("/srv/x/bin/tetra", "/srv/x/lib/tetragon"));
        assert!(owns("/usr/bin/sysmon", "/opt/sysinternalsEBPF"));
        assert!(!owns("/usr/bin/falco", "/opt/sysinternalsEBPF") && !owns("/bin/falco", "/etc"));
    }

    #[test]
    fn clients_are_told_from_instances() {
        let is_client = |program: &str, argument: &str| {
            find(program.as_ref()).unwrap().is_client(program.as_ref(), &[argument])
        };
        assert!(is_client("/usr/bin/sysmon", "-C") && is_client("tetra", "getevents"));
        assert!(!is_client("/usr/bin/sysmon", "-i") && !is_client("/bin/tetragon", "-c"));
    }
}
