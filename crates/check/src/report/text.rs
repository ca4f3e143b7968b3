//! Findings as a compiler would print them.

use std::ops::Range;
use std::rc::Rc;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Patch, Renderer, Snippet};

use super::{Report, address_map, is_fixable};
use crate::finding::{Finding, Kind, Link, Severity, count};
use crate::fix;
use crate::redact::{clean, clean_source};
use crate::source::{Source, Span};

/// Prose is wrapped to this many columns.
const WIDTH: usize = 88;

pub fn render(report: &Report, colour: bool) -> String {
    let renderer = if colour { Renderer::styled() } else { Renderer::plain() }.term_width(140);
    let mut out = String::new();
    for finding in &report.findings {
        out += &renderer.render(&groups(finding, report.clusters.len() > 1));
        out += "\n\n";
    }
    out + &summary(report)
}

fn summary(report: &Report) -> String {
    let counts = [Severity::Error, Severity::Warning, Severity::Note]
        .map(|severity| (report.count(severity), severity.name()));
    let mut parts: Vec<String> =
        counts.iter().filter(|(n, _)| *n > 0).map(|&(n, name)| count(n, name)).collect();
    if parts.is_empty() {
        parts.push("nothing wrong".into());
    }
    parts.extend((report.ignored > 0).then(|| format!("{} ignored", report.ignored)));
    let mut out = match &report.clusters[..] {
        [] => format!("Nothing was judged: {}.\n", parts.join(", ")),
        [only] => format!("Checked {}: {}.\n", clean(only), parts.join(", ")),
        all => {
            let list: String = all.iter().map(|name| format!("  {}\n", clean(name))).collect();
            format!("Checked {} clusters: {}.\n{list}", all.len(), parts.join(", "))
        }
    };
    let fixable = report.findings.iter().filter(|finding| is_fixable(finding)).count();
    if fixable > 0 {
        out += &format!("`--fix` repairs {}; `--diff` shows how.\n", count(fixable, "finding"));
    }
    if let Some(first) = report
        .findings
        .first()
        .filter(|first| first.severity > Severity::Note && first.kind != Kind::UnreadableInput)
    {
        out += &format!("For the background, run `bootlace explain {}`.\n", first.kind.id());
    }
    out
}

/// Breaks lines between words, but not inside code.
fn wrap(text: &str) -> String {
    let (mut out, mut column, mut in_code) = (String::new(), 0, false);
    let is_break = |c: char| {
        in_code ^= c == '`';
        c == ' ' && !in_code
    };
    for word in clean(text).split(is_break) {
        let width = word.chars().count();
        if column > 0 {
            let breaks = column + width >= WIDTH;
            out.push(if breaks { '\n' } else { ' ' });
            column = if breaks { 0 } else { column + 1 };
        }
        out += word;
        column += width;
    }
    out
}

fn is_too_long(span: &Span) -> bool {
    span.source.line_range(span.line()).len() > crate::limits::LINE_BYTES
}

fn groups(finding: &Finding, name_cluster: bool) -> Vec<Group<'static>> {
    let level = match finding.severity {
        Severity::Error => Level::ERROR,
        Severity::Warning => Level::WARNING,
        Severity::Note => Level::NOTE,
    };
    let mut main = Group::with_title(level.primary_title(clean(&finding.message)).id(finding.kind.id()));
    for (file, labels) in
        by_file(finding.labels.iter().enumerate().map(|(n, label)| (&label.span, (n, &label.text))))
    {
        let first = labels[0].0;
        if finding.hides_source || labels.iter().any(|(span, _)| is_too_long(span)) {
            main =
                main.element(Origin::path(clean(&file.name)).line(first.line()).char_column(first.column()));
            continue;
        }
        let excerpt = Excerpt::new(&file, labels.iter().map(|(span, _)| *span));
        let annotations = labels.iter().map(|(span, (n, text))| {
            let kind = if *n == 0 { AnnotationKind::Primary } else { AnnotationKind::Context };
            kind.span(excerpt.range(span)).label(Some(clean(text)).filter(|text| !text.is_empty()))
        });
        main = main.element(excerpt.snippet().annotations(annotations));
    }
    let mut remarks = Vec::new();
    let mut remark =
        |name: &'static str, text: String| remarks.push(Level::NOTE.with_name(name).message(text));
    if name_cluster && !finding.cluster.is_empty() {
        remark("cluster", clean(&finding.cluster));
    }
    if !finding.cycle.is_empty() {
        remark("loop", draw_loop(&finding.cycle));
    }
    if !finding.regions.is_empty() {
        remark("map", address_map::draw(&finding.regions));
    }
    finding.log.iter().for_each(|line| remark("log", clean(line)));
    finding.notes.iter().for_each(|note| remark("note", wrap(note)));

    let main = main.elements(remarks);
    let Some(help) = &finding.help else { return vec![main] };
    let patches = fix::patches(finding);
    if patches.is_empty() || patches.iter().any(|patch| is_too_long(&patch.span)) {
        let layout: String =
            finding.layout.iter().map(|(name, value)| format!("\n  {}: {value}", clean(name))).collect();
        return vec![main.element(Level::HELP.message(wrap(help) + &layout))];
    }
    let mut advice = Group::with_title(Level::HELP.secondary_title(wrap(help)));
    for (file, patches) in by_file(patches.iter().map(|patch| (&patch.span, &patch.text))) {
        let excerpt = Excerpt::new(&file, patches.iter().map(|(span, _)| *span));
        let mut changes: Vec<(Range<usize>, String)> = Vec::new();
        for (span, text) in patches {
            let text = text.split('\n').map(clean).collect::<Vec<_>>().join("\n");
            match changes.iter_mut().find(|(range, _)| *range == excerpt.range(span)) {
                Some((_, known)) if known.contains(&text) => {}
                Some((_, known)) => *known += &text,
                None => changes.push((excerpt.range(span), text)),
            }
        }
        advice = advice.element(
            excerpt.snippet().patches(changes.into_iter().map(|(range, text)| Patch::new(range, text))),
        );
    }
    vec![main, advice]
}

type InFile<'a, T> = (Rc<Source>, Vec<(&'a Span, T)>);

/// Sorts things by the file that they are in, keeping the order in which files first appear.
fn by_file<'a, T>(items: impl Iterator<Item = (&'a Span, T)>) -> Vec<InFile<'a, T>> {
    let mut files: Vec<InFile<T>> = Vec::new();
    for (span, item) in items {
        match files.iter_mut().find(|(file, _)| Rc::ptr_eq(file, &span.source)) {
            Some((_, known)) => known.push((span, item)),
            None => files.push((span.source.clone(), vec![(span, item)])),
        }
    }
    files
}

/// The lines of a file that spans touch. The lines between them are blanked, since any could hold a secret.
struct Excerpt {
    name: String,
    text: String,
    first_line: usize,
    /// Where each line from the first starts in `text`, and in the file.
    starts: Vec<(usize, usize)>,
}

impl Excerpt {
    fn new<'a>(file: &Source, spans: impl Iterator<Item = &'a Span>) -> Self {
        let shown: Vec<usize> = spans.map(Self::line_of).collect();
        let (first_line, last_line) =
            (shown.iter().copied().min().unwrap_or(1), shown.iter().copied().max().unwrap_or(1));
        let (mut text, mut starts) = (String::new(), Vec::new());
        for line in first_line..=last_line {
            starts.push((text.len(), file.line_range(line).start));
            text += &if shown.contains(&line) { clean_source(file.line(line)) } else { "...".to_owned() };
            text.push('\n');
        }
        Self { name: clean(&file.name), text, first_line, starts }
    }

    /// What is appended to a file goes on a line after its last.
    fn line_of(span: &Span) -> usize {
        let text = &span.source.text;
        span.line() + usize::from(span.start == text.len() && text.ends_with('\n'))
    }

    fn range(&self, span: &Span) -> Range<usize> {
        let (here, in_file) = self.starts[Self::line_of(span) - self.first_line];
        let at = |offset: usize| self.text.floor_char_boundary(here + offset - in_file);
        at(span.start)..at(span.end)
    }

    fn snippet<T: Clone>(&self) -> Snippet<'static, T> {
        Snippet::source(self.text.clone()).line_start(self.first_line).path(self.name.clone())
    }
}

/// Each step, and under it why it waits for the next; an arrow leads from the last back to the first.
fn draw_loop(links: &[Link]) -> String {
    let mut lines = Vec::new();
    for (n, link) in links.iter().enumerate() {
        lines.push(format!("{} {}", if n == 0 { "╭─▶" } else { "│  " }, clean(&link.waiter)));
        lines.push(format!("│     ↓ {}", wrap(&link.because).replace('\n', "\n│       ")));
    }
    lines.push("╰─────╯".into());
    lines.join("\n")
}
