//! What RKE2 and k3s do with their manifests folder, and which HelmChartConfig reaches which chart.

use std::path::Path;

use super::release::{self, Release};
use crate::fact::Fact;
use crate::finding::quoted;
use crate::plan::{App, Install, LostValues};
use crate::setting::{Lookup, Setting};
use crate::value::{Origin, Value};
use crate::world::World;

/// Why the deploy controller never applies the file that something is written in, and what to do.
fn never_applied(origin: &Origin, is_deployed: bool) -> Option<(String, String)> {
    let source = &origin.span()?.source;
    if !is_deployed && !source.path.to_string_lossy().contains("/server/manifests/") {
        return None;
    }
    let file = source.file_name();
    let stem = file.split('.').next().unwrap_or(file);
    let skipped = Path::new(&format!("{}.skip", source.path.display())).is_file();
    Some(match stem {
        _ if skipped => (format!("`{file}.skip` hides this file"), format!("delete `{file}.skip`")),
        "" => ("a file whose name starts with a dot is not applied".into(), "rename the file".into()),
        "rke2-cilium" | "rke2-canal" | "rke2-calico" | "rke2-flannel"
            if source.text.contains("HelmChartConfig") =>
        {
            (
                format!("RKE2 overwrites `{file}` at each start"),
                format!("rename the file to `{stem}-config.yaml`"),
            )
        }
        _ if stem.contains(|c: char| c == '_' || c.is_ascii_uppercase()) => (
            format!("{} is not a valid add-on name, so this file is not applied", quoted(stem)),
            format!("rename the file to `{}.yaml`", stem.to_ascii_lowercase().replace('_', "-")),
        ),
        _ => return None,
    })
}

/// Whether a HelmChart is ever created. Reports it if not.
pub fn is_applied(world: &World, release: &Release) -> bool {
    let is_chart = matches!(release.install, Install::Job { .. });
    let Some((why, help)) = never_applied(&release.origin, false).filter(|_| is_chart) else { return true };
    world.observe(Fact::ChartNeverCreated {
        chart: release.app.name(),
        origin: release.origin.clone(),
        why,
        help,
    });
    false
}

/// How a HelmChartConfig gets to the servers.
#[derive(Clone, Copy)]
pub enum Delivery<'a> {
    AsWritten,
    ByInstaller,
    /// The installer deploys the manifests in this list, and this is not among them.
    Unlisted(&'a Setting<Value>),
}

/// Gives a HelmChartConfig's values to the chart of its name, or records why the chart it was meant for lacks them.
pub fn configure(world: &World, releases: &mut [Release], config: &Value, delivery: Delivery) {
    let identity = release::identity(config);
    let exact = releases.iter().position(|release| release.helm_chart.as_ref() == Some(&identity));
    let meant = || {
        let text = config.text_at("spec.valuesContent");
        let by_content =
            (text.contains("kubeProxyReplacement") || text.contains("k8sServiceHost")).then_some(App::Cilium);
        let app = App::named(identity.1.trim_end_matches("-config")).or(by_content)?;
        releases.iter().position(|release| release.app == app && release.helm_chart.is_some())
    };
    let Some(release) = exact.or_else(meant).map(|n| &mut releases[n]) else { return };
    let Some((namespace, name)) = release.helm_chart.clone() else { return };

    let kind = config.origin_at("kind");
    let (origin, why, help, edits) = if exact.is_none() {
        let (key, right) = if identity.1 == name { ("namespace", &namespace) } else { ("name", &name) };
        let setting = config.lookup(&format!("metadata.{key}"));
        let mut edits = vec![setting.set(right)];
        if key == "name" && identity.0 != namespace {
            edits.push(config.lookup("metadata.namespace").set(&namespace));
        }
        let origin = if setting.is_written() { setting.origin } else { config.origin_at("metadata.name") };
        let why = format!("ignored: the chart is `{name}` in `{namespace}`, and both must match");
        (origin, why, format!("set the HelmChartConfig's {key} to `{right}`"), edits)
    } else if let Some((why, help)) = never_applied(&kind, matches!(delivery, Delivery::ByInstaller)) {
        (kind, why, help, Vec::new())
    } else if let Delivery::Unlisted(list) = delivery {
        let why = format!("`{}` does not list this file", list.name);
        (kind, why, format!("add the file to `{}`", list.name), Vec::new())
    } else {
        return release::add_chart_values(release, config);
    };
    world.observe(Fact::ValuesLost {
        chart: release.app.name(),
        origin: origin.clone(),
        why: why.clone(),
        help: help.clone(),
        edits,
    });
    let certain = exact.is_none() || !matches!(delivery, Delivery::Unlisted(_));
    release.lost_values = Some(LostValues { origin, why, help, certain });
}
