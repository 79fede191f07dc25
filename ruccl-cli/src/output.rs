//! Printing that survives a closed pipe. `println!` would panic.

use std::fmt::Display;
use std::io::{self, Write};

/// Standard output. Once its reader has gone it discards what it is given, so that
/// `ruccl plan verify * | head` still checks every file and exits with the verdict.
pub(crate) fn stdout() -> impl Write {
    Forgiving(io::stdout())
}

/// Prints a line on standard error, after a label such as `warning`.
pub(crate) fn complain(label: &str, message: impl Display) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{label}: {message}");
}

struct Forgiving<W>(W);

impl<W: Write> Write for Forgiving<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_closed(self.0.write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(self.0.flush(), ())
    }
}

fn unless_closed<T>(result: io::Result<T>, instead: T) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(instead),
        result => result,
    }
}
