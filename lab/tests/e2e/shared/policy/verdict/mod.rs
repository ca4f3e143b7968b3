//! `bootlace policy verdict` and `bootlace trace` say what packets do: from pods, nodes and outside, by every kind of Service.
//!
//! Under random policies, exactly the backends that the verdict allows must answer, and they must see the source
//! that it names. `BOOTLACE_SEED` draws other policies.

mod scene;

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use bootlace_lab::{Lab, Netns, Run, items, wait_for};
use bootlace_lab_policies::Dice;
use serde_json::{Value, json};
use socket2::Socket;

use self::scene::{NAMESPACE, Scene};
use super::probe::{dice, send};
use super::{SILENCE, ip_blocks, isolate};
use crate::shared::clusters::{NATIVE, TUNNEL};

/// Each client dials each target twice, once in each family, under two of this many sets of policies.
const ROUNDS: usize = 9;
/// Connections at a time for one question. Enough that each of two backends is likely to get one.
const TRIES: usize = 6;

#[test]
fn packets_agree_through_the_tunnel() -> Result<()> {
    TUNNEL.test(|lab| play(lab, 0))
}

#[test]
#[ignore = "`cargo xtask variants` runs it"]
fn packets_agree_with_native_routing() -> Result<()> {
    NATIVE.test(|lab| play(lab, 1))
}

fn play(lab: &Lab, mode: u64) -> Result<()> {
    let seed: u64 = env::var("BOOTLACE_SEED").map_or(Ok(1), |seed| seed.parse()).context("BOOTLACE_SEED")?;
    let mut scene = Scene::build(lab)?;
    let mut dice = Dice { addresses: scene.addresses()?, ..dice(2 * seed + mode, &[NAMESPACE]) };
    let mut questions = questions(&scene, &mut dice);
    let (all, mut open) = (questions.len(), 0);

    for (round, questions) in questions.chunks_mut(all.div_ceil(ROUNDS)).enumerate() {
        let (policies, entry) = (policies(&mut dice), lab.node(1 + round as u8 % 3));
        scene.rounds.enforce(&policies)?;
        scene.route_by(&entry)?;
        for question in &mut *questions {
            question.ask_the_verdict(lab, &entry.name)?;
        }
        // A trace takes several times as long.
        questions.iter().step_by(3).try_for_each(|question| question.compare_the_trace(lab, &entry.name))?;
        compare(questions).with_context(|| format!("with seed {seed}, under {}", json!(policies)))?;
        open += questions.iter().filter(|question| !question.expected.is_empty()).count();
    }
    ensure!((all / 5..all * 4 / 5).contains(&open), "{open} of {all} questions were to get an answer");
    scene.remove()
}

fn questions(scene: &Scene, dice: &mut Dice) -> Vec<Question> {
    let mut questions = Vec::new();
    for client in &scene.clients {
        for target in scene.targets.iter().filter(|target| target.is_for_outsiders || !client.is_outside) {
            let mut protocols = ["TCP", "UDP"];
            dice.rng.shuffle(&mut protocols);
            questions.extend(protocols.into_iter().enumerate().map(|(family, protocol)| Question {
                net: client.net.clone(),
                from: client.addresses[family],
                to: SocketAddr::new(target.addresses[family], target.port),
                protocol,
                needs_via: client.is_outside && target.is_routed,
                verdict: String::new(),
                expected: BTreeSet::new(),
                answered: BTreeSet::new(),
                waiting: Vec::new(),
            }));
        }
    }
    dice.rng.shuffle(&mut questions);
    questions
}

/// Single addresses distinguish a node's address, its gateway IP and the clients that it forwards. Wide CIDRs seldom do.
fn policies(dice: &mut Dice) -> Vec<Value> {
    let peers = |dice: &mut Dice, share: f32| {
        let chosen: Vec<_> = dice.addresses.iter().copied().filter(|_| dice.rng.f32() < share).collect();
        let mut peers = items(&ip_blocks(chosen)).to_vec();
        peers.push(json!({"ipBlock": dice.block()}));
        peers
    };
    let mut policies = Vec::new();
    for pod in ["a", "b", "c"] {
        let (from, to) = (peers(dice, 0.4), peers(dice, 0.7));
        policies.push(isolate(NAMESPACE, pod, json!([{"from": from}]), json!([{"to": to}])));
    }
    if dice.rng.bool() {
        policies.push(dice.policy("any"));
    }
    policies
}

fn compare(questions: &mut [Question]) -> Result<()> {
    questions.iter_mut().try_for_each(Question::dial)?;
    let outcome = wait_for("every allowed backend to answer", || {
        thread::sleep(SILENCE / 3);
        questions.iter_mut().for_each(Question::listen);
        if questions.iter().any(|question| !question.answered.is_subset(&question.expected)) {
            return Ok(());
        }
        let mut silent =
            questions.iter_mut().filter(|question| question.answered != question.expected).peekable();
        let is_done = silent.peek().is_none();
        silent.try_for_each(Question::dial)?;
        ensure!(is_done, "some are silent");
        Ok(())
    });
    thread::sleep(SILENCE / 3);
    let mut wrong = String::new();
    for question in questions {
        question.listen();
        question.waiting.clear();
        let Question { from, to, protocol, verdict, expected, answered, .. } = question;
        if answered != expected {
            wrong += &format!(
                "{from} to {to}/{protocol} got {answered:?}, not {expected:?}. The verdict: {verdict}\n"
            );
        }
    }
    ensure!(wrong.is_empty(), "{wrong}");
    outcome
}

/// A backend's name, and the source that it sees.
type Greeting = (String, IpAddr);

struct Question {
    net: Netns,
    from: IpAddr,
    to: SocketAddr,
    protocol: &'static str,
    needs_via: bool,
    verdict: String,
    expected: BTreeSet<Greeting>,
    answered: BTreeSet<Greeting>,
    waiting: Vec<Socket>,
}

impl Question {
    fn arguments(&self, entry: &str) -> String {
        let Self { from, to, protocol, .. } = *self;
        let via = if self.needs_via { format!(" --via {entry}") } else { String::new() };
        format!("--from {from} --to {} --port {}/{protocol}{via}", to.ip(), to.port())
    }

    /// The packets are then held to what both say.
    fn compare_the_trace(&self, lab: &Lab, entry: &str) -> Result<()> {
        let outcome = lab
            .bootlace()?
            .args(["trace", "--format=json"])
            .args(self.arguments(entry).split(' '))
            .outcome()?;
        let (text, trace) = (outcome.text(), serde_json::from_str(&outcome.stdout).unwrap_or(Value::Null));
        let greeting = |path: &Value| {
            let (_, name) =
                path["server"].as_str()?.rsplit_once('/').filter(|_| path["delivered"] == true)?;
            Some((name.into(), path["seenAs"].as_str()?.parse().ok()?))
        };
        let delivered: BTreeSet<Greeting> = items(&trace["paths"]).iter().filter_map(greeting).collect();
        let is_sound = outcome.code != Some(2) && !text.contains("say otherwise");
        ensure!(
            is_sound && delivered == self.expected,
            "the trace is {text}, and the verdict {}",
            self.verdict
        );
        Ok(())
    }

    fn ask_the_verdict(&mut self, lab: &Lab, entry: &str) -> Result<()> {
        let (from, arguments) = (self.from, self.arguments(entry));
        let mut command = lab.bootlace()?;
        let outcome =
            command.args(["policy", "verdict", "--format=json"]).args(arguments.split(' ')).outcome()?;
        self.verdict = outcome.text().split_whitespace().collect::<Vec<_>>().join(" ");
        let leads_nowhere = ["has no backend", "policies apply to nothing else"];
        let verdict: Value = match outcome.code {
            Some(2) if leads_nowhere.iter().any(|words| self.verdict.contains(words)) => return Ok(()),
            Some(0 | 1) => serde_json::from_str(&self.verdict)?,
            code => bail!("{arguments} exited with {code:?}: {}", self.verdict),
        };

        let paths = items(&verdict["paths"]);
        let allowed: Vec<_> = paths.iter().filter(|path| path["allowed"] == true).collect();
        ensure!(
            (outcome.code == Some(0)) == (allowed.len() == paths.len()),
            "exit {:?}: {verdict}",
            outcome.code
        );
        for path in allowed {
            let name = path["server"]["name"].as_str().and_then(|name| name.rsplit_once('/'));
            let seen = serde_json::from_value::<Option<IpAddr>>(path["seenAs"]["address"].clone())?;
            self.expected.extend(name.map(|(_, name)| (name.into(), seen.unwrap_or(from))));
        }
        Ok(())
    }

    fn dial(&mut self) -> Result<()> {
        // A question that stays silent for long must not use up the process's descriptors.
        self.waiting.drain(..self.waiting.len().saturating_sub(3 * TRIES));
        for _ in 0..TRIES {
            self.waiting.push(send(&self.net, self.protocol, (self.to.ip(), self.to.port()))?);
        }
        Ok(())
    }

    fn listen(&mut self) {
        let mut line = [0; 128];
        for mut socket in &self.waiting {
            let length = socket.read(&mut line).unwrap_or(0);
            let text = String::from_utf8_lossy(&line[..length]);
            let mut words = text.split_whitespace();
            if let (Some(name), Some(Ok(source))) = (words.next(), words.next().map(str::parse::<SocketAddr>))
            {
                self.answered.insert((name.into(), source.ip()));
            }
        }
    }
}
