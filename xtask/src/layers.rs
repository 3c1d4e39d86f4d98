//! Tests that the modules of the most tangle-prone crates import one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module's path below its crate's root.
type Module = Vec<String>;

/// The code of each of a crate's modules, without comments and tests.
fn modules(source_dir: &str) -> BTreeMap<Module, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(source_dir);
    let (mut found, mut pending) = (BTreeMap::new(), vec![root.clone()]);
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        let relative = path.strip_prefix(&root).unwrap().with_extension("");
        let mut module: Module = relative.iter().map(|it| it.to_str().unwrap().into()).collect();
        module.pop_if(|last| last == "mod" || last == "lib");
        let text = fs::read_to_string(path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests").next().unwrap().lines();
        found.insert(module, code.map(|line| line.split("//").next().unwrap()).collect());
    }
    found
}

/// The paths in a `use` tree or an expression that starts at `text`, such as `a::{b, c::d}`.
fn expand(text: &str, prefix: Module, paths: &mut Vec<Module>) {
    let text = text.trim_start();
    if let Some(group) = text.strip_prefix('{') {
        let (mut depth, mut start) = (0, 0);
        for (at, c) in group.char_indices() {
            if depth == 0 && matches!(c, ',' | '}') {
                expand(&group[start..at], prefix.clone(), paths);
                start = at + 1;
            }
            depth += i32::from(c == '{') - i32::from(c == '}');
            if depth < 0 {
                return;
            }
        }
    }
    let end = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
    let mut path = prefix;
    match &text[..end] {
        "" | "self" => {}
        "crate" => path.clear(),
        "super" => _ = path.pop(),
        name => path.push(name.into()),
    }
    match text[end..].strip_prefix("::") {
        Some(rest) => expand(rest, path, paths),
        None => paths.push(path),
    }
}

/// Each import as the importing module and the imported one.
fn imports(modules: &BTreeMap<Module, String>) -> BTreeSet<(Module, Module)> {
    let mut imports = BTreeSet::new();
    for (module, code) in modules {
        let (mut paths, starts) =
            (Vec::new(), ["crate::", "super::"].map(|it| code.match_indices(it)));
        for (at, _) in starts.into_iter().flatten().filter(|(at, _)| !code[..*at].ends_with(':')) {
            expand(&code[at..], module.clone(), &mut paths);
        }
        for mut path in paths {
            while !modules.contains_key(&path) {
                path.pop();
            }
            imports.insert((module.clone(), path));
        }
    }
    imports
}

#[test]
fn sibling_modules_have_no_import_cycles() {
    for source_dir in ["host-daemon/src", "crates/forward/src", "crates/watchdog/src"] {
        let between_siblings = |(from, to): (Module, Module)| {
            let level = from.iter().zip(&to).position(|(from, to)| from != to)?;
            Some((from[..=level].join("::"), to[..=level].join("::")))
        };
        let mut edges: BTreeSet<_> =
            imports(&modules(source_dir)).into_iter().filter_map(between_siblings).collect();
        assert!(edges.len() > 20, "{source_dir}: only {} imports were found", edges.len());
        // An import is in no cycle if its target imports nothing, or nothing imports its source.
        let is_outside = |edges: &BTreeSet<(String, String)>, (from, to): &(String, String)| {
            edges.iter().all(|it| it.0 != *to) || edges.iter().all(|it| it.1 != *from)
        };
        while let Some(edge) = edges.iter().find(|edge| is_outside(&edges, edge)).cloned() {
            edges.remove(&edge);
        }
        assert!(edges.is_empty(), "{source_dir} has import cycles: {edges:#?}");
    }
}

#[test]
fn the_daemon_imports_only_downwards_and_no_feature_imports_another() {
    let rank = |module: &Module| {
        let layers = ["host", "vm", "features", "api", "keeper", "run"];
        layers.iter().position(|layer| module.first().is_some_and(|it| it == layer))
    };
    for (from, to) in imports(&modules("host-daemon/src")) {
        assert!(rank(&to).is_some() && rank(&to) <= rank(&from), "{from:?} imports {to:?}");
        let both_are_features = from[0] == "features" && to[0] == "features";
        assert!(!both_are_features || from.get(1) == to.get(1), "{from:?} imports {to:?}");
    }
}

#[test]
fn only_launch_adoption_and_doctor_know_qemu_and_one_function_resumes_a_vm() {
    let modules = modules("host-daemon/src");
    let users = |text: &str| -> Vec<String> {
        let uses = |code: &String| code.replace(' ', "").contains(text);
        modules.iter().filter(|(_, code)| uses(code)).map(|(it, _)| it.join("::")).collect()
    };
    for user in users("yagura_qemu") {
        assert!(user.starts_with("vm::qemu") || user.starts_with("features::doctor"), "{user}");
    }
    assert_eq!([users("vmm.resume()"), users("vmm.pause()")], [["vm::pause"]; 2]);
}
