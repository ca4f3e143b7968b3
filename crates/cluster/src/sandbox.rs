//! Why the runtime cannot start a pod, as the kubelet recorded it.

use anyhow::Context;
use bootlace_model::objects::Name;
use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

use crate::api::Api;
use crate::link::{Request, escape};

impl Api {
    /// The message of the Pod's newest `FailedCreatePodSandBox` Event. The server scans the namespace's Events
    /// in etcd for it, so ask seldom.
    pub async fn sandbox_failure(&self, pod: &Name, uid: &str) -> anyhow::Result<Option<String>> {
        #[derive(Deserialize)]
        struct List {
            items: Option<Vec<Event>>,
        }
        let fields = escape(&format!("involvedObject.uid={uid},reason=FailedCreatePodSandBox"));
        let path = format!("/api/v1/namespaces/{}/events?fieldSelector={fields}", escape(&pod.namespace));
        let list =
            async { anyhow::Ok(serde_json::from_slice::<List>(&self.call(Request::get(path)).await?)?) };
        let list = list.await.with_context(|| format!("cannot list the Events of Pod {pod}"))?;
        Ok(list.items.into_iter().flatten().max_by_key(last_seen).and_then(|event| event.message))
    }
}

/// The core and the `events.k8s.io` API record this in different fields.
fn last_seen(event: &Event) -> Option<Timestamp> {
    let series = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
    let precise = series.or(event.event_time.as_ref()).map(|time| time.0);
    precise.max(event.last_timestamp.as_ref().map(|time| time.0))
}
