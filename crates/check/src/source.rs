//! Input text, and positions in it.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// One decoded file. Its text has `\n` line ends whatever the file had.
pub struct Source {
    /// What the user calls it: a path relative to the working directory.
    pub name: String,
    pub path: PathBuf,
    pub text: String,
    /// Whether some bytes did not decode, so that writing the text back would damage the file.
    pub is_lossy: bool,
    /// What its byte order mark says, if it has one.
    marked: Option<&'static Encoding>,
    line_starts: Vec<usize>,
    /// Offsets of the line ends that were `\r\n`.
    crlf: Vec<usize>,
}

impl Source {
    pub fn new(name: impl Into<String>, path: impl Into<PathBuf>, bytes: &[u8]) -> Rc<Self> {
        let (raw, _, is_lossy) = UTF_8.decode(bytes);
        let marked = Encoding::for_bom(bytes).map(|(encoding, _)| encoding);
        let crlf: Vec<usize> = raw.match_indices("\r\n").enumerate().map(|(n, (at, _))| at - n).collect();
        let text = if crlf.is_empty() { raw.into_owned() } else { raw.replace("\r\n", "\n") };
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Rc::new(Self { name: name.into(), path: path.into(), text, is_lossy, marked, line_starts, crlf })
    }

    /// Text that is no file on disk.
    pub fn virtual_file(name: &str, text: &str) -> Rc<Self> {
        Self::new(name, name, text.as_bytes())
    }

    pub fn dir(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub fn file_name(&self) -> &str {
        file_name(&self.path)
    }

    /// The line, counted from 1, that holds this offset.
    pub fn line_at(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset.min(self.text.len().saturating_sub(1)))
    }

    /// The offsets of a line, without its end.
    pub fn line_range(&self, line: usize) -> Range<usize> {
        let start = self.line_starts.get(line.saturating_sub(1)).copied().unwrap_or(self.text.len());
        start..self.line_starts.get(line).map_or(self.text.len(), |next| (next - 1).max(start))
    }

    pub fn line(&self, line: usize) -> &str {
        &self.text[self.line_range(line)]
    }

    pub fn span(self: &Rc<Self>, range: Range<usize>) -> Span {
        let start = self.text.floor_char_boundary(range.start);
        Span { source: self.clone(), start, end: self.text.ceil_char_boundary(range.end).max(start) }
    }

    pub fn whole(self: &Rc<Self>) -> Span {
        self.span(0..self.text.len())
    }

    /// The file's bytes after ordered, disjoint replacements, in its own encoding and line ends.
    pub fn patched(&self, patches: &[(Range<usize>, &str)]) -> Vec<u8> {
        let mut out = String::from_iter(self.marked.map(|_| '\u{feff}'));
        let copy = |out: &mut String, range: Range<usize>| {
            for (at, c) in self.text[range.clone()].char_indices() {
                if c == '\n' && self.crlf.binary_search(&(range.start + at)).is_ok() {
                    out.push('\r');
                }
                out.push(c);
            }
        };
        let mut done = 0;
        for (range, text) in patches {
            copy(&mut out, done..range.start);
            out += &if self.crlf.is_empty() { text.to_string() } else { text.replace('\n', "\r\n") };
            done = range.end;
        }
        copy(&mut out, done..self.text.len());
        match self.marked {
            Some(encoding) if encoding == UTF_16LE => out.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            Some(encoding) if encoding == UTF_16BE => out.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            _ => out.into_bytes(),
        }
    }
}

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or("")
}

/// A file's name in lower case, which is how names are recognised.
pub fn lower_name(path: &Path) -> String {
    file_name(path).to_ascii_lowercase()
}

/// In lower case.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

pub fn is_yaml(path: &Path) -> bool {
    matches!(&*extension(path), "yaml" | "yml")
}

/// A stretch of one source.
#[derive(Clone)]
pub struct Span {
    pub source: Rc<Source>,
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn text(&self) -> &str {
        &self.source.text[self.start..self.end]
    }

    pub fn line(&self) -> usize {
        self.source.line_at(self.start)
    }

    /// The text between the start of the line and the span.
    pub fn before(&self) -> &str {
        &self.source.text[self.source.line_range(self.line()).start.min(self.start)..self.start]
    }

    pub fn column(&self) -> usize {
        self.before().chars().count() + 1
    }

    /// A part of this span, by offsets into its text.
    pub fn part(&self, range: Range<usize>) -> Span {
        self.source.span(self.start + range.start..self.start + range.end)
    }

    pub fn trimmed(&self) -> Span {
        let text = self.text();
        let start = text.len() - text.trim_start().len();
        self.part(start..start + text.trim().len())
    }

    /// Each line that holds something, without the space around it.
    pub fn lines(&self) -> impl Iterator<Item = Span> + use<> {
        let source = self.source.clone();
        let numbers = self.line()..=source.line_at(self.end.saturating_sub(1));
        numbers.map(move |n| source.span(source.line_range(n)).trimmed()).filter(|line| line.start < line.end)
    }

    pub fn first_line(&self) -> Span {
        self.part(0..self.text().find('\n').unwrap_or(self.end - self.start))
    }
}

impl PartialEq for Span {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.source, &other.source) && (self.start, self.end) == (other.start, other.end)
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.source.name, self.line())
    }
}

/// Why a file cannot be read, and where.
#[derive(Clone, Debug)]
pub struct SyntaxError {
    pub span: Span,
    pub cause: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_keeps_the_encoding_and_line_ends() {
        let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>();
        let source = Source::new("a", "a", &utf16("\u{feff}a: é\r\nb: 2\nc: 3\r\n"));
        assert_eq!(source.text, "a: é\nb: 2\nc: 3\n");
        assert_eq!(source.patched(&[(9..10, "4\nd: 5")]), utf16("\u{feff}a: é\r\nb: 4\r\nd: 5\nc: 3\r\n"));
    }
}
