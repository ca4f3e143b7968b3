//! The value of `--bgp-peer`.

use anyhow::{Context, bail, ensure};
use bootlace_bgp::Config;
use bootlace_model::bgp::{HOLD_TIME, PORT, parse_hold_time};

pub fn parse(text: &str, local_asn: u32) -> anyhow::Result<Config> {
    let mut parts = text.split(',');
    let address: std::net::IpAddr =
        parts.next().unwrap_or_default().parse().context("it must begin with an address")?;
    let peer = (address, PORT).into();
    let mut router =
        Config { local_asn, peer, peer_asn: 0, hold_time: HOLD_TIME, multihop: None, password_file: None };
    for part in parts {
        let (key, value) = part.split_once('=').unwrap_or_default();
        let no_number = || format!("its {key} is out of range, or no number");
        match key {
            "asn" => router.peer_asn = value.parse().with_context(no_number)?,
            "port" => router.peer.set_port(value.parse().with_context(no_number)?),
            "multihop" => {
                router.multihop = Some(value.parse().with_context(no_number)?).filter(|hops| *hops > 1)
            }
            "hold-time" => router.hold_time = parse_hold_time(value).map_err(anyhow::Error::msg)?,
            "password-file" if value.starts_with('/') && value.is_ascii() => {
                router.password_file = Some(value.into())
            }
            // It may be a password.
            _ => bail!(
                "it takes only asn=, port=, multihop=, hold-time= and password-file= with an absolute path"
            ),
        }
    }
    ensure!(router.peer_asn != 0, "add the router's ASN, as in {address},asn=65000");
    Ok(router)
}

pub fn format(router: &Config) -> String {
    let Config { peer, peer_asn, hold_time, multihop, password_file, .. } = router;
    let mut text = format!("{},asn={peer_asn},port={},hold-time={hold_time}", peer.ip(), peer.port());
    text.extend(multihop.map(|hops| format!(",multihop={hops}")));
    text.extend(password_file.as_ref().map(|file| format!(",password-file={}", file.display())));
    text
}
