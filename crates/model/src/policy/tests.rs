//! What the tables cost, and how they fail. Their verdicts are tested through the datapath's programs.

use std::net::IpAddr;
use std::sync::Arc;

use super::*;
use crate::ipcache::IpCache;
use crate::labels::{Labels, Test};
use crate::net::Protocol::Tcp;
use crate::nodes::Nodes;
use crate::objects::{self, Change, Name, Pod, Profile};
use crate::services::ServiceTable;
use crate::settings::Settings;
use crate::versioned::Versioned;

struct Node {
    policies: Policies,
    ipcache: IpCache,
    nodes: Nodes,
    compiler: Compiler,
    local: Vec<(Name, IpAddr)>,
}

fn address(number: u32) -> IpAddr {
    std::net::Ipv4Addr::from_bits(0x0a2a_0010 + number).into()
}

fn name(name: impl ToString) -> Name {
    Name::new("shop", &name.to_string())
}

fn app(value: impl ToString) -> PodSelector {
    PodSelector(vec![(Attribute::Label("app".into()), Test::In(vec![value.to_string().into()]))])
}

fn rule(action: Action, peer: Peer, ports: Vec<Port>) -> Rule {
    let name = RuleName {
        policy: PolicyName { name: name("any"), kind: Kind::Cilium },
        tier: Tier::NetworkPolicy,
        priority: 0,
        direction: Direction::Ingress,
        list: "ingress".into(),
        index: 0,
        title: "".into(),
    };
    Rule { name: name.into(), action, peers: Some([peer].into()), ports, condition: None }
}

fn from_app(value: impl ToString, ports: Vec<Port>) -> Rule {
    rule(Action::Allow, Peer::Pods(app(value)), ports)
}

fn from_any_pod() -> Rule {
    rule(Action::Allow, Peer::Pods(PodSelector::default()), vec![Port::Any])
}

impl Node {
    /// It runs pod 0, of the app `db`, and pod 1, of `cache`.
    fn new(capacity: u32) -> Self {
        let peer = objects::Node { pod_cidrs: vec!["10.42.0.0/16".parse().unwrap()], ..Default::default() };
        let mut node = Self {
            policies: Policies::default(),
            ipcache: IpCache::default(),
            nodes: [(Name::new("", "peer"), peer)].into_iter().collect(),
            compiler: Compiler::new(capacity),
            local: vec![(name(0), address(0)), (name(1), address(1))],
        };
        node.add_pod(0, "db");
        node.add_pod(1, "cache");
        node
    }

    /// Each pod has a label of its own, as in a StatefulSet.
    fn add_pod(&mut self, number: u32, app: &str) {
        let labels = Labels::from_iter([("app", app), ("index", &number.to_string())]);
        let profile = Arc::new(Profile { namespace: "shop".into(), labels, ..Profile::default() });
        let pod = Pod { uid: "first".into(), profile, addresses: vec![address(number)], ..Pod::default() };
        self.ipcache.apply_pod(Change::Applied(name(number), pod));
    }

    fn add_policy(&mut self, policy: &str, of_app: &str, rules: Vec<Rule>) {
        let spec = Spec { subjects: Subjects::Pods(app(of_app)), isolates: vec![Direction::Ingress], rules };
        self.policies.apply(
            Kind::Cilium,
            Change::Applied(name(policy), Policy { specs: vec![spec], ..Policy::default() }),
        );
    }

    /// Returns how many entries of subjects, identities and verdicts changed.
    fn compile(&mut self) -> [usize; 3] {
        let local = self.local.iter().map(|(name, address)| LocalEndpoint {
            name,
            uid: Some("first"),
            addresses: std::slice::from_ref(address),
            device: 0,
        });
        let changes = self.ipcache.take_changes();
        let (services, host) =
            (&ServiceTable::new(Name::default(), &Settings::default()), &Versioned::default());
        let inputs =
            Inputs { policies: &self.policies, ipcache: &self.ipcache, nodes: &self.nodes, services, host };
        self.compiler.tables.forget_changes();
        self.compiler.compile(inputs, &changes, local);
        let Tables { subjects, identities, verdicts, .. } = &self.compiler.tables;
        [subjects.changes().len(), identities.changes().len(), verdicts.changes().len()]
    }

    fn allows(&self, to: u32, from: u32) -> bool {
        let (subject, peer) = ((address(to), Direction::Ingress), (address(from), Role::Any));
        self.compiler.tables.verdict(subject, peer, (80, Tcp).into()).is_none_or(|verdict| verdict.allowed)
    }

    fn refused(&self) -> Vec<(String, Refusal)> {
        self.compiler.refused().map(|(policy, why)| (policy.name.to_string(), why)).collect()
    }
}

#[test]
fn a_change_writes_only_what_it_changes() {
    let mut node = Node::new(2000);
    (100..1100).for_each(|number| node.add_pod(number, "web"));
    assert_eq!(node.compile(), [2, 0, 0]);

    node.add_policy("db", "db", vec![from_app("web", vec![Port::one(Tcp, 80)])]);
    assert_eq!(node.compile(), [1, 1002, 1]);
    node.add_pod(2000, "web");
    assert_eq!(node.compile(), [0, 1, 0]);
    node.add_pod(2001, "batch");
    node.add_policy("elsewhere", "web", vec![from_app("batch", vec![Port::Any])]);
    assert_eq!(node.compile(), [0, 1, 0]);
    assert_eq!([node.allows(0, 2000), node.allows(0, 2001), node.allows(1, 2001)], [true, false, true]);

    // Whatever a new selector matches, only the smaller side of a split gets another identity.
    node.add_policy("cache", "cache", vec![from_any_pod()]);
    assert_eq!(node.compile(), [1, 0, 2]);
    node.add_policy("cache", "cache", vec![from_app("batch", vec![Port::Any])]);
    assert_eq!(node.compile()[1], 1);
}

#[test]
fn local_endpoints_are_recompiled_when_they_change_and_not_when_reordered() {
    let mut node = Node::new(100);
    node.add_policy("db", "db", Vec::new());
    node.compile();
    node.local.reverse();
    assert_eq!(node.compile(), [0, 0, 0]);

    node.add_pod(1, "db");
    assert_eq!((node.compile(), node.allows(1, 0)), ([1, 0, 0], false));
    node.local.remove(0);
    assert_eq!(node.compile(), [1, 0, 0]);
    assert_eq!(node.compiler.tables.subjects.get(&address(1)), None);
}

#[test]
fn a_pod_whose_labels_are_unknown_is_cut_off_only_where_policies_exist() {
    let mut node = Node::new(100);
    node.local.push((name("unlisted"), address(2)));
    // Its Pod is that of another pod with the same name.
    node.ipcache.apply_pod(Change::Applied(name(1), Pod { uid: "second".into(), ..Pod::default() }));
    node.compile();
    assert_eq!([node.allows(1, 0), node.allows(2, 0)], [true, true]);

    node.add_policy("db", "db", vec![Rule { peers: None, ..from_any_pod() }]);
    node.compile();
    assert_eq!([node.allows(0, 2), node.allows(1, 0), node.allows(2, 0)], [true, false, false]);
}

#[test]
fn a_policy_over_a_limit_denies_without_affecting_others() {
    let mut node = Node::new(100);
    node.add_policy("modest", "cache", vec![from_app("db", vec![Port::Any])]);
    let many_ports = (0..100).map(|step| Port::one(Tcp, 80 + 2 * step)).collect();
    node.add_policy("huge", "db", vec![from_app("cache", many_ports)]);
    node.compile();
    assert_eq!(node.refused(), [("shop/huge".into(), Refusal::TooManyEntries)]);
    assert_eq!([node.allows(0, 1), node.allows(1, 0)], [false, true]);

    let many_apps = (1..MAX_PEER_SELECTORS).map(|app| from_app(app, vec![Port::Any]));
    let mut rules: Vec<_> = many_apps.chain([from_app("cache", vec![Port::Any])]).collect();
    node.add_policy("huge", "db", rules.clone());
    node.compile();
    assert_eq!(node.refused(), [("shop/huge".into(), Refusal::TooManyPeerSelectors)]);
    assert_eq!([node.allows(0, 1), node.allows(1, 0)], [false, true]);

    rules.remove(0);
    node.add_policy("huge", "db", rules);
    node.compile();
    assert_eq!((node.refused(), node.allows(0, 1)), (Vec::new(), true));
}

#[test]
fn a_denial_over_a_limit_is_for_anyone_though_another_policy_allows() {
    let mut node = Node::new(100);
    node.add_policy("open", "db", vec![from_any_pod()]);
    let deny = |number| rule(Action::Deny, Peer::Block(Block::whole(address(number))), vec![Port::Any]);
    node.add_policy("blocklist", "db", (100..150).map(deny).collect());
    node.compile();
    assert_eq!((node.refused(), node.allows(0, 1)), (Vec::new(), true));

    node.add_policy("blocklist", "db", (100..151).map(deny).collect());
    node.compile();
    assert_eq!(node.refused(), [("shop/blocklist".into(), Refusal::TooManyEntries)]);
    assert_eq!([node.allows(0, 1), node.allows(1, 0)], [false, true]);
}
