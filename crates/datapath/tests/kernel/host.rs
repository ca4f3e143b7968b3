//! The model of the host, kept by notifications alone, against a fresh dump.

use bootlace_datapath::net::{Network, Notification, Notifications};
use bootlace_model::host::Host;

use crate::fixture::namespace::Namespace;

struct Mirror {
    namespace: Namespace,
    network: Network,
    notifications: Notifications,
    host: Host,
}

impl Mirror {
    fn new() -> Self {
        let namespace = Namespace::new();
        let (notifications, mut network) =
            namespace.enter(|| (Notifications::subscribe().unwrap(), Network::open().unwrap()));
        let host = network.read_host().unwrap().into();
        let mut mirror = Self { namespace, network, notifications, host };
        // Link-local addresses would appear by themselves, at any moment.
        for device in ["card0", "card1"] {
            mirror.run(&format!("link add {device} type veth peer name veth-{device}"));
            for end in [device.to_owned(), format!("veth-{device}")] {
                mirror.run(&format!("link set {end} addrgenmode none"));
                mirror.run(&format!("link set {end} up"));
            }
        }
        for (device, number) in [("card0", 0), ("card1", 1)] {
            mirror.run(&format!("address add 10.0.{number}.2/24 dev {device}"));
            mirror.run(&format!("address add fd00:{number}::2/64 dev {device} nodad"));
        }
        mirror
    }

    /// Runs an `ip` command, follows it, and checks the model. Returns whether that took a dump.
    #[track_caller]
    fn run(&mut self, command: &str) -> bool {
        self.namespace.batch("ip", command);
        let mut needs_dump = false;
        // The kernel adds and removes some routes from a work queue, so it may not be done yet.
        for _ in 0..200 {
            let mut is_stale = false;
            let follow = |notification| match notification {
                Notification::Host(event) => is_stale = is_stale || self.host.apply(event).is_err(),
                Notification::Rerouted => is_stale = true,
                Notification::FilterRemoved(_) | Notification::Sysctl(_) => {}
            };
            self.notifications.drain(follow).unwrap();
            if is_stale {
                self.host.replace(self.network.read_host().unwrap());
            }
            needs_dump |= is_stale;
            if self.difference().is_none() {
                return needs_dump;
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        panic!("after `ip {command}`, the model has other {}", self.difference().unwrap_or_default());
    }

    fn difference(&mut self) -> Option<&'static str> {
        let (held, real) = (&self.host, Host::from(self.network.read_host().unwrap()));
        let parts = [
            ("devices", *held.devices == *real.devices),
            ("routes or rules", held.fib == real.fib),
            ("own routes", *held.own_routes == *real.own_routes),
            ("neighbours", *held.permanent_neighbours == *real.permanent_neighbours),
        ];
        parts.into_iter().find(|(_, is_equal)| !is_equal).map(|(part, _)| part)
    }

    fn gateway_to(&self, address: &str) -> Option<String> {
        Some(self.host.route_to(address.parse().unwrap())?.1.gateway?.to_string())
    }
}

#[test]
fn the_model_follows_every_kind_of_change() {
    let mut mirror = Mirror::new();
    for command in [
        "route add default via 10.0.0.1",
        "route replace default via 10.0.1.1",
        "route append default via 10.0.0.1",
        "route del default via 10.0.1.1",
        "route add 10.9.0.0/16 nexthop via 10.0.0.1 nexthop via 10.0.1.1",
        "route add fd09::/64 via fd00::1",
        "route append fd09::/64 via fd00:1::1",
        "route del fd09::/64 via fd00::1",
        "route add blackhole 10.8.0.0/16",
        "route add 10.7.0.0/16 via 10.0.1.1 table 52 mtu 1280",
        "rule add to 10.7.0.0/16 lookup 52",
        "route add 10.42.1.0/24 via 10.0.0.3 metric 8472 proto kernel",
        "route add 10.6.0.0/16 via 10.0.1.1 src 10.0.0.2",
        "neighbour add 10.0.0.9 lladdr 02:00:00:00:00:09 dev card0 nud permanent",
        "neighbour change 10.0.0.9 lladdr 02:00:00:00:00:09 dev card0 nud stale",
        "neighbour add fd00::9 lladdr 02:00:00:00:00:09 dev card0 nud permanent",
        "link set card1 mtu 1400",
        "link add br0 type bridge",
        "link set veth-card1 master br0",
        "link set veth-card1 nomaster",
        // These take routes with them, in IPv4 without a word.
        "link set card0 down",
        "link set card0 up",
        "address del 10.0.0.2/24 dev card0",
        "link del card1",
        "rule del to 10.7.0.0/16 lookup 52",
    ] {
        mirror.run(command);
    }
    assert!(mirror.host.own_routes.is_empty() && mirror.host.device("card1").is_none());
}

#[test]
fn a_lookup_goes_by_rules_tables_and_metrics() {
    let mut mirror = Mirror::new();
    mirror.run("route add default via 10.0.0.1 metric 100");
    mirror.run("route add default via 10.0.1.1 metric 200");
    mirror.run("route add 10.7.0.0/16 via 10.0.1.7 table 52");
    mirror.run("route add unreachable 10.8.0.0/16");
    assert_eq!(mirror.gateway_to("10.7.0.1").as_deref(), Some("10.0.0.1"));

    mirror.run("rule add lookup 52");
    assert_eq!(mirror.gateway_to("10.7.0.1").as_deref(), Some("10.0.1.7"));
    assert_eq!(mirror.gateway_to("10.6.0.1").as_deref(), Some("10.0.0.1"));
    assert_eq!(mirror.gateway_to("10.8.0.1"), None);
    mirror.run("link set card0 down");
    assert_eq!(mirror.gateway_to("10.6.0.1").as_deref(), Some("10.0.1.1"));
}

#[test]
fn a_pod_comes_and_goes_without_a_dump_or_a_new_plan() {
    let mut mirror = Mirror::new();
    let before = (mirror.host.underlay_version(), mirror.host.shared_devices_version());
    for command in [
        "link add lace0123456789a up type veth peer name lace0123456789b",
        "link set lace0123456789b up",
        "route add 10.42.0.2 dev lace0123456789a metric 8472 proto kernel",
        "route add fd42::2 dev lace0123456789a metric 8472 proto kernel",
        "neighbour add 10.42.0.2 lladdr 02:00:00:00:00:02 dev lace0123456789a nud permanent",
        "link del lace0123456789a",
    ] {
        assert!(!mirror.run(command), "`ip {command}` took a dump");
    }
    assert_eq!((mirror.host.underlay_version(), mirror.host.shared_devices_version()), before);
}
