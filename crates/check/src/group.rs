//! Sorts what was found into clusters. Files form one cluster unless they conflict; each goes to the nearest.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::files::Files;
use crate::plan::App;
use crate::platform::Platform;
use crate::read::ansible::Installer;
use crate::read::rancher::{self, config};
use crate::read::{Base, Cluster, Release, of_kind, workload};
use crate::scan::Found;
use crate::value::{Origin, Value};

/// Words that paths share by convention, and not because they are for the same cluster.
const COMMON_WORDS: &str =
    "yaml yml ini config values etc var lib rancher rke2 k3s server kubernetes cluster clusters inventory";

fn path_of(origin: &Origin) -> &Path {
    origin.span().map_or(Path::new(""), |at| &at.source.path)
}

/// A file that describes no cluster by itself.
struct Part<'a> {
    origin: &'a Origin,
    /// The file that its values come from, whose name may tell what it is for.
    values: &'a Origin,
    needs: Option<Platform>,
    /// Parts with the same name cannot both apply to one cluster.
    rival: Option<String>,
    stands_alone: bool,
}

/// All that decides which clusters are nearest to a part.
#[derive(PartialEq, Eq, Hash)]
struct Outlook<'a> {
    /// The deepest folder above it that holds a cluster that it fits.
    dir: &'a Path,
    needs: Option<Platform>,
    /// The words in its path that some cluster's path has too.
    words: BTreeSet<String>,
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
        self.clusters.push(Cluster { name, base, releases: Vec::new(), objects: Vec::new() });
        n
    }

    fn fitting(&self, dir: &Path, needs: Option<Platform>) -> impl Iterator<Item = usize> {
        let below = self.below.get(dir).into_iter().flatten().copied();
        below.filter(move |&n| may_run(&self.clusters[n].base, needs))
    }

    fn outlook<'a>(&self, part: &Part<'a>) -> Option<Outlook<'a>> {
        let (path, needs) = (path_of(part.origin), part.needs);
        let dir = path.ancestors().find(|dir| self.fitting(dir, needs).next().is_some())?;
        let is_telling = |word: &String| {
            self.all_words.contains(word) && !COMMON_WORDS.split(' ').any(|common| common == word)
        };
        let words = words(path_of(part.values)).into_iter().chain(words(path)).filter(is_telling).collect();
        Some(Outlook { dir, needs, words })
    }

    /// Among the clusters that fit, a shared word such as `prod` decides.
    fn nearest(&self, outlook: &Outlook) -> Vec<usize> {
        let score = |n: usize| outlook.words.iter().filter(|word| self.words[n].contains(*word)).count();
        let scored: Vec<_> = self.fitting(outlook.dir, outlook.needs).map(|n| (score(n), n)).collect();
        let best = scored.iter().map(|(score, _)| *score).max();
        scored.into_iter().filter(|(score, _)| Some(*score) == best).map(|(_, n)| n).collect()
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
            if near.is_empty() {
                let home = path_of(part.origin);
                near.push(self.add(
                    files.name(path_of(part.values)),
                    home,
                    Base::Unseen(part.origin.clone()),
                ));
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
        (Base::Rancher(own, _), Some(needed)) => {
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
        "InitConfiguration" | "JoinConfiguration" | "KubeletConfiguration" => Some(Platform::Kubeadm),
        "HelmChartConfig" | "Plan" => Some(rancher::platform_of_objects(std::slice::from_ref(object))),
        _ => None,
    }
}

/// Whether an object is worth judging even where nothing says what it runs on.
fn stands_alone(object: &Value) -> bool {
    let named = App::named(object.text_at("metadata.name"));
    match object.text_at("kind") {
        "HelmChartConfig" => named.is_some_and(App::is_cni),
        "ConfigMap" => object.text_at("metadata.name") == "cilium-config",
        _ => matches!(workload::app(object), Some(App::KubeVip | App::Cilium)),
    }
}

fn values_origin(release: &Release) -> &Origin {
    release.values.trees().last().map_or(&release.origin, |tree| &tree.origin)
}

pub fn clusters(files: &Files, found: Found) -> Vec<Cluster> {
    let mut sorter = Sorter::default();
    for group in config::group(found.node_configs) {
        let platform = if group.platform.is_rancher() { group.platform.name() } else { "RKE2 or k3s" };
        let name = format!("{platform} in {}", files.name(&group.home));
        sorter.add(name, &group.home, Base::Rancher(group.platform, group.machines));
    }
    for project in found.ansible.into_iter().map(Rc::new) {
        let installer =
            if project.installer == Installer::Kubespray { "Kubespray" } else { "ansible-role-rke2" };
        let name = format!("{installer} with {}", files.name(&project.home));
        sorter.add(name, &project.home, Base::Ansible(project.clone()));
    }
    for project in found.terraform.into_iter().map(Rc::new) {
        sorter.add(project.name.clone(), &project.home, Base::Terraform(project.clone()));
    }
    let mut objects = found.objects;
    let mut configs: Vec<Value> =
        objects.extract_if(.., |object| object.text_at("kind") == "ClusterConfiguration").collect();
    if configs.is_empty() {
        configs.extend(of_kind(&objects, "InitConfiguration").cloned());
    }
    for config in &configs {
        let home = path_of(&config.origin);
        sorter.add(format!("kubeadm in {}", files.name(home)), home, Base::Kubeadm(config.clone()));
    }

    // What can found a cluster is placed first, so that the rest can join it.
    let (cnis, other_releases): (Vec<_>, Vec<_>) =
        found.releases.into_iter().partition(|release| release.app.is_cni());
    let (founders, other_objects): (Vec<_>, Vec<_>) = objects.into_iter().partition(stands_alone);
    for (releases, objects) in [(cnis, founders), (other_releases, other_objects)] {
        let parts = releases.iter().map(|release| Part {
            origin: &release.origin,
            values: values_origin(release),
            needs: release.helm_chart.as_ref().map(|_| Platform::Unknown),
            rival: release.app.is_cni().then(|| release.app.name().to_owned()),
            stands_alone: release.app.is_cni(),
        });
        for (release, places) in releases.iter().zip(sorter.place(files, &parts.collect::<Vec<_>>())) {
            places.into_iter().for_each(|n| sorter.clusters[n].releases.push(release.clone()));
        }
        let parts = objects.iter().map(|object| Part {
            origin: &object.origin,
            values: &object.origin,
            needs: needs(object),
            rival: (object.text_at("kind") == "HelmChartConfig")
                .then(|| object.text_at("metadata.name").to_owned()),
            stands_alone: stands_alone(object),
        });
        for (object, places) in objects.iter().zip(sorter.place(files, &parts.collect::<Vec<_>>())) {
            places.into_iter().for_each(|n| sorter.clusters[n].objects.push(object.clone()));
        }
    }
    sorter.clusters.into_iter().flat_map(variants).collect()
}

/// Files that cannot both apply, such as two sets of values for one chart, are each judged with the rest.
fn variants(mut cluster: Cluster) -> Vec<Cluster> {
    let mut releases: BTreeMap<App, Vec<Release>> = BTreeMap::new();
    for release in cluster.releases.extract_if(.., |release| release.app.is_cni()) {
        releases.entry(release.app).or_default().push(release);
    }
    let mut configs: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    for config in cluster.objects.extract_if(.., |object| object.text_at("kind") == "HelmChartConfig") {
        configs.entry(config.text_at("metadata.name").to_owned()).or_default().push(config);
    }
    let count = releases.values().map(Vec::len).chain(configs.values().map(Vec::len)).max().unwrap_or(1);
    let variant = |n: usize| {
        let mut variant = cluster.clone();
        variant.releases.extend(releases.values().map(|rivals| rivals[n.min(rivals.len() - 1)].clone()));
        variant.objects.extend(configs.values().map(|rivals| rivals[n.min(rivals.len() - 1)].clone()));
        let values = releases.values().filter(|rivals| rivals.len() > 1).filter_map(|rivals| rivals.get(n));
        let differing = values.map(|release| values_origin(release).clone());
        let differing = differing.chain(
            configs.values().filter(|rivals| rivals.len() > 1).filter_map(|r| Some(r.get(n)?.origin.clone())),
        );
        for origin in differing {
            variant.name += &origin.span().map_or(String::new(), |at| format!(", with {}", at.source.name));
        }
        variant
    };
    (0..count).map(variant).collect()
}
