//! Finding a server, leaving it, and missing nothing in between.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::mem::{Discriminant, discriminant};
use std::ops::Range;
use std::process::Command;
use std::sync::Arc;

use bootlace_cluster::operator::ClusterArgs;
use bootlace_cluster::{Api, ApiOptions, Freshness, Places};
use bootlace_model::objects::{Change, Update};
use bootlace_model::reason::Reason;
use bootlace_model::report::ApiPath;
use bootlace_model::report::ApiState;
use futures::stream::{self, StreamExt};
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;

use crate::control_plane::{ControlPlane, PATIENCE, Process, Server, certificates, eventually, run};

async fn state_when(api: &Api, wanted: impl FnMut(&ApiState) -> bool) -> ApiState {
    let mut states = api.state();
    let state = timeout(PATIENCE, states.wait_for(wanted)).await;
    state.unwrap_or_else(|_| panic!("stuck at {:?}", *api.state().borrow())).unwrap().clone()
}

async fn path_of(api: &Api) -> String {
    let ApiPath { address, found_by } = state_when(api, |state| state.path.is_ok()).await.path.unwrap();
    format!("{address} by {found_by}")
}

/// A server with the right name from another CA. Says of each handshake whether the client finished it.
async fn stranger(address: &str) -> mpsc::UnboundedReceiver<bool> {
    let (_, certificate, key) = certificates();
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    #[allow(deprecated, reason = "the only provider is ring")]
    let config =
        ServerConfig::builder().with_no_client_auth().with_single_cert(vec![certificate.into()], key);
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = TcpListener::bind(address).await.unwrap();
    let (sender, handshakes) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let _ = sender.send(acceptor.accept(stream).await.is_ok());
        }
    });
    handshakes
}

#[tokio::test]
async fn each_source_leads_to_the_server() {
    let plane = ControlPlane::new();
    let _etcd = plane.etcd("etcd");
    let server = plane.server(1, "0.0.0.0", "").await;
    server.install(&[]);
    let enrolled = plane.enrol(&server, "a").await;
    let start = |state: &str, hint: &str, places: Places| {
        let options = ApiOptions { hint_host: hint.into(), state_dir: plane.path(state), ..enrolled.clone() };
        Api::start_in(options, places).unwrap()
    };
    let mut handshakes = stranger("127.0.0.1:7445").await;
    let loopback = |ports: &[u16]| Places { loopback_ports: ports.into(), ..Places::default() };

    let api = start("0", "192.0.2.7:1", loopback(&[7445]));
    let state =
        state_when(&api, |state| state.path.as_ref().is_err_and(|why| why.reason == Reason::ApiNotFound))
            .await;
    assert_eq!(
        state.path.unwrap_err().message,
        "no API server answers: 192.0.2.7:1 (k8sServiceHost): connection refused; \
         localhost:7445 (a loopback port): its certificate is not from this cluster's CA"
    );
    assert_eq!(handshakes.recv().await, Some(false), "a request, and so the token, needs a handshake");

    let api = start("1", "192.0.2.7:1", loopback(&[7445, 6443]));
    assert!(path_of(&api).await.ends_with(":6443 by a loopback port"));
    let state = state_when(&api, |state| state.server.is_some() && !state.warnings.is_empty()).await;
    assert_eq!(
        (state.server, state.warnings[0].reason.clone()),
        (Some([192, 0, 2, 1].into()), Reason::WrongApiHint)
    );
    assert_eq!(path_of(&start("1", "", Places::default())).await, "192.0.2.1:6443 by the saved endpoints");

    plane.kubeconfig("root/etc/kubernetes/kubelet.conf", "https://192.0.2.3:6443", "not used");
    let api =
        start("2", "kubernetes.default.svc", Places { root: Some(plane.path("root")), ..Places::default() });
    assert_eq!(path_of(&api).await, "192.0.2.3:6443 by the kubelet's kubeconfig");
    assert!(api.state().borrow().warnings[0].message.contains("only once the pod network is up"));

    let api = start("3", "", Places { cluster_ip: "192.0.2.4:6443".parse().ok(), ..Places::default() });
    assert_eq!(path_of(&api).await, "192.0.2.4:6443 by the ClusterIP");

    let token = fs::read_to_string(plane.path("a/token")).unwrap();
    plane.write("a/token", "expired");
    let api = start("4", "192.0.2.5", Places::default());
    state_when(&api, |state| state.path.as_ref().is_err_and(|why| why.message.contains("HTTP 401"))).await;
    plane.write("a/token", &token);
    assert_eq!(path_of(&api).await, "192.0.2.5:6443 by k8sServiceHost");

    // An operator's kubeconfig names a VIP that is down.
    let admin = plane.kubeconfig("admin.conf", "https://192.0.2.7:1", "admin-token");
    let mut args = ClusterArgs { kubeconfig: Some(admin.clone()), ..ClusterArgs::default() };
    let connection = args.connect_or(&[&admin], "https://127.0.0.1:6443").await.unwrap();
    assert_eq!((&*connection.server, connection.tried.len()), ("https://127.0.0.1:6443", 1));
    // One for another cluster must not lead to this one.
    plane.write("other.crt", &certificates().0);
    let text = fs::read_to_string(&admin).unwrap().replace("ca.crt", "other.crt");
    args.kubeconfig = Some(plane.write("other.conf", &text));
    let tried = args.connect_or(&[&admin], "https://127.0.0.1:6443").await.err().unwrap().tried;
    assert_eq!(tried.len(), 1, "{tried:?}");
}

/// The names that an agent believes in.
#[derive(Default)]
struct View {
    nodes: BTreeSet<String>,
    services: BTreeSet<String>,
    slices: BTreeSet<String>,
    ranges: BTreeSet<String>,
    pods: BTreeSet<String>,
    listed: HashSet<Discriminant<Update>>,
}

impl View {
    async fn until(&mut self, updates: &mut mpsc::Receiver<Update>, wanted: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !wanted(self) {
            let update = timeout_at(deadline, updates.recv()).await;
            let update = update.unwrap_or_else(|_| panic!("stuck at {:?}", self.services)).unwrap();
            // Each kind's first update is its list.
            self.listed.insert(discriminant(&update));
            match update {
                Update::Nodes(change) => apply(&mut self.nodes, change),
                Update::Services(change) => apply(&mut self.services, change),
                Update::ServiceRanges(change) => apply(&mut self.ranges, change),
                Update::Pods(change) => apply(&mut self.pods, change),
                Update::Slices(change) => apply(&mut self.slices, change),
                _ => {}
            }
        }
    }

    fn has_every_kind(&self) -> bool {
        self.listed.len() == 10
    }

    fn has_services(&self, names: [&str; 2]) -> bool {
        self.services.iter().eq(names)
    }
}

fn apply<T>(names: &mut BTreeSet<String>, change: Change<T>) {
    match change {
        Change::Applied(name, _) => drop(names.insert(name.name.into())),
        Change::Deleted(name) => drop(names.remove(&*name.name)),
        Change::Listed(all) => *names = all.into_iter().map(|(name, _)| name.name.into()).collect(),
    }
}

#[tokio::test]
async fn a_first_list_from_the_cache_is_whole_and_its_watch_goes_on() {
    const OVER_A_PAGE: usize = 520;
    let plane = ControlPlane::new();
    let _etcd = plane.etcd("etcd");
    let server = plane.server(1, "192.0.2.1", "").await;
    server.install(&[]);
    for n in 0..OVER_A_PAGE {
        let metadata = json!({"name": format!("web-{n}"), "labels": {"kubernetes.io/service-name": "web"}});
        let slice = json!({"metadata": metadata, "addressType": "IPv4", "endpoints": []});
        server.create("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", slice).await;
    }
    let pages_from_the_cache = async || {
        let request = hyper::Request::get("/metrics").body(Vec::new()).unwrap();
        let metrics = server.client.request_text(request).await.unwrap();
        let is_ours =
            |line: &&str| line.starts_with("apiserver_cache_list_total") && line.contains("endpointslices");
        metrics
            .lines()
            .filter(is_ours)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap())
            .sum::<u32>()
    };
    let (api, before) = (plane.agent(&server, "a").await, pages_from_the_cache().await);

    let (mut updates, mut view) = (api.watch(Freshness::Cached), View::default());
    let ours = |view: &View| view.slices.iter().filter(|name| name.starts_with("web-")).count();
    view.until(&mut updates, |view| view.has_every_kind() && ours(view) == OVER_A_PAGE).await;
    assert!(pages_from_the_cache().await >= before + 2);
    server.add_service("new").await;
    view.until(&mut updates, |view| view.has_services(["kubernetes", "new"])).await;
}

/// So many that no periodic list of them comes within a test's patience.
const NODES: usize = 240;

/// A few at a time: each takes a connection, and a busy machine cannot make hundreds at once.
async fn add_nodes(server: &Server, numbers: Range<usize>) {
    stream::iter(numbers).for_each_concurrent(8, async |n| server.add_node(&format!("n{n}")).await).await;
}

#[tokio::test]
async fn no_change_is_missed_through_a_hang_and_a_restore() {
    let plane = ControlPlane::new();
    let etcd = plane.etcd("etcd");
    let first = plane.server(1, "192.0.2.1", "").await;
    first.install(&[]);
    first.add_service("old").await;
    plane.enrol(&first, "b").await;
    add_nodes(&first, 0..NODES).await;
    let api = plane.agent(&first, "a").await;
    run(Command::new("cp").arg("-a").arg(plane.path("etcd")).arg(plane.path("backup"))).unwrap();

    let (mut updates, mut view) = (api.watch(Freshness::Current), View::default());
    view.until(&mut updates, View::has_every_kind).await;
    assert_eq!((view.nodes.len(), view.ranges.len()), (NODES + 2, 1), "the Nodes fill three pages");
    assert!(view.has_services(["kubernetes", "old"]) && view.pods.iter().eq(["a", "b"]));

    // With nowhere else to go, a pause is reported and then forgiven.
    first.process.signal(Signal::SIGSTOP);
    state_when(&api, |state| state.path.is_err()).await;
    first.process.signal(Signal::SIGCONT);
    assert_eq!(path_of(&api).await, "192.0.2.1:6443 by k8sServiceHost");

    let second = plane.server(2, "192.0.2.2", "--disable-http2-serving --shutdown-delay-duration=1h").await;
    let saved = async || fs::read_to_string(plane.path("a/state/api-endpoints.json")).ok();
    eventually("both servers are known", async || saved().await.filter(|text| text.contains("192.0.2.2")))
        .await;
    first.process.signal(Signal::SIGSTOP);
    second.delete("/api/v1/namespaces/default/services/old").await;
    second.add_service("new").await;
    view.until(&mut updates, |view| view.has_services(["kubernetes", "new"])).await;
    assert_eq!(path_of(&api).await, "192.0.2.2:6443 by the kubernetes EndpointSlices");
    assert_eq!(api.state().borrow().failovers, 1);

    // During its shutdown delay a server still answers, but is not ready.
    first.process.signal(Signal::SIGCONT);
    second.process.signal(Signal::SIGTERM);
    state_when(&api, |state| state.path.as_ref().is_ok_and(|path| path.address == "192.0.2.1:6443")).await;

    // The agent's position must lie well beyond anything that the restored etcd reaches by itself.
    add_nodes(&second, NODES..NODES + 100).await;
    second.add_service("last").await;
    second.delete("/api/v1/namespaces/default/services/new").await;
    view.until(&mut updates, |view| view.has_services(["kubernetes", "last"])).await;
    drop((first, second, etcd));
    state_when(&api, |state| state.path.is_err()).await;
    let etcd = plane.etcd("backup");
    // Lists come from etcd, whichever version that has.
    let flags = "--emulated-version=1.32 --feature-gates=ConsistentListFromCache=false";
    let first = plane.server(1, "192.0.2.1", flags).await;
    view.until(&mut updates, |view| view.has_services(["kubernetes", "old"]) && view.ranges.is_empty()).await;

    // From here on the API server is not restarted, so its cache keeps what each restore undoes.
    let mut scene = Restores { plane: &plane, server: &first, updates, view };
    let is_told = |state: &ApiState| state.warnings.iter().any(|warning| warning.message.contains("restore"));

    // The agent's connection stays up.
    scene.diverge(&etcd, "backup", "n1").await;
    drop(etcd);
    let etcd = plane.etcd("before-n1");
    scene.until_undone("n1").await;
    state_when(&api, is_told).await;
    scene.write(2 * REVISIONS_LOST).await;
    state_when(&api, |state| !is_told(state)).await;

    // The agent is away until the lost revisions have been used again.
    scene.diverge(&etcd, "before-n1", "n2").await;
    let token = fs::read_to_string(plane.path("a/token")).unwrap();
    plane.write("a/token", "expired");
    state_when(&api, |state| state.path.is_err()).await;
    drop(etcd);
    let _etcd = plane.etcd("before-n2");
    scene.write(2 * REVISIONS_LOST).await;
    plane.write("a/token", &token);
    scene.until_undone("n2").await;
}

/// More than an idle API server writes within a test's patience.
const REVISIONS_LOST: usize = 50;

struct Restores<'a> {
    plane: &'a ControlPlane,
    server: &'a Server,
    updates: mpsc::Receiver<Update>,
    view: View,
}

impl Restores<'_> {
    /// Backs etcd up. Then the agent sees a Node deleted, and a Node and a Service created.
    async fn diverge(&mut self, etcd: &Process, data: &str, node: &str) {
        etcd.signal(Signal::SIGSTOP);
        run(Command::new("cp")
            .arg("-a")
            .arg(self.plane.path(data))
            .arg(self.plane.path(&format!("before-{node}"))))
        .unwrap();
        etcd.signal(Signal::SIGCONT);

        let ghost = format!("ghost-{node}");
        self.write(REVISIONS_LOST).await;
        self.server.delete(&format!("/api/v1/nodes/{node}")).await;
        self.server.add_node(&ghost).await;
        self.server.add_service(&ghost).await;
        let has_diverged = |view: &View| view.nodes.contains(&ghost) && view.services.contains(&ghost);
        self.view.until(&mut self.updates, has_diverged).await;
    }

    async fn until_undone(&mut self, node: &str) {
        let is_undone = |view: &View| {
            view.nodes.contains(node)
                && view.nodes.len() == NODES + 2
                && view.has_services(["kubernetes", "old"])
        };
        self.view.until(&mut self.updates, is_undone).await;
    }

    /// Moves etcd's revision on, with objects that no agent watches.
    async fn write(&self, revisions: usize) {
        let (path, filler) =
            ("/api/v1/namespaces/default/configmaps", json!({"metadata": {"generateName": "filler-"}}));
        for _ in 0..revisions {
            eventually("etcd takes writes", async || {
                self.server.call("POST", path, filler.clone()).await.ok()
            })
            .await;
        }
    }
}
