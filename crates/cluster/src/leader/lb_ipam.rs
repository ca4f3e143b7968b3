//! Gives addresses from `loadBalancer.pools` to LoadBalancer Services.

use std::collections::BTreeMap;

use bootlace_model::lb_ipam::{self, ASSIGNED, Applicant, CONDITION, Condition, Edit, Reserved};
use bootlace_model::objects::{Change, Name};
use bootlace_model::report::{Problem, Subject};
use bootlace_model::settings::Settings;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::controller::{Context, Controller};
use super::ledger::Page;
use crate::api::Api;
use crate::convert::VersionedApplicant;
use crate::link::{Failure, Request};
use crate::watch::{Collection, follow};

pub struct LoadBalancerIpam;

#[expect(
    clippy::large_enum_variant,
    reason = "nearly all events are of Services, so a box would save nothing"
)]
pub enum Event {
    Service(Change<VersionedApplicant>),
    Reserved(Change<Vec<Reserved>>),
}

/// The objects that had a bearing on a reconciliation.
#[derive(Default)]
pub struct Seen {
    services: BTreeMap<Name, VersionedApplicant>,
    reserved: BTreeMap<Name, Vec<Reserved>>,
}

impl Controller for LoadBalancerIpam {
    const SETTING: &str = "loadBalancer.pools";
    type Event = Event;
    type Observed = Seen;

    fn is_wanted(settings: &Settings) -> bool {
        !settings.load_balancer.pools.is_empty()
    }

    fn watch(api: &Api, events: mpsc::Sender<Event>) {
        for collection in Collection::reservations() {
            tokio::spawn(follow(api.clone(), collection, events.clone(), Event::Reserved));
        }
        tokio::spawn(follow(api.clone(), Collection::applicants(), events, Event::Service));
    }

    async fn reconcile(context: &Context<'_>) -> anyhow::Result<(Seen, Option<Problem>)> {
        let pools = &context.settings.load_balancer.pools;
        let page = Page::read(context, "load-balancers.json").await?;
        let mut seen = Seen::default();
        for collection in Collection::reservations() {
            for (name, reserved) in context.api.list(collection).await? {
                for reserved in reserved.into_iter().filter(|reserved| reserved.matters(pools)) {
                    seen.reserved.entry(name.clone()).or_default().push(reserved);
                }
            }
        }
        let services = context.api.list(Collection::applicants()).await?;
        seen.services.extend(services.into_iter().filter(|(_, known)| known.service.matters(pools)));

        let mut reserved = reserved_by_settings(context.settings);
        // The way to the API may be a VIP that something else provides.
        reserved.push(Reserved::vip(context.api.connected().await.0.peer.ip()));
        reserved.extend(seen.reserved.values().flatten().cloned());
        let services: Vec<_> =
            seen.services.iter().map(|(name, known)| (name.clone(), known.service.clone())).collect();
        let plan = lb_ipam::plan(pools, &reserved, &page.claims, &services);
        page.swap(context, &plan.ledger).await?;
        // One Service that cannot be patched must not keep the others waiting.
        let mut outcome = Ok(());
        for (name, edit) in &plan.edits {
            outcome = outcome.and(apply(context, name, &seen.services[name], edit).await);
        }
        outcome?;
        Ok((seen, None))
    }

    fn is_relevant(settings: &Settings, event: Event, seen: &Seen) -> bool {
        let pools = &settings.load_balancer.pools;
        match event {
            Event::Service(Change::Applied(name, now)) => {
                let before = seen.services.get(&name).map(|known| &known.service);
                before != Some(&now.service).filter(|service| service.matters(pools))
            }
            Event::Reserved(Change::Applied(name, now)) => !seen
                .reserved
                .get(&name)
                .into_iter()
                .flatten()
                .eq(now.iter().filter(|one| one.matters(pools))),
            Event::Service(Change::Deleted(name)) => seen.services.contains_key(&name),
            Event::Reserved(Change::Deleted(name)) => seen.reserved.contains_key(&name),
            Event::Service(Change::Listed(_)) | Event::Reserved(Change::Listed(_)) => true,
        }
    }
}

fn reserved_by_settings(settings: &Settings) -> Vec<Reserved> {
    let vips = settings.vip.address.into_iter().chain(settings.k8s_service_host.parse().ok());
    let pods = settings.ipam.pool.iter().map(|range| Reserved::inside("pod", *range));
    let services = settings.service_cidr.iter().map(|range| Reserved::inside("Service", *range));
    vips.map(Reserved::vip).chain(pods).chain(services).collect()
}

/// Fails if the Service has changed since the plan was made.
async fn apply(
    context: &Context<'_>,
    name: &Name,
    known: &VersionedApplicant,
    edit: &Edit,
) -> Result<(), Failure> {
    let mut status = json!({"conditions": [condition(&known.service, edit.condition.as_ref())]});
    if let Some(addresses) = &edit.addresses {
        let ingress: Vec<_> = addresses.iter().map(|address| json!({"ip": address})).collect();
        status["loadBalancer"] = json!({"ingress": ingress});
    }
    let patch = json!({"metadata": {"resourceVersion": known.version}, "status": status});
    let path = format!("/api/v1/namespaces/{}/services/{}/status", name.namespace, name.name);
    context.api.call(Request::merge_lists(path, &patch)).await?;
    if let Some(addresses) = &edit.addresses {
        tracing::info!("gave Service {name} the addresses {addresses:?}");
    }
    let about = Subject { kind: "Service", name: name.clone(), uid: known.service.uid.clone() };
    for warning in &edit.warnings {
        if let Err(error) = context.api.warn(&context.identity.name, &about, warning).await {
            tracing::warn!("{error:#}");
        }
    }
    Ok(())
}

fn condition(service: &Applicant, wanted: Option<&Condition>) -> Value {
    let Some(wanted) = wanted else { return json!({"type": CONDITION, "$patch": "delete"}) };
    let is_true = |condition: &Condition| condition.reason == ASSIGNED;
    let status = if is_true(wanted) { "True" } else { "False" };
    let mut condition =
        json!({"type": CONDITION, "status": status, "reason": wanted.reason, "message": wanted.message});
    if service.condition.as_ref().map(is_true) != Some(is_true(wanted)) {
        condition["lastTransitionTime"] = json!(Time(Timestamp::now()));
    }
    condition
}
