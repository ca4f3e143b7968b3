//! Elects the agent that runs the cluster-wide controllers.
//!
//! A Lease does not fence: a holder that was paused may act after another has taken over. It only
//! keeps the others from doing the same work, so a controller must make its writes safe by other means.

use std::time::Duration;

use bootlace_model::objects::Name;
use hyper::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::api::Api;
use crate::link::{Failure, Request};

/// The name of both the Lease and the ledger's ConfigMap.
pub const NAME: &str = "bootlace-addresses";
const DURATION: Duration = Duration::from_secs(15);
const INTERVAL: Duration = Duration::from_secs(5);
const RIGHTS_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Leader,
    Follower,
    /// The server refuses the request, in these words.
    Forbidden(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Lease {
    metadata: Versioned,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Versioned {
    pub resource_version: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spec {
    holder_identity: String,
}

/// Competes for the Lease in the namespace of `identity`, until the receiver is dropped.
pub fn compete(api: &Api, identity: &Name) -> watch::Receiver<Role> {
    let (role, receiver) = watch::channel(Role::Follower);
    let mut candidate = Candidate {
        api: api.clone(),
        path: format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases/{NAME}", identity.namespace),
        identity: identity.name.as_str().into(),
        seen: (String::new(), Instant::now()),
    };
    tokio::spawn(async move {
        let began = Instant::now();
        while !role.is_closed() {
            drop(candidate.api.connected().await);
            let now = match candidate.try_to_hold().await {
                Ok(true) => Role::Leader,
                // Helm writes a first pool into the settings just before it grants the rights for it.
                Err(failure) if failure.is(StatusCode::FORBIDDEN) && began.elapsed() < INTERVAL => {
                    sleep(RIGHTS_RETRY).await;
                    continue;
                }
                Err(failure) if failure.is(StatusCode::FORBIDDEN) => Role::Forbidden(failure.to_string()),
                Ok(false) | Err(_) => Role::Follower,
            };
            role.send_if_modified(|before| std::mem::replace(before, now.clone()) != now);
            sleep(INTERVAL.mul_f32(0.8 + fastrand::f32() * 0.4)).await;
        }
    });
    receiver
}

/// Reads an object, creating it empty if there is none.
pub async fn read_or_create<T: DeserializeOwned>(
    api: &Api,
    path: &str,
    api_version: &str,
    kind: &str,
) -> Result<T, Failure> {
    let body = match api.call(Request::get(path)).await {
        Err(failure) if failure.is(StatusCode::NOT_FOUND) => {
            api.call(Request::ensure(path, api_version, kind)).await
        }
        answer => answer,
    };
    Ok(serde_json::from_slice(&body?)?)
}

struct Candidate {
    api: Api,
    path: String,
    identity: Box<str>,
    /// The Lease's version and when it was first seen. Nodes' clocks are never compared.
    seen: (String, Instant),
}

impl Candidate {
    async fn try_to_hold(&mut self) -> Result<bool, Failure> {
        let Lease { metadata, spec } =
            read_or_create(&self.api, &self.path, "coordination.k8s.io/v1", "Lease").await?;
        if metadata.resource_version != self.seen.0 {
            self.seen = (metadata.resource_version, Instant::now());
        }
        let holder = &*spec.holder_identity;
        if !(holder.is_empty() || *holder == *self.identity || self.seen.1.elapsed() > DURATION) {
            return Ok(false);
        }
        let patch = json!({
            "metadata": {"resourceVersion": self.seen.0},
            "spec": {
                "holderIdentity": self.identity,
                "leaseDurationSeconds": DURATION.as_secs(),
                "renewTime": MicroTime(Timestamp::now()),
            },
        });
        self.api.call(Request::merge(self.path.clone(), &patch)).await.map(|_| true)
    }
}
