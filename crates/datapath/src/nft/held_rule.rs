//! Reads a rule that the kernel holds, whether nft, iptables or Bootlace wrote it.

use netlink_packet_netfilter::nftables::{
    DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute, RuleAttribute, RuleMessage,
    Verdict, VerdictAttribute,
};
use rtnetlink::packet_core::{DefaultNla, Nla};

/// The attributes of an iptables match or target.
const EXTENSION_NAME: u16 = 1;
const EXTENSION_INFO: u16 = 3;
const COUNTER_PACKETS: u16 = 2;

#[derive(Default, PartialEq)]
pub(super) struct HeldRule {
    pub handle: u64,
    pub comment: String,
    /// Each with its name. One without attributes has no data.
    expressions: Vec<(String, Option<Expressions>)>,
    /// What its counter says, which is no part of `expressions`.
    pub packets: u64,
}

impl From<RuleMessage> for HeldRule {
    fn from(rule: RuleMessage) -> Self {
        let mut held = Self::default();
        for attribute in rule.attributes {
            match attribute {
                RuleAttribute::Handle(handle) => held.handle = handle,
                RuleAttribute::Expressions(list) => {
                    held.expressions = list.into_iter().map(read_expression).collect()
                }
                // One item, of a type and a length.
                RuleAttribute::UserData(data) => held.comment = text(data.get(2..).unwrap_or_default()),
                _ => {}
            }
        }
        for (_, counter) in held.expressions.iter_mut().filter(|(name, _)| name == "counter") {
            held.packets = counter.take().as_ref().and_then(packets).unwrap_or(0);
        }
        // iptables writes a comment as a match.
        let matches = held.expressions.iter().filter_map(|(_, data)| extension(data.as_ref()?));
        let comment = matches.filter(|(name, _)| name == "comment").map(|(_, info)| info).next();
        Self { comment: comment.unwrap_or(held.comment), ..held }
    }
}

impl HeldRule {
    pub fn looks_up_a_route(&self) -> bool {
        self.expressions.iter().any(|(name, _)| name == "fib")
    }

    /// Whether it drops or rejects with no condition.
    pub fn refuses_everything(&self) -> bool {
        let dropping = Immediate::Data(DataAttribute::Verdict(vec![VerdictAttribute::Code(Verdict::Other(
            libc::NF_DROP as u32,
        ))]));
        let mut names = self.expressions.iter().map(|(name, data)| match data {
            Some(Expressions::Immediate(attributes)) if attributes.contains(&dropping) => "drop".into(),
            data => data.as_ref().and_then(extension).map_or_else(|| name.clone(), |(name, _)| name),
        });
        let first_of_effect = names.find(|name| !["counter", "comment", "log"].contains(&name.as_str()));
        first_of_effect.is_some_and(|name| ["drop", "reject", "REJECT"].contains(&name.as_str()))
    }
}

fn read_expression(element: ListAttribute<ExpressionAttribute>) -> (String, Option<Expressions>) {
    let (mut name, mut data) = Default::default();
    if let ListAttribute::Element(attributes) = element {
        for attribute in attributes {
            match attribute {
                ExpressionAttribute::Name(value) => name = value,
                ExpressionAttribute::Data(value) => data = Some(value),
                _ => {}
            }
        }
    }
    (name, data)
}

/// The name of an iptables match or target, and its settings as text.
fn extension(expression: &Expressions) -> Option<(String, String)> {
    let Expressions::Other { expression_type, attributes } = expression else { return None };
    let value =
        |kind| attributes.iter().find(|attribute| attribute.kind() == kind).map(|it| text(&bytes(it)));
    value(EXTENSION_NAME)
        .zip(value(EXTENSION_INFO))
        .filter(|_| ["match", "target"].contains(&expression_type.as_str()))
}

fn packets(counter: &Expressions) -> Option<u64> {
    let Expressions::Other { attributes, .. } = counter else { return None };
    let packets = attributes.iter().find(|attribute| attribute.kind() == COUNTER_PACKETS)?;
    Some(u64::from_be_bytes(bytes(packets).try_into().ok()?))
}

fn bytes(attribute: &DefaultNla) -> Vec<u8> {
    let mut value = vec![0; attribute.value_len()];
    attribute.emit_value(&mut value);
    value
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}
