//! Seeded fuzzing: nothing may panic, and a fix may never break a file.
//!
//! `FUZZ_SEEDS=1000..50000` runs other seeds; a failure names the one that replays it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use crate::support::{Project, Tree, diagnose, tree};
use crate::{cases, scenarios};

const PIECES: &str = "{{ }} {% %} ${ %{ ~} [ ] { } ( ) : , \" ' # - ? * & ! | > < = \n \t \r \\ é \u{2028} \0 --- <<: &a *a null yes \
    0 -1 128 255 65536 18446744073709551615 1e999 /0 /32 /128 0.0.0.0/0 ::/0 255.255.255.255/32 fd00::/8 v1.18.1 v99.0.0 <<-EOT EOT";

fn pick<'a>(rng: &mut Rng, words: &'a str) -> &'a str {
    rng.choice(words.split(' ').collect::<Vec<_>>()).unwrap()
}

fn for_each_seed(run: impl Fn(&mut Rng)) {
    let given = std::env::var("FUZZ_SEEDS").unwrap_or("0..200".into());
    let seeds: Range<u64> =
        given.split_once("..").map(|(from, to)| from.parse().unwrap()..to.parse().unwrap()).unwrap();
    for seed in seeds {
        let outcome = catch_unwind(AssertUnwindSafe(|| run(&mut Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "replay with FUZZ_SEEDS={seed}..{}", seed + 1);
    }
}

fn mutated(rng: &mut Rng, corpus: &[Tree]) -> Tree {
    let mut tree = rng.choice(corpus).unwrap().clone();
    for _ in 0..rng.usize(1..4) {
        let donor = rng.choice(corpus).unwrap().values().last().unwrap();
        let n = rng.usize(..tree.len());
        let bytes = tree.values_mut().nth(n).unwrap();
        let at = rng.usize(..=bytes.len());
        let rest = |ends: &[u8]| at + bytes[at..].iter().position(|byte| ends.contains(byte)).unwrap_or(0);
        let (range, new) = match rng.u8(..5) {
            0 => (at..at, pick(rng, PIECES).as_bytes()),
            1 | 2 => (at..rest(b" \"\n"), pick(rng, PIECES).as_bytes()),
            3 => (at..rest(b"\n"), &[][..]),
            _ => (rest(b"\n")..rest(b"\n"), &donor[rng.usize(..=donor.len())..]),
        };
        bytes.splice(range, new.iter().copied());
    }
    tree
}

fn exercise(tree: &Tree) {
    let project = Project::new(tree);
    let Ok(configuration) = project.read() else { return };
    let report = configuration.check();
    let _ = (
        report.to_json(),
        report.to_sarif(),
        configuration.to_mermaid(),
        configuration.migrate("").map(|migration| migration.to_yaml()),
    );
    assert!(!report.to_text(false).contains(|c: char| c.is_control() && c != '\n' && c != '\t'));
    let files = report.fixed_files();
    files.iter().for_each(|file| std::fs::write(file.path(), file.bytes()).unwrap());
    assert!(
        files.is_empty() || project.check().exit_code() != 2,
        "{}",
        files.iter().map(|f| f.diff()).collect::<String>()
    );
}

#[test]
fn mutated_configurations() {
    let scenarios = [
        "rancher.txt",
        "helm.txt",
        "ansible.txt",
        "terraform.txt",
        "platforms.txt",
        "indirect.txt",
        "add-ons.txt",
        "migrate.txt",
    ]
    .into_iter()
    .flat_map(scenarios::read);
    let corpus: Vec<Tree> = cases::all()
        .into_iter()
        .map(|case| case.broken)
        .chain(scenarios.map(|s| s.files))
        .chain(crate::migrate::clean_cases())
        .collect();
    for_each_seed(|rng| exercise(&mutated(rng, &corpus)));
}

#[test]
fn scripts_and_templates() {
    let forms = "@ @;@\n@;\"@\";'@';$(@);${@:-@};`@`;@=@;@ | @;if @\n@\nfi;cat <<@\n@\n;{{ @ }};{% if @ %}@{% else %}@{% endif %};%{ if @ }@;@: @;--@ @;ssh h \"@\"";
    let atoms = "k3s\tserver helm\tinstall\tc\tcilium kubeadm\tinit kube-vip\tmanifest k3sup\tjoin --set a=b,c[0]={d} -f $A A é \\ \" ' < & # {{ {% EOF machine cluster-cidr";
    for_each_seed(|rng| {
        let text = format!("k3s server\n{}", expression(rng, forms, atoms, 5));
        let task = format!("- shell: {}\n", serde_json::Value::from(&*text));
        exercise(&tree(&[
            ("a.sh", &text),
            ("a.yaml.j2", &text),
            ("a.yaml.tftpl", &text),
            ("tasks/main.yml", &task),
        ]));
    });
}

#[test]
fn mutated_snapshots() {
    let corpus: Vec<Tree> =
        scenarios::read("doctor.txt").into_iter().map(|scenario| scenario.files).collect();
    for_each_seed(|rng| drop(diagnose(&mutated(rng, &corpus)).map(|report| report.to_text(false))));
}

/// Fills each `@` of a random form with another, down to atoms.
fn expression(rng: &mut Rng, forms: &str, atoms: &str, depth: u8) -> String {
    if depth == 0 || rng.u8(..5) == 0 {
        return pick(rng, atoms).to_owned();
    }
    let form = rng.choice(forms.split(';').collect::<Vec<_>>()).unwrap();
    form.chars()
        .map(|c| if c == '@' { expression(rng, forms, atoms, depth - 1) } else { c.to_string() })
        .collect()
}

#[test]
fn terraform_expressions() {
    let forms = "[@, @];{ a = @, (@) = @ };(@ + @);(@ * @);(@ / @);(@ % @);(-@);(!@);(@ == @);(@ ? @ : @);(@)[@];(@)[*].a;\
        [for x in @ : @ if @];{ for x, y in @ : @ => @ };\"${@}-${@}\";\"%{ for x in @ ~} ${@} %{ endfor }\";cidrhost(@, @);\
        cidrsubnet(@, @, @);range(@);range(@, @, @);format(@, @);join(@, @);split(@, @);replace(@, @, @);concat(@, @);flatten(@);\
        merge(@, @);element(@, @);slice(@, @, @);lookup(@, @, @);try(@, @);yamldecode(@);file(@);templatefile(@, @);pow(@, @);max(@...)";
    let atoms = r#"0 1 -1 8 1000 9223372036854775807 -9223372036854775807 0.5 true null "" "é" "%099d%" "10.0.0.0/8" "::/0" "main.tf" [] [1,2] {} x local.a local.b var.u"#;
    for_each_seed(|rng| {
        let [a, b, c, d] = [(); 4].map(|()| expression(rng, forms, atoms, 3));
        let module = format!(
            "source = \"kube-hetzner/x\"\n version = \"2.19.0\"\n network_ipv4_cidr = local.a\n subnet_amount = {c}\n agent_nodepools = {d}"
        );
        exercise(&tree(&[(
            "main.tf",
            &format!("locals {{\n a = {a}\n b = {b}\n}}\nmodule \"k\" {{\n {module}\n}}\n"),
        )]));
    });
}

#[test]
fn jinja_expressions() {
    let forms = "(@ ~ @);(@ + @);(@ / @);(@ % @);[@, @];(@ if @ else @);(@)[@];(@)[@:@];(@ | default(@));(@ | join(@));(@ | int);\
        (@ | replace(@, @));(@ | split(@));(@ | nthhost(@));(@ | to_json);(@ | first);(@ is version(@, @));(@ | regex_replace(@, @))";
    let atoms = "0 -1 9223372036854775807 true none '' 'é' '^' '<' '1.2' '10.0.0.0/8' [] a b groups ansible_x missing";
    for_each_seed(|rng| {
        let [a, b, c, d] = [(); 4].map(|()| expression(rng, forms, atoms, 3));
        let subnet = format!("{{% for x in {c} %}}{{{{ {d} }}}}{{% endfor %}}{{{{ a }}}}");
        let variables = format!(
            "a: \"{{{{ {a} }}}}\"\nb: \"{{{{ {b} }}}}\"\nkube_pods_subnet: \"{subnet}\"\nkube_network_plugin: \"{{{{ b }}}}\"\n"
        );
        exercise(&tree(&[("hosts", "[kube_control_plane]\na\n"), ("group_vars/all.yml", &variables)]));
    });
}
