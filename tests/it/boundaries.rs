//! Enforces the module boundaries that `docs/architecture.md` defines.

use std::fs;
use std::path::{Path, PathBuf};

/// Each module, and the others that it may use.
const LAYERS: [(&str, &[&str]); 11] = [
    ("api", &[]),
    ("metrics", &[]),
    ("sandbox", &[]),
    ("catalog", &["api"]),
    ("bootstrap", &["api", "catalog"]),
    ("cluster", &["api", "catalog"]),
    ("manifests", &["api", "catalog", "cluster"]),
    ("planner", &["api", "catalog", "cluster"]),
    ("aws", &["api", "catalog", "bootstrap", "metrics"]),
    ("controllers", &["api", "catalog", "bootstrap", "cluster", "planner", "aws", "metrics"]),
    ("cli", &["api", "catalog", "bootstrap", "cluster", "manifests", "planner", "aws", "controllers", "sandbox"]),
];
/// The modules of `controllers`, from the lowest layer to the highest. A module uses only those of lower layers.
const CONTROLLER_LAYERS: [&[&str]; 7] = [
    &["options"],
    &["state"],
    &["runtime"],
    &["actions"],
    &["provisioning", "placement", "disruption", "node_claim", "node_class", "node_pool", "node_group"],
    &["doctor", "exporters"],
    &["shadow"],
];
const PURE_MODULES: [&str; 5] = ["api", "catalog", "bootstrap", "cluster", "planner"];
const SIDE_EFFECTS: [&str; 9] = [
    "tokio::",
    "kube::Client",
    "std::fs",
    "std::net::Tcp",
    "std::env",
    "Instant::now",
    "Timestamp::now",
    "SystemTime::now",
    "Rng::new",
];

fn get_source_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Returns each source file under `path` with its code, without comments and tests.
fn read_sources(path: &Path) -> Vec<(PathBuf, String)> {
    if path.file_stem().is_some_and(|stem| stem == "tests") {
        return Vec::new();
    }
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|entry| read_sources(&entry.unwrap().path())).collect();
    }
    let text = if path.extension().is_some_and(|extension| extension == "rs") {
        fs::read_to_string(path).unwrap()
    } else {
        return Vec::new();
    };
    let non_test_code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    vec![(path.to_owned(), non_test_code.lines().filter(|line| !line.trim_start().starts_with("//")).collect())]
}

/// Returns the segment that follows `prefix` in each path, also inside `prefix{a, b::{c, d}}`.
fn find_used_modules<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    fn take_identifier(text: &str) -> &str {
        text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
    }

    let mut used = Vec::new();
    for rest in code.split(prefix).skip(1) {
        used.push(take_identifier(rest));
        let mut depth = 0;
        for (index, character) in rest.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => used.push(take_identifier(&rest[index + 1..])),
                _ => {}
            }
        }
    }
    used.retain(|module| !module.is_empty());
    used
}

#[test]
fn grouped_imports_are_detected() {
    assert_eq!(
        find_used_modules("use crate::{api, aws::{a, b}, cli}; crate::planner::x(a, b)", "crate::"),
        ["api", "aws", "cli", "planner"]
    );
}

#[test]
fn a_module_uses_only_those_below_it() {
    for entry in fs::read_dir(get_source_root()).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        let Some((_, allowed)) = LAYERS.iter().find(|(name, _)| *name == module) else {
            assert!(["lib", "main"].contains(&module), "{module} has no place in LAYERS");
            continue;
        };
        for (file, code) in read_sources(&path) {
            for used in find_used_modules(&code, "crate::") {
                assert!(used == module || allowed.contains(&used), "{} uses {used}", file.display());
            }
            assert!(module == "aws" || !code.contains("aws_sdk_"), "{} uses the AWS SDK", file.display());
        }
    }
}

fn find_controller_layer(module: &str) -> Option<usize> {
    CONTROLLER_LAYERS.iter().position(|layer| layer.contains(&module))
}

/// Returns the module of `controllers` that is called `name`, or from which its root re-exports `name`.
fn resolve_controller_module(name: &str) -> &str {
    match name {
        "Settings" | "Timings" => "options",
        "State" | "Change" | "Kind" => "state",
        _ if find_controller_layer(name).is_some() => name,
        _ => "runtime",
    }
}

#[test]
fn a_controller_module_uses_only_lower_layers() {
    let root = get_source_root().join("controllers");
    for (file, code) in read_sources(&root).into_iter().filter(|(file, _)| *file != root.join("mod.rs")) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let module = path.iter().next().unwrap().to_str().unwrap();
        let layer = find_controller_layer(module);
        assert!(layer.is_some(), "{module} is missing from CONTROLLER_LAYERS");
        let depth = path.iter().filter(|segment| *segment != "mod").count();
        let relative_names = find_used_modules(&code, &"super::".repeat(depth));
        let names = find_used_modules(&code, "crate::controllers::").into_iter().chain(relative_names);
        for used in names.map(resolve_controller_module) {
            assert!(used == module || find_controller_layer(used) < layer, "{} uses {used}", file.display());
        }
    }
}

#[test]
fn the_core_has_no_io_clock_or_hidden_randomness() {
    for (file, code) in PURE_MODULES.iter().flat_map(|module| read_sources(&get_source_root().join(module))) {
        for effect in SIDE_EFFECTS {
            assert!(!code.contains(effect), "{} uses {effect}", file.display());
        }
    }
}
