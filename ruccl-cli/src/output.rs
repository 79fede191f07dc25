//! Printing that does not panic on a closed pipe, as `println!` would.
//!
//! Control characters from files are printed as escapes, such as `\u001b`, so that they cannot
//! control the terminal. When the pipe is closed, `bench` stops. Other commands finish their work
//! to determine the exit status.

use std::fmt::Display;
use std::io::{self, Write};

/// Standard output.
pub(crate) fn stdout() -> impl Write {
    EscapeControls(io::stdout())
}

/// Standard output that discards what it is given once its reader has gone, so that
/// `ruccl plan verify * | head` still checks every file and exits with the verdict.
pub(crate) fn stdout_or_nowhere() -> impl Write {
    IgnoreBrokenPipe(stdout())
}

/// Prints a line on standard error, after a label such as `warning`.
pub(crate) fn complain(label: &str, message: impl Display) {
    // There is nowhere left to report a failure.
    let _ = writeln!(EscapeControls(io::stderr()), "{label}: {message}");
}

/// Writes control characters as JSON does, so that `--json` output stays valid and means the same.
struct EscapeControls<W>(W);

/// All control characters but the line feed, and those that reorder text.
fn is_escaped(character: char) -> bool {
    character.is_control() && character != '\n'
        || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

impl<W: Write> Write for EscapeControls<W> {
    /// Takes all of `bytes`, so that `write!` never cuts a character in two.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        let mut written = 0;
        for (offset, control) in text.char_indices().filter(|&(_, it)| is_escaped(it)) {
            write!(self.0, "{}\\u{:04x}", &text[written..offset], u32::from(control))?;
            written = offset + control.len_utf8();
        }
        self.0.write_all(text[written..].as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

struct IgnoreBrokenPipe<W>(W);

impl<W: Write> Write for IgnoreBrokenPipe<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_closed(self.0.write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(self.0.flush(), ())
    }
}

/// `result`, or `instead` if it failed because the reader has gone.
pub(crate) fn unless_closed<T>(result: io::Result<T>, instead: T) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(instead),
        result => result,
    }
}
