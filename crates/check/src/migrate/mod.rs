//! Whether a cluster can move to Bootlace, what it would lose, and the chart's values for what it keeps.

mod balancer;
mod cilium;
mod fates;
mod objects;
mod sheet;
mod vip;

use std::collections::HashSet;

use crate::finding::{Finding, some_of};
use crate::limits;
use crate::plan::{App, Cni, Plan};
use crate::setting::Lookup;
use crate::value::Value;
pub use sheet::Migration;

/// The migration of the one cluster whose name holds `wanted`. `notes` say what was not read.
pub fn choose(
    plans: impl Iterator<Item = (String, Plan)>,
    wanted: &str,
    notes: &[Finding],
) -> Result<Migration, String> {
    let (mut all, mut others) = (Vec::new(), Vec::new());
    for (name, plan) in plans {
        if name.contains(wanted) {
            all.extend(migrate(name, &plan).map(|sheet| (has_settings(&plan), sheet)))
        } else {
            others.push(name)
        }
    }
    all.sort_by_key(|(_, sheet)| sheet.cluster != wanted);
    // A cluster with nothing but a bundled CNI is an answer only if there is no other.
    let is_any_configured = all.iter().any(|(is_configured, _)| *is_configured);
    let is_exact = all.first().is_some_and(|(_, sheet)| sheet.cluster == wanted);
    let mut seen = HashSet::new();
    all.retain(|(is_configured, sheet)| if is_exact { sheet.cluster == wanted } else { *is_configured == is_any_configured } && seen.insert((sheet.values.to_string(), sheet.warnings().collect::<Vec<_>>())));
    if all.len() > 1 {
        let names: Vec<&str> = all.iter().take(limits::VARIANTS).map(|(_, sheet)| &*sheet.cluster).collect();
        return Err(format!(
            "the files describe several clusters; give a part of one's name to --cluster: {}",
            names.join("; ")
        ));
    }
    let Some((_, mut sheet)) = all.pop() else {
        return Err(match others.is_empty() {
            true => "found no other CNI, no MetalLB and no kube-vip to move from".into(),
            false => format!("no cluster to move has that in its name; there are {}", some_of(&others)),
        });
    };
    sheet.steps.extend(notes.iter().map(|note| format!("See whether this matters: {}.", note.message)));
    Ok(sheet)
}

fn kube_vips(plan: &Plan) -> impl Iterator<Item = &crate::plan::Vip> {
    plan.vips.iter().filter(|vip| vip.holder == App::KubeVip.name())
}

fn has_settings(plan: &Plan) -> bool {
    plan.cnis.iter().any(|cni| cni.app == App::Cilium)
        || kube_vips(plan).next().is_some()
        || !plan.balancer.pools.is_empty()
}

fn migrate(cluster: String, plan: &Plan) -> Option<Migration> {
    if !has_settings(plan) && plan.cnis.iter().all(|cni| cni.app == App::Bootlace) {
        return None;
    }
    let mut sheet = Migration::new(cluster);
    match plan.cnis.iter().rfind(|cni| cni.app == App::Cilium) {
        Some(cni) => cilium::migrate(&mut sheet, plan, cni),
        None => plan.cnis.iter().for_each(|cni| other_cni(&mut sheet, plan, cni)),
    }
    kube_vips(plan).for_each(|own| vip::migrate(&mut sheet, plan, own));
    balancer::migrate(&mut sheet, plan);
    objects::migrate(&mut sheet, plan);
    for lines in [&mut sheet.blockers, &mut sheet.losses, &mut sheet.steps, &mut sheet.carried] {
        let mut seen = HashSet::new();
        lines.retain(|line| seen.insert(line.clone()));
    }
    Some(sheet)
}

fn other_cni(sheet: &mut Migration, plan: &Plan, cni: &Cni) {
    let by_k3s = plan.machines.first().map(|machine| machine.config.lookup("flannel-backend"));
    let by_chart = plan
        .component(crate::refusals::Subject::Flannel)
        .map(|flannel| flannel.values.lookup("Backend.Type"));
    match cni.app {
        App::Bootlace => {}
        App::OtherCni("Flannel") => {
            if [by_k3s, by_chart]
                .iter()
                .flatten()
                .filter_map(|backend| backend.get().and_then(Value::text))
                .any(|backend| backend.starts_with("wireguard") || backend == "ipsec")
            {
                *sheet.slot("encryption.enabled") = true.into();
                sheet.carried.push("Flannel's encryption, as WireGuard on UDP 51871".into());
            }
            if plan.platform != crate::platform::Platform::K3s {
                sheet.losses.push("NetworkPolicies will be enforced, which Flannel does not do.".into());
            }
        }
        app => sheet.steps.push(format!(
            "Look through {}'s own settings, such as encryption and BGP: they are not translated.",
            app.name()
        )),
    }
}
