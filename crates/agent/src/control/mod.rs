//! The control loop: the one thread that changes the node's state and the datapath.

mod add;
mod engine;
mod log;
mod outputs;

use std::sync::Arc;
use std::time::Duration;

use bootlace_datapath::uptime;
use bootlace_model::node::{Event, NodeState};
use tokio::sync::mpsc;
use tokio::time::sleep;

pub use engine::Engine;

use crate::cni;
use crate::shared::{Message, Shared};
use outputs::Outputs;

/// How many messages may pass before the datapath is brought up to date.
const BATCH: usize = 256;
/// The kernel's notifications come in bursts. This also bounds the cost of a fight with another program.
const SETTLING_TIME: Duration = Duration::from_millis(50);

pub async fn run(
    mut engine: Engine,
    shared: Arc<Shared>,
    mut inbox: mpsc::Receiver<Message>,
) -> anyhow::Result<()> {
    let notifications = engine.sources.readiness()?;
    let (mut outputs, mut batch) = (Outputs::new(&shared), Vec::new());
    loop {
        let deadline = {
            let mut node = shared.node.write();
            batch.drain(..).for_each(|message| take(message, &mut engine, &mut node, &mut outputs));
            let is_settled = engine.converge(&mut node);
            outputs.publish(&node, &engine.sources.notified);
            if is_settled { engine.next_deadline(&node) } else { uptime() + SETTLING_TIME }
        };
        let mut settled_at = None;
        loop {
            let wait = deadline.min(settled_at.unwrap_or(deadline)).saturating_sub(uptime());
            tokio::select! {
                _ = inbox.recv_many(&mut batch, BATCH) => break,
                () = sleep(wait) => break,
                () = notifications.wait(), if settled_at.is_none() => settled_at = Some(uptime() + SETTLING_TIME),
            }
        }
    }
}

fn take(message: Message, engine: &mut Engine, node: &mut NodeState, outputs: &mut Outputs) {
    match message {
        Message::Event(event, arrived) => {
            if matches!(event, Event::Cluster(_)) {
                outputs.record_arrival(arrived);
            }
            node.handle(event, uptime());
        }
        Message::Add(pod, netns, reply) => drop(reply.send(add::connect(engine, node, pod, netns))),
        Message::Settle(reply) => {
            engine.converge(node);
            outputs.publish(node, &engine.sources.notified);
            let _ = reply.send(node.require_datapath().map_err(cni::refused));
        }
    }
}
