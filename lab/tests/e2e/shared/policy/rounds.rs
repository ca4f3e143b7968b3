//! Replaces one set of policies by the next, and knows when the nodes enforce it.

use std::io::ErrorKind;

use anyhow::{Result, ensure};
use bootlace_lab::{Api, Lab, Pod, Transport, wait_for};
use serde_json::{Value, json};

use super::{SILENCE, isolate, pod_in};

pub struct Rounds<'a> {
    api: Api,
    /// One on n1 and one on n2. Their own policy tells when their node has caught up.
    pub signals: Vec<Pod<'a>>,
    enforced: Vec<Value>,
    /// The port that the signals admit, which is another in each round.
    port: u16,
}

impl<'a> Rounds<'a> {
    /// Starts the test's own pods together with the signals, which get `namespace` to themselves.
    pub fn start(lab: &'a Lab, namespace: &str, mut manifests: Vec<Value>) -> Result<(Self, Vec<Pod<'a>>)> {
        lab.namespace(namespace)?;
        let own = manifests.len();
        manifests.extend([1, 2].map(|node| pod_in(namespace, &format!("n{node}"), node)));
        let mut pods = lab.start_pods(&manifests)?;
        Ok((Self { api: lab.api()?, signals: pods.split_off(own), enforced: Vec::new(), port: 10_000 }, pods))
    }

    /// A watch keeps its order, so a node that has the last policy has them all.
    pub fn enforce(&mut self, policies: &[Value]) -> Result<()> {
        for old in std::mem::replace(&mut self.enforced, policies.to_vec()) {
            self.api.delete(&Api::path_of(&old)?)?;
        }
        policies.iter().try_for_each(|policy| self.api.apply(policy).map(drop))?;

        self.port += 1;
        let admitted = json!([{"ports": [{"port": self.port}]}]);
        let mut signal = isolate(&self.signals[0].namespace, "all", admitted, json!([{}]));
        signal["spec"]["podSelector"] = json!({});
        self.api.apply(&signal)?;
        for (from, to) in [(0, 1), (1, 0)] {
            let (net, to) = (self.signals[from].net()?.with_timeout(SILENCE), self.signals[to].ip());
            wait_for("a node to take the policies", || {
                let [open, closed] = [self.port, self.port + 1]
                    .map(|port| net.ask(Transport::Tcp, (to, port)).err().map(|error| error.kind()));
                ensure!((open, closed) == (Some(ErrorKind::ConnectionRefused), Some(ErrorKind::TimedOut)));
                Ok(())
            })?;
        }
        Ok(())
    }
}
