//! Hosts as kubeadm's packages leave them, with the images that it would pull built from the programs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::image::Image;
use crate::node::kubelet_configuration;
use crate::tools::{self, GoModule};
use crate::wait::each;
use crate::{Lab, Node, Run, pod};

/// What kubeadm's unit runs. Until `init` or `join` it fails, and is started again.
const KUBELET: &str = ". /var/lib/kubelet/kubeadm-flags.env; exec kubelet --config=/var/lib/kubelet/config.yaml \
    --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf $KUBELET_KUBEADM_ARGS";
const LOADERS: [&str; 2] = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"];
const SYSTEMCTL: &str = r#"#!/bin/sh
case $1 in stop | restart) kill $(cat /run/lab/kubelet.pid) ;; is-active) [ $2 = kubelet ] && echo active || exit 3 ;; esac
true"#;

impl Lab {
    /// A document to append to kubeadm's configuration.
    pub fn kubelet_document() -> String {
        format!("---\n{}\n", kubelet_configuration())
    }
}

pub(crate) fn prepare(lab: &Lab) -> Result<()> {
    let kubeadm = tools::kubernetes(&lab.spec.kubernetes, "kubeadm")?;
    let version = Command::new(&kubeadm).args(["version", "--output=short"]).read()?;
    let names = Command::new(&kubeadm)
        .args(["config", "images", "list", "--kubernetes-version", version.trim()])
        .read()?;
    let wanted = names.lines().filter(|name| !name.contains("kube-proxy"));
    let mut images = wanted.map(|name| build_image(lab, name)).collect::<Result<Vec<_>>>()?;
    images.push(lab.dir.join(pod::IMAGE_FILE));

    each(&Vec::from_iter((1..=lab.spec.nodes).map(|number| lab.node(number))), |node: &Node| {
        node.install_system()?;
        // CoreDNS would forward to itself at a loopback address.
        node.write("/etc/resolv.conf", format!("nameserver {}\n", lab.switch().ip()))?;
        node.write("/run/lab/bin/systemctl", SYSTEMCTL)?;
        node.sh(&format!("chmod +x /run/lab/bin/systemctl; ln -s {} /run/lab/bin", kubeadm.display()))?;
        // The kubelet makes a folder there for the controller manager.
        node.sh("mount -t tmpfs writable /usr/libexec")?;
        // kubeadm keeps an authority that it finds, and then the lab's clients work as ever.
        if node.number == 1 {
            node.write("/etc/kubernetes/pki/ca.crt", &lab.authority.certificate)?;
            node.write("/etc/kubernetes/pki/ca.key", &lab.authority.key)?;
        }
        node.add_service("kubelet", ["sh", "-ec", KUBELET])?;
        images.iter().try_for_each(|image| node.load_image(image))
    })
}

fn build_image(lab: &Lab, name: &str) -> Result<PathBuf> {
    let program = name.rsplit(['/', ':']).nth(1).with_context(|| format!("{name} has no tag"))?;
    let file = match program {
        "etcd" => GoModule::ETCD.dir().join(program),
        "coredns" => GoModule::COREDNS.dir().join(program),
        // It must exist, though containerd uses the lab's own.
        "pause" => lab.helper(),
        _ => tools::kubernetes(&lab.spec.kubernetes, program)?,
    };
    // A build of Kubernetes may be position-independent, and then needs this but no library.
    let loader = LOADERS.into_iter().find(|path| Path::new(path).exists());
    let archive = lab.dir.join(format!("{program}.tar"));
    Image {
        name,
        programs: &[(program, &file)],
        host_files: &Vec::from_iter(loader),
        links: &[],
        entrypoint: &[program],
        command: &[],
    }
    .write(&archive)?;
    Ok(archive)
}
