//! Child processes that never outlive their parent, and ports for them.

use std::fs::File;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// A child process that is killed when this value is dropped, or when the parent exits for any reason, including
/// SIGKILL.
pub struct Process {
    name: String,
    child: Child,
    /// Leads the child's process group, and kills the group when the pipe to its standard input closes.
    watchdog: Child,
    log: PathBuf,
}

impl Process {
    /// Starts `command` with its output appended to `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let name = Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
        let output = File::options().create(true).append(true).open(log);
        let output = output.with_context(|| format!("opening {}", log.display()))?;
        let watchdog = Command::new("/bin/sh")
            .args(["-c", "read -r line; kill -9 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("starting /bin/sh")?;
        let child = command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .process_group(Pid::from_child(&watchdog).as_raw_pid())
            .spawn()
            .with_context(|| format!("starting {name}"))?;
        Ok(Self { name, child, watchdog, log: log.to_owned() })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Does nothing once the program has exited.
    pub fn send_signal(&mut self, signal: Signal) -> Result<()> {
        if self.poll_exit_status()?.is_none() {
            kill_process(Pid::from_child(&self.child), signal)?;
        }
        Ok(())
    }

    pub fn poll_exit_status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    /// Fails, with the end of the log, if the program has exited.
    pub fn ensure_running(&mut self) -> Result<()> {
        match self.poll_exit_status()? {
            Some(status) => bail!("{} stopped ({status}); its log ends:\n{}", self.name, read_log_tail(&self.log, 10)),
            None => Ok(()),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Each call fails only if its process has already exited.
        kill_process_group(Pid::from_child(&self.watchdog), Signal::KILL).ok();
        self.child.wait().ok();
        self.watchdog.wait().ok();
    }
}

/// Returns the last `line_count` lines of `log`.
pub fn read_log_tail(log: &Path, line_count: usize) -> String {
    let bytes = std::fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let all_lines: Vec<_> = text.lines().collect();
    all_lines[all_lines.len().saturating_sub(line_count)..].join("\n")
}

/// A free TCP port on loopback, for a program that cannot inherit a socket.
pub struct Port {
    pub number: u16,
    /// The UDP port of the same number keeps other sandboxes from choosing it before the program listens.
    _reservation: UdpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        // Below the kernel's ephemeral port range.
        let mut candidates = std::iter::repeat_with(|| fastrand::u16(20_000..32_000)).take(1000);
        let free = candidates.find_map(|number| {
            let reservation = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _reservation: reservation })
        });
        free.context("no free port on loopback")
    }
}
