//! Gives addresses from `loadBalancer.pools` to LoadBalancer Services.
//!
//! It decides from what its watches have told it. They begin after it has read the ledger, so they know every
//! Service that the ledger does, for as long as nobody else writes to that.

use std::collections::BTreeMap;

use bootlace_model::labels::Labels;
use bootlace_model::lb_ipam::{
    self, ASSIGNED, Applicant, CONDITION, Condition, Edit, Inputs, Ledger, Reserved,
};
use bootlace_model::objects::{Change, Name};
use bootlace_model::report::Subject;
use bootlace_model::settings::Settings;
use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::controller::{Context, Controller, Outcome, is_outdated};
use super::ledger::Page;
use crate::convert::VersionedApplicant;
use crate::link::{Failure, Request};
use crate::watch::{Collection, follow};

const LEDGER: &str = "load-balancers.json";
const WRITES_AT_ONCE: usize = 8;

pub enum Event {
    Service(Box<Change<VersionedApplicant>>),
    Namespace(Change<Labels>),
    /// With the position of its collection.
    Reserved(usize, Change<Vec<Reserved>>),
}

/// The objects of one kind that bear on the plan. `None` until they are listed.
type Mirror<T> = Option<BTreeMap<Name, T>>;

#[derive(Default)]
pub struct LoadBalancerIpam {
    ledger: Ledger,
    services: Mirror<VersionedApplicant>,
    namespaces: Mirror<Labels>,
    reserved: [Mirror<Vec<Reserved>>; 3],
    /// The versions of Services that are known to be outdated. The watch brings the next.
    outdated: BTreeMap<Name, String>,
}

impl Controller for LoadBalancerIpam {
    const SETTING: &str = "loadBalancer.pools";
    type Event = Event;

    fn is_wanted(settings: &Settings) -> bool {
        !settings.load_balancer.pools.is_empty()
    }

    async fn start(context: &Context<'_>, events: mpsc::Sender<Event>) -> anyhow::Result<Self> {
        let ledger = Page::read(context, LEDGER).await?.claims;
        let api = || context.api.clone();
        let wrappers: [fn(_) -> _; 3] =
            [|it| Event::Reserved(0, it), |it| Event::Reserved(1, it), |it| Event::Reserved(2, it)];
        for (collection, wrap) in Collection::reservations().into_iter().zip(wrappers) {
            tokio::spawn(follow(api(), collection, events.clone(), wrap));
        }
        tokio::spawn(follow(api(), Collection::namespaces(), events.clone(), Event::Namespace));
        tokio::spawn(follow(api(), Collection::applicants(), events, |change| {
            Event::Service(Box::new(change))
        }));
        Ok(Self { ledger, ..Self::default() })
    }

    fn observe(&mut self, settings: &Settings, event: Event) -> bool {
        let pools = &settings.load_balancer.pools;
        match event {
            Event::Service(change) => {
                store(&mut self.services, *change, |known| Some(known).filter(|it| it.service.matters(pools)))
            }
            Event::Namespace(change) => store(&mut self.namespaces, change, Some),
            Event::Reserved(position, change) => store(&mut self.reserved[position], change, |mut all| {
                all.retain(|reserved| reserved.matters(pools));
                (!all.is_empty()).then_some(all)
            }),
        }
    }

    async fn reconcile(&mut self, context: &Context<'_>) -> anyhow::Result<Outcome> {
        let (Some(services), Some(namespaces), [Some(_), Some(_), Some(_)]) =
            (&self.services, &self.namespaces, &self.reserved)
        else {
            return Ok(Outcome::Done(None));
        };
        let page = Page::<Ledger>::read(context, LEDGER).await?;
        if page.claims != self.ledger {
            return Ok(Outcome::Overtaken);
        }
        let mut reserved = reserved_by_settings(context.settings);
        // The way to the API may be a VIP that something else provides.
        reserved.push(Reserved::vip(context.api.connected().await.0.peer.ip()));
        reserved.extend(self.reserved.iter().flatten().flat_map(BTreeMap::values).flatten().cloned());
        let inputs = Inputs {
            settings: &context.settings.load_balancer,
            reserved: &reserved,
            ledger: &self.ledger,
            namespaces,
        };
        let plan = lb_ipam::plan(&inputs, services.iter().map(|(name, known)| (name, &known.service)));
        page.swap(context, &plan.ledger).await?;
        self.ledger = plan.ledger;

        self.outdated
            .retain(|name, version| services.get(name).is_some_and(|known| known.version == *version));
        let due = plan.edits.iter().filter(|(name, _)| !self.outdated.contains_key(name));
        let writes: Vec<_> = due
            .map(|(name, edit)| async move { (name, apply(context, name, &services[name], edit).await) })
            .collect();
        // One Service that cannot be patched must not keep the others waiting.
        let mut outcome = Ok(Outcome::Done(None));
        for (name, written) in
            futures::stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).collect::<Vec<_>>().await
        {
            match written {
                Err(failure) if !is_outdated(&failure) => outcome = Err(failure.into()),
                _ => _ = self.outdated.insert(name.clone(), services[name].version.clone()),
            }
        }
        outcome
    }
}

/// Keeps what `select` leaves of each object. Returns whether that changed the mirror.
fn store<T: PartialEq>(mirror: &mut Mirror<T>, change: Change<T>, select: impl Fn(T) -> Option<T>) -> bool {
    let mut has_changed = mirror.is_none();
    let known = mirror.get_or_insert_default();
    for (name, object) in change.into_edits(known.keys()) {
        let object = object.and_then(&select);
        has_changed |= known.remove(&name) != object;
        known.extend(object.map(|object| (name, object)));
    }
    has_changed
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
    let about = Subject::core("Service", name, &known.service.uid);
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
