//! `dovetail sandbox --demo`, the README's first command.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use dovetail::sandbox::tools;
use rustix::process::{Pid, kill_process};
use tempfile::TempDir;

use crate::harness::{DOVETAIL, Signal, acquire_slot, run_command, wait_for_value};

/// Spawns the demo with its own temporary directory and none of the user's environment variables.
fn spawn_demo() -> (Child, TempDir) {
    let temp_dir = tempfile::tempdir().unwrap();
    let mut command = Command::new(DOVETAIL);
    command
        .args(["sandbox", "--demo"])
        .env_clear()
        .env("PATH", tools::ensure_pinned_tools().unwrap())
        .env("TMPDIR", temp_dir.path());
    (command.stdout(Stdio::piped()).spawn().unwrap(), temp_dir)
}

/// Returns the pid and parent pid of every process that is not a zombie.
fn list_processes() -> Vec<(u32, u32)> {
    let listing = run_command(Command::new("ps").args(["-A", "-o", "pid=", "-o", "ppid=", "-o", "stat="]));
    let rows = listing.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| !row[2].starts_with('Z')).map(|row| (row[0].parse().unwrap(), row[1].parse().unwrap())).collect()
}

/// Reads `output` until a line contains `expected`, and returns the pids of the demo's child processes at that moment.
fn list_children_at(demo: &Child, output: &mut impl Iterator<Item = String>, expected: &str) -> Vec<u32> {
    assert!(output.any(|line| line.contains(expected)), "the demo ended before it said {expected:?}");
    let children: Vec<_> =
        list_processes().into_iter().filter(|(_, parent)| *parent == demo.id()).map(|(id, _)| id).collect();
    assert!(children.len() >= 5, "etcd, three programs of Kubernetes and the controller should run");
    children
}

fn read_output_lines(demo: &mut Child) -> impl Iterator<Item = String> + use<> {
    BufReader::new(demo.stdout.take().unwrap()).lines().map(Result::unwrap).inspect(|line| println!("{line}"))
}

fn is_any_running(ids: &[u32]) -> bool {
    list_processes().iter().any(|(id, _)| ids.contains(id))
}

#[test]
fn the_demo_provisions_nodes_and_removes_them() {
    let _slot = acquire_slot();
    let (mut demo, temp_dir) = spawn_demo();
    let mut output = read_output_lines(&mut demo);
    let children = list_children_at(&demo, &mut output, "6 Pending, 0 Running");
    for expected in
        ["Launched", "0 Pending, 6 Running", "0 Pending, 40 Running", "--replicas 0", "Gone", "Every node is gone"]
    {
        assert!(output.any(|line| line.contains(expected)), "the demo never said {expected:?}");
    }
    assert!(demo.wait().unwrap().success());
    assert!(!is_any_running(&children));
    assert_eq!(temp_dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn nothing_outlives_an_interrupted_or_killed_demo() {
    let _slot = acquire_slot();
    for signal in [Signal::INT, Signal::KILL] {
        let (mut demo, temp_dir) = spawn_demo();
        let mut output = read_output_lines(&mut demo);
        let children = list_children_at(&demo, &mut output, "kubectl apply");
        kill_process(Pid::from_child(&demo), signal).unwrap();
        assert!(!demo.wait().unwrap().success());
        if signal == Signal::INT {
            assert!(!is_any_running(&children));
            assert_eq!(temp_dir.path().read_dir().unwrap().count(), 0);
        }
        wait_for_value("the demo's programs to end", || (!is_any_running(&children)).then_some(()));
    }
}
