//! What passes between one socket of a pod and its resolver.

use std::collections::VecDeque;
use std::net::SocketAddr;

use bootlace_model::dns_patterns::Patterns;
use bootlace_model::net::Protocol;

use crate::Proxy;
use crate::message::{Answer, Question, refusal};

const MAX_UNANSWERED: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ends {
    pub pod: SocketAddr,
    /// As the pod dialled it.
    pub resolver: SocketAddr,
}

pub enum Query {
    /// It has no question if it is no ordinary query, which only a pod that may ask anything can send.
    Allowed(Option<Question>),
    /// With the answer, if it can have one.
    Refused(Option<Vec<u8>>),
}

impl Query {
    pub fn check(proxy: &Proxy, ends: Ends, protocol: Protocol, bytes: &[u8]) -> Self {
        let id = proxy.maps.filter(ends.pod.ip(), ends.resolver, protocol);
        match (id.and_then(|id| proxy.policy.borrow_mut().filter(id)), Question::of_query(bytes)) {
            (Some(names), Some(question)) if names.matches(&question.name) => Self::Allowed(Some(question)),
            (Some(names), None) if names == Patterns::any() => Self::Allowed(None),
            _ => Self::Refused(refusal(bytes)),
        }
    }
}

#[derive(Default)]
pub struct Unanswered(VecDeque<Question>);

impl Unanswered {
    pub fn add(&mut self, question: Option<Question>) {
        self.0.extend(question);
        if self.0.len() > MAX_UNANSWERED {
            self.0.pop_front();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Grants the addresses in `bytes`, if that answers one of the pod's own questions.
    pub fn settle(&mut self, proxy: &Proxy, ends: Ends, bytes: &[u8]) {
        let Some(answer) = Answer::parse(bytes) else { return };
        if let Some(position) = self.0.iter().position(|question| *question == answer.question) {
            self.0.remove(position);
            crate::grants::learn(proxy, ends.pod.ip(), &answer);
        }
    }
}
