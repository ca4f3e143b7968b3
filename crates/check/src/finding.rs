//! What is reported: one type for every rule and every output format.

use ipnet::IpNet;

use crate::edit::Edit;
pub use crate::kind::Kind;
use crate::setting::Setting;
use crate::source::{Span, SyntaxError};
use crate::value::Origin;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Note,
    /// It may fail, or will later.
    Warning,
    /// It will fail.
    Error,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Error => "error",
        }
    }

    pub(crate) fn error_if(certain: bool) -> Self {
        if certain { Self::Error } else { Self::Warning }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub span: Span,
    pub text: String,
}

/// One link in a chain of waiting: `waiter` needs the next link's, `because`.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    pub waiter: String,
    pub because: String,
}

/// A named range on the map of the address space.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub name: String,
    pub range: IpNet,
    pub clashes: bool,
}

/// A finding's kind, topic and place.
pub(crate) type Identity = (Kind, String, Option<(String, usize)>);

#[derive(Clone, Debug)]
pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    pub message: String,
    pub(crate) cluster: String,
    /// Tells findings of one kind at one place apart, where their messages vary with the version.
    pub(crate) topic: Option<String>,
    /// The first is where the finding is.
    pub(crate) labels: Vec<Label>,
    /// Text that does not parse may be part of a secret, so only its position is shown.
    pub(crate) hides_source: bool,
    /// The last link waits for the first.
    pub(crate) cycle: Vec<Link>,
    pub(crate) regions: Vec<Region>,
    /// Settings and the values proposed for them.
    pub(crate) layout: Vec<(String, String)>,
    pub(crate) log: Option<String>,
    pub(crate) notes: Vec<String>,
    pub(crate) help: Option<String>,
    pub(crate) edits: Vec<Edit>,
    /// Whether the edits are the only sensible ones, so that `--fix` may make them.
    pub(crate) automatic: bool,
}

impl Finding {
    pub(crate) fn new(kind: Kind, severity: Severity, message: impl Into<String>) -> Self {
        Self {
            kind,
            severity,
            message: message.into(),
            cluster: String::new(),
            topic: None,
            labels: Vec::new(),
            hides_source: false,
            cycle: Vec::new(),
            regions: Vec::new(),
            layout: Vec::new(),
            log: None,
            notes: Vec::new(),
            help: None,
            edits: Vec::new(),
            automatic: false,
        }
    }

    pub(crate) fn error(kind: Kind, message: impl Into<String>) -> Self {
        Self::new(kind, Severity::Error, message)
    }

    pub(crate) fn warning(kind: Kind, message: impl Into<String>) -> Self {
        Self::new(kind, Severity::Warning, message)
    }

    pub(crate) fn not_read(origin: &Origin, why: &str) -> Self {
        let name = origin.span().map_or("", |at| &at.source.name);
        Self {
            hides_source: true,
            ..Self::new(Kind::NotRead, Severity::Note, format!("{name} was not read: {why}"))
                .label(origin, "")
        }
    }

    pub(crate) fn unreadable(error: &SyntaxError) -> Self {
        let message = format!("cannot read {}: {}", error.span.source.name, error.cause);
        Self::syntax(Kind::UnreadableInput, message, error)
    }

    pub(crate) fn syntax(kind: Kind, message: String, error: &SyntaxError) -> Self {
        Self {
            hides_source: true,
            ..Self::error(kind, message).label(&Origin::Written(error.span.clone()), "")
        }
    }

    /// Points at a setting; one that no file holds is described in a note.
    pub(crate) fn at<T>(self, setting: &Setting<T>, text: impl Into<String>) -> Self {
        let (name, text) = (&setting.name, text.into());
        match &setting.origin {
            Origin::Written(_) => self.label(&setting.origin, text),
            _ if setting.is_unset() => {
                self.note(format!("`{name}` is not set: {text}").trim_end_matches([':', ' ']))
            }
            _ if setting.is_unknown() => self,
            Origin::Default(product) => self.note(format!("{text} (the default of {product} for `{name}`)")),
            Origin::Seen(how) => self.note(format!("{text}: {how}")),
            Origin::Assumed => self.note(format!("by `--assume {name}`: {text}")),
        }
    }

    /// Points at a place, if it is one in a file.
    pub(crate) fn label(mut self, origin: &Origin, text: impl Into<String>) -> Self {
        if let Some(span) = origin.span().map(|span| span.trimmed().first_line())
            && self.labels.iter().all(|label| label.span != span)
        {
            self.labels.push(Label { span, text: text.into() });
        }
        self
    }

    pub(crate) fn topic(self, topic: impl Into<String>) -> Self {
        Self { topic: Some(topic.into()), ..self }
    }

    pub(crate) fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    pub(crate) fn log(self, line: impl Into<String>) -> Self {
        Self { log: Some(line.into()), ..self }
    }

    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), edits: Vec::new(), automatic: false, ..self }
    }

    /// Advice with edits that are one way among several.
    pub(crate) fn suggest(self, help: impl Into<String>, edits: impl Into<Vec<Edit>>) -> Self {
        Self { edits: edits.into(), ..self.help(help) }
    }

    /// Advice with edits that `--fix` makes.
    pub(crate) fn fix(self, help: impl Into<String>, edits: impl Into<Vec<Edit>>) -> Self {
        Self { automatic: true, ..self.suggest(help, edits) }
    }

    pub(crate) fn at_most(self, severity: Severity) -> Self {
        Self { severity: self.severity.min(severity), ..self }
    }

    pub(crate) fn span(&self) -> Option<&Span> {
        self.labels.first().map(|label| &label.span)
    }

    /// The file and line that the finding is about.
    pub fn location(&self) -> Option<(&str, usize)> {
        self.span().map(|span| (span.source.name.as_str(), span.line()))
    }

    /// Equal for findings that say the same thing.
    pub(crate) fn identity(&self) -> Identity {
        let place = self.span().map(|span| (span.source.name.clone(), span.start));
        (self.kind, self.topic.clone().unwrap_or_else(|| self.message.clone()), place)
    }
}

/// A user's value, short enough for a message.
pub(crate) fn quoted(text: &str) -> String {
    let end = text.floor_char_boundary(60).min(text.find('\n').unwrap_or(usize::MAX));
    format!("`{}{}`", &text[..end], if end < text.len() { "…" } else { "" })
}

/// "1 node", "2 nodes".
pub(crate) fn count(n: impl TryInto<u128>, noun: &str) -> String {
    let n = n.try_into().unwrap_or(0);
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// "a, b, c and 4 more".
pub(crate) fn some_of<T: AsRef<str>>(names: &[T]) -> String {
    let shown: Vec<&str> = names.iter().take(4).map(T::as_ref).collect();
    match shown.split_last() {
        _ if names.len() > shown.len() => {
            format!("{} and {} more", shown.join(", "), names.len() - shown.len())
        }
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => shown.concat(),
    }
}
