//! Shell scripts, as far as their command lines can be told without running them.

use std::collections::HashMap;
use std::ops::Range;

use crate::limits;
use crate::source::Span;
use crate::value::{GAP, Origin, Value};

#[derive(Default)]
pub struct Script {
    pub commands: Vec<Command>,
    /// Here-documents, with their variables filled in.
    pub documents: Vec<(String, Span)>,
}

/// One pipeline.
pub struct Command {
    /// Strings, with a gap for whatever is known only when the script runs.
    pub words: Vec<Value>,
    /// Whether it stands in an `if` or a `case`.
    pub is_conditional: bool,
}

struct Parser<'a> {
    text: &'a str,
    span: &'a Span,
    at: usize,
    /// A variable that is given two values holds a gap.
    variables: HashMap<String, String>,
    /// What variables may still expand to, in bytes.
    budget: usize,
    /// Where in `span` the last word was found.
    found: usize,
    conditions: usize,
    /// The marks that end the here-documents of the current line.
    awaited: Vec<String>,
    script: Script,
}

/// `text` is what is written at `span`, or what a template there came to.
pub fn parse(text: &str, span: &Span) -> Script {
    let mut parser = Parser {
        text,
        span,
        at: 0,
        variables: HashMap::new(),
        budget: limits::TEXT_BYTES + text.len(),
        found: 0,
        conditions: 0,
        awaited: Vec::new(),
        script: Script::default(),
    };
    while parser.at < text.len() {
        parser.pipeline();
    }
    parser.script
}

/// The name and value of `NAME=value`.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| !name.is_empty() && name.chars().all(is_name))
}

fn is_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn next(&mut self) -> Option<char> {
        let c = self.rest().chars().next()?;
        self.at += c.len_utf8();
        Some(c)
    }

    /// Moves past `end`, and returns what lay before it.
    fn until(&mut self, end: char) -> &'a str {
        let passed = self.rest().split(end).next().unwrap_or("");
        self.at += passed.len();
        self.next();
        passed
    }

    fn pipeline(&mut self) {
        let (mut words, mut continues) = (Vec::new(), false);
        while let Some(c) = self.rest().chars().next() {
            let rest = self.rest();
            match c {
                '#' => self.at += rest.find('\n').unwrap_or(rest.len()),
                '\n' => {
                    self.at += 1;
                    self.here_documents();
                    if !continues {
                        break;
                    }
                }
                '|' if !rest.starts_with("||") => (self.at, continues) = (self.at + 1, true),
                ';' | '&' | '|' | '(' | ')' => {
                    self.at += 1;
                    break;
                }
                '\\' if rest.starts_with("\\\n") => self.at += 2,
                '<' | '>' => {
                    let is_here = rest.starts_with("<<") && !rest.starts_with("<<<");
                    self.at += rest.len() - rest.trim_start_matches(['<', '>', '&', '-', ' ']).len();
                    let target = self.word();
                    self.awaited.extend(is_here.then_some(target));
                }
                _ if c.is_whitespace() => self.at += c.len_utf8(),
                _ => {
                    let (start, word) = (self.at, self.word());
                    words.push(Value::string(&word, &Origin::Written(self.locate(start..self.at))));
                    continues = false;
                }
            }
        }
        self.finish(words);
    }

    fn finish(&mut self, words: Vec<Value>) {
        let texts: Vec<&str> = words.iter().filter_map(Value::text).collect();
        match texts.first() {
            Some(&("if" | "case")) => self.conditions += 1,
            Some(&("fi" | "esac")) => self.conditions = self.conditions.saturating_sub(1),
            None => return,
            _ => {}
        }
        let assignments = texts
            .iter()
            .filter(|word| !matches!(**word, "export" | "local" | "readonly" | "then" | "else" | "do"));
        for (name, value) in
            assignments.map(|word| assignment(word)).collect::<Option<Vec<_>>>().unwrap_or_default()
        {
            let known = self.variables.entry(name.to_owned()).or_insert_with(|| value.to_owned());
            if known != value {
                *known = GAP.to_owned();
            }
        }
        self.script.commands.push(Command { words, is_conditional: self.conditions > 0 });
    }

    fn word(&mut self) -> String {
        let (mut word, mut is_quoted) = (String::new(), false);
        while let Some(c) = self.rest().chars().next() {
            if !is_quoted && (c.is_whitespace() || ";&|()<>".contains(c)) {
                break;
            }
            self.next();
            match c {
                '"' => is_quoted = !is_quoted,
                '\'' if !is_quoted => word += self.until('\''),
                '\\' => word.extend(self.next().filter(|escaped| *escaped != '\n')),
                '`' => {
                    self.until('`');
                    word += GAP;
                }
                '$' => word += &self.expansion(),
                _ => word.push(c),
            }
        }
        word
    }

    /// What follows a `$`.
    fn expansion(&mut self) -> String {
        let rest = self.rest();
        let (name, default) = if rest.starts_with('{') {
            self.next();
            let inside = self.until('}');
            inside
                .split_once(":-")
                .or(inside.split_once(":="))
                .filter(|(_, default)| !default.contains('$'))
                .unwrap_or((inside, GAP))
        } else if rest.starts_with('(') {
            let mut depth = 0;
            while let Some(c) = self.next() {
                depth += i32::from(c == '(') - i32::from(c == ')');
                if depth == 0 {
                    break;
                }
            }
            ("", GAP)
        } else {
            let name = &rest[..rest.len() - rest.trim_start_matches(is_name).len()];
            self.at += name.len();
            (name, GAP)
        };
        let value = self.variables.get(name).map_or(default.trim_matches(['"', '\'']), String::as_str);
        self.budget = self.budget.saturating_sub(value.len());
        if self.budget == 0 { GAP } else { value }.to_owned()
    }

    fn here_documents(&mut self) {
        for end in std::mem::take(&mut self.awaited) {
            let (start, whole, mut body) = (self.at, self.text, String::new());
            while let Some(line) = self.rest().split_inclusive('\n').next() {
                if line.trim() == end {
                    self.at += line.len();
                    break;
                }
                // An expansion ends with its line.
                self.text = &whole[..self.at + line.len()];
                while let Some(c) = self.next() {
                    if c == '$' { body += &self.expansion() } else { body.push(c) }
                }
                self.text = whole;
            }
            let span = self.locate(start..self.at);
            self.script.documents.push((body, span));
        }
    }

    /// A template's output is looked for a little way on from the last word that was found.
    fn locate(&mut self, range: Range<usize>) -> Span {
        let written = self.span.text();
        if std::ptr::eq(written, self.text) {
            return self.span.part(range);
        }
        let (word, ahead) =
            (&self.text[range], &written[self.found..written.floor_char_boundary(self.found + 400)]);
        let key = word.split_inclusive('=').next().unwrap_or(word);
        let (at, length) =
            [word, key].into_iter().find_map(|text| Some((ahead.find(text)?, text.len()))).unwrap_or((0, 0));
        self.found += at + length;
        self.span.part(self.found - length..self.found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Source;

    #[test]
    fn words_are_unquoted_and_variables_filled_in() {
        let source = Source::virtual_file(
            "",
            "A=1 # c\nB=1\nif x; then B=2; fi\nrun \"$A b\" \\\n '$A' ${C:-d} $B $(f (g)) |\n tee >out\ncat <<EOF\nk: $A\nEOF\n",
        );
        let script = parse(&source.text, &source.whole());
        let run = script.commands.iter().find(|command| command.words[0].text() == Some("run")).unwrap();
        assert_eq!(
            run.words.iter().filter_map(Value::text).collect::<Vec<_>>(),
            ["run", "1 b", "$A", "d", GAP, GAP, "tee"]
        );
        assert_eq!((run.is_conditional, run.words[2].origin.span().unwrap().line()), (false, 5));
        assert_eq!(script.documents[0].0, "k: 1\n");
    }
}
