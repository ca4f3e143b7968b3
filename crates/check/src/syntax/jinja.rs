//! Ansible's Jinja, as far as it can be evaluated without running anything.

use std::collections::BTreeMap;
use std::io;

use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior, Value as Jinja, filters, tests};

use crate::value::{Data, GAP, Origin, Value};
use crate::version::Version;
use crate::{limits, net};

/// The value of a variable: `None` if it is undefined.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<Value>;

/// How many times larger than its inputs a template's own arithmetic may make a string.
const GROWTH: usize = 256;

thread_local! {
    static ENVIRONMENT: Environment<'static> = environment();
}

pub fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// Evaluates a template. One that is a single expression keeps that expression's type.
pub fn evaluate(text: &str, origin: &Origin, variables: Variables) -> Value {
    let outcome = if may_explode(text) {
        Err("it is past the limits on evaluation".to_owned())
    } else {
        ENVIRONMENT.with(|environment| match tags(text.trim()).next() {
            Some(tag) if tag == text.trim() && tag.starts_with("{{") => {
                expression(environment, tag, origin, variables)
            }
            _ => template(environment, text, origin, variables),
        })
    };
    outcome.unwrap_or_else(|why| Value::unknown(&why, origin))
}

/// Each `{{ }}` and `{% %}`.
fn tags(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        let start = rest.as_bytes().windows(2).position(|pair| pair == b"{{" || pair == b"{%")?;
        let close = if rest[start..].starts_with("{{") { "}}" } else { "%}" };
        let end = start + 2 + rest[start + 2..].find(close)? + 2;
        let tag = &rest[start..end];
        rest = &rest[end..];
        Some(tag)
    })
}

fn inside(tag: &str) -> &str {
    tag[2..tag.len() - 2].trim_matches(['-', '+']).trim()
}

/// Fuel bounds the number of steps but not the size of one, so templates that could multiply a string are refused.
fn may_explode(text: &str) -> bool {
    let mut growth = 1usize;
    text.len() > limits::TEXT_BYTES
        || tags(text).any(|tag| {
            let copies = 1 + inside(tag).matches(['~', '+', ',']).count();
            if tag.starts_with("{%") && !inside(tag).starts_with("if") && !inside(tag).starts_with("elif") {
                growth = growth.saturating_mul(copies);
            }
            // A closing mark inside a string would hide the rest of the tag from this count.
            let unbalanced = tag.matches('"').count() % 2 == 1 || tag.matches('\'').count() % 2 == 1;
            let captures = inside(tag).starts_with("endset") || inside(tag).starts_with("filter");
            let nests = tag.matches('{').count() != tag.matches('}').count();
            growth.saturating_mul(copies) > GROWTH
                || tag.contains('*')
                || tag.len() > 2000
                || unbalanced
                || captures
                || nests
        })
}

fn context(names: impl IntoIterator<Item = String>, variables: Variables) -> Result<Jinja, String> {
    let mut names: Vec<String> = names.into_iter().collect();
    names.sort();
    let mut context = BTreeMap::new();
    for name in names {
        if let Some(value) = variables(&name) {
            let why = value.why_unknown().unwrap_or("a part of it is unknown");
            let converted = to_jinja(&value).ok_or_else(|| {
                if why.starts_with("it needs") {
                    why.to_owned()
                } else {
                    format!("it needs `{name}`, and {why}")
                }
            })?;
            context.insert(name, converted);
        }
    }
    Ok(Jinja::from_pairs(context))
}

fn explain(error: Error) -> String {
    match error.kind() {
        ErrorKind::UndefinedError => "it needs a variable that the files do not define".into(),
        ErrorKind::OutOfFuel | ErrorKind::WriteFailure => "it is past the limits on evaluation".into(),
        ErrorKind::SyntaxError => "it is not valid Jinja".into(),
        _ => "it uses a part of Jinja that is not evaluated here".into(),
    }
}

fn expression(
    environment: &Environment,
    tag: &str,
    origin: &Origin,
    variables: Variables,
) -> Result<Value, String> {
    let compiled = environment.compile_expression_owned(inside(tag).to_owned()).map_err(explain)?;
    let result = compiled.eval(context(compiled.undeclared_variables(false), variables)?).map_err(explain)?;
    let mut budget = limits::EXPANSION;
    from_jinja(&result, origin, &mut budget).ok_or_else(|| explain(ErrorKind::UndefinedError.into()))
}

fn template(
    environment: &Environment,
    text: &str,
    origin: &Origin,
    variables: Variables,
) -> Result<Value, String> {
    // An expression that cannot be evaluated leaves a gap; the rest of the text is still of use.
    let has_locals = tags(text).any(|tag| inside(tag).starts_with("for ") || inside(tag).starts_with("set "));
    let (mut gapped, mut rest, mut gap) = (String::new(), text, None);
    for tag in tags(text).filter(|tag| tag.starts_with("{{")) {
        let Some((before, after)) = rest.split_once(tag) else { break };
        let failed = expression(environment, tag, origin, variables).err();
        let failed = failed.filter(|why| !has_locals || why.starts_with("it needs `"));
        gapped.extend([before, if failed.is_some() { GAP } else { tag }]);
        (rest, gap) = (after, gap.or(failed));
    }
    gapped += rest;

    let compiled = environment.template_from_str(&gapped).map_err(explain)?;
    let mut output = Bounded(Vec::new());
    compiled
        .render_captured_to(context(compiled.undeclared_variables(false), variables)?, &mut output)
        .map_err(explain)?;
    let value = Value::string(&String::from_utf8_lossy(&output.0), origin);
    Ok(match gap.filter(|_| value.text().is_some_and(|text| text.contains(GAP))) {
        Some(why) => Value::partly_known(&why, value),
        None => value,
    })
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > limits::TEXT_BYTES {
            Err(io::ErrorKind::OutOfMemory.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn to_jinja(value: &Value) -> Option<Jinja> {
    Some(match &value.data {
        Data::Null => ().into(),
        Data::Bool(flag) => (*flag).into(),
        Data::Number(text) => text.parse::<i64>().map_or_else(|_| Jinja::from(&**text), Jinja::from),
        Data::Text(text) => Jinja::from(&**text),
        Data::List(items) => items.iter().map(to_jinja).collect::<Option<_>>()?,
        Data::Map(entries) => {
            let pairs = entries.iter().map(|entry| Some((entry.key.to_string(), to_jinja(&entry.value)?)));
            Jinja::from_pairs(pairs.collect::<Option<Vec<_>>>()?)
        }
        Data::Unknown { .. } => return None,
    })
}

fn from_jinja(value: &Jinja, origin: &Origin, budget: &mut usize) -> Option<Value> {
    *budget = budget.checked_sub(1 + value.as_str().map_or(0, |text| text.len() / 4))?;
    let data = match value.kind() {
        ValueKind::None => Data::Null,
        ValueKind::Bool => Data::Bool(value.is_true()),
        ValueKind::Number => Data::Number(value.to_string().into()),
        ValueKind::String => Data::Text(value.as_str()?.into()),
        ValueKind::Seq | ValueKind::Iterable => Data::List(
            value.try_iter().ok()?.map(|item| from_jinja(&item, origin, budget)).collect::<Option<_>>()?,
        ),
        ValueKind::Map => {
            let pair = |key: Jinja| {
                Some((key.to_string(), from_jinja(&value.get_item(&key).ok()?, origin, budget)?))
            };
            return Some(Value::map(value.try_iter().ok()?.map(pair).collect::<Option<Vec<_>>>()?, origin));
        }
        _ => return None,
    };
    Some(Value::new(data, origin))
}

fn unsupported() -> Error {
    ErrorKind::InvalidOperation.into()
}

/// Builds a string only if it stays within the limit.
fn bounded(size: usize, build: impl FnOnce() -> String) -> Result<String, Error> {
    (size <= limits::TEXT_BYTES).then(build).ok_or_else(|| ErrorKind::OutOfFuel.into())
}

fn replace(text: &str, old: &str, new: &str) -> Result<String, Error> {
    bounded(text.len() + text.matches(old).count() * new.len(), || text.replace(old, new))
}

fn nth_host(range: &str, n: u64) -> Result<String, Error> {
    let address = net::parse_range(range).and_then(|range| net::host(range, n.into()));
    address.map(|address| address.to_string()).ok_or_else(unsupported)
}

fn compare_versions(version: String, other: String, operator: &str) -> Result<bool, Error> {
    let (a, b) = Version::parse(&version).zip(Version::parse(&other)).ok_or_else(unsupported)?;
    match operator {
        "<" | "lt" => Ok(a < b),
        "<=" | "le" => Ok(a <= b),
        ">" | "gt" => Ok(a > b),
        ">=" | "ge" => Ok(a >= b),
        "==" | "=" | "eq" => Ok(a == b),
        "!=" | "ne" => Ok(a != b),
        _ => Err(unsupported()),
    }
}

/// Only filters that are pure and whose output is bounded.
fn environment() -> Environment<'static> {
    let mut env = Environment::empty();
    env.set_undefined_behavior(UndefinedBehavior::Strict);
    env.set_fuel(Some(limits::FUEL as u64));
    if let Ok(syntax) =
        minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build()
    {
        env.set_syntax(syntax);
    }
    env.add_filter("default", filters::default);
    env.add_filter("d", filters::default);
    env.add_filter("first", filters::first);
    env.add_filter("last", filters::last);
    env.add_filter("length", filters::length);
    env.add_filter("list", filters::list);
    env.add_filter("int", filters::int);
    env.add_filter("string", filters::string);
    env.add_filter("lower", filters::lower);
    env.add_filter("upper", filters::upper);
    env.add_filter("trim", filters::trim);
    env.add_filter("replace", replace);
    env.add_filter("mandatory", |value: Jinja| value);
    env.add_filter("quote", |text: String| format!("'{text}'"));
    env.add_filter("ternary", |test: Jinja, yes: Jinja, no: Jinja| if test.is_true() { yes } else { no });
    env.add_filter("split", |text: &str, mark: &str| text.split(mark).map(Jinja::from).collect::<Jinja>());
    env.add_filter("bool", |text: String| ["true", "yes", "on", "1"].contains(&text.to_lowercase().as_str()));
    env.add_filter("join", |items: Vec<String>, mark: Option<&str>| {
        let mark = mark.unwrap_or("");
        bounded(items.iter().map(|item| item.len() + mark.len()).sum(), || items.join(mark))
    });
    env.add_filter("to_json", |value: Jinja| {
        let mut budget = limits::EXPANSION;
        let json = from_jinja(&value, &Origin::Assumed, &mut budget).and_then(|value| value.to_json());
        json.map(|json| json.to_string()).ok_or_else(unsupported)
    });
    env.add_filter("regex_replace", |text: &str, pattern: &str, new: Rest<String>| {
        let new = new.first().map_or("", String::as_str);
        match pattern.strip_prefix('^') {
            _ if !pattern.trim_start_matches('^').chars().all(char::is_alphanumeric) => Err(unsupported()),
            Some(prefix) => {
                Ok(text.strip_prefix(prefix).map_or(text.to_owned(), |rest| format!("{new}{rest}")))
            }
            None => replace(text, pattern, new),
        }
    });
    env.add_filter("nthhost", nth_host);
    env.add_filter("ansible.utils.nthhost", nth_host);
    env.add_test("defined", tests::is_defined);
    env.add_test("undefined", tests::is_undefined);
    env.add_test("none", tests::is_none);
    env.add_test("string", tests::is_string);
    env.add_test("version", compare_versions);
    env.add_test("truthy", |value: Jinja| value.is_true());
    env.add_test("falsy", |value: Jinja| !value.is_true());
    env.set_unknown_method_callback(|_, value, method, arguments| {
        match (value.as_str(), method, arguments) {
            (Some(text), "split", [mark]) => Ok(text.split(&mark.to_string()).map(Jinja::from).collect()),
            (Some(text), "startswith", [prefix]) => Ok(text.starts_with(&prefix.to_string()).into()),
            (Some(text), "lower", []) => Ok(text.to_lowercase().into()),
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    });
    env
}

#[cfg(test)]
mod unit_tests {
    use super::*;

    fn run(text: &str) -> Value {
        let origin = Origin::Assumed;
        evaluate(text, &origin, &|name| match name {
            "range" => Some(Value::string("10.43.0.0/16", &origin)),
            "fact" => Some(Value::unknown("it is a fact", &origin)),
            _ => None,
        })
    }

    #[test]
    fn expressions_are_evaluated() {
        for (text, expected) in [
            ("{{ range | ansible.utils.nthhost(10) }}", "10.43.0.10"),
            ("{{ missing | default('yes') | bool }}", "true"),
            ("/{{ range.split('/')[1] }}", "/16"),
            ("{% if '1.30.1' is version('1.29', '>=') %}new{% endif %}", "new"),
            ("{{ [range, 'b'] | join(',') }}", "10.43.0.0/16,b"),
        ] {
            assert_eq!(run(text).text(), Some(expected), "{text}");
        }
    }

    #[test]
    fn nothing_is_guessed() {
        for text in
            ["{{ fact | default(1) }}", "{{ missing }}", "{% if fact %}a{% endif %}", "{{ 'a' * 999999999 }}"]
        {
            assert!(run(text).why_unknown().is_some(), "{text}");
        }
        assert_eq!(run("a: {{ fact }}\nb: {{ 1 }}").known_part().text(), Some(&*format!("a: {GAP}\nb: 1")));
    }

    #[test]
    fn doubling_is_refused() {
        let text = format!("{{% set a = range %}}{}{{{{ a }}}}", "{% set a = a ~ a %}".repeat(60));
        assert_eq!(run(&text).why_unknown(), Some("it is past the limits on evaluation"));
    }
}
