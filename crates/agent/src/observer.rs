//! Records flows and serves them, on a thread of its own: however many come, or however many are asked for,
//! no pod and no health check waits. Whatever goes wrong here is a warning.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bootlace_cluster::{Api, Review};
use bootlace_flows::api::Status;
use bootlace_flows::server::{self, Gate};
use bootlace_flows::{Batch, Exporter, Metrics, Recorder, Store, async_trait};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::settings::{Hubble, StaticExport};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use crate::figures::Figures;
use crate::serve::connections::{Slot, Stage, accept};
use crate::serve::http::{BACKLOG, SharedBody, listen, respond, serve};

/// About two ringfuls.
const BATCH_BACKLOG: usize = 16;
const RETRY: Duration = Duration::from_secs(2);
/// Keeps a process on the node from making the agent flood the API server.
const BETWEEN_REVIEWS: Duration = Duration::from_millis(50);

/// The end that the rest of the agent holds.
pub struct Observer {
    /// `None` if flows are off.
    pub batches: Option<mpsc::Sender<Batch>>,
    pub warnings: watch::Receiver<Vec<Problem>>,
}

pub fn start(
    node: &str,
    settings: &Hubble,
    api: Api,
    figures: watch::Sender<Figures>,
) -> io::Result<Observer> {
    if !settings.enabled {
        let idle = (!settings.metrics.enabled.is_empty() || settings.export.r#static.enabled).then(|| {
            Problem::new(
                Reason::BadMetric,
                "hubble.metrics.enabled and hubble.export have no effect",
                "set hubble.enabled: true",
            )
        });
        return Ok(Observer { batches: None, warnings: watch::channel(idle.into_iter().collect()).1 });
    }
    let (metrics, problems) = Metrics::new(settings);
    let store = Store::new(node, settings.event_buffer_capacity as usize, metrics);
    let reviewer = Reviewer { api, node: node.into(), next_turn: Mutex::new(Instant::now()) };
    let ((batches, inbox), (warn, warnings)) = (mpsc::channel(BATCH_BACKLOG), watch::channel(problems));
    if settings.export.r#static.enabled {
        start_export(node, &settings.export.r#static, store.clone(), warn.clone(), figures)?;
    }
    let (runtime, settings) =
        (tokio::runtime::Builder::new_current_thread().enable_all().build()?, settings.clone());
    let work = async move {
        if !settings.metrics.enabled.is_empty() {
            tokio::spawn(serve_metrics(settings.metrics.port, store.clone(), warn.clone()));
        }
        tokio::spawn(serve_flows(settings.port, store.clone(), reviewer, warn));
        record(inbox, Recorder::new(store)).await;
    };
    std::thread::Builder::new().name("observer".into()).spawn(move || runtime.block_on(work))?;
    Ok(Observer { batches: Some(batches), warnings })
}

/// On one more thread, so that a slow disk costs only the file its flows.
fn start_export(
    node: &str,
    settings: &StaticExport,
    store: Arc<Store>,
    warn: watch::Sender<Vec<Problem>>,
    figures: watch::Sender<Figures>,
) -> io::Result<()> {
    let tell = move |problem: Option<(String, &str)>| {
        let problem = problem.map(|(message, fix)| Problem::new(Reason::FlowsNotExported, message, fix));
        warn.send_if_modified(|warnings| {
            let before = warnings.extract_if(.., |warning| warning.reason == Reason::FlowsNotExported).last();
            warnings.extend(problem.clone());
            before != problem
        });
    };
    let exporter = match Exporter::new(settings, node) {
        Ok(exporter) => exporter,
        Err(error) => {
            tell(Some((format!("no flow is exported: {error:#}"), "correct hubble.export.static")));
            return Ok(());
        }
    };
    let path = settings.file_path.clone();
    let report = move |lost, written: io::Result<()>| {
        figures.send_modify(|figures| figures.flows_not_exported += lost);
        let fix = "make room on that file system, or change hubble.export.static.filePath";
        tell(written.err().map(|error| (format!("flows cannot be written to {path}: {error}"), fix)));
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    std::thread::Builder::new()
        .name("export".into())
        .spawn(move || runtime.block_on(exporter.run(store, report)))
        .map(drop)
}

async fn record(mut inbox: mpsc::Receiver<Batch>, mut recorder: Recorder) {
    while let Some(batch) = inbox.recv().await {
        recorder.record(batch);
        // Readers get their turn before the next batch overwrites this one.
        tokio::task::yield_now().await;
    }
}

async fn serve_flows(port: u16, store: Arc<Store>, reviewer: Reviewer, warn: watch::Sender<Vec<Problem>>) {
    let bind = || {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        // Connections inherit it.
        socket.set_nodelay(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
        socket.listen(BACKLOG.into())
    };
    let reviewer = Arc::new(reviewer);
    let converse = |stream, slot| {
        let gate = Arc::new(Reader { reviewer: reviewer.clone(), slot });
        server::serve_connection(stream, store.clone(), gate, server::LEASE)
    };
    accept(open("hubble.port", port, bind, warn).await, converse).await;
}

async fn serve_metrics(port: u16, store: Arc<Store>, warn: watch::Sender<Vec<Problem>>) {
    let listener = open("hubble.metrics.port", port, || listen(port), warn).await;
    let page = SharedBody::default();
    let answer = move |path: &str| match path {
        "/metrics" => respond(
            200,
            "text/plain; version=0.0.4; charset=utf-8",
            page.get(Instant::now().into(), || store.metrics()),
        ),
        _ => respond(404, "text/plain; charset=utf-8", "try /metrics\n"),
    };
    serve(listener, answer).await;
}

/// Waits for the port to be free, as it must while Cilium is being replaced.
async fn open(
    value: &str,
    port: u16,
    bind: impl Fn() -> io::Result<TcpListener>,
    warn: watch::Sender<Vec<Problem>>,
) -> TcpListener {
    let fix = format!("stop the program that holds it, or change {value}");
    loop {
        let outcome = bind();
        warn.send_modify(|warnings| {
            warnings.retain(|warning| warning.fix != fix);
            warnings.extend(outcome.as_ref().err().map(|error| {
                Problem::new(
                    Reason::FlowPortTaken,
                    format!("TCP port {port} cannot be opened for flows: {error}"),
                    &fix,
                )
            }));
        });
        match outcome {
            Ok(listener) => return listener,
            Err(_) => sleep(RETRY).await,
        }
    }
}

/// One connection to the flows' port.
struct Reader {
    reviewer: Arc<Reviewer>,
    slot: Slot,
}

#[async_trait]
impl Gate for Reader {
    async fn admit(&self, token: &str) -> Result<(), Status> {
        self.slot.advance(Stage::Requested);
        self.reviewer.review(token).await.inspect(|()| self.slot.advance(Stage::Authorized))
    }
}

struct Reviewer {
    api: Api,
    node: String,
    next_turn: Mutex<Instant>,
}

impl Reviewer {
    async fn review(&self, token: &str) -> Result<(), Status> {
        let mut turn = self.next_turn.lock().await;
        sleep_until(*turn).await;
        *turn = Instant::now() + BETWEEN_REVIEWS;
        drop(turn);
        match self.api.review_flow_reader(&self.node, token).await {
            Ok(Review::Allowed) => Ok(()),
            Ok(Review::BadToken) => {
                Err(Status::unauthenticated("the token is not valid for this node's flows"))
            }
            Ok(Review::Forbidden(user)) => Err(Status::permission_denied(format!(
                "{user} may not get flows.bootlace.io; the chart's ClusterRoleBinding bootlace-flows allows it"
            ))),
            Err(error) => Err(Status::unavailable(format!("its agent cannot check the token: {error:#}"))),
        }
    }
}
