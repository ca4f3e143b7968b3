//! A Terraform root module: its variables, locals and module calls, evaluated on demand.

mod eval;
mod functions;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hcl_edit::Span as _;
use hcl_edit::expr::Expression;
use hcl_edit::structure::{Attribute, Block, Body};

use crate::edit::Place;
use crate::files::Files;
use crate::limits;
use crate::setting::{Lookup, Setting};
use crate::source::{Source, Span, SyntaxError};
use crate::syntax::yaml;
use crate::value::{Origin, Slot, Syntax, Value};

/// An expression that has not been evaluated yet.
struct Deferred {
    source: Rc<Source>,
    expression: Expression,
}

pub struct Module {
    files: Rc<Files>,
    dir: PathBuf,
    /// By the name that expressions use: `var.x`, `local.y`.
    definitions: HashMap<String, Deferred>,
    /// What has been evaluated. While a name is being evaluated it stands here as unknown, which ends loops.
    values: RefCell<HashMap<String, Value>>,
    fuel: Cell<usize>,
    depth: Cell<usize>,
    calls: Vec<(Rc<Source>, Block)>,
}

fn parse(source: &Rc<Source>) -> Result<Body, SyntaxError> {
    hcl_edit::parser::parse_body(&without_empty_heredocs(&source.text)).map_err(|error| {
        let at = error.location().offset();
        SyntaxError { span: source.span(at..at), cause: error.message().to_owned() }
    })
}

/// The parser reads past the end of an empty heredoc, so each becomes `""`, padded to keep every offset.
fn without_empty_heredocs(text: &str) -> String {
    let mut out = text.to_owned();
    for (start, _) in text.match_indices("<<") {
        let mut lines = text[start..].splitn(3, '\n');
        let (Some(opening), Some(next)) = (lines.next(), lines.next()) else { break };
        let delimiter = opening[2..].trim_start_matches('-');
        if !delimiter.is_empty()
            && delimiter.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && next.trim() == delimiter
        {
            let length = opening.len() + 1 + next.len();
            out.replace_range(start..start + length, &format!("{:length$}", "\"\""));
        }
    }
    out
}

impl Module {
    /// Reads `.tf` files, then variable files from the weakest to the strongest.
    pub fn load(
        files: &Rc<Files>,
        dir: &Path,
        code: &[Rc<Source>],
        inputs: &[Rc<Source>],
    ) -> Result<Self, SyntaxError> {
        let mut module = Self {
            files: files.clone(),
            dir: dir.to_owned(),
            definitions: HashMap::new(),
            values: RefCell::default(),
            fuel: Cell::new(limits::FUEL),
            depth: Cell::new(0),
            calls: Vec::new(),
        };
        for source in code {
            for block in parse(source)?.into_blocks() {
                module.declare(source, block);
            }
        }
        for source in inputs {
            if source.file_name().ends_with(".json") {
                for entry in yaml::parse(source)?.iter().flat_map(Value::entries) {
                    module
                        .values
                        .get_mut()
                        .entry(format!("var.{}", entry.key))
                        .or_insert(entry.value.clone());
                }
                continue;
            }
            for Attribute { key, value, .. } in parse(source)?.into_attributes() {
                module.define(format!("var.{}", key.as_str()), source, value);
            }
        }
        Ok(module)
    }

    fn define(&mut self, name: String, source: &Rc<Source>, expression: Expression) {
        self.definitions.insert(name, Deferred { source: source.clone(), expression });
    }

    fn declare(&mut self, source: &Rc<Source>, block: Block) {
        match (block.ident.as_str(), block.labels.first().map(|label| format!("var.{}", label.as_str()))) {
            ("locals", _) => {
                for Attribute { key, value, .. } in block.body.into_attributes() {
                    self.define(format!("local.{}", key.as_str()), source, value);
                }
            }
            ("variable", Some(name)) => {
                if block
                    .body
                    .get_attribute("sensitive")
                    .is_some_and(|flag| flag.value.as_bool() == Some(true))
                {
                    let origin = Origin::Written(span_of(source, &block.ident));
                    self.values.get_mut().insert(name, Value::unknown("it is marked sensitive", &origin));
                } else if let Some(default) = block.body.get_attribute("default") {
                    self.define(name, source, default.value.clone());
                }
            }
            ("module", Some(_)) => self.calls.push((source.clone(), block)),
            _ => {}
        }
    }

    pub fn calls(self: &Rc<Self>) -> impl Iterator<Item = Call> {
        (0..self.calls.len()).map(|index| Call { module: self.clone(), index, arguments: RefCell::default() })
    }

    /// The value of `var.x` or `local.y`.
    fn named(&self, name: &str, used_at: &Origin) -> Value {
        if let Some(value) = self.values.borrow().get(name) {
            return match value.why_unknown() {
                Some(why) if std::ptr::eq(value, value.known_part()) => Value::unknown(why, used_at),
                _ => value.clone(),
            };
        }
        let Some(Deferred { source, expression }) = self.definitions.get(name) else {
            return Value::unknown(&format!("the files give `{name}` no value"), used_at);
        };
        let looping = Value::unknown(&format!("`{name}` is defined by itself"), used_at);
        self.values.borrow_mut().insert(name.to_owned(), looping);
        let value = eval::Scope::new(self, source).eval(expression);
        self.values.borrow_mut().insert(name.to_owned(), value.clone());
        value
    }
}

fn span_of(source: &Rc<Source>, node: &impl hcl_edit::Span) -> Span {
    source.span(node.span().unwrap_or(0..0)).trimmed()
}

/// One `module` block. Its arguments are looked up by name.
pub struct Call {
    module: Rc<Module>,
    index: usize,
    arguments: RefCell<HashMap<String, Value>>,
}

impl Call {
    fn block(&self) -> (&Rc<Source>, &Block) {
        let (source, block) = &self.module.calls[self.index];
        (source, block)
    }

    pub fn name(&self) -> &str {
        self.block().1.labels.first().map_or("", |label| label.as_str())
    }

    pub fn dir(&self) -> &Path {
        &self.module.dir
    }

    pub fn origin(&self) -> Origin {
        let (source, block) = self.block();
        let start = block.span().map_or(0, |span| span.start);
        Origin::Written(source.span(source.line_range(source.line_at(start))))
    }

    pub fn arguments(&self) -> impl Iterator<Item = &str> {
        self.block().1.body.attributes().map(|attribute| attribute.key.as_str())
    }

    pub fn has(&self, argument: &str) -> bool {
        self.block().1.body.has_attribute(argument)
    }
}

impl Lookup for Call {
    fn lookup(&self, name: &str) -> Setting<Value> {
        let (source, block) = self.block();
        let slot = |attribute: &Attribute| Slot {
            key: span_of(source, &attribute.key),
            value: span_of(source, &attribute.value),
            syntax: Syntax::Hcl,
        };
        let Some(attribute) = block.body.get_attribute(name) else {
            // A new argument goes beside one of the same family, such as another `_cidr`.
            let related = |other: &&Attribute| name.split('_').skip(1).any(|word| other.key.contains(word));
            let sibling = block.body.attributes().filter(related).last().or(block.body.attributes().next());
            let place =
                sibling.map_or(Place::Nowhere, |s| Place::Beside { sibling: slot(s), path: name.to_owned() });
            return Setting { place, ..Setting::unset(name) };
        };
        let mut arguments = self.arguments.borrow_mut();
        let evaluate = || eval::Scope::new(&self.module, source).eval(&attribute.value);
        let value = arguments.entry(name.to_owned()).or_insert_with(evaluate);
        let setting = if value.is_null() {
            Setting::unset(name)
        } else {
            Setting::known(name, value.clone(), &value.origin)
        };
        Setting { place: Place::At(slot(attribute)), ..setting }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn evaluate(expression: &str) -> Result<Value, SyntaxError> {
        let text = format!(
            "variable \"n\" {{ default = 2 }}\nvariable \"open\" {{}}\n\
             locals {{\n a = local.b\n b = local.a\n m = {{ x = 1, y = 2 }}\n}}\n\
             module \"m\" {{\n value = {expression}\n}}\n"
        );
        let files = Rc::new(Files::nowhere());
        let module =
            Rc::new(Module::load(&files, Path::new("/"), &[Source::virtual_file("main.tf", &text)], &[])?);
        let value = module.calls().next().and_then(|call| call.lookup("value").get().cloned());
        Ok(value.unwrap_or_else(|| Value::string("null", &Origin::Assumed)))
    }

    #[test]
    fn expressions_are_evaluated() {
        for (expression, json) in [
            ("1 + 2 * 3 - var.n - 1", "4"),
            ("var.n > 1 && !false ? \"a\" : var.open", r#""a""#),
            ("cidrhost(cidrsubnet(\"10.0.0.0/8\", 8, 43), 10)", r#""10.43.0.10""#),
            ("cidrhost(\"10.0.0.0/24\", -2)", r#""10.0.0.254""#),
            ("[for n in range(1, 4) : format(\"s-%02d\", n) if n != 2]", r#"["s-01","s-03"]"#),
            ("{ for k, v in local.m : upper(k) => v }", r#"{"X":1,"Y":2}"#),
            ("<<EOT\n  EOT", r#""""#),
            ("merge(local.m, { y = 3 }).y", "3"),
            ("[{ a = 1 }, { a = 2 }][*].a", "[1,2]"),
            ("try(local.m.z, lookup(local.m, \"z\", 7))", "7"),
            ("join(\",\", concat([\"a\"], split(\"/\", \"b/c\")))", r#""a,b,c""#),
            ("<<-EOT\n  a: ${var.n}\n  b: 1\n  EOT", r#""a: 2\nb: 1\n""#),
            ("<<EOT\na: ${var.n}\n%{ if var.n == 2 ~}\nb: 1\n%{ endif ~}\nEOT", r#""a: 2\nb: 1\n""#),
        ] {
            let value = evaluate(expression).unwrap();
            assert_eq!(
                value.to_json().map(|json| json.to_string()).as_deref(),
                Some(json),
                "{expression}: {value:?}"
            );
        }
    }

    #[test]
    fn nothing_is_guessed() {
        for expression in [
            "var.open",
            "local.a",
            "try(var.open, 1)",
            "length([for x in var.open : 1])",
            "var.open ? 1 : 2",
            "file(\"/etc/passwd\")",
            "[for a in range(1000) : [for b in range(1000) : [for c in range(1000) : 1]]][999][999][999]",
        ] {
            assert!(evaluate(expression).unwrap().why_unknown().is_some(), "{expression}");
        }
    }
}
