//! `tls-san-missing`: something dials the API by an address that a server's certificate does not name.

use std::collections::HashSet;

use crate::finding::{Finding, Kind, Severity, some_of};
use crate::limits;
use crate::net::Endpoint;
use crate::plan::{Node, Plan, Runs};
use crate::platform::Platform;
use crate::setting::Setting;
use crate::value::Value;
use crate::world::World;

pub fn check(world: &World, plan: &Plan) {
    let cnis = plan.cnis.iter().map(|cni| (&cni.api_host, format!("{} dials it", cni.app.name()), true));
    let joiners =
        plan.nodes.iter().map(|node| (&node.joins, format!("{} joins through it", node.name), false));
    let clients = plan.clients.iter().map(|client| (client, "this kubeconfig dials it".to_owned(), false));
    let vips = plan
        .vips
        .iter()
        .filter(|vip| !matches!(vip.runs, Runs::AsService))
        .map(|vip| (&vip.address, format!("{} holds it for the API", vip.holder), false));
    let mut judged = HashSet::new();
    for (setting, user, is_cni) in cnis.chain(joiners).chain(clients).chain(vips) {
        let Some(endpoint) =
            setting.get().filter(|endpoint| judged.len() < limits::ADD_ONS && judged.insert(&endpoint.host))
        else {
            continue;
        };

        let lacking: Vec<&Node> = plan.servers().filter(|server| lacks(plan, server, endpoint)).collect();
        if !lacking.is_empty() && !may_be_a_server(plan, endpoint) {
            world.report(finding(plan, setting, endpoint, &user, is_cni, &lacking));
        }
    }
}

fn lacks(plan: &Plan, server: &Node, endpoint: &Endpoint) -> bool {
    let is_vip = plan.vips.iter().any(|vip| vip.holds(endpoint));
    let is_built_in = endpoint.is_cluster_name()
        || plan.is_service_address(endpoint)
        || plan.endpoint.is_unknown()
        || plan.endpoint.get().is_some_and(|own| own.host == endpoint.host)
        || (endpoint.is_loopback() && plan.platform != Platform::Kubeadm)
        || (plan.platform == Platform::Kubespray && (is_vip || endpoint.address().is_none()));
    let covers = |name: &String| match name.strip_prefix("*.") {
        Some(domain) => {
            endpoint.host.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain))
        }
        None => Endpoint::parse(name).is_some_and(|name| name.host == endpoint.host),
    };
    !is_built_in
        && !server.certificate_names.is_unknown()
        && !server.certificate_names.all().iter().any(covers)
}

/// A server's own name and addresses are in its certificate, whether or not the files give them.
fn may_be_a_server(plan: &Plan, endpoint: &Endpoint) -> bool {
    let is_listed_somewhere = plan.servers().any(|server| !lacks(plan, server, endpoint));
    match endpoint.address() {
        _ if plan.node_at(endpoint).is_some() => true,
        _ if discarded(plan, endpoint).is_some() => false,
        _ if endpoint.is_loopback() || plan.vips.iter().any(|vip| vip.holds(endpoint)) => false,
        Some(_) => plan.servers().any(|server| server.addresses.get().is_none()),
        None => {
            let short = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
            let is_named = plan.servers().any(|server| short(&server.name) == short(&endpoint.host));
            is_named || (!is_listed_somewhere && !endpoint.host.contains('.'))
        }
    }
}

fn finding(
    plan: &Plan,
    setting: &Setting<Endpoint>,
    endpoint: &Endpoint,
    user: &str,
    is_cni: bool,
    lacking: &[&Node],
) -> Finding {
    let host = &endpoint.host;
    let names: Vec<&str> = lacking.iter().map(|server| server.name.as_str()).collect();
    let whose = if lacking.len() == plan.servers().count() {
        "the API server's certificate".to_owned()
    } else {
        format!("the certificate of {}", some_of(&names))
    };
    let is_certain = is_cni && (endpoint.is_loopback() || plan.vips.iter().any(|vip| vip.holds(endpoint)));
    let list = &lacking[0].certificate_names;
    let finding = Finding::new(
        Kind::TlsSanMissing,
        Severity::error_if(is_certain),
        format!("{whose} does not name {host}"),
    )
    .at(setting, user)
    .at(list, "the certificate holds only the server's own names, and those listed there")
    .log(format!("x509: certificate is valid for kubernetes, kubernetes.default, …, not {host}"));
    if let Some(name) = discarded(plan, endpoint) {
        let finding =
            finding.label(&name.origin, "discarded, since a later `tls-san` replaces the whole list");
        return finding.suggest("write `tls-san+` to add to the list", [list.rename("tls-san+")]);
    }
    let help = format!("add {host} to `{}` on every server", list.name);
    let is_new = lacking.iter().all(|server| server.certificate_names.is_unset());
    let edits: Vec<_> = lacking
        .iter()
        .filter(|_| is_new)
        .map(|server| server.certificate_names.set(format!("[{host}]")))
        .collect();
    // A name in a certificate is a grant of trust, so the user decides.
    finding.suggest(help, edits)
}

fn discarded<'a>(plan: &'a Plan, endpoint: &Endpoint) -> Option<&'a Value> {
    plan.servers().flat_map(|server| &server.discarded_names).find(|name| name.text() == Some(&endpoint.host))
}
