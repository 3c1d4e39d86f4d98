//! Debian's kernel packages, unpacked into the cache rather than installed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::programs::{cache_dir, output, require};
use crate::{Context, Error};

/// For each series, the metapackages that may depend on it. Unlike the kernels' names, theirs are stable.
const SERIES: &[(&str, &[&str])] = &[
    ("6.1", &["linux-image-cloud-amd64"]),
    ("6.12", &["linux-image-6.12-cloud-amd64", "linux-image-cloud-amd64"]),
];

pub struct Kernel {
    pub release: String,
    pub image: PathBuf,
    pub config: PathBuf,
    /// By name, with underscores.
    modules: BTreeMap<String, PathBuf>,
}

impl Kernel {
    /// `choice` is a series, or .deb files with commas between.
    pub fn get(choice: Option<&str>) -> Result<Self, Error> {
        match choice {
            Some(choice) => Self::unpack(choice),
            // Debian 13 has no 6.1.
            None => Self::unpack("6.1").or_else(|error| Self::unpack("6.12").or(Err(error))),
        }
    }

    fn unpack(choice: &str) -> Result<Self, Error> {
        let series = SERIES.iter().find(|(series, _)| *series == choice);
        let key = match series {
            Some(_) => choice.into(),
            None if choice.ends_with(".deb") => {
                let mut hasher = DefaultHasher::new();
                for file in choice.split(',') {
                    hasher.write(&fs::read(file).at(file)?);
                }
                format!("{:016x}", hasher.finish())
            }
            None => {
                return Err(Error::Kernel(format!(
                    "unknown kernel {choice}: give 6.1, 6.12 or a .deb file"
                )));
            }
        };
        let kernels = cache_dir()?.join("kernels");
        fs::create_dir_all(&kernels).at(&kernels)?;
        let (dir, lock) = (kernels.join(key), File::open(&kernels).at(&kernels)?);
        lock.lock().at(&kernels)?;
        if !dir.exists() {
            // A fixed name, so that the next download removes what an interrupted one has left.
            let _ = fs::remove_dir_all(kernels.join("partial"));
            let work = tempfile::Builder::new()
                .prefix("partial")
                .rand_bytes(0)
                .tempdir_in(&kernels)
                .at(&kernels)?;
            let packages = match series {
                Some((series, metapackages)) => vec![download(series, metapackages, work.path())?],
                None => choice.split(',').map(PathBuf::from).collect(),
            };
            let root = work.path().join("root");
            for package in packages {
                output(
                    Command::new(require("dpkg-deb", "dpkg")?).arg("-x").arg(package).arg(&root),
                )?;
            }
            Self::open(&root, choice)?;
            fs::rename(root, &dir).at(&dir)?;
        }
        Self::open(&dir, choice)
    }

    fn open(root: &Path, choice: &str) -> Result<Self, Error> {
        let mut files = Vec::new();
        list(root, &mut files)?;
        let name =
            |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        // Either boot/vmlinuz-RELEASE, or RELEASE/vmlinuz beside the modules.
        let image =
            files.iter().find(|file| name(file).starts_with("vmlinuz")).ok_or_else(|| {
                let remedy =
                    "Give the kernel's linux-binary and linux-modules packages, separated by a comma";
                Error::Kernel(format!("{choice} contains no kernel image. {remedy}"))
            })?;
        let folder = || name(image.parent().unwrap_or(root));
        let release = name(image).strip_prefix("vmlinuz-").map_or_else(folder, String::from);
        let module = |file: &PathBuf| {
            Some((name(file).split_once(".ko")?.0.replace('-', "_"), file.clone()))
        };
        Ok(Self {
            image: image.clone(),
            config: image.with_file_name(name(image).replace("vmlinuz", "config")),
            modules: files.iter().filter_map(module).collect(),
            release,
        })
    }

    /// Adds a module to `loaded`, after those that it needs. One that has no file is built in.
    pub fn add_module(&self, name: &str, loaded: &mut Vec<(String, Vec<u8>)>) -> Result<(), Error> {
        let name = name.replace('-', "_");
        let Some(file) = self.modules.get(&name) else { return Ok(()) };
        if loaded.iter().any(|(other, _)| *other == name) {
            return Ok(());
        }
        let code = match file.extension().and_then(|ending| ending.to_str()) {
            Some("ko") => fs::read(file).at(file)?,
            Some("zst") => output(Command::new(require("zstdcat", "zstd")?).arg(file))?,
            _ => {
                output(Command::new(require("busybox", "busybox-static")?).arg("xzcat").arg(file))?
            }
        };
        let needs = code.split(|&byte| byte == 0).find_map(|text| text.strip_prefix(b"depends="));
        for other in String::from_utf8_lossy(needs.unwrap_or_default()).split_terminator(',') {
            self.add_module(other, loaded)?;
        }
        loaded.push((name, code));
        Ok(())
    }
}

fn list(dir: &Path, files: &mut Vec<PathBuf>) -> Result<(), Error> {
    for entry in fs::read_dir(dir).at(dir)? {
        let entry = entry.at(dir)?;
        match entry.file_type().at(dir)?.is_dir() {
            true => list(&entry.path(), files)?,
            false => files.push(entry.path()),
        }
    }
    Ok(())
}

fn download(series: &str, metapackages: &[&str], into: &Path) -> Result<PathBuf, Error> {
    let (apt_cache, prefix) = (require("apt-cache", "apt")?, format!("linux-image-{series}."));
    let resolve = |metapackage: &&str| {
        let depends = output(Command::new(&apt_cache).args(["depends", metapackage])).ok()?;
        let words = String::from_utf8_lossy(&depends);
        words.split_whitespace().find(|word| word.starts_with(&prefix)).map(String::from)
    };
    let package = metapackages.iter().find_map(resolve).ok_or_else(|| {
        let remedy = "Run `sudo apt-get update`, or give --kernel FILE.deb";
        Error::Kernel(format!("apt cannot find a Debian cloud kernel of series {series}. {remedy}"))
    })?;
    output(Command::new("apt-get").args(["download", &package]).current_dir(into))?;
    let mut files = Vec::new();
    list(into, &mut files)?;
    files.pop().ok_or_else(|| {
        Error::Kernel(format!(
            "apt downloaded nothing for {package}. Run `sudo apt-get update`, or give --kernel \
             FILE.deb"
        ))
    })
}
