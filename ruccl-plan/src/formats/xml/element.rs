//! Walking the elements of a document, with errors that give a line and a column.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::str::FromStr;

use quick_xml::Reader;
use quick_xml::events::Event;
use quick_xml::events::attributes::Attributes;

use crate::Quoted;
use crate::formats::{FormatError, Result};
use crate::limits::{MAX_ELEMENTS, MAX_NESTING, within};

/// The most attributes on an element. Far above any real file, it keeps look-ups quick.
const MAX_ATTRIBUTES: usize = 256;

/// A cursor that visits elements in document order.
pub(super) struct Document<'a> {
    text: &'a str,
    /// Where in the text the reader starts.
    start: usize,
    reader: Reader<&'a [u8]>,
    /// Where each open element starts.
    open: Vec<usize>,
    elements: usize,
    root_name: &'a str,
    /// What the document uses that the runtimes' own parsers cannot read.
    pub(super) oddities: BTreeSet<&'static str>,
}

/// An element's start tag.
pub(super) struct Element<'a> {
    text: &'a str,
    offset: usize,
    depth: usize,
    pub(super) name: &'a str,
    attributes: Vec<(&'a str, Cow<'a, str>)>,
}

impl<'a> Document<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self::starting_at(text, 0)
    }

    pub(super) fn starting_at(text: &'a str, start: usize) -> Self {
        let mut reader = Reader::from_str(&text[start..]);
        reader.config_mut().expand_empty_elements = true;
        Self {
            text,
            start,
            reader,
            open: Vec::new(),
            elements: 0,
            root_name: "algo",
            oddities: BTreeSet::new(),
        }
    }

    /// How far the text has been read.
    pub(super) fn offset(&self) -> usize {
        self.start + self.reader.buffer_position() as usize
    }

    pub(super) fn root(&mut self) -> Result<Element<'a>> {
        let root = self.next_at(0)?;
        self.root_name = root.as_ref().map_or(self.root_name, |root| root.name);
        root.ok_or_else(|| self.malformed(self.text.len(), "the file has no element"))
    }

    /// The next child of `parent`, passing over whatever is left of the one before.
    pub(super) fn child(&mut self, parent: &Element) -> Result<Option<Element<'a>>> {
        self.next_at(parent.depth + 1)
    }

    /// Checks that only comments follow the root.
    pub(super) fn finish(&mut self) -> Result<()> {
        match self.next_at(0)? {
            Some(second) => Err(second.malformed("follows the end of the plan; a file holds one")),
            None => Ok(()),
        }
    }

    fn next_at(&mut self, depth: usize) -> Result<Option<Element<'a>>> {
        while self.open.len() >= depth {
            let offset = self.offset();
            let event = self.reader.read_event();
            match event.map_err(|error| {
                self.malformed(self.start + self.reader.error_position() as usize, error)
            })? {
                Event::Start(tag) => {
                    let element = self.enter(offset, tag.len())?;
                    if element.depth == depth {
                        return Ok(Some(element));
                    }
                }
                Event::End(_) => _ = self.open.pop(),
                Event::Eof => return self.end().map(|()| None),
                Event::Decl(_) | Event::PI(_) | Event::DocType(_) => {
                    self.oddities.insert("an XML declaration");
                }
                Event::Comment(_) => {}
                _ => self.check_blank(offset)?,
            }
        }
        Ok(None)
    }

    fn end(&self) -> Result<()> {
        let Some(&start) = self.open.last() else { return Ok(()) };
        let name = self.text[start + 1..].split([' ', '>']).next().unwrap_or_default();
        Err(self.malformed(self.text.len(), format!("the file ends before <{name}> is closed")))
    }

    /// All data is in attributes, so text is something that has strayed into the file.
    fn check_blank(&mut self, offset: usize) -> Result<()> {
        let text = &self.text[offset..self.offset()];
        let stray = text.trim_start();
        if stray.is_empty() {
            if text.contains('\t') {
                self.oddities.insert("tabs between elements");
            }
            return Ok(());
        }
        let start: String = stray.lines().next().unwrap_or_default().chars().take(60).collect();
        let place = if self.open.is_empty() { "outside" } else { "inside" };
        Err(self.malformed(
            self.offset() - stray.len(),
            format!(
                "unexpected text {} {place} the <{}> element; is it a generator's log?",
                Quoted(&start),
                self.root_name
            ),
        ))
    }

    fn enter(&mut self, offset: usize, len: usize) -> Result<Element<'a>> {
        let too_large = |error| FormatError::from(error).at(self.text, offset);
        self.elements = within("elements", self.elements + 1, MAX_ELEMENTS).map_err(too_large)?;
        within("levels of nesting", self.open.len() + 1, MAX_NESTING).map_err(too_large)?;
        let tag = &self.text[offset + 1..][..len];
        let name = tag.split([' ', '\t', '\r', '\n']).next().unwrap_or_default();
        let mut attributes = Vec::with_capacity(10);
        for attribute in Attributes::new(tag, name.len()) {
            let attribute = attribute.map_err(|error| self.malformed(offset, error))?;
            within("attributes on an element", attributes.len() + 1, MAX_ATTRIBUTES)
                .map_err(too_large)?;
            let value =
                attribute.unescape_value().map_err(|error| self.malformed(offset, error))?;
            attributes
                .push((str::from_utf8(attribute.key.into_inner()).unwrap_or_default(), value));
        }
        self.oddities.extend(oddities(tag, &attributes));
        self.open.push(offset);
        Ok(Element { text: self.text, offset, depth: self.open.len() - 1, name, attributes })
    }

    fn malformed(&self, offset: usize, problem: impl Display) -> FormatError {
        FormatError::malformed(problem.to_string()).at(self.text, offset)
    }
}

/// What a start tag uses that the runtimes' own parsers refuse or misread.
fn oddities(tag: &str, attributes: &[(&str, Cow<str>)]) -> impl Iterator<Item = &'static str> {
    let outside_values = || tag.split('"').step_by(2);
    let is_spaced = |part: &str| part.contains(" =") || part.contains("= ");
    let values = || attributes.iter().filter(|(key, _)| *key != "name").map(|(_, value)| value);
    let is_octal =
        |value: &str| value.starts_with('0') && value.parse::<u64>().is_ok_and(|it| it > 7);
    let found = [
        (attributes.len() > 16, "more than 16 attributes on an element"),
        (tag.matches('"').count() < 2 * attributes.len(), "single quotes"),
        (
            outside_values().any(|it| it.contains(['\t', '\r', '\n'])),
            "tabs or line breaks in a tag",
        ),
        (outside_values().any(is_spaced), "spaces around ="),
        (values().any(|value| is_octal(value)), "leading zeros, which mean octal to it"),
    ];
    found.into_iter().filter_map(|(is_used, oddity)| is_used.then_some(oddity))
}

impl Element<'_> {
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(key, _)| *key == name).map(|(_, value)| &**value)
    }

    /// An attribute that may be absent, read by `parse`, which accepts what `expected` describes.
    pub(super) fn parsed<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let wrong = || self.malformed(format!("has {name}={text:?}, which is not {expected}"));
        parse(text.trim()).map(Some).ok_or_else(wrong)
    }

    pub(super) fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.parsed(name, "a whole number in its range", |text| text.parse().ok())
    }

    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.parsed(name, "0 or 1", |text| ["0", "1"].contains(&text).then_some(text == "1"))
    }

    /// An id, where -1 means none.
    pub(super) fn id_or_none(&self, name: &str) -> Result<Option<Option<usize>>> {
        self.parsed(name, "an id or -1", |text| match text {
            "-1" => Some(None),
            _ => text.parse().ok().map(Some),
        })
    }

    /// Reads an attribute that must be there.
    pub(super) fn required<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        read(self, name)?.ok_or_else(|| self.malformed(format!("lacks the attribute {name}")))
    }

    pub(super) fn malformed(&self, problem: impl Display) -> FormatError {
        self.locate(FormatError::malformed(format!("<{}> {problem}", self.name)))
    }

    pub(super) fn locate(&self, error: impl Into<FormatError>) -> FormatError {
        error.into().at(self.text, self.offset)
    }
}
