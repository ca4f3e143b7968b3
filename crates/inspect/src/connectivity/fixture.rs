//! The namespace in which the probes run, and the objects in it.

use std::fmt::Debug;
use std::net::IpAddr;
use std::time::Duration;

use bootlace_model::lb_ipam::CLASS as LOAD_BALANCER_CLASS;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::settings::CONFIG_MAP;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{
    ConfigMap, Event, Namespace, Pod, PodSpec, Secret, Service, ServiceAccount,
};
use kube::api::{DeleteParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::Progress;
use crate::installation::{AGENT_CONTAINER, ask, in_words, list};
use crate::probe::PORT;

const NAME: &str = "bootlace-connectivity";
const ACCOUNT: &str = "probe";
const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// Longer than it takes another agent to become the one that assigns.
const ASSIGNMENT_TIMEOUT: Duration = Duration::from_secs(30);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Fixture {
    client: Client,
    pub namespace: String,
    agents: DaemonSet,
    /// Pods end by themselves after this, even if the command is killed.
    lifetime: Duration,
    progress: Progress,
}

impl Fixture {
    /// Creates nothing yet. The name is chosen here, so that an interrupted creation can be undone.
    pub fn new(client: Client, agents: DaemonSet, lifetime: Duration, progress: Progress) -> Self {
        let namespace = format!("{NAME}-{:06x}", fastrand::u32(..1 << 24));
        Self { client, namespace, agents, lifetime, progress }
    }

    pub async fn open(&self) -> Result<(), Problem> {
        // The host's side is tested from pods on the host's network, which only this level admits.
        let labels =
            json!({"app.kubernetes.io/name": NAME, "pod-security.kubernetes.io/enforce": "privileged"});
        let namespace = json!({"metadata": {"name": self.namespace, "labels": labels}});
        create(Api::<Namespace>::all(self.client.clone()), namespace).await?;
        create(self.api::<ServiceAccount>(), json!({"metadata": {"name": ACCOUNT}})).await?;
        let secrets =
            Api::<Secret>::namespaced(self.client.clone(), &self.agents.namespace().unwrap_or_default());
        for reference in
            self.template().and_then(|spec| spec.image_pull_secrets.as_ref()).into_iter().flatten()
        {
            let name = &reference.name;
            // As for the agents, a missing secret matters only if the pull fails without it.
            if let Some(secret) = ask(&format!("read pull secret {name}"), secrets.get_opt(name)).await? {
                let copy = json!({"metadata": {"name": name}, "type": secret.type_, "data": secret.data});
                create(self.api::<Secret>(), copy).await?;
            }
        }
        Ok(())
    }

    /// Starts `bootlace probe` with these arguments, from the agents' own image.
    pub async fn start(&self, name: &str, node: &str, on_host: bool, args: [&str; 2]) -> Result<(), Problem> {
        let agent =
            self.template().and_then(|spec| spec.containers.iter().find(|it| it.name == AGENT_CONTAINER));
        let container = json!({
            "name": "probe",
            "image": agent.map(|agent| &agent.image),
            "imagePullPolicy": agent.map(|agent| &agent.image_pull_policy),
            "command": ["/usr/bin/bootlace", "probe"],
            "args": args,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": 65532,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
            },
        });
        let is_pod_client = !on_host && args[0] == "run";
        let spec = json!({
            "nodeName": node,
            "hostNetwork": on_host,
            "containers": [container],
            "imagePullSecrets": self.template().map(|spec| &spec.image_pull_secrets),
            "serviceAccountName": ACCOUNT,
            "automountServiceAccountToken": is_pod_client,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": self.lifetime.as_secs().min(i32::MAX as u64),
            "terminationGracePeriodSeconds": 1,
            "enableServiceLinks": false,
            "dnsPolicy": if is_pod_client { "ClusterFirst" } else { "Default" },
            "dnsConfig": {"options": [{"name": "timeout", "value": "1"}, {"name": "attempts", "value": "1"}]},
            "tolerations": [{"operator": "Exists"}],
        });
        let pod = json!({"metadata": {"name": name, "labels": {"probe": name}}, "spec": spec});
        create(self.api::<Pod>(), pod).await.map(drop)
    }

    /// A NodePort Service for one pod, in every family that the cluster has.
    pub async fn expose(&self, pod: &str) -> Result<Service, Problem> {
        create(self.api(), json!({"metadata": {"name": pod}, "spec": service_spec("NodePort", pod)})).await
    }

    /// Borrows addresses from Bootlace's pools for one pod. The inner error says why there are none.
    pub async fn balance(&self, pod: &str) -> Result<Result<Vec<IpAddr>, String>, Problem> {
        let mut spec = service_spec("LoadBalancer", pod);
        // With our class, no cloud makes a load balancer for it.
        spec["loadBalancerClass"] = LOAD_BALANCER_CLASS.into();
        create(self.api::<Service>(), json!({"metadata": {"name": "balanced"}, "spec": spec})).await?;
        let began = Instant::now();
        while began.elapsed() < ASSIGNMENT_TIMEOUT {
            let service = ask("read a Service", self.api::<Service>().get("balanced")).await?;
            let status = service.status.unwrap_or_default();
            let ingress = status.load_balancer.and_then(|it| it.ingress).unwrap_or_default();
            let addresses: Vec<_> = ingress.iter().filter_map(|it| it.ip.as_ref()?.parse().ok()).collect();
            match status.conditions.unwrap_or_default().first() {
                Some(condition) if addresses.is_empty() => return Ok(Err(condition.message.clone())),
                Some(_) => return Ok(Ok(addresses)),
                None => sleep(POLL_INTERVAL).await,
            }
        }
        Err(Problem::new(
            Reason::PoolFailed,
            "no agent gives a LoadBalancer Service its address",
            "run `bootlace status`",
        ))
    }

    pub async fn has_pools(&self) -> Result<bool, Problem> {
        let maps =
            Api::<ConfigMap>::namespaced(self.client.clone(), &self.agents.namespace().unwrap_or_default());
        let settings = ask("read the settings", maps.get_opt(CONFIG_MAP)).await?;
        let value = settings.and_then(|it| serde_json::from_str::<Value>(it.data?.get("loadBalancer")?).ok());
        Ok(value.is_some_and(|value| value["pools"][0] != Value::Null))
    }

    /// Every distribution keeps it in `kube-system`, under CoreDNS's name or that of its forerunner.
    pub async fn has_dns(&self) -> Result<bool, Problem> {
        let services =
            list("Services", &Api::<Service>::namespaced(self.client.clone(), "kube-system"), "").await?;
        let is_dns = |name: &String| name.contains("kube-dns") || name.contains("coredns");
        Ok(services.iter().any(|it| is_dns(&it.name_any()) || it.labels().get("k8s-app").is_some_and(is_dns)))
    }

    /// Waits until the named pods are settled or the time is up, and returns all pods as they are then.
    pub async fn wait(
        &self,
        what: &str,
        names: &[String],
        is_settled: fn(&Pod) -> bool,
        limit: Duration,
    ) -> Result<Vec<Pod>, Problem> {
        let began = Instant::now();
        let mut shown = None;
        loop {
            let pods = list("the probe pods", &self.api::<Pod>(), "").await?;
            let settled =
                pods.iter().filter(|pod| names.contains(&pod.name_any()) && is_settled(pod)).count();
            if shown.replace(settled) != Some(settled) {
                (self.progress)(&format!("  {what}: {settled} of {}", names.len()));
            }
            if settled == names.len() || began.elapsed() >= limit {
                return Ok(pods);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Why a pod did not do its job. Only an Event tells of a network that could not be set up.
    pub async fn failure_of(&self, pod: Option<&Pod>) -> String {
        let Some(pod) = pod else { return "it was deleted".into() };
        let status = pod.status.clone().unwrap_or_default();
        let state = status.container_statuses.into_iter().flatten().find_map(|container| container.state);
        let state = state.unwrap_or_default();
        if let Some(end) = state.terminated {
            return in_words(end.reason.as_deref(), end.message.as_deref());
        }
        let events = list("Events", &self.api::<Event>(), "").await.unwrap_or_default();
        let is_ours = |event: &Event| {
            event.involved_object.uid == pod.uid() && event.type_.as_deref() == Some("Warning")
        };
        match (events.into_iter().rfind(is_ours), state.waiting) {
            (Some(event), _) => in_words(event.reason.as_deref(), event.message.as_deref()),
            (None, Some(waiting)) => in_words(waiting.reason.as_deref(), waiting.message.as_deref()),
            (None, None) if status.start_time.is_none() => "the node's kubelet has not taken it up".into(),
            (None, None) => in_words(status.phase.as_deref(), status.message.as_deref()),
        }
    }

    /// Once this has succeeded, the cluster finishes the removal by itself.
    pub async fn remove(&self) -> Result<(), Problem> {
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let delete = async {
            match namespaces.delete(&self.namespace, &DeleteParams::default()).await {
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
                answer => answer.map(drop),
            }
        };
        let fix = format!("run `kubectl delete namespace {}`", self.namespace);
        ask("remove the probes' namespace", delete).await.map_err(|problem| Problem { fix, ..problem })?;
        // With any grace period, a pod on a node that is down would keep the namespace for ever.
        let (pods, all) = (self.api::<Pod>(), Default::default());
        let _ = ask(
            "remove the probe pods",
            pods.delete_collection(&DeleteParams::default().grace_period(0), &all),
        )
        .await;
        Ok(())
    }

    pub async fn gone(&self) -> bool {
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let poll = async {
            while !matches!(namespaces.get_opt(&self.namespace).await, Ok(None)) {
                sleep(POLL_INTERVAL).await;
            }
        };
        tokio::time::timeout(REMOVAL_TIMEOUT, poll).await.is_ok()
    }

    fn template(&self) -> Option<&PodSpec> {
        self.agents.spec.as_ref()?.template.spec.as_ref()
    }

    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}

fn service_spec(kind: &str, pod: &str) -> Value {
    let port = |protocol: &str| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": PORT});
    json!({
        "type": kind,
        "ipFamilyPolicy": "PreferDualStack",
        "selector": {"probe": pod},
        "ports": [port("TCP"), port("UDP")],
    })
}

async fn create<K>(api: Api<K>, object: Value) -> Result<K, Problem>
where
    K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
{
    let request = async {
        let object = serde_json::from_value(object).map_err(kube::Error::SerdeError)?;
        api.create(&PostParams::default(), &object).await
    };
    ask(&format!("create a {}", K::kind(&())), request).await
}
