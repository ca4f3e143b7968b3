//! Lists a collection in pages, then follows its changes from one server to the next.

use std::time::Duration;

use bootlace_model::ingress::Reserved;
use bootlace_model::labels::Labels;
use bootlace_model::objects::{Change, EndpointSlice, Name, Node, Service, Update};
use bootlace_model::policy::Policy;
use bootlace_model::report::Problem;
use http_body_util::BodyExt;
use hyper::StatusCode;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::api::Api;
use crate::convert::{self, Converted, PodRole, TRUSTED_NAMESPACE, VersionedApplicant};
use crate::link::{Failure, Link, Request};

const QUEUE: usize = 256;
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// The server ends each watch after one to two times this, so that a silent one cannot last.
const WATCH_SECONDS: u64 = 300;
const WATCH_GRACE: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// How soon an API that the cluster lacks is asked for again. A new connection also does that.
const ABSENT_RETRY: Duration = Duration::from_secs(600);
const HINT_RETRY: Duration = Duration::from_secs(60);
const NOT_PROXIED_ELSEWHERE: &str = "!service.kubernetes.io/service-proxy-name";

/// Where a first list may come from. Every later one is current.
#[derive(Clone, Copy)]
pub enum Freshness {
    Current,
    /// The server's cache, which spares etcd but may lag. The watch brings what it lacks, so this suits a
    /// receiver that has nothing to remove.
    Cached,
}

pub struct Collection<T> {
    what: &'static str,
    /// The newest API version first.
    paths: &'static [&'static str],
    /// A cluster may lack the API; then the collection is empty.
    optional: bool,
    /// The agent does without it, so a refusal is no warning.
    is_hint: bool,
    selector: String,
    /// Bounds the memory that a list needs.
    page_size: u32,
    freshness: Freshness,
    convert: fn(&str) -> Option<Converted<T>>,
}

impl<T> Collection<T> {
    fn new(
        what: &'static str,
        paths: &'static [&'static str],
        convert: fn(&str) -> Option<Converted<T>>,
    ) -> Self {
        let (selector, freshness) = (String::new(), Freshness::Current);
        Self { what, paths, optional: false, is_hint: false, selector, page_size: 500, freshness, convert }
    }

    fn read_as<U>(self, convert: fn(&str) -> Option<Converted<U>>) -> Collection<U> {
        let Self { what, paths, optional, is_hint, selector, page_size, freshness, .. } = self;
        Collection { what, paths, optional, is_hint, selector, page_size, freshness, convert }
    }

    fn selecting(self, parameter: &str, selector: &str) -> Self {
        Self { selector: format!("&{parameter}={}", escape(selector)), ..self }
    }
}

impl Collection<Node> {
    pub fn nodes() -> Self {
        Self { page_size: 100, ..Self::new("Nodes", &["/api/v1/nodes"], convert::node) }
    }
}

impl Collection<Service> {
    fn services() -> Self {
        Self::new("Services", &["/api/v1/services"], convert::service)
            .selecting("labelSelector", NOT_PROXIED_ELSEWHERE)
    }
}

impl Collection<EndpointSlice> {
    /// A slice of a Service that is not ours is harmless, so only the bulk of them is left out.
    fn slices() -> Self {
        Self::new("EndpointSlices", &["/apis/discovery.k8s.io/v1/endpointslices"], convert::slice)
            .selecting("labelSelector", "!service.kubernetes.io/headless")
    }

    pub fn api_servers() -> Self {
        let paths = &["/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"];
        Self::new("the API servers' endpoints", paths, convert::slice)
            .selecting("labelSelector", "kubernetes.io/service-name=kubernetes")
    }
}

impl Collection<PodRole> {
    /// Pods that wait for a node or have finished can be many, and have no address.
    fn pods() -> Self {
        Self::new("Pods", &["/api/v1/pods"], convert::pod_role)
            .selecting("fieldSelector", "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed")
    }
}

impl Collection<Labels> {
    fn namespaces() -> Self {
        Self::new("Namespaces", &["/api/v1/namespaces"], convert::namespace)
    }
}

impl Collection<Policy> {
    fn policies() -> Self {
        Self::new("NetworkPolicies", &["/apis/networking.k8s.io/v1/networkpolicies"], convert::policy)
    }
}

impl Collection<Vec<IpNet>> {
    fn service_ranges() -> Self {
        let paths =
            &["/apis/networking.k8s.io/v1/servicecidrs", "/apis/networking.k8s.io/v1beta1/servicecidrs"];
        Self { optional: true, ..Self::new("ServiceCIDRs", paths, convert::service_ranges) }
    }

    /// RBAC grants a list of one name only to a request that selects it.
    fn kubeadm_config() -> Self {
        let paths = &["/api/v1/namespaces/kube-system/configmaps"];
        Self { is_hint: true, ..Self::new("kubeadm's configuration", paths, convert::kubeadm_config) }
            .selecting("fieldSelector", "metadata.name=kubeadm-config")
    }
}

impl Collection<VersionedApplicant> {
    pub fn applicants() -> Self {
        Self::new("Services", &["/api/v1/services"], convert::applicant)
    }
}

impl Collection<Vec<Reserved>> {
    /// All that LoadBalancer addresses must keep clear of.
    pub fn reservations() -> [Self; 3] {
        [
            Collection::nodes().read_as(convert::reserved_by_node),
            Collection::service_ranges().read_as(convert::reserved_by_service_ranges),
            Self::new(
                "the VIP's Pods",
                &["/api/v1/namespaces/kube-system/pods"],
                convert::reserved_by_vip_pod,
            )
            .selecting("labelSelector", "app.kubernetes.io/name=bootlace-vip"),
        ]
    }
}

impl Api {
    /// Follows everything that an agent acts on, until the receiver is dropped. `freshness` is that of the
    /// Services and their slices. What policy and routes go by is always current.
    pub fn watch(&self, freshness: Freshness) -> mpsc::Receiver<Update> {
        let (sender, receiver) = mpsc::channel(QUEUE);
        let services = Collection { freshness, ..Collection::services() };
        let slices = Collection { freshness, ..Collection::slices() };
        tokio::spawn(follow(self.clone(), Collection::nodes(), sender.clone(), Update::Nodes));
        tokio::spawn(follow(self.clone(), services, sender.clone(), Update::Services));
        tokio::spawn(follow(self.clone(), slices, sender.clone(), Update::Slices));
        tokio::spawn(follow_pods(self.clone(), sender.clone()));
        tokio::spawn(follow(
            self.clone(),
            Collection::kubeadm_config(),
            sender.clone(),
            Update::KubeadmConfig,
        ));
        tokio::spawn(follow(self.clone(), Collection::namespaces(), sender.clone(), Update::Namespaces));
        tokio::spawn(follow(self.clone(), Collection::policies(), sender.clone(), Update::Policies));
        tokio::spawn(follow(self.clone(), Collection::service_ranges(), sender, Update::ServiceRanges));
        receiver
    }
}

/// One watch serves both roles. The controller manager's labels differ by distribution, so no selector finds it.
async fn follow_pods(api: Api, out: mpsc::Sender<Update>) {
    let (sender, mut changes) = mpsc::channel(QUEUE);
    let forward = async {
        while let Some(change) = changes.recv().await {
            for update in by_role(change) {
                let _ = out.send(update).await;
            }
        }
    };
    tokio::select! {
        () = follow(api, Collection::pods(), sender, |change| change) => {}
        () = forward => {}
        () = out.closed() => {}
    }
}

fn by_role(change: Change<PodRole>) -> Vec<Update> {
    match change {
        Change::Applied(name, PodRole::Networked(pod)) => vec![Update::Pods(Change::Applied(name, pod))],
        Change::Applied(name, PodRole::ControllerManager(ranges)) => {
            vec![Update::ControllerManagers(Change::Applied(name, ranges))]
        }
        Change::Deleted(name) if &*name.namespace == TRUSTED_NAMESPACE => {
            vec![
                Update::ControllerManagers(Change::Deleted(name.clone())),
                Update::Pods(Change::Deleted(name)),
            ]
        }
        Change::Deleted(name) => vec![Update::Pods(Change::Deleted(name))],
        Change::Listed(all) => {
            let (mut managers, mut pods) = (Vec::new(), Vec::with_capacity(all.len()));
            for (name, role) in all {
                match role {
                    PodRole::Networked(pod) => pods.push((name, pod)),
                    PodRole::ControllerManager(ranges) => managers.push((name, ranges)),
                }
            }
            // First, so that an agent that has all its lists has the ranges too.
            vec![Update::ControllerManagers(Change::Listed(managers)), Update::Pods(Change::Listed(pods))]
        }
    }
}

/// Sends a collection's changes until the receiver is dropped.
pub async fn follow<T, U>(
    api: Api,
    collection: Collection<T>,
    out: mpsc::Sender<U>,
    wrap: fn(Change<T>) -> U,
) {
    let mut follower = Follower { api: api.clone(), collection, out: out.clone(), wrap, position: None };
    let forever = async {
        loop {
            let (link, replaced) = api.connected().await;
            tokio::select! {
                () = follower.follow_on(&link) => {}
                () = replaced => {}
            }
        }
    };
    tokio::select! {
        () = forever => {}
        () = out.closed() => {}
    }
}

pub struct Listing<T> {
    pub objects: Vec<(Name, T)>,
    /// `None` if the cluster lacks the API.
    position: Option<Position>,
}

/// How far the receiver has been told.
#[derive(Clone)]
struct Position {
    path: &'static str,
    version: String,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: Marks,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Marks {
    resource_version: String,
    r#continue: String,
}

pub async fn list<T>(link: &Link, collection: &Collection<T>) -> Result<Listing<T>, Failure> {
    let mut absent = Failure::silence();
    for path in collection.paths {
        match list_at(link, collection, path).await {
            Err(failure) if failure.is(StatusCode::NOT_FOUND) => absent = failure,
            outcome => return outcome,
        }
    }
    if collection.optional { Ok(Listing { objects: Vec::new(), position: None }) } else { Err(absent) }
}

async fn list_at<T>(
    link: &Link,
    collection: &Collection<T>,
    path: &'static str,
) -> Result<Listing<T>, Failure> {
    let Collection { page_size, selector, freshness, convert, .. } = collection;
    let mut objects = Vec::new();
    let mut start = match freshness {
        Freshness::Current => String::new(),
        // With version 0 the server would ignore the limit.
        Freshness::Cached => "&resourceVersion=1&resourceVersionMatch=NotOlderThan".into(),
    };
    loop {
        let request = Request::get(format!("{path}?limit={page_size}{start}{selector}"));
        let body = link.call(request, PAGE_TIMEOUT).await?;
        let text = String::from_utf8_lossy(&body);
        let page: Page = serde_json::from_str(&text)?;
        let converted = page.items.iter().flatten().filter_map(|item| convert(item.get()));
        objects.extend(converted.filter_map(|item| Some((item.name, item.object?))));
        if page.metadata.r#continue.is_empty() {
            let position = Some(Position { path, version: page.metadata.resource_version });
            return Ok(Listing { objects, position });
        }
        start = format!("&continue={}", escape(&page.metadata.r#continue));
    }
}

struct Follower<T, U> {
    api: Api,
    collection: Collection<T>,
    out: mpsc::Sender<U>,
    wrap: fn(Change<T>) -> U,
    position: Option<Position>,
}

impl<T, U> Follower<T, U> {
    /// Never completes, and may be dropped at any point: the position moves only after a send.
    async fn follow_on(&mut self, link: &Link) {
        let mut pause = FIRST_RETRY;
        let mut is_new_link = true;
        loop {
            let began = Instant::now();
            match self.list_and_watch(link, &mut is_new_link).await {
                Ok(()) | Err(Failure::Connection(_)) => {}
                Err(failure) if failure.is(StatusCode::GONE) || failure.is(StatusCode::NOT_FOUND) => {
                    self.position = None;
                }
                Err(_) if self.collection.is_hint && pause == LONGEST_RETRY => sleep(HINT_RETRY).await,
                Err(_) if self.collection.is_hint => {}
                // A server that is starting refuses for a moment, which is worth no warning.
                Err(failure) if pause < LONGEST_RETRY && !failure.is(StatusCode::FORBIDDEN) => {}
                Err(failure) => self.api.set_warning(self.collection.what, Some(self.problem(&failure))),
            }
            pause =
                if began.elapsed() > PAGE_TIMEOUT * 2 { FIRST_RETRY } else { LONGEST_RETRY.min(pause * 2) };
            sleep_until(began + pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        }
    }

    async fn list_and_watch(&mut self, link: &Link, is_new_link: &mut bool) -> Result<(), Failure> {
        if let Some(position) = self.position.as_ref().filter(|_| *is_new_link)
            && is_in_the_future(
                link,
                position,
                if self.collection.is_hint { &self.collection.selector } else { "" },
            )
            .await?
        {
            self.position = None;
        }
        *is_new_link = false;
        if self.position.is_none() {
            let listing = list(link, &self.collection).await;
            self.collection.freshness = Freshness::Current;
            let listing = listing?;
            self.send(Change::Listed(listing.objects)).await;
            self.position = listing.position;
        }
        let Some(Position { path, version }) = &self.position else {
            self.api.set_warning(self.collection.what, None);
            sleep(ABSENT_RETRY).await;
            return Ok(());
        };
        let seconds = fastrand::u64(WATCH_SECONDS..2 * WATCH_SECONDS);
        let request = Request::get(format!(
            "{path}?watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}{}",
            escape(version),
            self.collection.selector
        ));
        timeout(Duration::from_secs(seconds) + WATCH_GRACE, self.watch(link, request)).await.unwrap_or(Ok(()))
    }

    async fn watch(&mut self, link: &Link, request: Request) -> Result<(), Failure> {
        let mut body = link.stream(request).await?;
        self.api.set_warning(self.collection.what, None);
        let mut line = Vec::new();
        while let Some(frame) = body.frame().await {
            let data = frame?.into_data().unwrap_or_default();
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.ends_with(b"\n") {
                    self.take_event(&String::from_utf8_lossy(&std::mem::take(&mut line))).await?;
                }
            }
        }
        Ok(())
    }

    async fn take_event(&mut self, line: &str) -> Result<(), Failure> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        // Resuming would meet the same line again; a list gets past it.
        let event: Event = serde_json::from_str(line).inspect_err(|_| self.position = None)?;
        if event.r#type == "ERROR" {
            self.position = None;
            return Err(Failure::from_status(
                StatusCode::INTERNAL_SERVER_ERROR,
                event.object.get().as_bytes(),
            ));
        }
        let Some(Converted { name, version, object }) = (self.collection.convert)(event.object.get()) else {
            return Ok(());
        };
        match (event.r#type, object) {
            ("ADDED" | "MODIFIED", Some(object)) => self.send(Change::Applied(name, object)).await,
            ("MODIFIED" | "DELETED", _) => self.send(Change::Deleted(name)).await,
            _ => {}
        }
        if let Some(position) = self.position.as_mut().filter(|_| !version.is_empty()) {
            position.version = version;
        }
        Ok(())
    }

    async fn send(&mut self, change: Change<T>) {
        // `follow` ends when the receiver is gone.
        let _ = self.out.send((self.wrap)(change)).await;
    }

    fn problem(&self, failure: &Failure) -> Problem {
        let message = format!("{} cannot be watched: {failure}", self.collection.what);
        if failure.is(StatusCode::FORBIDDEN) {
            Problem::new(
                "WatchForbidden",
                message,
                "restore the chart's ClusterRole and its binding with helm upgrade",
            )
        } else {
            Problem::new("WatchFailed", message, "look at the logs of the API server and etcd")
        }
    }
}

/// After etcd is restored from a backup, a watch from a later version would wait in silence.
async fn is_in_the_future(link: &Link, position: &Position, selector: &str) -> Result<bool, Failure> {
    let body = link.call(Request::get(format!("{}?limit=1{selector}", position.path)), PAGE_TIMEOUT).await?;
    let text = String::from_utf8_lossy(&body);
    let now = serde_json::from_str::<Page>(&text)?.metadata.resource_version;
    Ok(match (position.version.parse::<u64>(), now.parse::<u64>()) {
        (Ok(ours), Ok(theirs)) => ours > theirs,
        _ => true,
    })
}

fn escape(value: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    value
        .bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}
