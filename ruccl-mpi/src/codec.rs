//! Writing words, text, errors and summaries as bytes, for another process of the same job.

use ruccl_core::backend::Summary;
use ruccl_core::{Error, ErrorKind};

/// The kinds that keep their identity between processes. Any other arrives as the first.
const KINDS: [ErrorKind; 17] = {
    use ErrorKind::*;
    [
        Other,
        InvalidArgument,
        OutOfBounds,
        InvalidLength,
        TooLarge,
        OutOfMemory,
        WrongDevice,
        UnsupportedOperator,
        Plan,
        Unsupported,
        ConcurrentUse,
        Mismatch,
        Deadlock,
        RankLost,
        TimedOut,
        Aborted,
        Device,
    ]
};

/// The position of `value` in `all`, as a word.
pub(crate) fn code<T: PartialEq>(all: &[T], value: T) -> u64 {
    all.iter().position(|known| *known == value).unwrap_or(0) as u64
}

#[derive(Default)]
pub(crate) struct Writer(pub(crate) Vec<u8>);

impl Writer {
    pub(crate) fn word(mut self, word: u64) -> Self {
        self.0.extend(word.to_le_bytes());
        self
    }

    pub(crate) fn sizes(self, sizes: &[usize]) -> Self {
        sizes.iter().fold(self.word(sizes.len() as u64), |writer, &size| writer.word(size as u64))
    }

    pub(crate) fn text(self, text: &str) -> Self {
        let mut writer = self.word(text.len() as u64);
        writer.0.extend(text.as_bytes());
        writer
    }

    pub(crate) fn error(self, error: &Error) -> Self {
        self.word(code(&KINDS, error.kind())).text(&error.to_string()).sizes(error.ranks())
    }

    pub(crate) fn summary(self, summary: &Summary) -> Self {
        let writer = self.text(&summary.text).word(summary.aspects.len() as u64);
        let writer = summary.aspects.iter().fold(writer, |writer, aspect| writer.text(aspect));
        let writer = writer.sizes(&summary.send).sizes(&summary.recv);
        summary.refusal.iter().fold(writer.word(summary.refusal.is_some().into()), Self::error)
    }
}

/// Reads what a [`Writer`] wrote, in the same order.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl Reader<'_> {
    pub(crate) fn word(&mut self) -> u64 {
        let (word, rest) = self.0.split_first_chunk().expect("the peer wrote a word here");
        self.0 = rest;
        u64::from_le_bytes(*word)
    }

    pub(crate) fn size(&mut self) -> usize {
        usize::try_from(self.word()).unwrap_or(usize::MAX)
    }

    pub(crate) fn sizes(&mut self) -> Vec<usize> {
        (0..self.word()).map(|_| self.size()).collect()
    }

    pub(crate) fn text(&mut self) -> String {
        let len = self.size();
        let (text, rest) = self.0.split_at(len);
        self.0 = rest;
        String::from_utf8_lossy(text).into_owned()
    }

    pub(crate) fn error(&mut self) -> Error {
        Error::new(KINDS[self.size()], self.text()).with_ranks(self.sizes())
    }

    pub(crate) fn summary(&mut self) -> Summary {
        let mut summary = Summary::default();
        summary.text = self.text();
        summary.aspects = (0..self.word()).map(|_| self.text()).collect();
        (summary.send, summary.recv) = (self.sizes(), self.sizes());
        summary.refusal = (self.word() != 0).then(|| self.error());
        summary
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_comes_back_as_it_was_written() {
        let mut summary = Summary::default();
        summary.text = "all_to_all_v(3 × f32)\n".into();
        summary.aspects = vec![String::new(), "f32".into()];
        (summary.send, summary.recv) = (vec![0, usize::MAX], vec![7]);
        let refusals = KINDS.map(|kind| Some(Error::new(kind, "no").with_ranks([2, 5])));
        for refusal in refusals.into_iter().chain([None]) {
            summary.refusal = refusal;
            let bytes = Writer::default().summary(&summary).word(9).0;
            let mut reader = Reader(&bytes);
            assert_eq!((reader.summary(), reader.word()), (summary.clone(), 9));
        }
    }
}
