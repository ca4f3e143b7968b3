//! Kustomizations: overlays, components, generated ConfigMaps and patches, and Flux's substitutions.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::nearest::Nearest;
use crate::files::{Files, normalize};
use crate::limits;
use crate::source::{file_name, is_yaml, lower_name};
use crate::syntax::{embedded, patch, yaml};
use crate::value::{Origin, Value};

pub fn is_kustomization(path: &Path) -> bool {
    matches!(&*lower_name(path), "kustomization.yaml" | "kustomization.yml" | "kustomization")
}

fn is_flux(tree: &Value) -> bool {
    tree.text_at("kind") == "Kustomization" && tree.text_at("apiVersion").contains("fluxcd")
}

/// What a kustomization that no other includes comes to.
pub struct Build {
    pub origin: Origin,
    pub objects: Vec<Value>,
}

#[derive(Default)]
pub struct Built {
    pub builds: Vec<Build>,
    /// The files whose objects are in some build.
    pub included: HashSet<PathBuf>,
    pub not_read: Vec<(Origin, &'static str)>,
}

struct Builder<'a> {
    files: &'a Files,
    kustomizations: BTreeMap<&'a Path, &'a Value>,
    /// The objects that matter, by their file.
    objects: BTreeMap<&'a Path, Vec<Value>>,
    done: HashMap<PathBuf, Rc<[Value]>>,
    /// How many more objects may be copied or looked at.
    fuel: usize,
    built: Built,
}

/// Builds every kustomization among `trees`, keeping only the objects that `matters` picks.
pub fn build(files: &Files, trees: &[Value], matters: fn(&Value) -> bool) -> Built {
    let mut builder = Builder {
        files,
        kustomizations: BTreeMap::new(),
        objects: BTreeMap::new(),
        done: HashMap::new(),
        fuel: limits::FUEL + trees.len() * limits::DEPTH,
        built: Built::default(),
    };
    for tree in trees {
        let path = tree.origin.path();
        if is_kustomization(path) {
            builder.kustomizations.insert(path.parent().unwrap_or(path), tree);
        } else if matters(tree) {
            builder.objects.entry(path).or_default().push(tree.clone());
        }
    }
    // Flux's own kind matters only where it changes what it deploys.
    let changes = |tree: &&Value| {
        is_flux(tree) && ["spec.patches", "spec.components"].iter().any(|key| tree.at(key).is_some())
    };
    let flux: Vec<(&Value, PathBuf)> = trees
        .iter()
        .filter(changes)
        .filter_map(|tree| {
            let path = tree.text_at("spec.path").trim_start_matches('/');
            let mut places = tree.origin.path().ancestors().skip(1).map(|root| normalize(&root.join(path)));
            Some((tree.get("spec")?, places.find(|dir| files.below(dir).next().is_some())?))
        })
        .collect();

    let own = builder.kustomizations.iter().map(|(dir, tree)| (*tree, dir.to_path_buf()));
    let mut inner: HashSet<PathBuf> = flux.iter().map(|(_, dir)| dir.clone()).collect();
    for (tree, dir) in own.clone().chain(flux.iter().cloned()) {
        inner.extend(listed(tree, &dir, &["resources", "bases", "components"]).map(|(_, path)| path));
    }
    let roots: Vec<(&Value, PathBuf)> = own.filter(|(_, dir)| !inner.contains(dir)).collect();
    for (tree, dir) in roots {
        let objects = builder.apply(tree, &dir, Vec::new(), 0);
        builder.built.builds.push(Build { origin: tree.origin.clone(), objects });
    }
    for (spec, dir) in flux {
        let base = builder.resource(&dir, 0).to_vec();
        let objects = builder.apply(spec, &dir, base, 0);
        builder.built.builds.push(Build { origin: spec.origin.clone(), objects });
    }
    builder.built
}

fn listed<'a>(
    tree: &'a Value,
    dir: &'a Path,
    keys: &'a [&str],
) -> impl Iterator<Item = (&'a Value, PathBuf)> {
    keys.iter()
        .flat_map(|key| tree.items_at(key))
        .filter_map(|entry| Some((entry, normalize(&dir.join(entry.text()?)))))
}

impl Builder<'_> {
    /// The objects of a file or a folder.
    fn resource(&mut self, path: &Path, depth: usize) -> Rc<[Value]> {
        if let Some(done) = self.done.get(path) {
            return done.clone();
        }
        // A kustomization that includes itself adds nothing the second time.
        self.done.insert(path.to_owned(), Rc::default());
        let objects: Rc<[Value]> = match self.kustomizations.get(path).copied() {
            Some(tree) => self.apply(tree, path, Vec::new(), depth + 1).into(),
            None => {
                let below = self.objects.range(path..).take_while(|(file, _)| file.starts_with(path));
                // A folder with a kustomization of its own is built by itself.
                let below = below.filter(|(file, _)| {
                    !file
                        .ancestors()
                        .take_while(|dir| *dir != path)
                        .any(|dir| self.kustomizations.contains_key(dir))
                });
                self.built.included.extend(below.clone().map(|(file, _)| file.to_path_buf()));
                below.flat_map(|(_, objects)| objects.iter().cloned()).collect()
            }
        };
        self.done.insert(path.to_owned(), objects.clone());
        objects
    }

    fn spend(&mut self, amount: usize, depth: usize, at: &Value) -> bool {
        let had = self.fuel;
        self.fuel = if depth > limits::DEPTH { 0 } else { had.saturating_sub(amount + 1) };
        if self.fuel == 0 && had > 0 {
            self.built
                .not_read
                .push((at.origin.clone(), "the kustomizations are past the limits on evaluation"));
        }
        self.fuel > 0
    }

    fn apply(&mut self, tree: &Value, dir: &Path, mut objects: Vec<Value>, depth: usize) -> Vec<Value> {
        if !self.spend(0, depth, tree) {
            return objects;
        }
        for (entry, path) in listed(tree, dir, &["resources", "bases"]) {
            let remote = entry.text().filter(|url| url.contains("://") || url.starts_with("github.com/"));
            if remote.is_some_and(|url| {
                ["metallb", "flannel", "calico", "multus", "kube-vip"].iter().any(|name| url.contains(name))
            }) {
                self.built
                    .not_read
                    .push((entry.origin.clone(), "it names a remote manifest, which is not fetched"));
            }
            let more = self.resource(&path, depth);
            if self.spend(more.len(), depth, entry) {
                objects.extend(more.iter().cloned());
            }
        }
        for generator in tree.items_at("configMapGenerator") {
            if self.spend(objects.len(), depth, generator) {
                self.generate(generator, dir, tree.text_at("kind") == "Component", &mut objects);
            }
        }
        for (_, path) in listed(tree, dir, &["components"]) {
            if let Some(component) = self.kustomizations.get(&*path).copied() {
                objects = self.apply(component, &path, objects, depth + 1);
            }
        }
        let entries =
            ["patchesStrategicMerge", "patches", "patchesJson6902"].iter().flat_map(|key| tree.items_at(key));
        for (n, entry) in entries.enumerate() {
            if n == limits::PATCHES {
                self.built.not_read.push((entry.origin.clone(), "it has more patches than the limit"));
                break;
            }
            for change in self.patches(entry, dir) {
                if self.spend(objects.len(), depth, entry) {
                    patch_objects(&mut objects, entry.at("target"), &change);
                }
            }
        }
        objects
    }

    fn patches(&self, entry: &Value, dir: &Path) -> Vec<Value> {
        let written = entry.at("patch").or(entry.at("path")).unwrap_or(entry);
        match written.text() {
            Some(name) if entry.at("patch").is_none() && !name.contains('\n') => {
                self.files.claim(&dir.join(name)).and_then(|file| yaml::parse(&file).ok())
            }
            _ => embedded::documents(written).ok(),
        }
        .unwrap_or_default()
    }

    fn generate(&self, generator: &Value, dir: &Path, is_component: bool, objects: &mut Vec<Value>) {
        let Some(name) = generator.at("name") else { return };
        let file = |entry: &Value| {
            let text = entry.text()?;
            let (key, path) = text.split_once('=').unwrap_or((file_name(Path::new(text)), text));
            let path = Some(normalize(&dir.join(path))).filter(|path| {
                (is_yaml(path) || key == "net-conf.json") && self.files.paths.contains(path)
            })?;
            // A component's values mean nothing by themselves, even where nothing includes it.
            let source = if is_component { self.files.claim(&path)? } else { self.files.load(&path).ok()? };
            Some((key.to_owned(), Value::string(&source.text, &Origin::Written(source.whole()))))
        };
        let literal = |entry: &Value| {
            entry
                .text()?
                .split_once('=')
                .map(|(key, text)| (key.to_owned(), Value::string(text, &entry.origin)))
        };
        let data = generator
            .items_at("files")
            .iter()
            .filter_map(file)
            .chain(generator.items_at("literals").iter().filter_map(literal));
        let origin = &generator.origin;
        let fields = [
            ("apiVersion", Value::string("v1", origin)),
            ("kind", Value::string("ConfigMap", origin)),
            ("metadata", name.clone().nested("name")),
            ("data", Value::map(data, origin)),
        ];
        let made = Value::map(fields, origin);
        let is_same = |object: &&mut Value| {
            object.text_at("kind") == "ConfigMap" && Some(object.text_at("metadata.name")) == name.text()
        };
        match (generator.text_at("behavior"), objects.iter_mut().find(is_same)) {
            ("merge", Some(base)) => *base = patch::apply(base, &made, patch::replace_lists),
            ("replace", Some(base)) => *base = made,
            _ => objects.push(made),
        }
    }
}

fn patch_objects(objects: &mut Vec<Value>, target: Option<&Value>, change: &Value) {
    let (kind, name) = target.map_or((change.text_at("kind"), change.text_at("metadata.name")), |target| {
        (target.text_at("kind"), target.text_at("name"))
    });
    let is_picked = |object: &Value| {
        let own = object.text_at("metadata.name");
        let is_named = name.is_empty()
            || name
                .split('|')
                .any(|name| name.strip_suffix(".*").map_or(own == name, |start| own.starts_with(start)));
        let selected = |key: &str, field: &str| {
            target.is_none_or(|target| selects(target.text_at(key), object.at(field)))
        };
        (kind.is_empty() || object.text_at("kind") == kind)
            && is_named
            && selected("labelSelector", "metadata.labels")
            && selected("annotationSelector", "metadata.annotations")
    };
    if kind.is_empty() && name.is_empty() && target.is_none() {
        return;
    }
    if change.text_at("$patch") == "delete" {
        return objects.retain(|object| !is_picked(object));
    }
    // A patch for several objects has a name that stands for none.
    let change = match change.is_map() {
        true => Value::map(
            change
                .entries()
                .iter()
                .filter(|entry| !matches!(&*entry.key, "apiVersion" | "kind" | "metadata"))
                .map(|entry| (entry.key.clone(), entry.value.clone())),
            &change.origin,
        ),
        false => change.clone(),
    };
    for object in objects.iter_mut().filter(|object| is_picked(object)) {
        let is_built_in = matches!(object.text_at("apiVersion"), "v1" | "apps/v1");
        *object = patch::apply(
            object,
            &change,
            if is_built_in { patch::merge_lists_by_name } else { patch::replace_lists },
        );
    }
}

/// Terms of `key=value` and `key!=value`. Of the set-based ones, only `notin` is taken to hold.
fn selects(selector: &str, labels: Option<&Value>) -> bool {
    let label = |key: &str| labels.and_then(|labels| labels.get(key.trim())?.text());
    selector.split(',').all(|term| match (term.split_once("!="), term.split_once('=')) {
        (Some((key, value)), _) => label(key) != Some(value.trim()),
        (_, Some((key, value))) => label(key) == Some(value.trim_start_matches('=').trim()),
        _ => term.is_empty() || term.contains(" notin ") || label(term).is_some(),
    })
}

/// The variables of Flux's `postBuild`.
pub struct Substitutions(Nearest);

impl Substitutions {
    pub fn of<'a>(trees: impl Iterator<Item = &'a Value> + Clone) -> Self {
        let post_builds =
            || trees.clone().filter(|tree| is_flux(tree)).filter_map(|tree| tree.at("spec.postBuild"));
        let sources: HashSet<&str> = post_builds()
            .flat_map(|post| post.items_at("substituteFrom"))
            .map(|source| source.text_at("name"))
            .collect();
        let config_maps = trees.clone().filter(|tree| {
            tree.text_at("kind") == "ConfigMap" && sources.contains(tree.text_at("metadata.name"))
        });
        let mut variables = Nearest::default();
        for map in config_maps
            .filter_map(|map| map.at("data"))
            .chain(post_builds().filter_map(|post| post.at("substitute")))
        {
            map.entries().iter().for_each(|entry| variables.add(&entry.key, &entry.value));
        }
        Self(variables)
    }

    /// Fills in each `${NAME}` that the files define once.
    pub fn apply(&self, object: &Value) -> Value {
        object.map_text(&|text| {
            let mut parts = text.contains("${").then(|| text.split("${"))?;
            let mut out = parts.next()?.to_owned();
            for part in parts {
                let found = part.split_once('}').and_then(|(name, rest)| {
                    Some((self.0.agreed(name.split(':').next()?, object.origin.path())?, rest))
                });
                match found
                    .as_ref()
                    .and_then(|(value, rest)| Some((value.text().filter(|text| text.len() < 256)?, *rest)))
                {
                    Some((value, rest)) => out.extend([value, rest]),
                    None => out.extend(["${", part]),
                }
            }
            Some(out)
        })
    }
}
