//! The flags and plain arguments of a command line.

use crate::value::{GAP, Origin, Value};

#[derive(Default)]
pub struct Flags {
    /// Without their dashes. A flag without a value has `true`.
    pub named: Vec<(String, Value)>,
    pub plain: Vec<Value>,
}

impl Flags {
    /// `is_switch` tells the flags that take no value.
    pub fn parse(words: &[Value], is_switch: fn(&str) -> bool) -> Self {
        // A variable may hold several flags.
        let holds_flags = |text: &str| text.trim_start().starts_with('-') || text.contains(" --");
        let words = words.iter().flat_map(|word| {
            if word.text().is_some_and(holds_flags) { pieces(word) } else { vec![word.clone()] }
        });
        let (mut flags, mut words) = (Self::default(), words.peekable());
        while let Some(word) = words.next() {
            let text = word.text().unwrap_or("");
            let Some(flag) = text.strip_prefix('-').map(|flag| flag.trim_start_matches('-')) else {
                flags.plain.push(word);
                continue;
            };
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Value::string(value.trim_matches(['"', '\'']), &word.origin)),
                None if flag.is_empty() => continue,
                None => {
                    let next =
                        words.next_if(|next| !is_switch(flag) && !next.text().unwrap_or("").starts_with('-'));
                    (flag, next.unwrap_or_else(|| Value::string("true", &word.origin)))
                }
            };
            flags.named.push((name.to_owned(), value));
        }
        flags
    }

    pub fn all<'a>(&'a self, names: &'a [&str]) -> impl DoubleEndedIterator<Item = &'a Value> {
        self.named.iter().filter(|(name, _)| names.contains(&&**name)).map(|(_, value)| value)
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.named.iter().rfind(|(own, _)| own == name).map(|(_, value)| value)
    }

    /// The first plain argument from this position that is not known, and so may hold any flags.
    pub fn gap(&self, from: usize) -> Option<&Value> {
        self.plain.iter().skip(from).find(|word| word.text().is_some_and(|text| text.starts_with(GAP)))
    }
}

/// The words inside a word, each at its own place if that is written out.
pub fn pieces(word: &Value) -> Vec<Value> {
    let (written, mut done) = (word.origin.span().map_or("", |at| at.text()), 0);
    let piece = |text: &str| {
        let at = written[done..written.floor_char_boundary(done + 400)].find(text).map(|at| done + at);
        done = at.map_or(done, |at| at + text.len());
        let origin = at
            .zip(word.origin.span())
            .map_or(word.origin.clone(), |(at, span)| Origin::Written(span.part(at..done)));
        Value::string(text.trim_matches(['"', '\'']), &origin)
    };
    word.text().unwrap_or("").split_whitespace().filter(|text| *text != "\\").map(piece).collect()
}
