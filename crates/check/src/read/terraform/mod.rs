//! Terraform root modules that call kube-hetzner or terraform-openstack-rke2.

mod hetzner;
mod hetzner_network;
mod openstack;

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::Draft;
use crate::fact::{Fact, Terraform};
use crate::files::Files;
use crate::limits;
use crate::setting::{Lookup, Setting};
use crate::source::{Source, SyntaxError};
use crate::syntax::hcl::{Call, Module};
use crate::syntax::{embedded, yaml};
use crate::value::{Origin, Value};
use crate::version::{Product, Versions};
use crate::world::World;

/// Words of which a folder's code must hold one to be worth parsing.
const SIGNS: [&str; 5] =
    ["kube-hetzner", "control_plane_nodepools", "zifeo/rke2", "terraform-openstack-rke2", "floating_pool"];

/// One call of an installer's module, with one set of variable files.
pub struct Project {
    pub name: String,
    pub home: PathBuf,
    product: Product,
    call: Call,
    versions: Versions,
    /// The objects that the module copies into the manifests folder.
    manifests: Vec<Value>,
}

/// The clusters that the `.tf` files of one folder describe.
pub fn load(
    files: &Rc<Files>,
    dir: &Path,
    code: &[Rc<Source>],
    variable_files: &[Rc<Source>],
) -> Result<Vec<Project>, SyntaxError> {
    let calls_installer = |source: &Rc<Source>| {
        source.text.contains("module") && SIGNS.iter().any(|sign| source.text.contains(sign))
    };
    if !code.iter().any(calls_installer) {
        return Ok(Vec::new());
    }
    let is_automatic = |source: &&Rc<Source>| {
        source.dir() == dir
            && (source.file_name().starts_with("terraform.tfvars") || source.file_name().contains(".auto."))
    };
    let (mut automatic, chosen): (Vec<_>, Vec<_>) = variable_files.iter().partition(is_automatic);
    automatic.sort_by_key(|source| (source.file_name().contains(".auto."), source.file_name()));
    // Each file that would be given with `-var-file` describes a cluster of its own.
    let environments: Vec<Option<&Rc<Source>>> =
        if chosen.is_empty() { vec![None] } else { chosen.into_iter().map(Some).collect() };

    let mut projects = Vec::new();
    for environment in environments {
        let inputs: Vec<Rc<Source>> = automatic.iter().copied().chain(environment).cloned().collect();
        for call in Rc::new(Module::load(files, dir, code, &inputs)?).calls() {
            let source = text(&call, "source");
            let product = match () {
                () if source.contains("//")
                    && source.matches("//").count() > usize::from(source.contains("://")) =>
                {
                    continue;
                }
                () if source.contains("kube-hetzner") || call.has("control_plane_nodepools") => {
                    Product::Hetzner
                }
                () if source.contains("openstack") && source.contains("rke2") && call.has("servers") => {
                    Product::OpenStack
                }
                () if call.has("floating_pool") && call.has("servers") => Product::OpenStack,
                () => continue,
            };
            if ["count", "for_each"]
                .iter()
                .any(|key| call.lookup(key).get().and_then(Value::text) == Some("0"))
            {
                continue;
            }
            // Evaluating these claims the files that they read.
            for argument in ["cilium_values", "cilium_merge_values", "servers", "agents"] {
                call.lookup(argument);
            }
            let with = environment.map_or(String::new(), |file| format!(" with {}", file.name));
            projects.push(Project {
                name: format!(
                    "module.{} in {}{with}",
                    call.name(),
                    call.origin().span().map_or("", |at| &at.source.name)
                ),
                home: dir.to_owned(),
                product,
                versions: versions(files, &call),
                manifests: manifests(files, &call)?,
                call,
            });
        }
    }
    Ok(projects)
}

fn text(call: &Call, argument: &str) -> String {
    call.lookup(argument).get().and_then(Value::text).unwrap_or("").to_owned()
}

/// What `version` or `?ref=` allows, or within that what `terraform init` installed.
fn versions(files: &Files, call: &Call) -> Versions {
    let source = text(call, "source");
    let reference = source.split_once("ref=").and_then(|(_, rest)| rest.split('&').next());
    let allowed = Versions::parse(reference.unwrap_or(&text(call, "version")));
    let installed = || {
        let manifest =
            yaml::parse(&files.claim(&call.dir().join(".terraform/modules/modules.json"))?).ok()?.pop()?;
        let module =
            manifest.items_at("Modules").iter().find(|module| module.text_at("Key") == call.name())?;
        Versions::parse(module.text_at("Version"))
            .exact()
            .filter(|version| (allowed.first..allowed.end).contains(version))
    };
    installed().map_or(allowed, Versions::exactly)
}

fn manifests(files: &Files, call: &Call) -> Result<Vec<Value>, SyntaxError> {
    let mut objects = Vec::new();
    for entry in call.lookup("manifests").get().map_or(&[][..], Value::entries) {
        objects.extend(embedded::documents(&entry.value)?);
    }
    if let Some(folder) =
        call.lookup("manifests_folder").get().and_then(Value::text).filter(|folder| !folder.is_empty())
    {
        let folder = crate::files::normalize(&call.dir().join(folder));
        let is_yaml = |path: &&PathBuf| {
            path.extension().is_some_and(|extension| extension == "yaml" || extension == "yml")
        };
        for source in files.below(&folder).filter(is_yaml).filter_map(|path| files.claim(path)) {
            objects.extend(yaml::parse(&source).unwrap_or_default());
        }
    }
    Ok(objects)
}

/// One entry of a list of node pools.
struct Pool {
    settings: Value,
    name: String,
    count: usize,
    is_counted: bool,
}

impl Project {
    pub fn origin(&self) -> Origin {
        self.call.origin()
    }

    pub fn draft(&self, world: &World) -> Draft {
        let mut draft = if self.product == Product::Hetzner {
            hetzner::draft(world, self)
        } else {
            openstack::draft(world, self)
        };
        draft.objects.extend(self.manifests.iter().cloned());
        draft.plan.origin = self.origin();
        // These two variables say whether kube-proxy is on, where RKE2 and k3s say whether it is off.
        let switches = ["enable_kube_proxy", "ff_with_kubeproxy"].map(|name| self.call.lookup(name));
        if let Some(on) = switches.iter().find(|on| on.name == draft.plan.kube_proxy.name) {
            draft.plan.keep_kube_proxy = Some(on.set(true));
        }
        draft
    }

    /// Where the version is pinned, or else the module block.
    fn version_origin(&self) -> Origin {
        self.call.lookup("version").or_else(|| self.call.lookup("source")).origin
    }

    /// The pools in a list, and whether those are all of them.
    fn pools(&self, world: &World, argument: &str, count_key: &str) -> (Vec<Pool>, bool) {
        let list: Setting<Value> = self.call.lookup(argument);
        let Some(value) = list.get() else { return (Vec::new(), true) };
        let items = value.known_part().items();
        match value.why_unknown() {
            Some(why) if items.is_empty() => world.say_unknown(&list, why),
            Some(why) => world.observe(Fact::Terraform(Terraform::FirstElementOnly {
                list: list.clone(),
                why: why.into(),
            })),
            None => {}
        }
        let pool = |(n, settings): (usize, &Value)| {
            let listed =
                settings.at("nodes").filter(|nodes| nodes.is_map()).map(|nodes| nodes.entries().len());
            let count =
                settings.at(count_key).map_or(Some(listed.unwrap_or(1)), |count| count.text()?.parse().ok());
            Pool {
                settings: settings.clone(),
                name: settings
                    .at("name")
                    .and_then(Value::text)
                    .map_or_else(|| format!("#{}", n + 1), str::to_owned),
                count: count.unwrap_or(1).min(limits::HOSTS),
                is_counted: count.is_some(),
            }
        };
        let pools: Vec<Pool> = items.iter().enumerate().map(pool).collect();
        let is_complete = value.why_unknown().is_none() && pools.iter().all(|pool| pool.is_counted);
        (pools, is_complete)
    }
}
