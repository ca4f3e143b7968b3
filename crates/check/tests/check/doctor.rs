//! `doctor` on the reported failures, in each form in which people hand them over.

use crate::support::{diagnose, fixtures, read_tree, tree};

const CAUSES: [(&str, &str); 4] = [
    ("cilium-cannot-write-cni-bin", "may not write to the CNI's folder"),
    ("coredns-forwards-to-itself", "forwards queries to itself"),
    ("flannel-no-pod-cidr", "has no `podCIDR`"),
    ("kubevip-interface-named-otherwise", "no device of the name in `vip_interface`"),
];

const PREFIXES: [&str; 4] =
    ["", "2026-03-02T08:14:02.118201Z ", "[pod/some-pod-x7q2m/main] ", "Mar 02 08:14:02 oak k3s[812]: "];

#[test]
fn each_cause_is_named_from_saved_output_and_from_its_log_alone() {
    assert_eq!(
        read_tree(&fixtures("doctor")).keys().filter(|path| path.ends_with("case.json")).count(),
        CAUSES.len()
    );
    for (case, cause) in CAUSES {
        let read = |file: &str| std::fs::read_to_string(fixtures("doctor").join(case).join(file)).unwrap();
        let (saved, log) = (read("saved.txt"), read("log-only.txt"));
        let without_log = saved.strip_suffix(&log).unwrap().to_owned();
        for text in
            [saved.clone(), without_log].into_iter().chain(PREFIXES.map(|prefix| format!("{prefix}{log}")))
        {
            let report = diagnose(&tree(&[("pasted.txt", &text)])).unwrap();
            let is_named = report.exit_code() == 1 && report.findings[0].message.contains(cause);
            assert!(is_named && report.findings.len() == 1, "{case}: {}", report.to_text(false));
        }
    }
}

#[test]
fn the_logs_of_the_cases_for_check_are_known_too() {
    let logs = read_tree(&fixtures("cases")).into_iter().filter(|(path, _)| path.ends_with("/log.txt"));
    let reports: Vec<_> =
        logs.map(|log| (log.0.clone(), diagnose(&[log].into()).unwrap().to_text(false))).collect();
    assert!(reports.len() >= 5);
    for (path, text) in reports {
        assert!(text.starts_with("error[") && !text.contains("no rule knows"), "{path}: {text}");
    }
}

#[test]
fn only_empty_input_is_nothing_to_judge() {
    assert!(diagnose(&tree(&[("empty.txt", "\n")])).is_err());
    let calm = diagnose(&tree(&[("log.txt", "level=info msg=\"all is well\"\n")])).unwrap();
    assert!(calm.exit_code() == 0 && calm.to_text(false).contains("read 1 line of log"));
}
