//! A Python environment with moto and its parsers: independent implementations that share no code with Dovetail.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use dovetail::sandbox::tools;

use super::run_command;

/// Builds a Python command, installing the virtual environment into the user's cache on first use.
pub fn build_python_command() -> Command {
    let cache = tools::ensure_pinned_tools().unwrap().ancestors().nth(2).unwrap().to_owned();
    let venv: PathBuf = cache.join("moto-5.2.7");
    let lock = File::create(cache.join("moto.lock")).unwrap();
    lock.lock().unwrap();
    if !venv.join("complete").exists() {
        run_command(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&venv));
        run_command(Command::new(venv.join("bin/pip")).args(["install", "--quiet", "moto[server]==5.2.7"]));
        File::create(venv.join("complete")).unwrap();
    }
    let mut command = Command::new(venv.join("bin/python"));
    command.env_clear();
    command
}
