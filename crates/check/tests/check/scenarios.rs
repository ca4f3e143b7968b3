//! Runs `tests/scenarios`, whose README gives the format.

use bootlace_check::{Report, Severity};

use crate::support::{Project, Tree, diagnose, fixtures};

pub struct Scenario {
    pub name: String,
    /// Each line before the first file, as its first word and the rest.
    directives: Vec<(String, String)>,
    pub files: Tree,
}

pub fn read(file: &str) -> Vec<Scenario> {
    let text = format!("\n{}", std::fs::read_to_string(fixtures("scenarios").join(file)).unwrap());
    let mut scenarios: Vec<Scenario> = Vec::new();
    for block in text.split("\n=== ").skip(1) {
        let mut parts = block.split("\n--- ");
        let mut head = parts.next().unwrap().lines();
        let name = head.next().unwrap().to_owned();
        let directives =
            head.map(|line| line.split_once(' ').unwrap()).map(|(word, rest)| (word.into(), rest.into()));
        let mut scenario = Scenario { name, directives: directives.collect(), files: Tree::new() };
        if let Some(base) = scenario.all("like").first() {
            scenario.files = scenarios.iter().find(|earlier| earlier.name == *base).unwrap().files.clone();
        }
        for part in parts {
            let (path, content) = part.split_once('\n').unwrap_or((part, ""));
            scenario.files.insert(path.into(), format!("{content}\n").into_bytes());
        }
        scenarios.push(scenario);
    }
    assert!(!scenarios.is_empty());
    scenarios
}

impl Scenario {
    fn all(&self, word: &str) -> Vec<&str> {
        self.directives.iter().filter(|(first, _)| first == word).map(|(_, rest)| rest.as_str()).collect()
    }

    /// What the report gets wrong, if anything.
    fn complaint(&self, report: &Report) -> Option<String> {
        let text = report.to_text(false);
        let everything = [text.clone(), report.to_json(), report.to_sarif()].concat();
        let found =
            report.findings.iter().filter(|finding| finding.severity > Severity::Note).map(|finding| {
                let (file, line) = finding.location().unwrap();
                format!("{} {} {file}:{line} ", finding.severity.name(), finding.kind.id())
            });
        let (mut found, expected): (Vec<String>, _) = (found.collect(), self.all("expect"));
        let mut take = |line: &&str| {
            found
                .iter()
                .position(|one| one.starts_with(&format!("{line} ")))
                .map(|n| found.remove(n))
                .is_some()
        };
        let is_right = expected.iter().all(&mut take)
            && found.is_empty()
            && self.all("says").iter().all(|words| everything.contains(words))
            && self.all("hides").iter().all(|words| !everything.contains(words));
        (!is_right).then(|| format!("=== {}\n{:?}\n{text}", self.name, self.directives))
    }
}

fn run(file: &str) {
    let judge = |scenario: &Scenario| {
        let assumptions = scenario.all("assume").iter().map(|text| text.parse().unwrap()).collect();
        let project = Project { assumptions, ..Project::new(&scenario.files) };
        let complaint = scenario.complaint(&project.read().expect(&scenario.name).check());
        project.fix();
        complaint
    };
    let complaints: Vec<String> = read(file).iter().filter_map(judge).collect();
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
}

#[test]
fn rke2_and_k3s() {
    run("rancher.txt");
}

#[test]
fn kubeadm_and_helm() {
    run("helm.txt");
}

#[test]
fn talos_k0s_and_kind() {
    run("platforms.txt");
}

#[test]
fn scripts_roles_and_overlays() {
    run("indirect.txt");
}

#[test]
fn add_ons() {
    run("add-ons.txt");
}

#[test]
fn ansible() {
    run("ansible.txt");
}

#[test]
fn terraform() {
    run("terraform.txt");
}

#[test]
fn saved_clusters() {
    let judge = |scenario: &Scenario| scenario.complaint(&diagnose(&scenario.files).expect(&scenario.name));
    let complaints: Vec<String> = read("doctor.txt").iter().filter_map(judge).collect();
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
}
