//! Printing a name that a user or a file has chosen.

use std::fmt::{self, Display, Write};

/// Prints text in double quotes, with escapes for what is invisible. Unlike `{:?}`, it keeps
/// combining marks, such as accents and the vowels of Indic scripts.
#[derive(Clone, Copy)]
pub struct Quoted<'a>(pub &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        // `escape_debug` would escape apostrophes too.
        for (index, piece) in self.0.split('\'').enumerate() {
            write!(f, "{}{}", if index > 0 { "'" } else { "" }, piece.escape_debug())?;
        }
        f.write_char('"')
    }
}

/// The same, so that a list of names can be printed.
impl fmt::Debug for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}
