//! etcd and kube-apiserver with the chart installed, and no nodes.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use bootlace_cluster::operator::ClusterArgs;
use bootlace_cluster::{Api, ApiOptions, Places};
use bootlace_lab::tools;
use bootlace_model::settings::{Current, Settings};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../charts/bootlace");
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const MERGE: &str = "application/merge-patch+json";

pub fn tool(name: &str) -> Command {
    let path = if name == "etcd" { tools::find(name) } else { tools::kubernetes(tools::KUBERNETES, name) };
    Command::new(path.unwrap())
}

pub fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match check().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    };
    tokio::time::timeout(PATIENCE, poll).await.unwrap_or_else(|_| panic!("waited in vain until {what}"))
}

pub fn listed(json: &str) -> Current {
    Current { settings: Settings::from_json(json).unwrap(), problems: Vec::new(), is_listed: true }
}

/// A CA's certificate, and a certificate and key that it issued for the API server's name alone.
pub fn certificates() -> (String, rcgen::Certificate, KeyPair) {
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.distinguished_name.push(rcgen::DnType::CommonName, "kubernetes-ca");
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["kubernetes.default.svc".to_owned()]).unwrap().signed_by(&key, &ca);
    (ca.pem(), leaf.unwrap(), key)
}

pub struct Process(Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id().cast_signed()), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Holds the files. Its processes belong to the test, which may stop them.
pub struct ControlPlane {
    dir: TempDir,
}

pub struct Server {
    pub process: Process,
    pub kubeconfig: PathBuf,
    pub client: kube::Client,
}

impl ControlPlane {
    /// Moves this thread, and all that it starts, into a network with nothing in it but 192.0.2.0/24.
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root for a network namespace");
        for arguments in ["link set lo up", "address add 192.0.2.1/24 dev lo"] {
            run(Command::new(tools::find("ip").unwrap()).args(arguments.split(' '))).unwrap();
        }
        let this = Self { dir: tempfile::tempdir().unwrap() };
        let (ca, certificate, key) = certificates();
        this.write("ca.crt", &ca);
        this.write("server.crt", &certificate.pem());
        this.write("server.key", &key.serialize_pem());
        this.write("server.pub", &key.public_key_pem());
        this.write("tokens.csv", "admin-token,admin,1,system:masters");
        this
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    fn spawn(&self, program: &str, arguments: &str) -> Process {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = tool(program);
        command.args(arguments.split_whitespace()).current_dir(self.dir.path()).stderr(log);
        Process(command.spawn().unwrap())
    }

    pub fn etcd(&self, data: &str) -> Process {
        self.spawn("etcd", &format!("--data-dir {data}"))
    }

    pub fn kubeconfig(&self, name: &str, server: &str, token: &str) -> PathBuf {
        let cluster = json!({
            "server": server, "certificate-authority": self.path("ca.crt"), "tls-server-name": "kubernetes.default.svc"
        });
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        });
        self.write(name, &config.to_string())
    }

    /// Listens on `bind`, and advertises 192.0.2.`number`.
    pub async fn server(&self, number: u8, bind: &str, flags: &str) -> Server {
        let process = self.spawn(
            "kube-apiserver",
            &format!(
                "--etcd-servers=http://127.0.0.1:2379 --bind-address={bind} --advertise-address=192.0.2.{number} \
                 --tls-cert-file=server.crt --tls-private-key-file=server.key --token-auth-file=tokens.csv \
                 --service-account-key-file=server.pub --service-account-signing-key-file=server.key \
                 --service-account-issuer=test --service-cluster-ip-range=10.43.0.0/16 \
                 --authorization-mode=RBAC --anonymous-auth=false --allow-privileged {flags}"
            ),
        );
        let url = format!("https://192.0.2.{number}:6443");
        let kubeconfig = self.kubeconfig(&format!("admin-{number}.conf"), &url, "admin-token");
        let args = ClusterArgs { kubeconfig: Some(kubeconfig.clone()), ..ClusterArgs::default() };
        let client =
            eventually("the API server answers", async || args.connect_or(&[], "").await.ok()).await.client;
        let server = Server { process, kubeconfig, client };
        eventually("the API server is ready", async || server.call("GET", "/readyz", Value::Null).await.ok())
            .await;
        server
    }

    /// Makes a Node and an agent's Pod, both called `node`, and the files that its kubelet would project.
    pub async fn enrol(&self, server: &Server, node: &str) -> ApiOptions {
        server.add_node(node).await;
        let containers = json!([{"name": "agent", "image": "none"}]);
        let spec = json!({"nodeName": node, "serviceAccountName": "bootlace", "containers": containers});
        server
            .create("/api/v1/namespaces/kube-system/pods", json!({"metadata": {"name": node}, "spec": spec}))
            .await;
        let bound = json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": node}}});
        let token =
            server.create("/api/v1/namespaces/kube-system/serviceaccounts/bootlace/token", bound).await;
        self.write(&format!("{node}/token"), token["status"]["token"].as_str().unwrap());
        fs::copy(self.path("ca.crt"), self.path(node).join("ca.crt")).unwrap();
        ApiOptions {
            hint_host: "192.0.2.1".into(),
            hint_port: None,
            service_account_dir: self.path(node),
            state_dir: self.path(node).join("state"),
        }
    }

    /// A plain client with the rights of the agent enrolled on `node`.
    pub async fn client_of(&self, node: &str) -> kube::Client {
        let token = fs::read_to_string(self.path(node).join("token")).unwrap();
        let kubeconfig = Some(self.kubeconfig("agent.conf", "https://192.0.2.1:6443", &token));
        ClusterArgs { kubeconfig, ..ClusterArgs::default() }.connect_or(&[], "").await.unwrap().client
    }

    pub async fn agent(&self, server: &Server, node: &str) -> Api {
        Api::start_in(self.enrol(server, node).await, Places::default()).unwrap()
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.path("log")).unwrap_or_default();
            log.lines().rev().take(10).for_each(|line| eprintln!("{line:.300}"));
        }
    }
}

impl Server {
    pub fn install(&self, arguments: &[&str]) {
        let mut helm = tool("helm");
        helm.args(["upgrade", "--install", "-n", "kube-system", "bootlace", CHART]).args(arguments);
        run(helm.env("KUBECONFIG", &self.kubeconfig)).unwrap();
    }

    pub async fn call(&self, method: &str, path: &str, body: Value) -> kube::Result<Value> {
        call(&self.client, method, path, body).await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call("GET", path, Value::Null).await.unwrap()
    }

    pub async fn create(&self, path: &str, object: Value) -> Value {
        self.call("POST", path, object).await.unwrap()
    }

    pub async fn delete(&self, path: &str) {
        self.call("DELETE", path, json!({"gracePeriodSeconds": 0})).await.unwrap();
    }

    pub async fn add_node(&self, name: &str) {
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        self.create("/api/v1/nodes", json!({"metadata": {"name": name}, "status": status})).await;
    }

    pub async fn add_service(&self, name: &str) {
        let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}});
        self.create("/api/v1/namespaces/default/services", service).await;
    }
}

pub async fn call(client: &kube::Client, method: &str, path: &str, body: Value) -> kube::Result<Value> {
    let content_type = if method == "PATCH" { MERGE } else { "application/json" };
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    let request = hyper::Request::builder().method(method).uri(path).header("content-type", content_type);
    let text = client.request_text(request.body(body).unwrap()).await?;
    Ok(serde_json::from_str(&text).unwrap_or_default())
}
