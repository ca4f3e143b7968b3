//! The clauses under `when`, and whether they hold.

use ipnet::IpNet;
use regex_lite::Regex;
use serde::Deserialize;

use super::subject::Subject;
use crate::net;
use crate::setting::{Parse, Setting, why_unknown};
use crate::value::Value;

/// Where a value is read.
pub enum Path {
    Own(String),
    /// With an empty path, whether the subject is there.
    Other(Subject, String),
    Cluster(ClusterFact),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClusterFact {
    Platform,
    Pods,
    Services,

    KubeProxy,
    Native,
    Tunnel,
    Servicelb,
    Workers,
}

pub type Read<'a> = &'a dyn Fn(&Path) -> Setting<Value>;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Function {
    Value,
    Family,
    Families,
    Count,
    Prefix4,
    Prefix6,
}

struct Operand {
    function: Option<Function>,
    path: Path,
}

enum Other {
    Words(Vec<String>),
    Operand(Operand),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Relation {
    #[serde(rename = "=")]
    Equal,
    #[serde(rename = "!=")]
    Unequal,
    #[serde(rename = "<")]
    Below,
    #[serde(rename = ">")]
    Above,
    Has,
    Lacks,
    Outside,
}

enum Test {
    On(bool),
    Set,
    Matches(Regex, bool),
    Compare(Relation, Other),
}

/// Holds if one of its tests does.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Clause(Vec<(Operand, Test)>);

fn named<T: for<'a> Deserialize<'a>>(name: &str) -> Result<T, String> {
    serde_json::from_value(name.into()).map_err(|error| error.to_string())
}

impl TryFrom<String> for Clause {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let test = |text: &str| {
            Ok(match text.splitn(3, ' ').collect::<Vec<_>>()[..] {
                [path] => (Operand::parse(path)?, Test::On(true)),
                ["not", path] => (Operand::parse(path)?, Test::On(false)),
                [path, "is", "set"] => (Operand::parse(path)?, Test::Set),
                [path, sign @ ("~" | "!~"), regex] => {
                    let regex = Regex::new(regex).map_err(|error| error.to_string())?;
                    (Operand::parse(path)?, Test::Matches(regex, sign == "~"))
                }
                [path, relation, other] => {
                    let other = match other.contains(['$', '(']) {
                        true => Other::Operand(Operand::parse(other)?),
                        false => Other::Words(other.split('|').map(str::to_owned).collect()),
                    };
                    (Operand::parse(path)?, Test::Compare(named(relation)?, other))
                }
                _ => return Err(format!("`{text}` is no test")),
            })
        };
        text.split(" or ").map(test).collect::<Result<_, _>>().map(Self)
    }
}

impl Clause {
    /// The settings that make it hold, if it does.
    pub fn evidence(&self, read: Read) -> Option<Vec<(&Path, Setting<Value>)>> {
        let (operand, test) =
            self.0.iter().find(|(operand, test)| test.holds(operand, read) == Some(true))?;
        let other = if let Test::Compare(_, Other::Operand(other)) = test { Some(other) } else { None };
        Some([operand].into_iter().chain(other).map(|operand| (&operand.path, read(&operand.path))).collect())
    }
}

impl Operand {
    fn parse(text: &str) -> Result<Self, String> {
        let call = text.strip_suffix(')').and_then(|text| text.split_once('('));
        let text = call.map_or(text, |(_, argument)| argument);
        let path = match text.strip_prefix('$').map(|name| name.split_once('.').unwrap_or((name, ""))) {
            None => Path::Own(text.to_owned()),
            Some((name, "")) if named::<ClusterFact>(name).is_ok() => Path::Cluster(named(name)?),
            Some((name, path)) => Path::Other(named(name)?, path.to_owned()),
        };
        Ok(Self { function: call.map(|(name, _)| named(name)).transpose()?, path })
    }

    /// The value's items, of which an unset one has none. `None` if it is not known.
    fn words(&self, read: Read) -> Option<Vec<String>> {
        let setting = read(&self.path);
        let Some(value) = setting.get() else { return setting.is_unset().then(Vec::new) };
        let words = Vec::<String>::parse(value).filter(|_| why_unknown(value).is_none());
        let prefix = |is_v4: bool| {
            let range = ranges(words.as_ref()?)?.into_iter().find(|&range| net::is_v4(range) == is_v4)?;
            Some(range.prefix_len().to_string())
        };
        let family = |range: &IpNet| if net::is_v4(*range) { "ipv4" } else { "ipv6" };
        Some(vec![match self.function {
            None | Some(Function::Value) => return words,
            Some(Function::Count) => words?.len().to_string(),
            Some(Function::Prefix4) => prefix(true)?,
            Some(Function::Prefix6) => prefix(false)?,
            Some(Function::Family) => family(ranges(&words?)?.first()?).into(),
            Some(Function::Families) => {
                let ranges = ranges(&words?)?;
                let first = family(ranges.first()?);
                if ranges.iter().all(|range| family(range) == first) { first } else { "dual" }.into()
            }
        }])
    }
}

fn ranges(words: &[String]) -> Option<Vec<IpNet>> {
    let range = |word: &String| {
        net::parse_range(word).or_else(|| word.parse::<std::net::IpAddr>().ok().map(IpNet::from))
    };
    words.iter().map(range).collect()
}

impl Test {
    fn holds(&self, operand: &Operand, read: Read) -> Option<bool> {
        let setting = read(&operand.path);
        if setting.is_unknown() || setting.get().and_then(why_unknown).is_some() {
            return None;
        }
        let (relation, other) = match self {
            Self::On(on) => return Some(setting.get().is_some_and(Value::is_on) == *on),
            Self::Set => return Some(!setting.is_unset()),
            Self::Matches(regex, wanted) => {
                let text = setting.get()?.text().filter(|text| !text.is_empty())?;
                return Some(regex.is_match(text) == *wanted);
            }
            Self::Compare(relation, Other::Words(words)) => (relation, words.clone()),
            Self::Compare(relation, Other::Operand(other)) => (relation, other.words(read)?),
        };
        let (own, _) = (operand.words(read)?, other.first()?);
        let number = |words: &[String]| words.first()?.parse::<f64>().ok();
        Some(match relation {
            Relation::Equal => other.contains(own.first()?),
            Relation::Unequal => !other.contains(own.first()?),
            Relation::Below => number(&own)? < number(&other)?,
            Relation::Above => number(&own)? > number(&other)?,
            Relation::Has => own.iter().any(|word| other.contains(word)),
            Relation::Lacks => !own.iter().any(|word| other.contains(word)),
            Relation::Outside => {
                // A family that the other lacks is a fault of its own.
                let others = ranges(&other[..other.len().min(8)])?;
                ranges(&own)?.iter().any(|range| {
                    let mut alike = others.iter().filter(|other| net::is_v4(**other) == net::is_v4(*range));
                    alike.clone().next().is_some() && !alike.any(|other| other.contains(range))
                })
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::setting::Lookup;
    use crate::source::Source;
    use crate::syntax::yaml;

    #[test]
    fn clauses_hold_only_for_what_is_known() {
        let text = "up: yes\ndown: 'false'\nlater: ${X}\nlist: [a, b]\nips: 10.0.1.0/24,fd00::/56\nn: 3\nwide: 10.0.0.0/24";
        let tree = yaml::parse(&Source::virtual_file("", text)).unwrap().remove(0);
        let read = |path: &Path| match path {
            Path::Own(path) => tree.lookup(path),
            _ => tree.lookup("wide"),
        };
        let holds = |text: &str| Clause::try_from(text.to_owned()).unwrap().evidence(&read).is_some();
        let holding = "up;not down;not absent;down is set;down or up;list has b;absent lacks b;n > 2;n = 2|3;\
                       families(ips) = dual;family(ips) = ipv4;prefix6(ips) < 57;count(list) = 2;ips outside $pods;n ~ ^.$";
        let failing = "down;later;not later;later != x;later lacks x;absent != x;absent < 1;wide outside $pods;absent !~ x";
        holding.split(';').for_each(|clause| assert!(holds(clause), "{clause}"));
        failing.split(';').for_each(|clause| assert!(!holds(clause), "{clause}"));
    }
}
