//! The ConfigMap in which each controller records its allocations before it acts on them.

use std::collections::BTreeMap;

use anyhow::Context as _;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::controller::Context;
use super::lease::{NAME, Versioned, read_or_create};
use crate::link::Request;

const VERSION: u32 = 1;

#[derive(Deserialize)]
struct ConfigMap {
    metadata: Versioned,
    #[serde(default)]
    data: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct Stored<Claims> {
    version: u32,
    claims: Claims,
}

/// One key of the ConfigMap, as it was read.
pub struct Page<Claims> {
    pub claims: Claims,
    key: &'static str,
    path: String,
    resource_version: String,
}

impl<Claims: Default + PartialEq + Serialize + DeserializeOwned> Page<Claims> {
    pub async fn read(context: &Context<'_>, key: &'static str) -> anyhow::Result<Self> {
        let path = format!("/api/v1/namespaces/{}/configmaps/{NAME}", context.identity.namespace);
        let map: ConfigMap = read_or_create(context.api, &path, "v1", "ConfigMap").await?;
        let claims = map.data.get(key).map_or(Ok(Claims::default()), |text| parse(text))?;
        Ok(Self { claims, key, path, resource_version: map.metadata.resource_version })
    }

    /// Fails if anyone has written to the ConfigMap since it was read.
    pub async fn swap(self, context: &Context<'_>, claims: &Claims) -> anyhow::Result<()> {
        if *claims != self.claims {
            let text = serde_json::to_string(&Stored { version: VERSION, claims })?;
            let swap =
                json!({"metadata": {"resourceVersion": self.resource_version}, "data": {self.key: text}});
            context.api.call(Request::merge(self.path, &swap)).await?;
        }
        Ok(())
    }
}

/// A ledger that cannot be read is left as it is: a newer release may have written it.
fn parse<Claims: DeserializeOwned>(text: &str) -> anyhow::Result<Claims> {
    let unreadable =
        || format!("ConfigMap {NAME} cannot be read; delete it to start from what Nodes and Services show");
    let stored: Stored<serde_json::Value> = serde_json::from_str(text).with_context(unreadable)?;
    anyhow::ensure!(stored.version == VERSION, "ConfigMap {NAME} was written by a newer release of Bootlace");
    serde_json::from_value(stored.claims).with_context(unreadable)
}

#[cfg(test)]
mod tests {
    use bootlace_model::{lb_ipam, node_ipam};

    use super::*;

    #[test]
    fn version_1_stays_readable_and_a_newer_or_broken_ledger_is_refused() {
        let pod_cidrs = parse::<node_ipam::Ledger>(
            r#"{"version":1,"claims":{"a":{"uid":"u","blocks":["10.0.0.0/24"]}}}"#,
        );
        assert_eq!(pod_cidrs.unwrap()["a"].pod_cidrs, ["10.0.0.0/24".parse().unwrap()]);
        let addresses = parse::<lb_ipam::Ledger>(r#"{"version":1,"claims":{"192.0.2.1":"u"}}"#);
        assert_eq!(addresses.unwrap(), [([192, 0, 2, 1].into(), "u".into())].into());
        let refusal = |text| parse::<node_ipam::Ledger>(text).unwrap_err().to_string();
        assert!(refusal(r#"{"version":2,"claims":[]}"#).contains("newer release"));
        assert!(refusal("{").contains("delete it"));
    }
}
