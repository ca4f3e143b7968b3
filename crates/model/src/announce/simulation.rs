//! Elections on a simulated link, with a stand-in for the BPF program that answers.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::*;
use crate::hash::score;

const TICK: Duration = Duration::from_millis(5);
const GATEWAY: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(172, 30, 0, 254));
const STRANGER: [u8; 6] = [0xaa; 6];

fn address(number: u16) -> IpAddr {
    [172, 31, (number >> 8) as u8, number as u8].into()
}

fn id(node: usize) -> NodeId {
    NodeId::of(&node.to_string())
}

struct Node {
    election: Election,
    fitness: Fitness,
    agent_runs: bool,
    is_plugged_in: bool,
}

#[derive(Default)]
struct Lan {
    now: Duration,
    nodes: Vec<Node>,
    addresses: u16,
    only: Option<Vec<usize>>,
    has_gateway: bool,
    stranger_has: Option<IpAddr>,
    /// Whom a neighbour that hears every announcement would send to.
    announced: BTreeMap<IpAddr, usize>,
    frames: usize,
}

impl Lan {
    fn new(nodes: usize, addresses: u16) -> Self {
        let mut lan = Self { addresses, has_gateway: true, ..Self::default() };
        let node = |number| Node {
            election: Election::resume(id(number), BTreeMap::new()),
            fitness: Fitness::Fit,
            agent_runs: true,
            is_plugged_in: true,
        };
        lan.nodes = (0..nodes).map(node).collect();
        lan.plan().run(12.0);
        lan
    }

    fn plan(&mut self) -> &mut Self {
        let count = self.nodes.len();
        for (me, node) in self.nodes.iter_mut().enumerate().filter(|(_, node)| node.agent_runs) {
            let source = [172, 30, 0, me as u8].into();
            let link = Link { index: 2, mac: [me as u8; 6], source, witnesses: vec![GATEWAY] };
            let may_claim = self.only.as_ref().is_none_or(|only| only.contains(&me));
            let candidacy = |address: IpAddr| {
                let standing = |node: usize| score(&address.to_string(), &node.to_string());
                let candidacy = Candidacy {
                    links: vec![link.clone()],
                    fitness: if may_claim { node.fitness } else { Fitness::Unfit },
                    may_claim,
                    rank: (0..count)
                        .filter(|other| standing(*other) > standing(me))
                        .take(Candidacy::FAR)
                        .count(),
                    has_rivals: true,
                    only: self.only.as_ref().map(|only| only.iter().copied().map(id).collect()),
                };
                (address, Some(candidacy))
            };
            let candidacies = (0..self.addresses).map(address).map(candidacy).collect();
            node.election.set(candidacies, true, self.now);
        }
        self
    }

    /// With `keeps_map` false, it is a reboot.
    fn restart(&mut self, number: usize, keeps_map: bool) -> &mut Self {
        let node = &mut self.nodes[number];
        let held = if keeps_map { node.election.held.clone() } else { BTreeMap::new() };
        (node.election, node.agent_runs, node.is_plugged_in) =
            (Election::resume(id(number), held), true, true);
        self.plan()
    }

    fn run(&mut self, seconds: f64) -> &mut Self {
        let end = self.now + Duration::from_secs_f64(seconds);
        while self.now < end {
            self.now += TICK;
            for sender in 0..self.nodes.len() {
                let node = &mut self.nodes[sender];
                if node.agent_runs && node.election.next_deadline().is_some_and(|due| due <= self.now) {
                    node.election.advance(self.now).into_iter().for_each(|frame| self.carry(sender, frame));
                }
            }
        }
        self
    }

    fn carry(&mut self, sender: usize, Frame { mac, source, address, message, tag, .. }: Frame) {
        if !self.nodes[sender].is_plugged_in {
            return;
        }
        self.frames += 1;
        let reaches = |other| !matches!(message, Message::Probe(Some(to)) if to != other);
        let said = if matches!(message, Message::Probe(_)) { source } else { address };
        let mut answers = Vec::new();
        for (number, node) in self.nodes.iter_mut().enumerate() {
            if number != sender && node.is_plugged_in && reaches([number as u8; 6]) {
                let held =
                    node.election.held.get(&(2, address)).filter(|held| held.tag.fitness >= tag.fitness);
                answers.extend(held.map(|held| Heard { address, mac: held.mac, tag: Some(held.tag) }));
                if node.agent_runs {
                    node.election.receive(2, Heard { address: said, mac, tag: Some(tag) }, self.now);
                }
            }
        }
        if (address == GATEWAY && self.has_gateway)
            || (Some(address) == self.stranger_has && reaches(STRANGER))
        {
            answers.push(Heard { address, mac: STRANGER, tag: None });
        }
        if message == Message::Announce {
            self.announced.insert(address, sender);
        } else {
            answers.into_iter().for_each(|answer| self.nodes[sender].election.receive(2, answer, self.now));
        }
    }

    /// Fails unless each address has one holder on the link, and neighbours know it.
    #[track_caller]
    fn holders(&self) -> Vec<usize> {
        let holder = |address| {
            let holds = |node: &Node| node.is_plugged_in && node.election.held.contains_key(&(2, address));
            let holders = Vec::from_iter((0..self.nodes.len()).filter(|number| holds(&self.nodes[*number])));
            assert_eq!(holders, [self.announced[&address]], "{address} at {:?}", self.now);
            holders[0]
        };
        (0..self.addresses).map(address).map(holder).collect()
    }

    fn problems(&self) -> usize {
        self.nodes.iter().map(|node| node.election.problems(self.now).len()).sum()
    }
}

#[test]
fn addresses_spread_and_move_within_a_second_as_nodes_die() {
    let mut lan = Lan::new(4, 40);
    assert!((0..4).all(|node| lan.holders().contains(&node)));
    for dying in 0..3 {
        let before = lan.run(1.03).holders();
        lan.nodes[dying].is_plugged_in = false;
        let after = lan.run(0.95).holders();
        assert!(before.iter().zip(after).all(|(before, after)| *before == dying || *before == after));
    }
    assert_eq!(lan.problems(), 0);
}

#[test]
fn a_node_that_returns_takes_nothing_back() {
    for (nodes, outage, reboots) in [(3, 0.9, false), (3, 30.0, false), (2, 5.0, false), (2, 5.0, true)] {
        let mut lan = Lan::new(nodes, 12);
        // The survivor then cannot tell that it is not the one that was cut off.
        lan.has_gateway = !reboots;
        lan.nodes[0].is_plugged_in = false;
        let during = lan.run(outage).holders();
        lan.nodes[0].is_plugged_in = true;
        if reboots {
            lan.restart(0, false);
        }
        assert_eq!(lan.run(1.0).holders(), during, "{nodes} nodes, {outage} s");
        assert_eq!(lan.run(30.0).holders(), during, "{nodes} nodes, {outage} s");
    }
}

#[test]
fn agents_come_and_go_and_nothing_moves() {
    let mut lan = Lan::new(3, 12);
    let before = lan.holders();
    for away in [&[0][..], &[1, 2], &[0, 1, 2]] {
        away.iter().for_each(|node| lan.nodes[*node].agent_runs = false);
        assert_eq!(lan.run(20.0).holders(), before);
        for node in away {
            assert_eq!(lan.restart(*node, true).run(12.0).holders(), before);
        }
    }
}

#[test]
fn a_reluctant_node_hands_over_without_a_gap_unless_all_are() {
    let mut lan = Lan::new(2, 8);
    lan.nodes[0].fitness = Fitness::Reluctant;
    lan.plan();
    for _ in 0..200 {
        lan.run(0.005);
        let is_held =
            |number| lan.nodes.iter().any(|node| node.election.held.contains_key(&(2, address(number))));
        assert!((0..8).all(is_held));
    }
    assert_eq!(lan.holders(), [1; 8]);
    lan.nodes[1].fitness = Fitness::Reluctant;
    assert_eq!(lan.plan().run(20.0).holders(), [1; 8]);
}

#[test]
fn an_address_follows_its_only_backend_even_from_a_node_without_an_agent() {
    let mut lan = Lan::new(3, 1);
    let first = lan.holders()[0];
    let second = (first + 1) % 3;
    lan.only = Some(vec![second]);
    assert_eq!(lan.plan().run(0.5).holders(), [second]);

    lan.nodes[second].agent_runs = false;
    lan.only = Some(vec![first]);
    assert_eq!(lan.plan().run(30.0).announced[&address(0)], first);
    assert_eq!(lan.restart(second, true).run(11.0).holders(), [first]);
}

#[test]
fn a_stranger_is_reported_once_and_keeps_what_it_had_first() {
    let mut lan = Lan::new(3, 1);
    lan.stranger_has = Some(address(0));
    assert_eq!(lan.run(12.0).problems(), 1);
    lan.stranger_has = None;
    assert_eq!(lan.run(45.0).problems(), 0);

    (lan.addresses, lan.stranger_has) = (2, Some(address(1)));
    assert_eq!(lan.plan().run(3.0).problems(), 1);
    assert!(!lan.announced.contains_key(&address(1)));
    lan.stranger_has = None;
    assert_eq!((lan.run(1.0).holders().len(), lan.problems()), (2, 0));
}

#[test]
fn a_settled_link_carries_few_frames_however_many_addresses_it_has() {
    let mut lan = Lan::new(3, 1000);
    lan.frames = 0;
    assert!(lan.run(10.0).frames < 500, "{}", lan.frames);
    lan.nodes[0].is_plugged_in = false;
    lan.run(0.95).holders();
}
