//! Evaluates each node from its Node, its agent's Pod and that agent's report.

use std::collections::HashMap;

use bootlace_cluster::REPORT_ANNOTATION;
use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, Report};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ContainerStatus, Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::heartbeat::Heartbeats;
use super::verdict::{NodeVerdict, Step, Verdict};
use super::{faults, placement, vips};
use crate::installation::{AGENT_CONTAINER, condition, in_words, is_ready, node_of};

/// A runtime notes a container's start only after its process has begun to run.
const START_SLACK_SECONDS: i64 = 5;
const ASK_LOCALLY: &str = "run `sudo bootlace status --local` on the node, or see the log of its agent";

pub fn of_cluster(set: &DaemonSet, nodes: &[Node], pods: &[Pod], heartbeats: &Heartbeats) -> Verdict {
    let mut pods: Vec<_> = pods
        .iter()
        .filter(|pod| pod.owner_references().iter().any(|owner| Some(&owner.uid) == set.uid().as_ref()))
        .collect();
    // While one pod replaces another, the newer one counts.
    pods.sort_by_key(|pod| (pod.metadata.deletion_timestamp.is_none(), pod.creation_timestamp()));
    let agents: HashMap<_, _> = pods.into_iter().filter_map(|pod| Some((node_of(pod)?, pod))).collect();
    let evaluate = |node: &Node| match placement::selects(set, node) {
        true => of_node(node, agents.get(&*node.name_any()).copied()),
        false => NodeVerdict::left_out(node.name_any()),
    };
    let mut nodes: Vec<_> = nodes.iter().map(evaluate).collect();
    faults::attribute(&mut nodes, heartbeats);
    let nowhere = nodes.iter().all(|node| node.left_out).then(|| {
        let message = "the DaemonSet's nodeSelector or affinity matches no node";
        Problem::new(Reason::NoAgent, message, "label the nodes, or correct the chart's nodeSelector")
    });
    Verdict::new(nowhere.into_iter().chain(rollout(set)).chain(vips::problems(&nodes)).collect(), nodes)
}

/// The verdict on a node whose report is all that is known.
pub fn of_report(report: Report) -> NodeVerdict {
    let mut nodes = [without_probes(report)];
    faults::attribute(&mut nodes, &Heartbeats::new());
    let [node] = nodes;
    node
}

/// Failed probes are left to [`faults`], since the peer may be the one at fault.
fn without_probes(report: Report) -> NodeVerdict {
    let starting = |message: &str| Problem::new(Reason::Starting, message, "wait a few seconds");
    let stage = match report.waiting_on() {
        Some(stage) => {
            stage.problem.clone().or_else(|| Some(starting(&format!("waiting for: {}", stage.stage))))
        }
        None => report.stages.is_empty().then(|| starting("the agent has not begun its stages")),
    };
    let problems: Vec<_> = stage.into_iter().chain(report.problems.iter().cloned()).collect();
    NodeVerdict {
        name: report.node.clone(),
        healthy: problems.is_empty(),
        left_out: false,
        problems,
        step: report.stages.iter().position(|stage| !stage.done).map_or(Step::Running, Step::Stage),
        report: Some(report),
    }
}

fn of_node(node: &Node, pod: Option<&Pod>) -> NodeVerdict {
    let (report, container) = match current_report(node, pod) {
        Ok(found) => found,
        Err(problem) => return NodeVerdict::without_report(node.name_any(), problem),
    };
    let mut verdict = without_probes(report);
    if let Some(problem) = contradiction(node, container).filter(|_| verdict.healthy) {
        verdict.fail(problem);
    }
    verdict
}

/// A report outlives the agent that wrote it, and the node too.
fn current_report<'a>(node: &Node, pod: Option<&'a Pod>) -> Result<(Report, &'a ContainerStatus), Problem> {
    if condition(node, "Ready").is_none_or(|ready| ready.status == "Unknown") {
        let fix = "check that the node is up and that its kubelet reaches the API server, or delete the Node";
        return Err(Problem::new(Reason::NodeLost, "the kubelet does not report to the API server", fix));
    }
    let pod = pod.ok_or_else(|| {
        let fix = "if this lasts, see the DaemonSet's events";
        Problem::new(Reason::NoAgent, "no agent pod is on the node", fix)
    })?;
    let (container, started) = running_container(pod)?;
    let silent = |reason, message| Problem::new(reason, message, format!("if this lasts, {ASK_LOCALLY}"));
    let text = pod.annotations().get(REPORT_ANNOTATION);
    let text = text
        .ok_or_else(|| silent(Reason::NoReport, "the agent runs, but has not reported to the API server"))?;
    let report = serde_json::from_str::<Report>(text).ok().filter(|report| report.node == node.name_any());
    let report = report.ok_or_else(|| {
        let fix = "use the bootlace binary of the agents' release, or delete the agent's pod";
        Problem::new(
            Reason::ReportUnreadable,
            "the agent's report cannot be read, or is not about its node",
            fix,
        )
    })?;
    // All these times are from the node's own clock.
    let last_end =
        container.last_state.as_ref().and_then(|state| state.terminated.as_ref()?.finished_at.as_ref());
    let earliest = (started.0.as_second() - START_SLACK_SECONDS)
        .max(last_end.map_or(0, |end| end.0.as_second().min(started.0.as_second())));
    if i64::try_from(report.started_at).is_ok_and(|written| written < earliest) {
        return Err(silent(
            Reason::ReportStale,
            "the agent has restarted, and has not reported to the API server since",
        ));
    }
    Ok((report, container))
}

fn running_container(pod: &Pod) -> Result<(&ContainerStatus, &Time), Problem> {
    let kubectl = |verb: &str| {
        format!("`kubectl -n {} {verb} {}`", pod.namespace().unwrap_or_default(), pod.name_any())
    };
    let not_running = |why: &str| {
        let fix = format!("if this lasts, see {}", kubectl("describe pod"));
        Problem::new(Reason::AgentNotRunning, format!("the agent is not running: {why}"), fix)
    };
    if pod.metadata.deletion_timestamp.is_some() {
        return Err(not_running("its pod is being deleted"));
    }
    let containers = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let container = containers.into_iter().find(|container| container.name == AGENT_CONTAINER);
    let container = container.ok_or_else(|| not_running("the kubelet has not started its pod"))?;
    let state = container.state.as_ref();
    if let Some(started) = state.and_then(|state| state.running.as_ref()?.started_at.as_ref()) {
        return Ok((container, started));
    }
    let waiting = state.and_then(|state| state.waiting.clone()).unwrap_or_default();
    let why = in_words(waiting.reason.as_deref(), waiting.message.as_deref());
    if waiting.reason.is_some_and(|reason| reason.contains("Image")) {
        let message = format!("the node cannot get the image {}: {why}", container.image);
        let fix = "import the image on the node, or set image.repository, image.tag and imagePullSecrets";
        return Err(Problem::new(Reason::ImageUnavailable, message, fix));
    }
    let end = state.into_iter().chain(&container.last_state).find_map(|state| state.terminated.as_ref());
    let end = end.ok_or_else(|| not_running(&why))?;
    let termination_message = end.message.as_deref().and_then(cause_line);
    let message = format!(
        "the agent exited with code {} ({})",
        end.exit_code,
        in_words(end.reason.as_deref(), termination_message)
    );
    Err(Problem::new(Reason::AgentExited, message, format!("see {}", kubectl("logs --previous"))))
}

/// The line of a log's tail that says why the process ended.
fn cause_line(log: &str) -> Option<&str> {
    let is_hint = |line: &str| line.trim().is_empty() || line.starts_with("note:");
    log.lines().rfind(|line| line.starts_with("error:")).or_else(|| log.lines().rfind(|line| !is_hint(line)))
}

/// What the kubelet says against a healthy report.
fn contradiction(node: &Node, container: &ContainerStatus) -> Option<Problem> {
    let words = |kind| condition(node, kind).map(|it| in_words(it.reason.as_deref(), it.message.as_deref()));
    if !is_ready(node) {
        let message = format!("the kubelet calls the node NotReady: {}", words("Ready")?);
        return Some(Problem::new(
            Reason::NodeNotReady,
            message,
            "see the logs of the kubelet and the container runtime",
        ));
    }
    if condition(node, "NetworkUnavailable").is_some_and(|condition| condition.status == "True") {
        let message = format!("the Node is marked NetworkUnavailable: {}", words("NetworkUnavailable")?);
        let fix = "if a cloud controller set it, mend its routes or turn its route controller off";
        return Some(Problem::new(Reason::NetworkUnavailable, message, fix));
    }
    (!container.ready).then(|| {
        let fix = format!("if this lasts, {ASK_LOCALLY}");
        Problem::new(Reason::AgentNotReady, "the agent does not pass its readiness probe", fix)
    })
}

fn rollout(set: &DaemonSet) -> Option<Problem> {
    let status = set.status.clone().unwrap_or_default();
    if status.observed_generation < set.metadata.generation {
        let message = "the DaemonSet has changed, and its controller has not acted on that yet";
        return Some(Problem::new(
            Reason::RolloutPending,
            message,
            "if this lasts, check kube-controller-manager",
        ));
    }
    let strategy = set.spec.as_ref().and_then(|spec| spec.update_strategy.as_ref()?.type_.as_deref());
    let (updated, desired) = (status.updated_number_scheduled.unwrap_or(0), status.desired_number_scheduled);
    (updated < desired && strategy != Some("OnDelete")).then(|| {
        let message = format!("{updated} of {desired} agents run the DaemonSet's current template");
        Problem::new(
            Reason::RolloutInProgress,
            message,
            "wait; a node that is not healthy holds the rollout up",
        )
    })
}

#[cfg(test)]
mod tests {
    use bootlace_model::report::Reach;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::status::testing::healthy_report;

    /// The reasons given for a healthy cluster of one node, after one field is replaced.
    fn reasons(pointer: &str, value: Value) -> Vec<Reason> {
        let running = json!({"running": {"startedAt": "1970-01-01T00:01:01Z"}});
        let mut world = json!({
            "set": {
                "metadata": {"uid": "set", "generation": 1},
                "spec": {"template": {"spec": {"nodeSelector": {}}}},
                "status": {"observedGeneration": 1, "updatedNumberScheduled": 1, "desiredNumberScheduled": 1},
            },
            "node": {"metadata": {"name": "a"}, "status": {"conditions": [
                {"type": "Ready", "status": "True"}, {"type": "NetworkUnavailable", "status": "False"}
            ]}},
            "pod": {
                "metadata": {"ownerReferences": [{"uid": "set"}], "deletionTimestamp": null},
                "spec": {"nodeName": "a"},
                "status": {"containerStatuses": [{"name": "agent", "ready": true, "state": running, "lastState": {}}]},
            },
            "report": healthy_report("a"),
        });
        *world.pointer_mut(pointer).unwrap() = value;
        if !world["report"].is_null() {
            world["pod"]["metadata"]["annotations"] = json!({REPORT_ANNOTATION: world["report"].to_string()});
        }
        let (node, pod) =
            (from_value(world["node"].take()).unwrap(), from_value(world["pod"].take()).unwrap());
        let verdict =
            of_cluster(&from_value(world["set"].take()).unwrap(), &[node], &[pod], &Heartbeats::new());
        let problems: Vec<_> = verdict.problems.iter().chain(&verdict.nodes[0].problems).collect();
        assert_eq!(verdict.healthy, problems.is_empty());
        problems.into_iter().map(|problem| problem.reason.clone()).collect()
    }

    #[test]
    fn a_crash_is_explained_by_the_line_with_its_cause() {
        assert_eq!(cause_line("starting\nerror: no such flag\n\ntry --help\n"), Some("error: no such flag"));
        assert_eq!(cause_line("panicked:\nout of range\nnote: run with a backtrace\n"), Some("out of range"));
    }

    #[test]
    fn a_healthy_report_is_believed_only_while_everything_agrees() {
        assert!(reasons("/node/metadata/name", json!("a")).is_empty());
        let container = |field: &str| format!("/pod/status/containerStatuses/0/{field}");
        let ended = json!({"terminated": {"exitCode": 137, "finishedAt": "1970-01-01T00:01:01Z"}});
        for (pointer, value, reason) in [
            ("/node/status/conditions/0/status", json!("Unknown"), Reason::NodeLost),
            ("/node/status/conditions/0/status", json!("False"), Reason::NodeNotReady),
            ("/node/status/conditions/1/status", json!("True"), Reason::NetworkUnavailable),
            ("/pod/spec/nodeName", json!("b"), Reason::NoAgent),
            ("/pod/metadata/ownerReferences", json!([]), Reason::NoAgent),
            ("/pod/metadata/deletionTimestamp", json!("1970-01-01T00:02:00Z"), Reason::AgentNotRunning),
            (
                &container("state"),
                json!({"waiting": {"reason": "ImagePullBackOff"}}),
                Reason::ImageUnavailable,
            ),
            (&container("state"), ended.clone(), Reason::AgentExited),
            (&container("lastState"), ended, Reason::ReportStale),
            (&container("ready"), json!(false), Reason::AgentNotReady),
            ("/report", Value::Null, Reason::NoReport),
            ("/report", json!(7), Reason::ReportUnreadable),
            ("/report/node", json!("b"), Reason::ReportUnreadable),
            ("/report/startedAt", json!(10), Reason::ReportStale),
            ("/report/stages", json!([]), Reason::Starting),
            ("/report/stages/3/done", json!(false), Reason::Starting),
            ("/report/peers/0/reach", json!("probing"), Reason::PeerNotProbed),
            ("/set/spec/template/spec/nodeSelector", json!({"net": "bootlace"}), Reason::NoAgent),
            ("/set/metadata/generation", json!(2), Reason::RolloutPending),
            ("/set/status/updatedNumberScheduled", json!(0), Reason::RolloutInProgress),
        ] {
            assert_eq!(reasons(pointer, value), [reason], "{pointer}");
        }
    }

    #[test]
    fn a_node_that_the_selector_leaves_out_is_no_failure() {
        let set = json!({"metadata": {"uid": "set"}, "spec": {"template": {"spec": {"nodeSelector": {"net": "ours"}}}}});
        let conditions = json!([{"type": "Ready", "status": "True"}]);
        let nodes = json!([
            {"metadata": {"name": "a", "labels": {"net": "ours"}}, "status": {"conditions": conditions}},
            {"metadata": {"name": "peer"}},
        ]);
        // It once ran an agent, so `a` still probes it.
        let mut report = healthy_report("a");
        report.peers[0].reach = Reach::Blocked;
        let running = json!({"running": {"startedAt": "1970-01-01T00:01:01Z"}});
        let pod = json!({
            "metadata": {"ownerReferences": [{"uid": "set"}], "annotations": {REPORT_ANNOTATION: json!(report).to_string()}},
            "spec": {"nodeName": "a"},
            "status": {"containerStatuses": [{"name": "agent", "ready": true, "state": running}]},
        });
        let nodes: Vec<_> = from_value(nodes).unwrap();
        let verdict =
            of_cluster(&from_value(set).unwrap(), &nodes, &[from_value(pod).unwrap()], &Heartbeats::new());
        assert!(verdict.healthy);
        assert_eq!(
            json!(verdict.nodes[1]),
            json!({"name": "peer", "healthy": true, "leftOut": true, "problems": [], "report": null})
        );
    }
}
