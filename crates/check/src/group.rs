//! Sorts what was found into clusters. Files form one cluster unless they conflict; each goes to the nearest.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::files::Files;
use crate::finding::Finding;
use crate::limits;
use crate::plan::App;
use crate::platform::Platform;
use crate::read::ansible::Installer;
use crate::read::rancher::{self, config, fragments};
use crate::read::release::Standing;
use crate::read::{Base, Cluster, Release, k0s, kind, kubeadm, of_kind, terraform, workload};
use crate::scan::Found;
use crate::setting::Lookup;
use crate::value::{Origin, Value};

/// Words that paths share by convention, and not because they are for the same cluster.
const COMMON_WORDS: &str =
    "yaml yml ini config values etc var lib rancher rke2 k3s server kubernetes cluster clusters inventory";

const TOO_MANY: &str = "from here on, it has more clusters than the limit";

/// A file that describes no cluster by itself.
struct Part<'a> {
    origin: &'a Origin,
    /// The file that its values come from, whose name may tell what it is for.
    values: &'a Origin,
    needs: Option<Platform>,
    /// Parts with the same name cannot both apply to one cluster.
    rival: Option<String>,
    stands_alone: bool,
    /// Whether it dials the API where only Talos has it.
    is_for_talos: bool,
}

impl<'a> Part<'a> {
    fn of(release: &'a Release) -> Self {
        Self {
            origin: &release.origin,
            values: values_origin(release),
            needs: release.helm_chart.as_ref().map(|_| Platform::Unknown),
            rival: release.app.is_cni().then(|| release.app.name().to_owned()),
            stands_alone: release.app.is_cni() || matches!(release.app, App::MetalLb | App::KubeVip),
            is_for_talos: release.values.lookup("k8sServicePort").get().and_then(Value::text) == Some("7445"),
        }
    }
}

/// All that decides which clusters are nearest to a part.
#[derive(PartialEq, Eq, Hash)]
struct Outlook<'a> {
    /// The deepest folder above it that holds a cluster that it fits.
    dir: &'a Path,
    needs: Option<Platform>,
    /// The words in its path that some cluster's path has too.
    words: BTreeSet<String>,
    is_for_talos: bool,
}

/// How near a part is to a cluster, and whether it fits no other.
type Rank = (usize, bool);

#[derive(Default)]
struct Sorter {
    clusters: Vec<Cluster>,
    /// The words in each cluster's path.
    words: Vec<HashSet<String>>,
    all_words: HashSet<String>,
    /// The clusters in and below each folder.
    below: HashMap<PathBuf, Vec<usize>>,
    /// How many clusters each file's parts have founded.
    founded: HashMap<PathBuf, usize>,
    not_read: Vec<Finding>,
}

fn words(path: &Path) -> HashSet<String> {
    path.to_string_lossy().split(|c: char| !c.is_alphanumeric()).map(str::to_lowercase).collect()
}

impl Sorter {
    fn add(&mut self, name: String, home: &Path, base: Base) -> usize {
        let n = self.clusters.len();
        home.ancestors().for_each(|dir| self.below.entry(dir.to_owned()).or_default().push(n));
        self.words.push(words(home));
        self.all_words.extend(self.words[n].iter().cloned());
        self.clusters.push(Cluster {
            name,
            base,
            releases: Vec::new(),
            first_boot: Vec::new(),
            shares_cni: false,
            objects: Vec::new(),
        });
        n
    }

    fn fitting(&self, dir: &Path, needs: Option<Platform>) -> impl Iterator<Item = usize> {
        let below = self.below.get(dir).into_iter().flatten().copied();
        below.filter(move |&n| may_run(&self.clusters[n].base, needs))
    }

    fn outlook<'a>(&self, part: &Part<'a>) -> Option<Outlook<'a>> {
        let (path, needs) = (part.origin.path(), part.needs);
        let dir = path.ancestors().find(|dir| self.fitting(dir, needs).next().is_some())?;
        let is_telling = |word: &String| {
            self.all_words.contains(word) && !COMMON_WORDS.split(' ').any(|common| common == word)
        };
        let words = words(part.values.path()).into_iter().chain(words(path)).filter(is_telling).collect();
        Some(Outlook { dir, needs, words, is_for_talos: part.is_for_talos })
    }

    /// Among the clusters that fit, a shared word such as `prod` decides.
    fn nearest(&self, outlook: &Outlook) -> Vec<usize> {
        let score = |n: usize| {
            let base = &self.clusters[n].base;
            let shared = outlook.words.iter().filter(|word| self.words[n].contains(*word)).count();
            // A kind cluster beside a real one is there to try things out.
            (outlook.is_for_talos && matches!(base, Base::Talos(_)), shared, !matches!(base, Base::Kind(_)))
        };
        let scored: Vec<_> = self.fitting(outlook.dir, outlook.needs).map(|n| (score(n), n)).collect();
        let best = scored.iter().map(|(score, _)| *score).max();
        scored.into_iter().filter(|(score, _)| Some(*score) == best).map(|(_, n)| n).collect()
    }

    /// Places CNIs' releases, the lasting ones first. One whose clusters all have that CNI by then is its first boot.
    fn place_cnis(&mut self, files: &Files, releases: Vec<Release>) {
        let mut by_standing: BTreeMap<Standing, Vec<Release>> = BTreeMap::new();
        for release in releases {
            let standing =
                if release.standing == Standing::Bare { Standing::Declared } else { release.standing };
            by_standing.entry(standing).or_default().push(release);
        }
        let mut installed: HashSet<(usize, App)> = HashSet::new();
        for mut releases in by_standing.into_values() {
            let mut nearest = HashMap::new();
            let mut taken_over = |release: &Release| {
                let outlook =
                    self.outlook(&Part::of(release)).filter(|_| release.standing != Standing::Bare)?;
                let key = (
                    outlook.dir.to_owned(),
                    outlook.needs,
                    outlook.words.clone(),
                    outlook.is_for_talos,
                    release.app,
                );
                let near = nearest.entry(key).or_insert_with(|| {
                    Some(self.nearest(&outlook))
                        .filter(|near| near.iter().all(|n| installed.contains(&(*n, release.app))))
                });
                near.clone()
            };
            let mut first_boots = Vec::new();
            releases.retain(|release| {
                taken_over(release).map(|near| first_boots.push((release.clone(), near))).is_none()
            });
            // Among several clusters, the files do not tell which it boots.
            for (release, near) in first_boots {
                if let [only] = near[..] {
                    self.clusters[only].first_boot.push(release);
                }
            }
            installed.extend(self.place_releases(files, &releases));
        }
    }

    fn place_releases(&mut self, files: &Files, releases: &[Release]) -> Vec<(usize, App)> {
        let places = self.place(files, &releases.iter().map(Part::of).collect::<Vec<_>>());
        for (_, near) in releases.iter().zip(&places).filter(|(release, _)| release.app.is_cni()) {
            let platforms: HashSet<_> =
                near.iter().map(|&n| std::mem::discriminant(&self.clusters[n].base)).collect();
            near.iter().for_each(|&n| self.clusters[n].shares_cni |= platforms.len() > 1);
        }
        let pairs: Vec<(usize, &Release)> = releases
            .iter()
            .zip(places)
            .flat_map(|(release, near)| near.into_iter().map(move |n| (n, release)))
            .collect();
        pairs.iter().for_each(|(n, release)| self.clusters[*n].releases.push((*release).clone()));
        pairs.into_iter().map(|(n, release)| (n, release.app)).collect()
    }

    fn place_objects(&mut self, files: &Files, objects: &[Value]) {
        let parts = objects.iter().map(|object| Part {
            origin: &object.origin,
            values: &object.origin,
            needs: needs(object),
            rival: (object.text_at("kind") == "HelmChartConfig")
                .then(|| object.text_at("metadata.name").to_owned()),
            stands_alone: stands_alone(object),
            is_for_talos: false,
        });
        for (object, places) in objects.iter().zip(self.place(files, &parts.collect::<Vec<_>>())) {
            places.into_iter().for_each(|n| self.clusters[n].objects.push(object.clone()));
        }
    }

    /// The clusters that each part belongs to. One that has none may become a cluster of its own.
    fn place(&mut self, files: &Files, parts: &[Part]) -> Vec<Vec<usize>> {
        // A part that is far from all clusters is compared with each, so parts that are alike go together.
        let mut alike: HashMap<(Outlook, Option<&str>), Vec<usize>> = HashMap::new();
        for (position, part) in parts.iter().enumerate() {
            if let Some(outlook) = self.outlook(part) {
                alike.entry((outlook, part.rival.as_deref())).or_default().push(position);
            }
        }
        let claims = alike.iter().map(|((outlook, rival), positions)| {
            let near = self.nearest(outlook);
            let rank: Rank = (outlook.dir.components().count(), near.len() == 1);
            (positions, *rival, rank, near)
        });
        let claims: Vec<_> = claims.collect();

        // Of rivals a cluster takes the nearest; the others are for clusters that the files do not describe.
        let mut best: HashMap<(usize, &str), (Rank, usize)> = HashMap::new();
        for (positions, rival, rank, near) in &claims {
            for claimed in near.iter().filter_map(|&n| Some((n, (*rival)?))) {
                let (top, ties) = best.entry(claimed).or_default();
                match rank.cmp(top) {
                    Ordering::Greater => (*top, *ties) = (*rank, positions.len()),
                    Ordering::Equal => *ties += positions.len(),
                    Ordering::Less => {}
                }
            }
        }
        let mut places = vec![Vec::new(); parts.len()];
        for (positions, rival, rank, mut near) in claims {
            if let Some(rival) = rival {
                // Several rivals that each fit several clusters tell nothing about which is for which.
                let fits_one = near.len() == 1;
                near.retain(
                    |&n| matches!(best[&(n, rival)], (top, ties) if top == rank && (fits_one || ties == 1)),
                );
            }
            positions.iter().for_each(|&position| places[position].clone_from(&near));
        }
        for (part, near) in
            parts.iter().zip(&mut places).filter(|(part, near)| near.is_empty() && part.stands_alone)
        {
            // A part without rivals joins the cluster that another has just founded.
            let outlook = part.rival.is_none().then(|| self.outlook(part)).flatten();
            *near = outlook.map_or(Vec::new(), |outlook| self.nearest(&outlook));
            if !near.is_empty() {
                continue;
            }
            let founded = self.founded.entry(part.values.path().to_owned()).or_default();
            *founded += 1;
            if *founded == limits::FOUNDERS + 1 {
                self.not_read.push(Finding::not_read(part.values, TOO_MANY));
            } else if *founded <= limits::FOUNDERS {
                let home = part.origin.path();
                near.push(self.add(files.name(part.values.path()), home, Base::Unseen(part.origin.clone())));
            }
        }
        places
    }
}

/// Whether a cluster could hold something that only RKE2 and k3s, or only kubeadm, understand.
fn may_run(base: &Base, needs: Option<Platform>) -> bool {
    match (base, needs) {
        (_, None) => true,
        (Base::Kubeadm(_), Some(needed)) => needed == Platform::Kubeadm,
        (_, Some(Platform::Kubeadm)) => false,
        (Base::Talos(_) | Base::K0s(_) | Base::Kind(_), _) => false,
        (Base::Rancher(own, ..), Some(needed)) => {
            *own == needed || [*own, needed].contains(&Platform::Unknown)
        }
        (Base::Ansible(project), Some(needed)) => {
            project.installer == Installer::Rke2Role && needed != Platform::K3s
        }
        (Base::Terraform(_) | Base::Unseen(_), _) => true,
    }
}

/// The platform that an object needs, where `Unknown` is either of RKE2 and k3s.
fn needs(object: &Value) -> Option<Platform> {
    match object.text_at("kind") {
        "InitConfiguration"
        | "JoinConfiguration"
        | "KubeletConfiguration"
        | "KubeProxyConfiguration"
        | kubeadm::INIT_FLAGS => Some(Platform::Kubeadm),
        "HelmChartConfig" | "Plan" => Some(rancher::platform_of_objects(std::slice::from_ref(object))),
        _ => None,
    }
}

/// Whether an object is worth judging even where nothing says what it runs on.
fn stands_alone(object: &Value) -> bool {
    let named = App::named(object.text_at("metadata.name"));
    match object.text_at("kind") {
        "HelmChartConfig" => named.is_some_and(App::is_cni),
        "ConfigMap" => {
            object.text_at("metadata.name") == "cilium-config" || workload::is_metallb_config(object)
        }
        "IPAddressPool" | "CiliumLoadBalancerIPPool" | "Installation" => true,
        _ => matches!(workload::app(object), Some(App::KubeVip | App::Cilium)),
    }
}

fn values_origin(release: &Release) -> &Origin {
    release
        .overlay
        .as_ref()
        .unwrap_or_else(|| release.values.trees().last().map_or(&release.origin, |tree| &tree.origin))
}

/// Leaves out what founds a cluster in a file that has founded too many, since each gets all of the file's objects.
fn limit<T>(founders: &mut Vec<T>, origin: impl Fn(&T) -> Origin, not_read: &mut Vec<Finding>) {
    let mut in_file: HashMap<PathBuf, HashMap<Option<usize>, usize>> = HashMap::new();
    founders.retain(|founder| {
        let origin = origin(founder);
        let places = in_file.entry(origin.path().to_owned()).or_default();
        let next = places.len();
        let n = *places.entry(origin.span().map(|at| at.start)).or_insert(next);
        not_read.extend((n == limits::FOUNDERS).then(|| Finding::not_read(&origin, TOO_MANY)));
        n < limits::FOUNDERS
    });
}

pub fn clusters(files: &Files, mut found: Found, not_read: &mut Vec<Finding>) -> Vec<Cluster> {
    let mut sorter = Sorter::default();
    let mut groups = config::group(found.node_configs);
    fragments::add(&mut groups, found.fragments);
    for group in groups {
        let platform = if group.platform.is_rancher() { group.platform.name() } else { "RKE2 or k3s" };
        let name = format!("{platform} in {}", files.name(&group.home));
        sorter.add(name, &group.home, Base::Rancher(group.platform, group.machines, group.versions));
    }
    for project in found.ansible.into_iter().map(Rc::new) {
        let installer =
            if project.installer == Installer::Kubespray { "Kubespray" } else { "ansible-role-rke2" };
        let name = format!("{installer} with {}", files.name(&project.home));
        sorter.add(name, &project.home, Base::Ansible(project.clone()));
    }
    limit(&mut found.terraform, terraform::Project::origin, not_read);
    for project in found.terraform.into_iter().map(Rc::new) {
        sorter.add(project.name.clone(), &project.home, Base::Terraform(project.clone()));
    }
    for cluster in found.talos.into_iter().map(Rc::new) {
        sorter.add(
            format!("Talos in {}", files.name(cluster.origin.path())),
            &cluster.home,
            Base::Talos(cluster.clone()),
        );
    }
    let mut objects = found.objects;
    let mut configs: Vec<Value> =
        objects.extract_if(.., |object| k0s::is_config(object) || kind::is_config(object)).collect();
    limit(&mut configs, |config| config.origin.clone(), not_read);
    for config in configs {
        let home = config.origin.path().to_owned();
        let (name, base) =
            if k0s::is_config(&config) { ("k0s", Base::K0s(config)) } else { ("kind", Base::Kind(config)) };
        sorter.add(format!("{name} in {}", files.name(&home)), &home, base);
    }
    let mut configs: Vec<Value> =
        objects.extract_if(.., |object| object.text_at("kind") == "ClusterConfiguration").collect();
    if configs.is_empty() {
        configs.extend(of_kind(&objects, "InitConfiguration").cloned());
    }
    limit(&mut configs, |config| config.origin.clone(), not_read);
    for config in &configs {
        let home = config.origin.path();
        sorter.add(format!("kubeadm in {}", files.name(home)), home, Base::Kubeadm(config.clone()));
    }

    // What can found a cluster is placed first, so that the rest can join it.
    let (cnis, other_releases): (Vec<_>, Vec<_>) =
        found.releases.into_iter().partition(|release| release.app.is_cni());
    let (founders, other_objects): (Vec<_>, Vec<_>) = objects.into_iter().partition(stands_alone);
    sorter.place_cnis(files, cnis);
    sorter.place_objects(files, &founders);
    sorter.place_releases(files, &other_releases);
    sorter.place_objects(files, &other_objects);
    not_read.append(&mut sorter.not_read);
    sorter.clusters.into_iter().flat_map(|cluster| variants(cluster, not_read)).collect()
}

/// Files that cannot both apply, such as two sets of values for one chart, are each judged with the rest.
fn variants(mut cluster: Cluster, not_read: &mut Vec<Finding>) -> Vec<Cluster> {
    let mut releases: BTreeMap<App, Vec<Release>> = BTreeMap::new();
    for release in cluster.releases.extract_if(.., |release| release.app.is_cni()) {
        releases.entry(release.app).or_default().push(release);
    }
    let mut configs: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    for config in cluster.objects.extract_if(.., |object| object.text_at("kind") == "HelmChartConfig") {
        configs.entry(config.text_at("metadata.name").to_owned()).or_default().push(config);
    }
    let count = releases.values().map(Vec::len).chain(configs.values().map(Vec::len)).max().unwrap_or(1);
    let origins = releases.values().filter_map(|rivals| rivals.get(limits::VARIANTS)).map(values_origin);
    let origins =
        origins.chain(configs.values().filter_map(|rivals| Some(&rivals.get(limits::VARIANTS)?.origin)));
    not_read.extend(
        origins.map(|origin| Finding::not_read(origin, "one cluster has more sets of values than the limit")),
    );
    let variant = |n: usize| {
        let mut variant = cluster.clone();
        variant.releases.extend(releases.values().map(|rivals| rivals[n.min(rivals.len() - 1)].clone()));
        variant.objects.extend(configs.values().map(|rivals| rivals[n.min(rivals.len() - 1)].clone()));
        let values = releases.values().filter(|rivals| rivals.len() > 1).filter_map(|rivals| rivals.get(n));
        let differing = values.map(|release| values_origin(release).clone());
        let differing = differing.chain(
            configs.values().filter(|rivals| rivals.len() > 1).filter_map(|r| Some(r.get(n)?.origin.clone())),
        );
        for origin in differing.take(2) {
            keep_nearest(&mut variant.objects, origin.path());
            variant.name += &origin.span().map_or(String::new(), |at| format!(", with {}", at.source.name));
        }
        variant
    };
    (0..count.min(limits::VARIANTS)).map(variant).collect()
}

/// Of the overlays' forms of one object, keeps those whose paths have most in common with `overlay`.
fn keep_nearest(objects: &mut Vec<Value>, overlay: &Path) {
    let own = words(overlay);
    let identity = |object: &Value| {
        ["kind", "metadata.namespace", "metadata.name"].map(|key| object.text_at(key).to_owned())
    };
    let mut scores: HashMap<PathBuf, usize> = HashMap::new();
    let mut score = |object: &Value| {
        *scores
            .entry(object.origin.path().to_owned())
            .or_insert_with_key(|path| words(path).intersection(&own).count())
    };
    let mut best: HashMap<[String; 3], usize> = HashMap::new();
    for object in objects.iter() {
        let top = best.entry(identity(object)).or_default();
        *top = score(object).max(*top);
    }
    objects.retain(|object| object.at("metadata.name").is_none() || score(object) == best[&identity(object)]);
}
