//! Templates of Jinja, Go and Terraform that cannot be rendered whole.
//!
//! Each tag is evaluated by itself. What stands under a condition that is not settled, or in a loop, is blurred: it
//! keeps its keys and loses its values.

use crate::source::Span;
use crate::syntax::embedded;
use crate::value::{GAP, MORE_KEYS, Origin, Value};

/// Evaluates one Jinja expression, if it can.
pub type Evaluate<'a> = &'a dyn Fn(&str) -> Option<Value>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holds {
    No,
    Maybe,
    Yes,
}

struct Branch {
    /// With the branches around it.
    holds: Holds,
    /// Whether an earlier branch of the same `if` was taken.
    taken: Holds,
}

/// Opens a branch that is taken if `own` holds and no earlier one was.
fn branch(open: &mut Vec<Branch>, own: Holds, taken: Holds) {
    let is_left = match taken {
        Holds::No => Holds::Yes,
        Holds::Maybe => Holds::Maybe,
        Holds::Yes => Holds::No,
    };
    let outer = open.last().map_or(Holds::Yes, |outer| outer.holds);
    open.push(Branch { holds: own.min(is_left).min(outer), taken: taken.max(own) });
}

/// The text before the next tag, the tag's opening mark and content, and the rest.
fn next_tag(text: &str, is_terraform: bool) -> Option<(&str, &str, &str, &str)> {
    let marks: &[(&str, &str)] =
        if is_terraform { &[("${", "}"), ("%{", "}")] } else { &[("{{", "}}"), ("{%", "%}"), ("{#", "#}")] };
    let mut pairs = text.as_bytes().windows(2).enumerate();
    let (at, (open, close)) =
        pairs.find_map(|(at, pair)| Some((at, marks.iter().find(|(open, _)| open.as_bytes() == pair)?)))?;
    let (inside, rest) = text[at + 2..].split_once(close)?;
    Some((&text[..at], open, inside.trim_matches(['-', '+', '~']).trim(), rest))
}

/// The text with each tag replaced by its value or by a gap, and each doubtful line passed through `blur`.
pub fn outline(text: &str, is_terraform: bool, evaluate: Evaluate, blur: fn(&str) -> String) -> String {
    let (mut out, mut run, mut open, mut rest) = (String::new(), String::new(), Vec::<Branch>::new(), text);
    let flush = |out: &mut String, run: &mut String, open: &[Branch]| {
        match open.last().map_or(Holds::Yes, |branch| branch.holds) {
            Holds::Yes => *out += run,
            Holds::Maybe => *out += &run.split('\n').map(blur).collect::<Vec<_>>().join("\n"),
            Holds::No => {}
        }
        run.clear();
    };
    while let Some((before, mark, inside, after)) = next_tag(rest, is_terraform) {
        run += before;
        rest = after;
        let (word, condition) = inside.split_once(char::is_whitespace).unwrap_or((inside, ""));
        let is_go_action = matches!(word, "if" | "else" | "end" | "range" | "with" | "define" | "/*")
            || condition.starts_with(":=");
        if mark == "${" || (mark == "{{" && !is_go_action) {
            run += evaluate(inside).as_ref().and_then(Value::text).unwrap_or(GAP);
            continue;
        }
        // A statement takes its line with it, if it is alone there.
        let indented = run.trim_end_matches([' ', '\t']);
        if (indented.is_empty() || indented.ends_with('\n'))
            && let Some(next) = rest.trim_start_matches([' ', '\t']).strip_prefix('\n')
        {
            run.truncate(indented.len());
            rest = next;
        }
        flush(&mut out, &mut run, &open);
        let test = || match evaluate(&format!("true if ({condition}) else false"))
            .filter(|_| mark == "{%")
            .and_then(|value| value.flag())
        {
            Some(true) => Holds::Yes,
            Some(false) => Holds::No,
            None => Holds::Maybe,
        };
        match word {
            _ if mark == "{#" => {}
            "if" => branch(&mut open, test(), Holds::No),
            "for" | "range" | "with" | "define" | "macro" => branch(&mut open, Holds::Maybe, Holds::No),
            "elif" | "else" => {
                let taken = open.pop().map_or(Holds::Maybe, |earlier| earlier.taken);
                branch(&mut open, if condition.is_empty() { Holds::Yes } else { test() }, taken);
            }
            "end" | "endif" | "endfor" | "endmacro" => drop(open.pop()),
            _ => {}
        }
    }
    run += rest;
    flush(&mut out, &mut run, &open);
    out
}

pub fn blur_yaml(line: &str) -> String {
    let content = line.trim_start_matches([' ', '-']);
    let start = &line[..line.len() - content.len()];
    match content.split_once(": ") {
        _ if content.is_empty()
            || content.starts_with('#')
            || content.trim_end().ends_with([':', '|'])
            || content.ends_with("|-") =>
        {
            line.to_owned()
        }
        // What an object is does not depend on whether it is there.
        Some(("apiVersion" | "kind" | "name" | "image", _)) => line.to_owned(),
        Some((key, _)) if !key.starts_with(['{', '[']) => format!("{start}{key}: {GAP}"),
        _ => format!("{start}{GAP}"),
    }
}

pub fn blur_shell(line: &str) -> String {
    match line.trim() {
        "" => line.to_owned(),
        words if words.ends_with('\\') => format!(" {GAP} \\"),
        _ => format!(" {GAP} "),
    }
}

/// The YAML documents in what a template at `span` came to. A gap on a line of its own may stand for any keys.
pub fn documents(text: &str, span: &Span) -> Vec<Value> {
    let (mut yaml, mut expected) = (String::new(), 0);
    for line in text.lines() {
        let (content, indent) = (line.trim(), line.len() - line.trim_start().len());
        if content.starts_with(GAP) && !content.contains(':') {
            // A filter may indent what the tag yields.
            let indent = if indent == 0 { expected.min(200) } else { indent };
            yaml += &format!("{}{MORE_KEYS}: {GAP}\n", " ".repeat(indent));
            continue;
        }
        if !content.is_empty() && !content.starts_with('#') {
            expected = if content.ends_with([':', '|']) || content.ends_with("|-") { indent + 2 } else { 0 };
        }
        yaml.extend([line, "\n"]);
    }
    embedded::documents(&Value::string(&yaml, &Origin::Written(span.clone()))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_settled_keeps_only_its_keys() {
        let evaluate = |expression: &str| {
            match expression {
                "ip" => Some("10.0.0.1"),
                "true if (off) else false" => Some("false"),
                _ => None,
            }
            .map(|text| Value::string(text, &Origin::Assumed))
        };
        let text = "a: {{ ip }}\n{% if off %}\nb: 1\n{% elif fact %}\nc: 2\n{% else %}\nd:\n  - 3\n{% endif %}\ne: {{ .Values.e }}\n";
        assert_eq!(
            outline(text, false, &evaluate, blur_yaml),
            format!("a: 10.0.0.1\nc: {GAP}\nd:\n  - {GAP}\ne: {GAP}\n")
        );
    }
}
