//! Which pages need not be encrypted: the policy file, and the rules that it resolves to.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use serde::{Deserialize, Serialize};
use yagura_config::{FileError, Size};

/// The kernel cuts a process's name off here.
const MAX_NAME_BYTES: usize = 15;
const MAX_PROGRAM_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Protect {
    All,
    Selective(Rules),
    None,
}

impl Protect {
    pub fn name(&self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Selective(_) => "selective",
            Self::None => "none",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Rules {
    /// Whether code is exempt.
    pub code: bool,
    pub exempt: Vec<Rule>,
    /// The names of processes whose pages, code included, are all encrypted whatever the other
    /// rules say.
    pub sealed: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Rule {
    pub who: ProcessSelector,
    pub part: ExemptRegion,
    pub checks_own_data: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ProcessSelector {
    Name(String),
    /// Matches no process until the start time is filled in, and then never a later one with that
    /// pid.
    Pid {
        pid: u32,
        start_ns: Option<u64>,
    },
    Announced,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ExemptRegion {
    Whole,
    Range {
        start: u64,
        len: u64,
    },
    /// Variables are placed from the start of the program's code, so ASLR does not matter. The
    /// length of the code tells the program from another build of it.
    Globals {
        code_len: u64,
        pointer: u64,
        size: u64,
        size_width: usize,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PolicyFile {
    #[serde(default)]
    exempt: Vec<toml::Spanned<Exempt>>,
    #[serde(default)]
    seal: Vec<toml::Spanned<Seal>>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Exempt {
    code: bool,
    process: Option<String>,
    pid: Option<u32>,
    announced: bool,
    start: Option<u64>,
    length: Option<Size>,
    program: Option<PathBuf>,
    pointer: Option<String>,
    size: Option<String>,
    checks_own_data: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Seal {
    process: String,
}

impl Rules {
    /// The rules that apply without a policy file.
    pub fn standard() -> Self {
        let announced = Rule {
            who: ProcessSelector::Announced,
            part: ExemptRegion::Whole,
            checks_own_data: false,
        };
        Self { code: true, exempt: vec![announced], sealed: Vec::new() }
    }

    /// Parses the contents of the file at the absolute `path`, and reads the programs that it names.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, FileError> {
        let name = path.display().to_string();
        let file: PolicyFile = yagura_config::parse(&name, bytes)?;
        let at = |span: std::ops::Range<usize>| {
            let name = &name;
            move |problem| FileError::at(name, bytes, span.start, problem)
        };
        let mut rules = Self::default();
        for exempt in file.exempt {
            let error = at(exempt.span());
            match exempt.into_inner() {
                exempt if exempt == (Exempt { code: true, ..Exempt::default() }) => {
                    rules.code = true
                }
                exempt => rules.exempt.push(exempt.resolve(path).map_err(error)?),
            }
        }
        for seal in file.seal {
            let error = at(seal.span());
            rules.sealed.push(process_name(seal.into_inner().process).map_err(error)?);
        }
        Ok(rules)
    }
}

fn process_name(name: String) -> Result<String, String> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(name);
    }
    Err(format!(
        "invalid process name {name:?}: names have 1 to {MAX_NAME_BYTES} bytes. Use the name that `yagura ps` shows."
    ))
}

impl Exempt {
    fn resolve(self, policy: &Path) -> Result<Rule, String> {
        let who = match (self.code, self.process, self.pid, self.announced) {
            (true, ..) => {
                return Err("`code = true` cannot be combined with other keys in a rule".into());
            }
            (_, Some(name), None, false) => ProcessSelector::Name(process_name(name)?),
            (_, None, Some(pid), false) => ProcessSelector::Pid { pid, start_ns: None },
            (_, None, None, true) => ProcessSelector::Announced,
            _ => return Err("a rule needs exactly one of code, process, pid and announced".into()),
        };
        let part = match (self.start, self.length, self.program, self.pointer, self.size) {
            (None, None, None, None, None) => ExemptRegion::Whole,
            (Some(start), Some(len), None, None, None) => ExemptRegion::Range { start, len: len.0 },
            (None, None, Some(program), Some(pointer), Some(size)) => {
                let program = policy.with_file_name("").join(program);
                globals(&program, &pointer, &size)
                    .map_err(|why| format!("{}: {why}", program.display()))?
            }
            _ => {
                return Err(
                    "a range needs either start and length, or program, pointer and size".into()
                );
            }
        };
        Ok(Rule { who, part, checks_own_data: self.checks_own_data })
    }
}

fn globals(program: &Path, pointer: &str, size: &str) -> Result<ExemptRegion, String> {
    if !program.metadata().map_err(|error| error.to_string())?.is_file() {
        return Err("not a regular file".into());
    }
    let mut magic = [0; 4];
    let _ = File::open(program).and_then(|file| file.read_exact_at(&mut magic, 0));
    let bytes = match &magic == goblin::elf::header::ELFMAG {
        true => yagura_wire::file::read_up_to(program, MAX_PROGRAM_BYTES)
            .map_err(|error| error.to_string())?,
        false => Vec::new(),
    };
    let elf = Elf::parse(&bytes).ok().filter(|elf| elf.is_64).ok_or("not a 64-bit ELF program")?;
    // As the kernel works out a process's start_code and end_code.
    let code = || elf.program_headers.iter().filter(|h| h.p_type == PT_LOAD && h.is_executable());
    let start = code().map(|h| h.p_vaddr).min().ok_or("the program has no executable segment")?;
    let end = code().map(|h| h.p_vaddr.saturating_add(h.p_filesz)).max().unwrap_or(start);

    let variable = |name: &str, widths: &[u64]| {
        let tables = [(&elf.syms, &elf.strtab), (&elf.dynsyms, &elf.dynstrtab)];
        let mut found: Vec<_> = (tables.into_iter())
            .flat_map(|(symbols, names)| {
                symbols.iter().filter(|s| names.get_at(s.st_name) == Some(name))
            })
            .filter(|symbol| {
                symbol.st_type() == goblin::elf::sym::STT_OBJECT && symbol.st_shndx != 0
            })
            .map(|symbol| (symbol.st_value.wrapping_sub(start), symbol.st_size))
            .collect();
        found.dedup();
        match found[..] {
            [(offset, width)] if widths.contains(&width) => Ok((offset, width as usize)),
            [(_, width)] => {
                let expected: Vec<_> = widths.iter().map(u64::to_string).collect();
                let expected = expected.join(" or ");
                Err(format!("the variable {name} has {width} bytes, but must have {expected}"))
            }
            [] => Err(format!(
                "the program has no global variable called {name}. Check that it is not stripped."
            )),
            _ => Err(format!(
                "the program has several variables called {name}. Choose a variable with a \
                 unique name"
            )),
        }
    };
    let ((pointer, _), (size, size_width)) = (variable(pointer, &[8])?, variable(size, &[4, 8])?);
    Ok(ExemptRegion::Globals { code_len: end - start, pointer, size, size_width })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Rules, String> {
        Rules::parse(Path::new("/usr/bin/policy.toml"), text.as_bytes()).map_err(|e| e.to_string())
    }

    #[test]
    fn a_file_from_windows_is_read() {
        let text = "\u{feff}[[exempt]]\r\ncode = true\r\n[[exempt]]\r\nprocess = \"db\"\r\nstart = 0x1000\r\nlength = \"2 mb\"\r\nchecks_own_data = true\r\n[[seal]]\r\nprocess = \"vault\"\r\n";
        let part = ExemptRegion::Range { start: 0x1000, len: 2 << 20 };
        let rule = Rule { who: ProcessSelector::Name("db".into()), part, checks_own_data: true };
        assert_eq!(
            parse(text),
            Ok(Rules { code: true, exempt: vec![rule], sealed: vec!["vault".into()] })
        );
    }

    #[test]
    fn errors_name_their_line() {
        for (rule, expected) in [
            ("proces = \"db\"", "line 4: unknown field `proces`"),
            ("", "line 3: a rule needs exactly one of"),
            ("pid = 1\nprocess = \"db\"", "line 3: a rule needs exactly one of"),
            ("code = true\nchecks_own_data = true", "cannot be combined"),
            ("process = \"a-very-long-program\"", "names have 1 to 15 bytes"),
            ("pid = 1\nstart = 0", "a range needs either"),
            (
                "pid = 1\nprogram = \"gone\"\npointer = \"p\"\nsize = \"s\"",
                "/usr/bin/gone: No such file",
            ),
            (
                "pid = 1\nprogram = \"env\"\npointer = \"p\"\nsize = \"s\"",
                "no global variable called p",
            ),
        ] {
            let error =
                parse(&format!("[[seal]]\nprocess = \"x\"\n[[exempt]]\n{rule}")).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
