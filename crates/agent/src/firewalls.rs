//! Names the firewalls whose rules Bootlace cannot extend.

use std::fs;

use bootlace_datapath::nft::Nftables;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;

/// These are warnings: the rules may well be right, and the probes tell whether they are.
pub fn warnings(nftables: &mut Nftables) -> Vec<Problem> {
    let has_legacy_filter =
        |list| fs::read_to_string(list).is_ok_and(|tables| tables.lines().any(|table| table == "filter"));
    let legacy = ["/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"].into_iter().any(has_legacy_filter).then(|| {
        Problem::new(
            Reason::IptablesLegacy,
            "iptables-legacy has a filter table, to which Bootlace adds nothing",
            "if its FORWARD policy is DROP, accept `-i lace+`, `-o lace+` and `-m connmark --mark 0x1000/0x1000` there",
        )
    });
    let firewalld = nftables.has_firewalld().unwrap_or(false).then(|| {
        Problem::new(
            Reason::Firewalld,
            "firewalld is running, and rejects forwarded traffic that its zones do not allow",
            "run `firewall-cmd --permanent --zone=trusted --add-interface=lace+`, open the tunnel's UDP port, and reload",
        )
    });
    legacy.into_iter().chain(firewalld).collect()
}
