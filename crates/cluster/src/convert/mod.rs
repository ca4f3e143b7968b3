//! Reads the API's JSON straight into the model, skipping every field that Bootlace does not use.
//!
//! The wire types are looser than the API's: what cannot be understood becomes a flaw of that one
//! object, and the rest of it is kept.

mod cluster_cidr;
mod config_map;
mod lb_annotations;
mod lb_ipam;
mod node;
mod pod;
mod policy;
mod service;
mod slice;

use std::net::{IpAddr, Ipv4Addr};

use bootlace_model::net::Protocol;
use bootlace_model::objects::{Flaws, Name};
use ipnet::IpNet;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use smol_str::SmolStr;

pub use self::cluster_cidr::{PodRole, TRUSTED_NAMESPACE, kubeadm_config, pod_role};
pub use self::config_map::config_map;
pub use self::lb_ipam::{
    VersionedApplicant, applicant, reserved_by_node, reserved_by_service_ranges, reserved_by_vip_pod,
};
pub use self::node::node;
pub use self::pod::{namespace, pod};
pub use self::policy::{cidr_group, policy};
pub use self::service::service;
pub use self::slice::slice;

/// A hostile object must not fill the agent's report.
const MOST_FLAWS: usize = 5;
const LONGEST_QUOTE: usize = 64;

pub struct Converted<T> {
    pub name: Name,
    pub version: String,
    /// `None` if the object is none of our business.
    pub object: Option<T>,
}

impl<T> Converted<Option<T>> {
    fn flatten(self) -> Converted<T> {
        Converted { name: self.name, version: self.version, object: self.object.flatten() }
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Metadata<Labels = IgnoredAny, Annotations = IgnoredAny, Owners = IgnoredAny> {
    name: SmolStr,
    namespace: SmolStr,
    uid: Box<str>,
    resource_version: String,
    creation_timestamp: Option<Box<str>>,
    labels: Option<Labels>,
    annotations: Option<Annotations>,
    owner_references: Option<Owners>,
}

impl<L, A, O> Metadata<L, A, O> {
    fn with<T>(self, object: Option<T>) -> Converted<T> {
        let name = Name { namespace: self.namespace, name: self.name };
        Converted { name, version: self.resource_version, object }
    }
}

/// Converts an object. One of the wrong shape becomes what `stand_in` makes of its UID and the flaw,
/// and one without even a name is dropped.
fn read<Wire: DeserializeOwned, T>(
    json: &str,
    convert: impl FnOnce(Wire) -> Converted<T>,
    stand_in: impl FnOnce(Box<str>, Flaws) -> T,
) -> Option<Converted<T>> {
    #[derive(Deserialize)]
    struct Bare {
        metadata: Metadata,
    }
    let error = match serde_json::from_str(json) {
        Ok(wire) => return Some(convert(wire)),
        Err(error) => error,
    };
    let Ok(Bare { metadata }) = serde_json::from_str(json) else {
        tracing::warn!("skipped an object whose name cannot be read: {error}");
        return None;
    };
    let object = stand_in(
        metadata.uid.clone(),
        vec![format!("it cannot be read: {error:.200}", error = error.to_string())],
    );
    Some(metadata.with(Some(object)))
}

/// Parses the fields of one object and collects its flaws.
#[derive(Default)]
struct Fields {
    flaws: Flaws,
}

impl Fields {
    fn flaw<T>(&mut self, field: &str, value: &str, expected: &str) -> Option<T> {
        if self.flaws.len() < MOST_FLAWS {
            let value: String = value.chars().take(LONGEST_QUOTE).collect();
            self.flaws.push(format!("{field} holds {value:?}, which is not {expected}"));
        }
        None
    }

    fn addresses(&mut self, field: &str, texts: impl IntoIterator<Item: AsRef<str>>) -> Vec<IpAddr> {
        self.each(field, texts, parse_address, "an IP address")
    }

    fn ranges(&mut self, field: &str, texts: impl IntoIterator<Item: AsRef<str>>) -> Vec<IpNet> {
        self.each(field, texts, parse_range, "a CIDR range")
    }

    fn each<T: PartialEq>(
        &mut self,
        field: &str,
        texts: impl IntoIterator<Item: AsRef<str>>,
        parse: fn(&str) -> Option<T>,
        expected: &str,
    ) -> Vec<T> {
        let mut values: Vec<T> = texts
            .into_iter()
            .filter_map(|text| {
                parse(text.as_ref().trim()).or_else(|| self.flaw(field, text.as_ref(), expected))
            })
            .collect();
        values.dedup();
        values.shrink_to_fit();
        values
    }

    /// One of an enum's variants, in any letter case.
    fn word<T: DeserializeOwned>(&mut self, field: &str, text: &Option<String>, expected: &str) -> Option<T> {
        let text = text.as_ref()?;
        serde_json::from_value(text.trim().to_lowercase().into())
            .ok()
            .or_else(|| self.flaw(field, text, expected))
    }

    fn port(&mut self, field: &str, number: i64) -> Option<u16> {
        let port = u16::try_from(number).ok().filter(|port| *port != 0);
        port.or_else(|| self.flaw(field, &number.to_string(), "a port number"))
    }

    fn protocol(&mut self, field: &str, text: Option<&str>) -> Option<Protocol> {
        match text {
            None | Some("TCP") => Some(Protocol::Tcp),
            Some("UDP") => Some(Protocol::Udp),
            Some("SCTP") => Some(Protocol::Sctp),
            Some(other) => self.flaw(field, other, "TCP, UDP or SCTP"),
        }
    }
}

/// Most lists have one item and are kept for good, but `collect` leaves room for four.
fn fitted<T>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<Box<[T]>>().into_vec()
}

/// Reads as Kubernetes does: `010.0.0.1` is decimal, and `::ffff:10.0.0.1` is IPv4.
fn parse_address(text: &str) -> Option<IpAddr> {
    text.parse::<IpAddr>().ok().map(|address| address.to_canonical()).or_else(|| {
        let decimal = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
        let bytes: Vec<u8> = text.split('.').map(decimal).collect::<Option<_>>()?;
        Some(Ipv4Addr::from(<[u8; 4]>::try_from(bytes).ok()?).into())
    })
}

fn parse_range(text: &str) -> Option<IpNet> {
    let (address_text, length) = text.split_once('/')?;
    let address = parse_address(address_text)?;
    let mapped_bits = if address.is_ipv4() && address_text.contains(':') { 96 } else { 0 };
    Some(IpNet::new(address, length.parse::<u8>().ok()?.checked_sub(mapped_bits)?).ok()?.trunc())
}

fn split_list(text: Option<&str>) -> impl Iterator<Item = &str> {
    text.map(str::trim).filter(|text| !text.is_empty()).into_iter().flat_map(|text| text.split(','))
}

/// For a watch that needs only the names.
pub fn name_alone(json: &str) -> Option<Converted<()>> {
    #[derive(Deserialize)]
    struct Wire {
        metadata: Metadata,
    }
    read(json, |Wire { metadata }| metadata.with(Some(())), |_, _| ())
}

pub fn service_ranges(json: &str) -> Option<Converted<Vec<IpNet>>> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Wire {
        metadata: Metadata,
        spec: Spec,
    }
    #[derive(Default, Deserialize)]
    struct Spec {
        cidrs: Option<Vec<String>>,
    }
    let convert = |Wire { metadata, spec }| {
        metadata.with(Some(spec.cidrs.iter().flatten().filter_map(|text| parse_range(text)).collect()))
    };
    read(json, convert, |_, _| Vec::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn legacy_spellings_mean_what_kubernetes_takes_them_to_mean() {
        for text in ["10.0.0.8", "010.000.0.08", "::ffff:10.0.0.8"] {
            assert_eq!(parse_address(text), "10.0.0.8".parse().ok(), "{text}");
        }
        for text in ["10.1.2.3/16", "010.1.0.0/16", "::ffff:10.1.0.0/112"] {
            assert_eq!(parse_range(text), "10.1.0.0/16".parse().ok(), "{text}");
        }
        for text in ["", "10.0.8", "10.0.0.256", "+1.0.0.1", "fe80::1%eth0"] {
            assert_eq!(parse_address(text), None, "{text}");
        }
        assert_eq!(parse_range("10.0.0.0/33"), None);
    }

    #[test]
    fn an_object_of_the_wrong_shape_keeps_its_name() {
        let json = r#"{"metadata": {"name": "a", "uid": "u", "resourceVersion": "7"}, "spec": {"ports": 3}}"#;
        let Converted { name, version, object } = service(json).unwrap();
        let object = object.unwrap();
        assert_eq!((&*name.name, &*version, &*object.uid, object.flaws.len()), ("a", "7", "u", 1));
        assert!(service(r#"{"metadata": 3}"#).is_none());
    }
}
