//! Finds etcd and the Kubernetes programs, or installs them into the user's cache.

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const PACKAGES: [&str; 4] =
    ["etcd=3.4.16", "kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "kubernetes-helm=4.2.0"];
const INSTALLERS: [&str; 3] = ["micromamba", "mamba", "conda"];

/// Returns the path of `program` from `PATH` or else from the pinned installation, which is created if necessary.
pub fn find_program(program: &str) -> Result<PathBuf> {
    match find_on_path(program) {
        Some(path) => Ok(path),
        None => Ok(ensure_pinned_tools().with_context(|| format!("{program} is not on PATH"))?.join(program)),
    }
}

/// Returns the directory of the pinned etcd, kube-*, kubectl and helm. The first call installs them.
pub fn ensure_pinned_tools() -> Result<PathBuf> {
    install_from_conda_forge("kubernetes-1.34.3", &PACKAGES)
}

/// Installs `packages` once under `name` in the user's cache, and returns their `bin` directory.
pub fn install_from_conda_forge(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache"))).context("no home folder to install into")?;
    let prefix = std::path::absolute(cache.join("dovetail").join(name))?;
    let (bin, complete) = (prefix.join("bin"), prefix.join("complete"));
    if complete.exists() {
        return Ok(bin);
    }
    let installer = INSTALLERS.into_iter().find_map(find_on_path).context(
        "the sandbox installs etcd and Kubernetes with micromamba, mamba or conda, and found none of them. \
         Get micromamba with `brew install micromamba`, or as \
         https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html shows. \
         Or put etcd, kube-apiserver, kube-scheduler and kube-controller-manager on PATH",
    )?;
    let parent = cache.join("dovetail");
    fs::create_dir_all(&parent).with_context(|| format!("creating {}", parent.display()))?;
    let lock = File::create(parent.join("install.lock"))?;
    lock.lock()?;
    if complete.exists() {
        return Ok(bin);
    }
    if prefix.exists() {
        fs::remove_dir_all(&prefix).context("removing an interrupted installation")?;
    }
    eprintln!("Installing {} into {}. This happens once.", packages.join(", "), prefix.display());
    let status = Command::new(&installer)
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(&prefix)
        .args(packages)
        .stdin(Stdio::null())
        .stdout(std::io::stderr())
        .status()
        .with_context(|| format!("starting {}", installer.display()))?;
    ensure!(status.success(), "{} could not install {} ({status})", installer.display(), packages.join(", "));
    File::create(complete)?;
    Ok(bin)
}

fn find_on_path(program: &str) -> Option<PathBuf> {
    let found = env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())?;
    std::path::absolute(found).ok()
}
