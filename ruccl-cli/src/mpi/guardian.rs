//! A group of processes that cannot outlive this one, even if this one is killed.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use super::system;

/// A shell that leads a process group, and kills it when a pipe from this process closes.
pub(super) struct Guardian(Child);

impl Guardian {
    pub(super) fn start() -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", "read -r line; kill -s KILL 0"]).process_group(0);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Self)
    }

    /// The group to start processes in.
    pub(super) fn group(&self) -> i32 {
        self.0.id() as i32
    }

    /// Kills the group now.
    pub(super) fn kill(&self) {
        system::kill(-self.group());
    }
}
