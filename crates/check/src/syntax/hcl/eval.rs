//! Terraform expressions and templates. What cannot be evaluated is unknown, never an error.

use std::collections::BTreeMap;
use std::rc::Rc;

use hcl_edit::expr::{
    BinaryOp, BinaryOperator, Expression, ForExpr, FuncCall, Object, ObjectKey, Traversal, TraversalOperator,
    UnaryOperator,
};
use hcl_edit::template::{Directive, Element, Strip, Template};

use super::{Module, functions, span_of};
use crate::limits;
use crate::redact;
use crate::source::Source;
use crate::value::{Data, Entry, GAP, Origin, Slot, Syntax, Value};

/// Why a value is unknown where Terraform itself would fail, which is what `try` and `can` catch.
const NO_SUCH_ELEMENT: &str = "it refers to an element that does not exist";
const PAST_LIMITS: &str = "it is past the limits on evaluation";

pub struct Scope<'a> {
    module: &'a Module,
    source: &'a Rc<Source>,
    /// The variables of the `for`s around the expression, innermost last.
    bound: Vec<(String, Value)>,
}

/// The text of a template so far.
#[derive(Default)]
struct Output {
    text: String,
    gap: Option<String>,
    /// A `~}` came last, so the next literal loses its leading space.
    strip: bool,
}

impl Output {
    fn mark(&mut self, strip: Strip) {
        if strip.strip_start() {
            self.text.truncate(self.text.trim_end().len());
        }
        self.strip = strip.strip_end();
    }

    fn leave_gap(&mut self, value: &Value, text: &str) {
        self.gap.get_or_insert_with(|| value.why_unknown().unwrap_or("a part of it is not text").to_owned());
        self.text += text;
    }
}

impl<'a> Scope<'a> {
    pub fn new(module: &'a Module, source: &'a Rc<Source>) -> Self {
        Self { module, source, bound: Vec::new() }
    }

    fn spend(&self, steps: usize) -> bool {
        self.module.fuel.set(self.module.fuel.get().saturating_sub(steps));
        self.module.fuel.get() > 0
    }

    pub fn eval(&mut self, expression: &Expression) -> Value {
        let origin = Origin::Written(span_of(self.source, expression));
        let depth = self.module.depth.get();
        if depth >= limits::DEPTH || !self.spend(1) {
            return Value::unknown(PAST_LIMITS, &origin);
        }
        self.module.depth.set(depth + 1);
        let value = self.compute(expression, &origin);
        self.module.depth.set(depth);
        // Values share their parts, so a few steps can build a vast one. Its size costs fuel too.
        let mut budget = limits::EXPANSION;
        let fits = value.fits(&mut budget, limits::DEPTH);
        if self.spend((limits::EXPANSION - budget) / 16) && fits {
            value
        } else {
            Value::unknown(PAST_LIMITS, &origin)
        }
    }

    fn compute(&mut self, expression: &Expression, origin: &Origin) -> Value {
        match expression {
            Expression::Null(_) => Value::new(Data::Null, origin),
            Expression::Bool(flag) => Value::new(Data::Bool(*flag.value()), origin),
            Expression::Number(number) => Value::new(Data::Number(number.value().to_string().into()), origin),
            Expression::String(text) => Value::string(text.value(), origin),
            Expression::Array(items) => Value::list(items.iter().map(|item| self.eval(item)), origin),
            Expression::Object(object) => self.object(object, origin),
            Expression::StringTemplate(template) => match template.as_single_element() {
                Some(Element::Interpolation(only)) => self.eval(&only.expr),
                _ => self.template(template, origin),
            },
            Expression::HeredocTemplate(heredoc) => self.template(&heredoc.template, origin),
            Expression::Parenthesis(inner) => self.eval(inner.inner()),
            Expression::Variable(name) => {
                match self.bound.iter().rfind(|(bound, _)| bound == name.as_str()) {
                    Some((_, value)) => value.clone(),
                    None => Value::unknown(
                        &format!("values under `{}` are known only when Terraform runs", name.as_str()),
                        origin,
                    ),
                }
            }
            Expression::Conditional(choice) => {
                let condition = self.eval(&choice.cond_expr);
                match condition.flag() {
                    Some(flag) => self.eval(if flag { &choice.true_expr } else { &choice.false_expr }),
                    None => unknown_from(&[condition], origin),
                }
            }
            Expression::FuncCall(call) => self.call(call, origin),
            Expression::Traversal(traversal) => self.traverse(traversal, origin),
            Expression::UnaryOp(operation) => {
                let operand = self.eval(&operation.expr);
                let result = match operation.operator.value() {
                    UnaryOperator::Not => operand.flag().map(|flag| Data::Bool(!flag)),
                    UnaryOperator::Neg => {
                        functions::number(&operand).and_then(|n| functions::from_number(-n))
                    }
                };
                result.map_or_else(|| unknown_from(&[operand], origin), |data| Value::new(data, origin))
            }
            Expression::BinaryOp(operation) => self.binary(operation, origin),
            Expression::ForExpr(repeat) => self.repeat(repeat, origin),
        }
    }

    fn object(&mut self, object: &Object, origin: &Origin) -> Value {
        let mut entries = Vec::new();
        for (key, value) in object.iter() {
            let (name, key_span) = match key {
                ObjectKey::Ident(name) => (Value::string(name.as_str(), origin), span_of(self.source, name)),
                ObjectKey::Expression(name) => (self.eval(name), span_of(self.source, name)),
            };
            let Some(key) = name.text() else { return unknown_from(&[name], origin) };
            let slot = Slot { key: key_span, value: span_of(self.source, value.expr()), syntax: Syntax::Hcl };
            entries.push(Entry { key: key.into(), value: self.eval(value.expr()), slot: Some(slot) });
        }
        Value::new(Data::Map(entries.into()), origin)
    }

    fn binary(&mut self, operation: &BinaryOp, origin: &Origin) -> Value {
        use BinaryOperator::*;
        let operands = [self.eval(&operation.lhs_expr), self.eval(&operation.rhs_expr)];
        let [left, right] = &operands;
        let numbers = functions::number(left).zip(functions::number(right));
        let compare = |test: fn(&f64, &f64) -> bool| numbers.map(|(a, b)| Data::Bool(test(&a, &b)));
        let calculate =
            |apply: fn(f64, f64) -> f64| numbers.and_then(|(a, b)| functions::from_number(apply(a, b)));
        let result = match *operation.operator.value() {
            operator @ (And | Or) => {
                let decisive = operator == Or;
                match (left.flag(), right.flag()) {
                    (a, b) if a == Some(decisive) || b == Some(decisive) => Some(Data::Bool(decisive)),
                    (a, b) => a.and(b).map(Data::Bool),
                }
            }
            operator @ (Eq | NotEq) => {
                left.to_json().zip(right.to_json()).map(|(a, b)| Data::Bool((a == b) == (operator == Eq)))
            }
            Less => compare(f64::lt),
            LessEq => compare(f64::le),
            Greater => compare(f64::gt),
            GreaterEq => compare(f64::ge),
            Plus => calculate(|a, b| a + b),
            Minus => calculate(|a, b| a - b),
            Mul => calculate(|a, b| a * b),
            Div => calculate(|a, b| a / b),
            Mod => calculate(|a, b| a % b),
        };
        result.map_or_else(|| unknown_from(&operands, origin), |data| Value::new(data, origin))
    }

    fn traverse(&mut self, traversal: &Traversal, origin: &Origin) -> Value {
        let operators: Vec<&TraversalOperator> =
            traversal.operators.iter().map(|operator| operator.value()).collect();
        if let (Expression::Variable(root), [TraversalOperator::GetAttr(name), rest @ ..]) =
            (&traversal.expr, &operators[..])
            && matches!(root.as_str(), "var" | "local" | "path")
        {
            let start = match root.as_str() {
                "path" => Value::string(".", origin),
                _ if redact::is_secret(name.as_str()) => Value::unknown("it is a secret", origin),
                root => self.module.named(&format!("{root}.{}", name.as_str()), origin),
            };
            return self.follow(start, rest, origin);
        }
        let start = self.eval(&traversal.expr);
        self.follow(start, &operators, origin)
    }

    fn follow(&mut self, mut value: Value, operators: &[&TraversalOperator], origin: &Origin) -> Value {
        for (n, operator) in operators.iter().enumerate() {
            let key = match operator {
                _ if value.why_unknown().is_some() => return unknown_from(&[value], origin),
                _ if n >= limits::DEPTH || operators.len() > limits::DEPTH || !self.spend(1) => {
                    return Value::unknown(PAST_LIMITS, origin);
                }
                TraversalOperator::GetAttr(name) => Value::string(name.as_str(), origin),
                TraversalOperator::LegacyIndex(index) => Value::string(&index.value().to_string(), origin),
                TraversalOperator::Index(index) => self.eval(index),
                TraversalOperator::AttrSplat(_) | TraversalOperator::FullSplat(_) => {
                    let each = value
                        .one_or_many()
                        .iter()
                        .map(|item| self.follow(item.clone(), &operators[n + 1..], origin));
                    return Value::list(each, origin);
                }
            };
            let Some(key) = key.text() else { return unknown_from(&[key], origin) };
            let element = value.get(key).or_else(|| value.items().get(key.parse::<usize>().ok()?));
            value = element.cloned().unwrap_or_else(|| Value::unknown(NO_SUCH_ELEMENT, origin));
        }
        value
    }

    /// Runs `body` for each element. An unknown collection has the elements known of it, or one unknown element.
    fn each(&mut self, names: (Option<&str>, &str), collection: &Value, mut body: impl FnMut(&mut Self)) {
        let origin = &collection.origin;
        let pairs: Vec<(Value, Value)> = match &collection.known_part().data {
            Data::List(items) => {
                let index = |n: usize| Value::new(Data::Number(n.to_string().into()), origin);
                items.iter().enumerate().map(|(n, item)| (index(n), item.clone())).collect()
            }
            Data::Map(entries) => {
                let sorted: BTreeMap<&str, &Value> =
                    entries.iter().map(|entry| (&*entry.key, &entry.value)).collect();
                sorted.into_iter().map(|(key, value)| (Value::string(key, origin), value.clone())).collect()
            }
            _ => {
                let element = unknown_from(std::slice::from_ref(collection), origin);
                vec![(element.clone(), element)]
            }
        };
        for (key, value) in pairs {
            if !self.spend(1) {
                return;
            }
            let outer = self.bound.len();
            self.bound.extend(names.0.map(|name| (name.to_owned(), key)));
            self.bound.push((names.1.to_owned(), value));
            body(self);
            self.bound.truncate(outer);
        }
    }

    fn repeat(&mut self, repeat: &ForExpr, origin: &Origin) -> Value {
        let collection = self.eval(&repeat.intro.collection_expr);
        let names =
            (repeat.intro.key_var.as_ref().map(|name| name.as_str()), repeat.intro.value_var.as_str());
        let mut doubt = collection.why_unknown().map(str::to_owned);
        let (mut keys, mut items) = (Vec::new(), Vec::new());
        self.each(names, &collection, |scope| {
            let condition = repeat.cond.as_ref().map(|condition| scope.eval(&condition.expr));
            match condition.as_ref().map(|condition| (condition.flag(), condition.why_unknown())) {
                Some((Some(false), _)) => return,
                Some((None, why)) => {
                    doubt = Some(why.unwrap_or("its condition is not true or false").to_owned())
                }
                _ => {}
            }
            keys.extend(repeat.key_expr.as_ref().map(|key| scope.eval(key)));
            items.push(scope.eval(&repeat.value_expr));
        });
        let names: Option<Vec<&str>> = keys.iter().map(Value::text).collect();
        match (&repeat.key_expr, doubt, names) {
            (None, None, _) => Value::list(items, origin),
            (None, Some(why), _) => Value::partly_known(&why, Value::list(items, origin)),
            (Some(_), None, Some(names)) if !repeat.grouping => {
                Value::map(names.into_iter().zip(items), origin)
            }
            _ => unknown_from(&[collection], origin),
        }
    }

    fn call(&mut self, call: &FuncCall, origin: &Origin) -> Value {
        let mut arguments: Vec<Value> = call.args.iter().map(|argument| self.eval(argument)).collect();
        if call.args.expand_final()
            && let Some(last) = arguments.pop()
        {
            arguments.extend_from_slice(last.one_or_many());
        }
        let failed = |value: &Value| value.why_unknown() == Some(NO_SUCH_ELEMENT);
        let result = match (call.name.name.as_str(), arguments.as_slice()) {
            ("try", _) => arguments.iter().find(|argument| !failed(argument)).cloned(),
            ("can", [value]) if failed(value) || value.why_unknown().is_none() => {
                Some(Value::new(Data::Bool(!failed(value)), origin))
            }
            ("file", [path]) => self.file(path).map(|file| Value::string(&file.text, &whole(&file))),
            ("templatefile", [path, variables]) if variables.is_map() => self.file(path).and_then(|file| {
                let template = hcl_edit::parser::parse_template(&file.text).ok()?;
                let bound =
                    variables.entries().iter().map(|e| (e.key.to_string(), e.value.clone())).collect();
                Some(Scope { module: self.module, source: &file, bound }.template(&template, &whole(&file)))
            }),
            (name, _) => functions::call(name, &arguments, origin),
        };
        result.unwrap_or_else(|| match arguments.iter().find_map(Value::why_unknown) {
            Some(why) => Value::unknown(why, origin),
            None => Value::unknown(
                &format!("this call of `{}` cannot be evaluated here", call.name.name.as_str()),
                origin,
            ),
        })
    }

    fn file(&self, path: &Value) -> Option<Rc<Source>> {
        const STEPS_TO_READ: usize = 200;
        let file = self.module.files.claim(&self.module.dir.join(path.text()?))?;
        self.spend(STEPS_TO_READ + file.text.len() / 16).then_some(file)
    }

    fn template(&mut self, template: &Template, origin: &Origin) -> Value {
        let mut output = Output::default();
        self.write(template, &mut output);
        match output.gap {
            _ if output.text.len() > limits::TEXT_BYTES => Value::unknown(PAST_LIMITS, origin),
            Some(why) => Value::partly_known(&why, Value::string(&output.text, origin)),
            None => Value::string(&output.text, origin),
        }
    }

    fn write(&mut self, template: &Template, output: &mut Output) {
        for element in template.iter() {
            if output.text.len() > limits::TEXT_BYTES || !self.spend(1) {
                return;
            }
            match element {
                Element::Literal(text) => {
                    let line_end = text.find('\n').filter(|&end| text[..end].trim().is_empty());
                    output.text += match (std::mem::take(&mut output.strip), line_end) {
                        (true, Some(end)) => &text[end + 1..],
                        (true, None) => text.trim_start(),
                        (false, _) => text,
                    };
                }
                Element::Interpolation(part) => {
                    output.mark(part.strip);
                    let value = self.eval(&part.expr);
                    match value.text() {
                        Some(text) => output.text += text,
                        None => output.leave_gap(&value, value.known_part().text().unwrap_or(GAP)),
                    }
                }
                Element::Directive(directive) => self.direct(directive, output),
            }
        }
    }

    fn direct(&mut self, directive: &Directive, output: &mut Output) {
        match directive {
            Directive::If(choice) => {
                output.mark(choice.if_expr.strip);
                let condition = self.eval(&choice.if_expr.cond_expr);
                match (condition.flag(), &choice.else_expr) {
                    (Some(true), _) => self.write(&choice.if_expr.template, output),
                    (Some(false), Some(otherwise)) => {
                        output.strip = otherwise.strip.strip_end();
                        self.write(&otherwise.template, output);
                    }
                    (Some(false), None) => {}
                    (None, _) => output.leave_gap(&condition, GAP),
                }
                output.mark(choice.endif_expr.strip);
            }
            Directive::For(repeat) => {
                let head = &repeat.for_expr;
                let collection = self.eval(&head.collection_expr);
                if collection.why_unknown().is_some() {
                    output.leave_gap(&collection, GAP);
                } else {
                    let names = (head.key_var.as_ref().map(|name| name.as_str()), head.value_var.as_str());
                    self.each(names, &collection, |scope| {
                        output.mark(head.strip);
                        scope.write(&head.template, output);
                    });
                }
                output.mark(repeat.endfor_expr.strip);
            }
        }
    }
}

fn whole(file: &Rc<Source>) -> Origin {
    Origin::Written(file.whole())
}

/// An unknown result, for the reason that one of its inputs is.
fn unknown_from(inputs: &[Value], origin: &Origin) -> Value {
    Value::unknown(
        inputs.iter().find_map(Value::why_unknown).unwrap_or("it cannot be evaluated here"),
        origin,
    )
}
