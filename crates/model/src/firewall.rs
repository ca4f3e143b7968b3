//! The host's firewall, and the commands by which its administrator lets Bootlace's traffic through it.

use crate::reason::Reason;
use crate::report::Problem;

#[derive(Clone, Debug, PartialEq)]
pub enum Firewall {
    Firewalld,
    Ufw,
    /// With the name of the program, such as `ip6tables-legacy`.
    Iptables(&'static str),
    /// With a chain, as nft's commands take it: `inet filter forward`.
    Nftables(String),
}

impl Firewall {
    /// What comes from or goes to pods, and to and from a Service's backends.
    fn allow_forwarding(&self) -> Vec<String> {
        match self {
            Self::Firewalld => firewall_cmd(&[
                "--zone=trusted --add-interface=lace+",
                "--new-policy=bootlace",
                "--policy=bootlace --set-target=ACCEPT",
                "--policy=bootlace --add-ingress-zone=ANY",
                "--policy=bootlace --add-egress-zone=trusted",
                "--new-policy=bootlace-out",
                "--policy=bootlace-out --set-target=ACCEPT",
                "--policy=bootlace-out --add-ingress-zone=trusted",
                "--policy=bootlace-out --add-egress-zone=ANY",
            ]),
            Self::Ufw => ["in", "out"].map(|way| format!("ufw route prepend allow {way} on lace+")).into(),
            Self::Iptables(program) => ["-i lace+", "-o lace+", "-m mark --mark 0x1000/0x1000"]
                .map(|condition| format!("{program} -I FORWARD {condition} -j ACCEPT"))
                .into(),
            Self::Nftables(chain) => [r#"iifname "lace*""#, r#"oifname "lace*""#, "mark and 0x1000 != 0"]
                .map(|condition| format!("nft 'insert rule {chain} {condition} accept'"))
                .into(),
        }
    }

    fn allow_udp(&self, port: u16) -> Vec<String> {
        match self {
            Self::Firewalld => firewall_cmd(&[&format!("--add-port={port}/udp")]),
            Self::Ufw => vec![format!("ufw prepend allow {port}/udp")],
            Self::Iptables(program) => vec![format!("{program} -I INPUT -p udp --dport {port} -j ACCEPT")],
            Self::Nftables(chain) => vec![format!("nft 'insert rule {chain} udp dport {port} accept'")],
        }
    }
}

fn firewall_cmd(changes: &[&str]) -> Vec<String> {
    let permanent = changes.iter().map(|change| format!("firewall-cmd --permanent {change}"));
    permanent.chain(["firewall-cmd --reload".into()]).collect()
}

fn run(commands: impl Iterator<Item = String>) -> String {
    format!("run `{}`", Vec::from_iter(commands).join("; "))
}

/// `firewalls` are all that filter forwarded packets. One of them has stopped a pod's.
pub fn forwarding_blocked(firewalls: &[Firewall]) -> Problem {
    let fix = match firewalls {
        [] => "let the node forward what comes in on, or goes out of, devices whose names begin with `lace`"
            .into(),
        _ => run(firewalls.iter().flat_map(Firewall::allow_forwarding)),
    };
    let message =
        "the node's firewall does not forward pods' packets, so they reach no other node and nothing outside";
    Problem::new(Reason::FirewallBlocks, message, fix)
}

/// From 2.2 on, firewalld lets nobody else change its table. Its zones may still admit what pods send.
pub fn firewalld_is_locked() -> Problem {
    Problem::new(
        Reason::Firewalld,
        "firewalld has no policy for Bootlace, and by default rejects outside clients whose backend is on another node",
        run(Firewall::Firewalld.allow_forwarding().into_iter()),
    )
}

/// `firewalls` are those that filter what this node receives.
pub fn allow_udp_between_nodes(port: u16, firewalls: &[Firewall]) -> String {
    let advice = format!("allow UDP port {port} between all nodes, in both directions");
    match firewalls {
        [] => advice,
        _ => format!("{advice}; on this node, {}", run(firewalls.iter().flat_map(|it| it.allow_udp(port)))),
    }
}
