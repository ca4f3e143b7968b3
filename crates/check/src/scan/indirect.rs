//! Configuration that is not written out: in templates, scripts, and the tasks and variables of Ansible roles.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::found::Found;
use crate::files::Files;
use crate::plan::Role;
use crate::read::ansible::inventory::Inventory;
use crate::read::ansible::pool::{Pool, Weight};
use crate::read::ansible::{nested, tasks};
use crate::read::command::{self, Effects};
use crate::read::rancher::config;
use crate::read::rancher::fragments::{Fragment, Scope};
use crate::source::{Source, extension, lower_name};
use crate::syntax::template;
use crate::value::{Origin, Value};
use crate::version::Versions;

/// Scripts in these folders set up clusters for tests.
const TEST_FOLDERS: [&str; 6] = ["test", "tests", "e2e", "github", "ci", "devcontainer"];

#[derive(Default)]
pub struct Indirect {
    pub pool: Pool,
    pub templates: Vec<Rc<Source>>,
    pub scripts: Vec<Rc<Source>>,
    /// Playbooks and task files.
    pub task_lists: Vec<Value>,
    /// Taskfiles and cloud-init's documents, whose strings are commands.
    pub command_lists: Vec<Value>,
    /// Where an inventory lists agents.
    agents: Vec<Origin>,
}

#[derive(Default)]
pub struct Outcome {
    /// To be recognised like those of any file.
    pub documents: Vec<Value>,
    /// Files that were understood, and that take no part.
    pub unused: HashSet<PathBuf>,
}

pub fn is_script(path: &Path) -> bool {
    let name = lower_name(path);
    let name = name
        .strip_suffix(".j2")
        .or(name.strip_suffix(".tpl"))
        .or(name.strip_suffix(".tftpl"))
        .unwrap_or(&name);
    matches!(&*extension(Path::new(name)), "sh" | "bash" | "service" | "mk" | "just")
        || matches!(name.trim_start_matches('.'), "makefile" | "justfile")
}

impl Indirect {
    pub fn add_inventory(&mut self, inventory: &Inventory) {
        for (name, group) in &inventory.groups {
            group.vars.iter().for_each(|tree| self.pool.add(Weight::Inventory, tree));
            if nested::is_for_servers(name) && self.pool.server_groups.len() < 8 {
                self.pool.server_groups.push(name.clone());
            }
        }
        let is_agent = |host: &&crate::read::ansible::inventory::Host| {
            host.listed_in.iter().any(|(group, _)| nested::is_for_agents(group) || group == "node")
        };
        self.agents.extend(inventory.hosts.iter().find(is_agent).map(|host| host.origin.clone()));
    }

    pub fn read(mut self, files: &Files, found: &mut Found) -> Outcome {
        tasks::define(files, &mut self.pool, &self.task_lists);
        let (pool, mut effects) = (&self.pool, Effects::default());
        let run = tasks::run(files, pool, &self.task_lists);
        let mut outcome = Outcome { unused: run.unused, ..Outcome::default() };
        let commands = |value: &Value, effects: &mut Effects| {
            if let Some(span) = value.origin.span().filter(|_| {
                value.text().is_some_and(|text| command::SIGNS.iter().any(|sign| text.contains(sign)))
            }) {
                let text = pool.text(value, template::blur_shell);
                command::read(files, if text == span.text() { span.text() } else { &text }, span, effects);
            }
        };
        for (task, is_conditional) in run.tasks {
            found.releases.extend(tasks::helm_release(files, pool, task));
            tasks::command(task).into_iter().for_each(|line| commands(line, &mut effects));
            let definition = tasks::module(task, &["k8s"])
                .and_then(|call| call.at("definition").or(call.at("resource_definition")));
            outcome
                .documents
                .extend(definition.filter(|object| object.is_map()).map(|object| pool.render(object)));
            effects.conditional.extend(task.origin.span().filter(|_| is_conditional).cloned());
        }
        for tree in &self.command_lists {
            let mut pending = vec![tree];
            while let Some(value) = pending.pop() {
                commands(value, &mut effects);
                let entries = value
                    .entries()
                    .iter()
                    .filter(|entry| !matches!(&*entry.key, "desc" | "summary" | "msg" | "prompt"));
                pending.extend(value.items().iter().chain(entries.map(|entry| &entry.value)).rev());
            }
        }
        let is_used =
            |source: &&Rc<Source>| !files.is_claimed(&source.path) && !outcome.unused.contains(&source.path);
        let whole = |source: &Rc<Source>| Value::string(&source.text, &Origin::Written(source.whole()));
        let (tests, scripts): (Vec<_>, Vec<_>) = self
            .scripts
            .iter()
            .filter(is_used)
            .partition(|script| files.folder_among(&script.path, &TEST_FOLDERS).is_some());
        scripts.into_iter().for_each(|script| commands(&whole(script), &mut effects));
        let mut rendered = Vec::new();
        for source in self.templates.iter().filter(is_used) {
            let text = match matches!(&*extension(&source.path), "tftpl" | "tpl" | "tmpl")
                && !source.text.contains("{{")
            {
                true => template::outline(&source.text, true, &|_| None, template::blur_yaml),
                false => pool.text(&whole(source), template::blur_yaml),
            };
            rendered.extend(template::documents(&text, &source.whole()));
        }
        outcome.unused.extend(tests.into_iter().map(|script| script.path.clone()));

        for document in rendered.into_iter().chain(std::mem::take(&mut effects.documents)) {
            let path = document.origin.path();
            if document.text_at("kind").is_empty() && config::is_config(&document, Path::new("")) {
                let (platform, role) = (config::platform(path, &document), config::role(&document));
                let home = path.parent().unwrap_or(path).to_owned();
                effects.nodes.push(Fragment {
                    home,
                    scope: Scope::Role,
                    platform,
                    role,
                    config: document,
                    versions: Versions::ANY,
                });
            } else {
                outcome.documents.push(document);
            }
        }
        found.fragments.extend(nested::fragments(pool));
        found.fragments.extend(effects.nodes.into_iter().map(|node| self.adopt(node)));
        found.fragments.extend(self.agents.iter().filter_map(|origin| {
            let (platform, versions) = nested::distribution(pool, origin.path())?;
            Some(Fragment {
                home: nested::home(origin.path()),
                scope: Scope::Role,
                platform,
                role: Role::Agent,
                config: Value::map::<&str>([], origin),
                versions,
            })
        }));
        found.releases.extend(effects.releases.into_iter().chain(nested::releases(pool)));
        effects.conditional.iter().for_each(|span| found.conditional.add(span));
        outcome
    }

    /// What an Ansible role runs or renders is a part of its project's configuration, and not a machine of its own.
    fn adopt(&self, node: Fragment) -> Fragment {
        let path = node.config.origin.path();
        if self.pool.trees.is_empty() || (is_script(path) && extension(path) != "j2") {
            return node;
        }
        let (platform, versions) =
            nested::distribution(&self.pool, path).unwrap_or((node.platform, node.versions));
        let platform = if node.platform.is_rancher() { node.platform } else { platform };
        Fragment { home: nested::home(path), scope: Scope::Role, platform, versions, ..node }
    }
}
