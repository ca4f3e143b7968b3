//! What policy needs to know of a DNS message.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bootlace_model::policy::names::MAX_ADDRESSES_PER_ANSWER;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, RCODE};

const MAX_ALIASES: usize = 16;

/// Pairs an answer with its query.
#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    id: u16,
    /// In the form in which patterns match it.
    pub name: String,
    kind: QTYPE,
}

pub struct Answer {
    pub question: Question,
    /// Those that its name leads to, each with its TTL.
    pub addresses: Vec<(IpAddr, u32)>,
}

impl Question {
    /// `None` for all but an ordinary query with one question.
    pub fn of_query(bytes: &[u8]) -> Option<Self> {
        Self::of(&Packet::parse(bytes).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?)
    }

    fn of(packet: &Packet) -> Option<Self> {
        let [question] = &packet.questions[..] else { return None };
        let name = text_of(&question.qname);
        (packet.opcode() == OPCODE::StandardQuery).then(|| Self {
            id: packet.id(),
            name,
            kind: question.qtype,
        })
    }
}

impl Answer {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let packet = Packet::parse(bytes).ok().filter(|packet| packet.has_flags(PacketFlag::RESPONSE))?;
        let question = Question::of(&packet)?;
        let (mut aliases, mut found) = (HashMap::new(), Vec::new());
        for record in
            packet.answers.iter().filter(|it| it.class == CLASS::IN && packet.rcode() == RCODE::NoError)
        {
            let owner = text_of(&record.name);
            match &record.rdata {
                RData::CNAME(target) => drop(aliases.insert(owner, text_of(target))),
                RData::A(it) => found.push((owner, Ipv4Addr::from(it.address).into(), record.ttl)),
                RData::AAAA(it) => found.push((owner, Ipv6Addr::from(it.address).into(), record.ttl)),
                _ => {}
            }
        }
        let chain = std::iter::successors(Some(&question.name), |name| aliases.get(*name));
        let chain: Vec<_> = chain.take(1 + MAX_ALIASES).collect();
        let found = found.into_iter().filter(|(owner, ..)| chain.contains(&owner));
        let addresses =
            found.map(|(_, address, ttl)| (address, ttl)).take(MAX_ADDRESSES_PER_ANSWER).collect();
        Some(Self { question, addresses })
    }
}

/// The answer to a query that policy forbids.
pub fn refusal(query: &[u8]) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?;
    let mut reply = Packet::new_reply(query.id());
    if query.has_flags(PacketFlag::RECURSION_DESIRED) {
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    }
    *reply.rcode_mut() = RCODE::Refused;
    reply.questions.extend(query.questions.into_iter().take(1));
    reply.build_bytes_vec().ok()
}

/// A dot within a label is escaped, so that it cannot pass for the end of one.
fn text_of(name: &Name) -> String {
    let mut text = String::new();
    for label in name.get_labels() {
        text.extend((!text.is_empty()).then_some('.'));
        for byte in label.as_ref() {
            match byte {
                b'-' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => {
                    text.push(byte.to_ascii_lowercase().into())
                }
                _ => text.push_str(&format!("\\{byte:03}")),
            }
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use simple_dns::rdata::CNAME;
    use simple_dns::{ResourceRecord, TYPE};

    use super::*;

    fn query(name: &str) -> Packet<'_> {
        let mut packet = Packet::new_query(7);
        let question =
            simple_dns::Question::new(Name::new_unchecked(name), TYPE::A.into(), CLASS::IN.into(), false);
        packet.questions.push(question);
        packet
    }

    fn answer(name: &str, records: &[(&str, &str)]) -> Vec<u8> {
        let mut packet = query(name).into_reply();
        for (owner, value) in records {
            let data = match value.parse() {
                Ok(IpAddr::V4(address)) => RData::A(address.into()),
                Ok(IpAddr::V6(address)) => RData::AAAA(address.into()),
                Err(_) => RData::CNAME(CNAME(Name::new_unchecked(value))),
            };
            packet.answers.push(ResourceRecord::new(Name::new_unchecked(owner), CLASS::IN, 30, data));
        }
        packet.build_bytes_vec_compressed().unwrap()
    }

    const CHAIN: [(&str, &str); 6] = [
        ("edge.cdn.net", "192.0.2.1"),
        ("bank.example", "192.0.2.66"),
        ("shop.example", "Alias.cdn.net"),
        ("alias.cdn.net", "edge.cdn.net"),
        ("edge.cdn.net", "2001:db8::1"),
        ("edge.cdn.net", "shop.example"),
    ];

    #[test]
    fn only_the_addresses_that_the_name_leads_to_count() {
        let parsed = Answer::parse(&answer("sHop.Example", &CHAIN)).unwrap();
        assert_eq!(parsed.addresses, ["192.0.2.1", "2001:db8::1"].map(|it| (it.parse().unwrap(), 30)));
        assert_eq!(
            Some(parsed.question),
            Question::of_query(&query("shop.example").build_bytes_vec().unwrap())
        );
    }

    #[test]
    fn a_name_cannot_pass_for_another() {
        let mut bytes = query("aXexample.com").build_bytes_vec().unwrap();
        *bytes.iter_mut().find(|byte| **byte == b'X').unwrap() = b'.';
        assert_eq!(Question::of_query(&bytes).unwrap().name, r"a\046example.com");

        let mut two = query("allowed.example");
        two.questions.extend(query("secret.evil").questions);
        assert_eq!(Question::of_query(&two.build_bytes_vec().unwrap()), None);
    }

    #[test]
    fn a_refusal_answers_its_query_and_nothing_answers_an_answer() {
        let query = query("evil.example").build_bytes_vec().unwrap();
        let refused = refusal(&query).unwrap();
        assert_eq!(Packet::parse(&refused).unwrap().rcode(), RCODE::Refused);
        assert_eq!(Answer::parse(&refused).map(|it| it.question), Question::of_query(&query));
        assert_eq!(refusal(&refused), None);
    }

    #[test]
    fn damaged_messages_cause_no_panic() {
        let mut random = fastrand::Rng::with_seed(15);
        let samples = [answer("shop.example", &CHAIN), query("shop.example").build_bytes_vec().unwrap()];
        let mut parsed = 0;
        for sample in samples.iter().cycle().take(100_000) {
            let mut bytes = sample[..sample.len() - random.usize(..3) * random.usize(..8)].to_vec();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                bytes[at] = if random.bool() { random.u8(..) } else { random.u8(..66) };
            }
            parsed += usize::from(Answer::parse(&bytes).is_some() | Question::of_query(&bytes).is_some());
            refusal(&bytes);
        }
        assert!((10_000..90_000).contains(&parsed), "{parsed}");
    }
}
