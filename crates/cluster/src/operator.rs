//! The way to the cluster for commands that an operator runs.
//!
//! It follows kubectl. On a server node it also works when the VIP or load balancer is down, by
//! turning to the distribution's own kubeconfig and the local API server.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const ADMIN_KUBECONFIGS: [&str; 4] = [
    "/etc/rancher/rke2/rke2.yaml",
    "/etc/rancher/k3s/k3s.yaml",
    "/etc/kubernetes/admin.conf",
    "/var/lib/k0s/pki/admin.conf",
];
const LOCAL_SERVER: &str = "https://127.0.0.1:6443";

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or a server node's own]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// The API server's address, in place of the kubeconfig's
    #[arg(long, value_name = "URL")]
    pub server: Option<String>,
    /// The namespace that Bootlace runs in [default: wherever it is found]
    #[arg(short, long, value_name = "NAME")]
    pub namespace: Option<String>,
}

pub struct Connection {
    pub client: Client,
    /// The URL of the server that answered.
    pub server: String,
    /// Where the credentials came from.
    pub source: String,
    /// What failed before this worked.
    pub tried: Vec<Attempt>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attempt {
    /// A kubeconfig's path, or words for where credentials were sought.
    pub source: String,
    /// `None` if it failed before any server was dialled.
    pub server: Option<String>,
    pub failure: String,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.server {
            Some(server) => write!(f, "{server} (from {}): {}", self.source, self.failure),
            None => write!(f, "{}: {}", self.source, self.failure),
        }
    }
}

#[derive(Debug)]
pub struct Unreachable {
    pub tried: Vec<Attempt>,
}

impl std::error::Error for Unreachable {}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "cannot reach the cluster. Tried:")?;
        self.tried.iter().try_for_each(|attempt| writeln!(f, "  {attempt}"))?;
        write!(f, "Pass --kubeconfig or --server, or run this as root on a server node.")
    }
}

impl ClusterArgs {
    pub async fn connect(&self) -> Result<Connection, Unreachable> {
        self.connect_or(&ADMIN_KUBECONFIGS.map(Path::new), LOCAL_SERVER).await
    }

    /// Like [`Self::connect`], with other places to fall back on.
    pub async fn connect_or(&self, admin_files: &[&Path], local: &str) -> Result<Connection, Unreachable> {
        let mut search = Search::default();
        let own = match self.own_config().await {
            Some((source, loaded)) => match search.loaded(&source, loaded) {
                Some(config) => Some((source, config)),
                // The operator meant some cluster, and nothing shows that it is this node's.
                None => return Err(Unreachable { tried: search.tried }),
            },
            None => {
                search.note("kubeconfig", None, "$KUBECONFIG is unset and ~/.kube/config does not exist");
                None
            }
        };
        if let Some((source, config)) = &own
            && let Some(connection) = search.dial(source, config.clone(), self.server.as_deref()).await
        {
            return Ok(connection);
        }
        let may_fall_back = own.is_none() || self.server.is_none();
        for path in admin_files.iter().filter(|path| may_fall_back && path.try_exists().unwrap_or(true)) {
            let source = path.display().to_string();
            let Some(admin) = search.loaded(&source, load(Kubeconfig::read_from(path), None).await) else {
                continue;
            };
            // An operator's own credentials are kept: a server that is down grants no extra rights.
            let (source, config) = match &own {
                Some((source, config)) if shares_a_ca(config, &admin) => (source, config),
                Some(_) => continue,
                None => (&source, &admin),
            };
            let stated = admin.cluster_url.to_string();
            let servers = self.server.as_deref().map_or(vec![stated.as_str(), local], |server| vec![server]);
            for server in servers {
                if let Some(connection) = search.dial(source, config.clone(), Some(server)).await {
                    return Ok(connection);
                }
            }
        }
        Err(Unreachable { tried: search.tried })
    }

    /// What kubectl would use, if anything.
    async fn own_config(&self) -> Option<(String, anyhow::Result<Config>)> {
        let variable = std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty());
        let home = std::env::home_dir().map(|home| home.join(".kube/config")).filter(|path| path.exists());
        let (source, file) = match (&self.kubeconfig, variable, home) {
            (Some(path), ..) => (path.display().to_string(), Kubeconfig::read_from(path)),
            (None, Some(paths), _) => (paths.display().to_string(), Kubeconfig::read()),
            (None, None, Some(path)) => (path.display().to_string(), Kubeconfig::read_from(path)),
            (None, None, None) => {
                if let Some(context) = &self.context {
                    return Some(("kubeconfig".into(), Err(anyhow::anyhow!("none has context {context:?}"))));
                }
                return Some(("the pod's service account".into(), Ok(Config::incluster().ok()?)));
            }
        };
        Some((source, load(file, self.context.clone()).await))
    }
}

pub(crate) async fn load(
    file: Result<Kubeconfig, kube::config::KubeconfigError>,
    context: Option<String>,
) -> anyhow::Result<Config> {
    // The parser's message quotes the file, which holds keys.
    let file = file.map_err(|error| match error {
        kube::config::KubeconfigError::Parse(_) => anyhow::anyhow!("it is not a valid kubeconfig"),
        other => other.into(),
    })?;
    Ok(Config::from_custom_kubeconfig(file, &KubeConfigOptions { context, ..Default::default() }).await?)
}

fn shares_a_ca(a: &Config, b: &Config) -> bool {
    a.root_cert.iter().flatten().any(|ca| b.root_cert.iter().flatten().any(|other| other == ca))
}

#[derive(Default)]
struct Search {
    tried: Vec<Attempt>,
}

impl Search {
    fn note(&mut self, source: &str, server: Option<String>, failure: &str) {
        self.tried.push(Attempt { source: source.into(), server, failure: failure.into() });
    }

    fn loaded(&mut self, source: &str, config: anyhow::Result<Config>) -> Option<Config> {
        config.map_err(|error| self.note(source, None, &error.root_cause().to_string())).ok()
    }

    async fn dial(&mut self, source: &str, config: Config, elsewhere: Option<&str>) -> Option<Connection> {
        let url = elsewhere.map_or_else(|| config.cluster_url.to_string(), str::to_owned);
        let server = Some(url.trim_end_matches('/').to_owned());
        if self.tried.iter().any(|attempt| attempt.server == server && attempt.source == source) {
            return None;
        }
        match answering(config, elsewhere).await {
            Ok(client) => {
                let tried = std::mem::take(&mut self.tried);
                Some(Connection { client, server: server?, source: source.into(), tried })
            }
            Err(error) => {
                self.note(source, server, &error.root_cause().to_string());
                None
            }
        }
    }
}

/// Names the TLS provider, as rustls panics if a build happens to hold two.
pub fn client(config: Config) -> kube::Result<Client> {
    let _ = crate::account::crypto_provider().install_default();
    Client::try_from(config)
}

async fn answering(mut config: Config, elsewhere: Option<&str>) -> anyhow::Result<Client> {
    if let Some(server) = elsewhere {
        let scheme = if server.contains("://") { "" } else { "https://" };
        let url: hyper::Uri = format!("{scheme}{server}").parse()?;
        anyhow::ensure!(url.scheme_str() == Some("https"), "credentials are sent over https only");
        if url != config.cluster_url {
            // A certificate need not list this address, but every API server's lists this name.
            config.tls_server_name = Some("kubernetes.default.svc".into());
            config.proxy_url = None;
            config.cluster_url = url;
        }
    }
    config.connect_timeout = Some(ANSWER_TIMEOUT);
    let client = client(config)?;
    match tokio::time::timeout(ANSWER_TIMEOUT, client.apiserver_version()).await {
        Ok(answer) => answer.map(|_| client).map_err(Into::into),
        Err(_) => anyhow::bail!("no answer within {} s", ANSWER_TIMEOUT.as_secs()),
    }
}
