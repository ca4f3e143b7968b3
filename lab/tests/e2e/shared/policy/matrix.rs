//! Nine pods probe each other, by address and by Service, under random policies.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Lab, Service, Transport, wait_for};
use bootlace_lab_policies::{Cluster, Dice};
use serde_json::json;

use super::probe::{Member, dice, probe};
use super::rounds::Rounds;
use crate::shared::clusters::{NATIVE, TUNNEL};

const NAMESPACES: [&str; 3] = ["matrix-x", "matrix-y", "matrix-z"];
const SIGNALS: &str = "matrix-signals";
/// These show the way from the API to real pods. The datapath's tests try thousands of sets.
const SETS_PER_MODE: u16 = 10;

#[test]
fn no_cell_is_wrong_through_the_tunnel() -> Result<()> {
    TUNNEL.test(|lab| play(lab, 1))
}

#[test]
#[ignore = "`cargo xtask variants` runs it"]
fn no_cell_is_wrong_with_native_routing() -> Result<()> {
    NATIVE.test(|lab| play(lab, 2))
}

fn play(lab: &Lab, seed: u64) -> Result<()> {
    let mut dice = dice(seed, &NAMESPACES);
    let mut matrix = Matrix::build(lab, &mut dice)?;
    dice.addresses = matrix.members.iter().flat_map(|member| member.pod.ips.clone()).collect();

    let (mut allowed, mut cells) = (0, 0);
    for set in 0..SETS_PER_MODE {
        matrix.cluster.policies = (0..dice.rng.u8(2..7)).map(|n| dice.policy(&format!("p{n}"))).collect();
        matrix.rounds.enforce(&matrix.cluster.policies)?;
        let verdicts = probe(&matrix.members, &matrix.cluster, set.into(), Duration::from_secs(60))
            .with_context(|| format!("under {}", json!(matrix.cluster.policies)))?;
        allowed += verdicts.iter().filter(|allowed| **allowed).count();
        cells += verdicts.len();
    }
    ensure!((cells / 5..cells * 4 / 5).contains(&allowed), "{allowed} of {cells} cells were to be allowed");
    let api = lab.api()?;
    NAMESPACES.iter().chain([&SIGNALS]).try_for_each(|name| api.delete(&format!("/api/v1/namespaces/{name}")))
}

struct Matrix<'a> {
    cluster: Cluster,
    members: Vec<Member<'a>>,
    rounds: Rounds<'a>,
}

impl<'a> Matrix<'a> {
    fn build(lab: &'a Lab, dice: &mut Dice) -> Result<Self> {
        let (api, mut cluster) = (lab.api()?, Cluster::default());
        let (mut manifests, mut services) = (Vec::new(), Vec::new());
        for (row, namespace) in NAMESPACES.into_iter().enumerate() {
            lab.namespace(namespace)?;
            let labels = json!({"metadata": {"labels": dice.labels()}});
            cluster.namespaces.push(api.patch(&format!("/api/v1/namespaces/{namespace}"), &labels)?);
            for (column, name) in ["a", "b", "c"].into_iter().enumerate() {
                let (pod, service) = Member::manifests(dice, namespace, name, 1 + (row + column) as u8 % 2);
                manifests.push(pod);
                services.push(lab.apply_service(&service)?);
            }
        }
        let (rounds, pods) = Rounds::start(lab, SIGNALS, manifests)?;

        let mut members = Vec::new();
        for (pod, service) in pods.into_iter().zip(services) {
            cluster.pods.push(api.get(&pod.api_path())?);
            members.push(Member { net: pod.net()?, service, pod });
        }
        for (signal, member) in
            rounds.signals.iter().flat_map(|signal| members.iter().map(move |member| (signal, member)))
        {
            for address in &member.service.cluster_ips {
                wait_for("a Service", || {
                    Ok(signal.net()?.ask(Transport::Udp, (*address, Service::PORT))?)
                })?;
            }
        }
        Ok(Self { cluster, members, rounds })
    }
}
