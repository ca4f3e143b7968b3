//! A chart and its values, however they are delivered: HelmChart, Flux, Argo CD, an umbrella chart or a bare file.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use crate::fact::{Fact, NoConfig};
use crate::files::Files;
use crate::limits;
use crate::plan::{Advice, App, Install, LostValues};
use crate::setting::{Layers, Lookup};
use crate::source::{SyntaxError, file_name, is_yaml, lower_name};
use crate::syntax::{embedded, yaml};
use crate::value::{Data, GAP, Origin, Value};
use crate::version::Versions;

#[derive(Clone, Debug)]
pub struct Release {
    pub app: App,
    pub origin: Origin,
    pub install: Install,
    pub versions: Versions,
    pub values: Layers,
    /// A HelmChart's `set`, which beats a HelmChartConfig.
    pub overrides: Layers,
    /// The namespace and name that a HelmChartConfig must have.
    pub helm_chart: Option<(String, String)>,
    /// Whether this is RKE2's edition of the chart, whose defaults differ.
    pub rke2_edition: bool,
    pub rendered: bool,
    pub lost_values: Option<LostValues>,
    pub replacement_advice: Option<Advice>,
    pub no_config: Option<NoConfig>,
    /// What was observed while reading it.
    pub facts: Vec<Fact>,
    pub standing: Standing,
    /// The kustomization that makes it differ from another release of the same object.
    pub overlay: Option<Origin>,
}

/// Of two installations of one chart in one cluster, the earlier here is the one that lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    GitOps,
    /// A helmfile, a kustomization, an umbrella chart or a HelmChart.
    Declared,
    /// Values in a file of their own.
    Bare,
    /// A command line or an Ansible task.
    Command,
    /// Values in a template or a variable, which something may hand to Helm.
    Mentioned,
    /// A command whose values are not known, or that only changes some.
    Opaque,
}

impl Release {
    pub fn new(app: App, origin: &Origin, install: Install) -> Self {
        Self {
            app,
            origin: origin.clone(),
            standing: if matches!(install, Install::GitOps(_)) {
                Standing::GitOps
            } else {
                Standing::Declared
            },
            overlay: None,
            install,
            versions: Versions::ANY,
            values: Layers::default(),
            overrides: Layers::default(),
            helm_chart: None,
            rke2_edition: false,
            rendered: false,
            lost_values: None,
            replacement_advice: None,
            no_config: None,
            facts: Vec::new(),
        }
    }

    /// Adds values on top, given as a tree or as YAML in a string.
    pub fn add_values(&mut self, values: Option<&Value>) {
        let Some(values) = values else { return };
        match embedded::document(values) {
            Ok(tree) => self.values.push(tree),
            Err(error) => self.reject(&error, &values.origin),
        }
    }

    fn reject(&mut self, error: &SyntaxError, values: &Origin) {
        self.facts.push(Fact::ValuesUnparsable { chart: self.app.name(), error: error.clone() });
        self.values.push(Value::unknown("the values do not parse", values));
    }

    /// Adds a `name` and `value` pair, as for `--set`.
    fn add_parameter(&mut self, pair: &Value) {
        if let Some(value) = pair.at("value") {
            self.values.push(from_set(pair.text_at("name"), value));
        }
    }

    /// Adds the argument of one `--set`: assignments between commas.
    pub fn add_assignments(&mut self, argument: &Value) {
        let mut depth = 0;
        let is_between = |c: char| {
            depth += i32::from("{[".contains(c)) - i32::from("}]".contains(c));
            c == ',' && depth == 0
        };
        let mut trees = Vec::new();
        for pair in argument.text().unwrap_or(GAP).split(is_between).take(limits::PATCHES) {
            match pair.split_once('=') {
                Some((path, text)) if !path.contains(GAP) => {
                    let text = text
                        .strip_prefix('[')
                        .and_then(|list| list.strip_suffix(']'))
                        .map_or(text.to_owned(), |list| format!("{{{}}}", list.replace('"', "")));
                    trees.push(from_set(
                        path,
                        &Value::new(
                            if text == "null" { Data::Null } else { Data::Text(text.into()) },
                            &argument.origin,
                        ),
                    ));
                }
                _ if pair.contains(GAP) => self.values = self.values.incomplete(&argument.origin),
                _ => {}
            }
        }
        trees.into_iter().for_each(|tree| self.values.push(tree));
    }

    pub fn add_unknown(&mut self, why: &str, at: &Value) {
        self.values.push(Value::unknown(why, &at.origin));
    }

    pub fn add_file(&mut self, files: &Files, path: &Path, reference: &Value) {
        match files.claim(path).map(|file| yaml::parse(&file)) {
            Some(Ok(documents)) => documents.into_iter().for_each(|tree| self.values.push(tree)),
            Some(Err(error)) if !error.span.source.text.contains("{{") => {
                self.reject(&error, &reference.origin)
            }
            Some(Err(_)) => self.add_unknown("its values file is a template", reference),
            None => self.add_unknown("it may be set in a values file that is not among the files", reference),
        }
    }
}

/// One `--set`, where `{a,b}` is a list. An index is dropped: one item stands for the list.
pub fn from_set(path: &str, value: &Value) -> Value {
    let items = value.text().and_then(|text| text.strip_prefix('{')?.strip_suffix('}'));
    let path = &*path.replace("\\.", "_");
    match (path.split_once('['), items) {
        (Some((list, index)), _) if index.contains('.') => {
            Value::unknown("it is built up by separate parameters", &value.origin).nested(list)
        }
        (Some((list, _)), _) => value.clone().nested(list),
        (None, Some(items)) => Value::string(items, &value.origin).nested(path),
        (None, None) => value.clone().nested(path),
    }
}

/// A release without values, if the chart is one that matters.
pub fn start(chart: &Value, install: Install, version: &str) -> Option<Release> {
    let name = chart.text()?;
    // A packaged chart carries its version in its name.
    let packaged = name.strip_suffix(".tgz").and_then(|name| name.rsplit_once('-'));
    let (name, version) = packaged.unwrap_or((name, version));
    let mut release = Release::new(App::named(name)?, &chart.origin, install);
    release.rke2_edition = name.contains("rke2-");
    release.versions = Versions::parse(version);
    if let Some(mut version) = release.versions.exact().filter(|_| release.rke2_edition) {
        version.patch /= 100;
        release.versions = Versions::exactly(version);
    }
    Some(release)
}

pub fn identity(object: &Value) -> (String, String) {
    let kustomized =
        || object.origin.span().is_some_and(|at| at.source.dir().join("kustomization.yaml").is_file());
    let namespace = match object.text_at("metadata.namespace") {
        "" if kustomized() => "kube-system",
        "" => "default",
        namespace => namespace,
    };
    (namespace.to_owned(), object.text_at("metadata.name").to_owned())
}

pub fn from_helm_chart(object: &Value) -> Option<Release> {
    let bootstrap = object.lookup("spec.bootstrap").derive(Value::flag);
    let chart = object.at("spec.chart").or(object.at("metadata.name"))?;
    let mut release = start(chart, Install::Job { bootstrap }, object.text_at("spec.version"))?;
    release.helm_chart = Some(identity(object));
    add_chart_values(&mut release, object);
    for entry in object.at("spec.set").map_or(&[][..], Value::entries) {
        release.overrides.push(from_set(&entry.key, &entry.value));
    }
    Some(release)
}

/// Adds the values of a HelmChart or a HelmChartConfig.
pub fn add_chart_values(release: &mut Release, object: &Value) {
    release.add_values(object.at("spec.valuesContent"));
    release.add_values(object.at("spec.values"));
    if let Some(secrets) = object.at("spec.valuesSecrets") {
        release.add_unknown("it may be set in a Secret", secrets);
    }
}

/// Finds the object of a kind and name that is nearest to the one that refers to it.
pub type Neighbours<'a> = &'a dyn Fn(&Value, &str, &str) -> Option<Value>;

/// The chart of a HelmRelease. Multus and Istio's plugin come in charts whose names do not tell.
fn flux_chart(object: &Value, nearest: Neighbours) -> Option<Release> {
    let install = || Install::GitOps("Flux");
    let by_chart = || match object.at("spec.chartRef.name") {
        None => {
            start(object.at("spec.chart.spec.chart")?, install(), object.text_at("spec.chart.spec.version"))
        }
        Some(name) => match nearest(object, "OCIRepository", name.text()?) {
            Some(repository) => {
                let version = repository.at("spec.ref.tag").or(repository.at("spec.ref.semver"));
                let release = start(
                    repository.at("spec.url")?,
                    install(),
                    version.and_then(Value::text).unwrap_or(""),
                )?;
                Some(Release { origin: name.origin.clone(), ..release })
            }
            None => start(name, install(), ""),
        },
    };
    by_chart().or_else(|| {
        start(object.at("metadata.name")?, install(), "")
            .filter(|named| matches!(named.app, App::Multus | App::IstioCni))
    })
}

pub fn from_flux(object: &Value, files: &Files, nearest: Neighbours) -> Option<Release> {
    let mut release = flux_chart(object, nearest)?;
    for reference in object.items_at("spec.valuesFrom") {
        let key = reference.at("valuesKey").and_then(Value::text).unwrap_or("values.yaml");
        let name = reference.text_at("name");
        let config_map =
            (reference.text_at("kind") == "ConfigMap").then(|| nearest(object, "ConfigMap", name)).flatten();
        let data = config_map.as_ref().and_then(|map| map.get("data")?.get(key).cloned());
        // A generator's file is judged here, and not as values of its own.
        if let Some(file) =
            data.as_ref().and_then(|data| data.origin.span()).filter(|at| **at == at.source.whole())
        {
            files.claim(&file.source.path);
        }
        match (reference.at("targetPath").and_then(Value::text), data) {
            (Some(path), data) => {
                let unknown = || {
                    Value::unknown("it comes from an object that is not among the files", &reference.origin)
                };
                release.overrides.push(data.unwrap_or_else(unknown).nested(path));
            }
            (None, Some(text)) => release.add_values(Some(&text)),
            (None, None) => {
                release.add_unknown("it may be set in an object that is not among the files", reference)
            }
        }
    }
    release.add_values(object.at("spec.values"));
    Some(release)
}

pub fn from_argo(object: &Value, files: &Files) -> Option<Release> {
    let spec = object.at("spec.template.spec").or(object.at("spec"))?;
    let mut sources = spec.at("source").into_iter().chain(spec.items_at("sources"));
    let (source, mut release) = sources.find_map(|source| {
        let chart = source
            .at("chart")
            .or(source.at("repoURL").filter(|url| url.text().is_some_and(|u| u.starts_with("oci:"))));
        Some((source, start(chart?, Install::GitOps("Argo CD"), source.text_at("targetRevision"))?))
    })?;
    let dir = object.origin.span()?.source.dir();
    for reference in source.items_at("helm.valueFiles") {
        // `$values/` stands for the root of a repository, which is taken to be the one around this file.
        let relative = reference.text().and_then(|path| Some(path.strip_prefix('$')?.split_once('/')?.1));
        let path =
            relative.and_then(|path| dir.ancestors().map(|root| root.join(path)).find(|path| path.is_file()));
        release.add_file(files, &path.unwrap_or_default(), reference);
    }
    release.add_values(source.at("helm.valuesObject").or(source.at("helm.values")));
    for parameter in source.items_at("helm.parameters") {
        release.add_parameter(parameter);
    }
    Some(release)
}

/// An entry of a kustomization's `helmCharts` or of a helmfile's `releases`.
pub fn from_list_entry(entry: &Value, files: &Files) -> Option<Release> {
    let mut release =
        start(entry.at("chart").or(entry.at("name"))?, Install::ByHand, entry.text_at("version"))?;
    let dir = entry.origin.span()?.source.dir();
    let keys = ["valuesFile", "additionalValuesFiles", "values", "valuesInline"];
    for values in keys.iter().filter_map(|key| entry.at(key)).flat_map(Value::one_or_many) {
        match values.text() {
            Some(path) => release.add_file(files, &dir.join(path), values),
            None => release.add_values(Some(values)),
        }
    }
    for pair in entry.items_at("set") {
        release.add_parameter(pair);
    }
    Some(release)
}

/// The releases of a `Chart.yaml`: of its dependencies, or of the chart itself, once for each values file beside it.
pub fn from_chart(chart: &Value, files: &Files) -> Result<Vec<Release>, SyntaxError> {
    let Some(dir) = chart.origin.span().map(|at| at.source.dir()) else { return Ok(Vec::new()) };
    let vendored =
        dir.ancestors().nth(2).is_some_and(|umbrella| files.paths.contains(&umbrella.join("Chart.yaml")));
    let begin = |entry: &Value| start(entry.at("name")?, Install::ByHand, entry.text_at("version"));
    let dependencies = chart.items_at("dependencies").iter();
    let mut charts: Vec<(Release, Option<&Value>)> =
        dependencies.filter_map(|d| Some((begin(d)?, Some(d)))).collect();
    if charts.is_empty() {
        // An Ansible role or a chart of extras may be named for what it belongs to.
        let is_the_chart = files.paths.contains(&dir.join("values.yaml"));
        charts.extend(begin(chart).filter(|_| is_the_chart).map(|release| (release, None)));
    }
    if charts.is_empty() {
        return Ok(Vec::new());
    }
    let (mut base, mut overlays) = (Vec::new(), Vec::new());
    let is_values =
        |path: &&PathBuf| path.parent() == Some(dir) && lower_name(path).contains("values") && is_yaml(path);
    for file in files.below(dir).filter(is_values).filter_map(|path| files.claim(path)) {
        if lower_name(&file.path).starts_with("values.y") { &mut base } else { &mut overlays }
            .extend(yaml::parse(&file)?);
    }
    if vendored {
        return Ok(Vec::new());
    }
    let stacks: Vec<Vec<&Value>> = match overlays.is_empty() {
        true => vec![base.iter().collect()],
        false => overlays.iter().map(|overlay| base.iter().chain([overlay]).collect()).collect(),
    };
    let mut releases = Vec::new();
    for ((release, dependency), stack) in
        charts.iter().flat_map(|chart| stacks.iter().map(move |stack| (chart, stack)))
    {
        let condition =
            dependency.and_then(|d| stack.iter().rev().find_map(|tree| tree.at(d.text_at("condition"))));
        if condition.and_then(Value::flag) == Some(false) {
            continue;
        }
        let key = dependency.and_then(|d| d.at("alias").or(d.at("name"))?.text());
        let mut release = release.clone();
        stack.iter().for_each(|tree| release.add_values(key.map_or(Some(tree), |key| tree.get(key))));
        let mut misplaced = stack
            .iter()
            .flat_map(|tree| tree.entries())
            .filter(|entry| TELLING_VALUES.contains(&&*entry.key));
        if let Some((key, slot)) =
            key.zip(misplaced.find_map(|entry| entry.slot.as_ref())).filter(|_| release.app == App::Cilium)
        {
            let (origin, help) =
                (Origin::Written(slot.key.clone()), format!("move Cilium's values under `{key}:`"));
            let why = format!("a dependency gets only what is under `{key}`");
            release.facts.push(Fact::ValuesLost {
                chart: "Cilium",
                origin: origin.clone(),
                why: why.clone(),
                help: help.clone(),
                edits: Vec::new(),
            });
            release.lost_values = Some(LostValues { origin, why, help, certain: true });
        }
        releases.push(release);
    }
    Ok(releases)
}

/// Keys that only Cilium's chart has, and Bootlace's where the meaning is the same.
pub const TELLING_VALUES: [&str; 14] = [
    "kubeProxyReplacement",
    "k8sServiceHost",
    "k8sServicePort",
    "k8s.apiServerURLs",
    "routingMode",
    "tunnelProtocol",
    "autoDirectNodeRoutes",
    "ipv4NativeRoutingCIDR",
    "ipam.mode",
    "ipam.operator",
    "cni.chainingMode",
    "cni.customConf",
    "cni.exclusive",
    "hubble",
];

pub fn has_telling_values(tree: &Value) -> bool {
    tree.is_map() && TELLING_VALUES.iter().any(|path| tree.at(path).is_some())
}

/// Values in a file of their own. They are Cilium's unless the path names Bootlace.
pub fn from_bare_values(tree: &Value) -> Option<Release> {
    let source = &tree.origin.span()?.source;
    let near: Vec<String> = source.name.rsplit('/').take(3).map(str::to_ascii_lowercase).collect();
    let named = near.iter().find_map(|part| {
        [("bootlace", App::Bootlace), ("cilium", App::Cilium)]
            .into_iter()
            .find(|(name, _)| part.contains(name))
    });
    let is_telling =
        has_telling_values(tree) || matches!(tree.text_at("tunnel"), "disabled" | "vxlan" | "geneve");
    let is_named_values = named.is_some()
        && (near[0].contains("values") || near[0].starts_with("bootlace"))
        && !near[0].ends_with(".json");
    let first = tree.entries().first().filter(|_| is_telling || is_named_values)?;
    let origin = first.slot.as_ref().map_or(tree.origin.clone(), |slot| Origin::Written(slot.key.clone()));
    let mut release = Release::new(named.map_or(App::Cilium, |(_, app)| app), &origin, Install::ByHand);
    release.versions = Versions::of_tag(tree.text_at("image.tag"));
    release.standing = Standing::Bare;
    release.values.push(tree.clone());
    Some(release)
}

/// `values-prod.yaml` is laid over the `values.yaml` beside it, which is then not complete by itself.
pub fn stack_bare_values(mut releases: Vec<Release>) -> Vec<Release> {
    let path = |release: &Release| release.origin.span().map(|at| at.source.path.clone()).unwrap_or_default();
    let bases: HashMap<PathBuf, Layers> =
        releases.iter().map(|release| (path(release), release.values.clone())).collect();
    let mut covered = HashSet::new();
    for release in &mut releases {
        let own = path(release);
        let base = own.with_file_name("values.yaml");
        if let Some(mut values) =
            bases.get(&base).filter(|_| own != base && file_name(&own).starts_with("values")).cloned()
        {
            values.extend(&release.values);
            release.values = values;
            covered.insert(base);
        }
    }
    releases.retain(|release| !covered.contains(&path(release)));
    releases
}
