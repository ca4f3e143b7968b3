//! An NFS server that admits only privileged source ports, as Linux's does by default.

use anyhow::{Result, ensure};
use bootlace_lab::{Families, Run, wait_for};
use serde_json::json;

use crate::services::{installed, pair};
use crate::support::own_cluster;

const EXPORT: &str = "NFS_CORE_PARAM { Protocols = 4; Enable_NLM = false; Enable_RQUOTA = false; }
NFSv4 { Graceless = true; }
EXPORT { Export_Id = 1; Path = /data; Pseudo = /data; Access_Type = RW; Squash = none; SecType = sys;
         PrivilegedPort = true; FSAL { Name = MEM; } }";

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn a_pod_reads_an_export_that_wants_a_privileged_port() -> Result<()> {
    own_cluster(pair(Families::Ipv4), |lab| {
        let (cluster, server) = (installed(lab, &json!({}))?, lab.internet());
        server.write("/run/ganesha/export.conf", EXPORT)?;
        server.sh("mkdir -p /var/lib/nfs/ganesha")?;
        server
            .add_service("nfs", ["ganesha.nfsd", "-F", "-L", "STDOUT", "-f", "/run/ganesha/export.conf"])?;

        // The runtime may have made every port unprivileged in the pod.
        cluster.pod.net.sysctl("ipv4/ip_unprivileged_port_start", "1024")?;
        let url = format!("nfs://{}/data?version=4", server.ip());
        let list = |wrapper: &[&str]| {
            cluster.pod.net.command(wrapper[0]).args(&wrapper[1..]).args(["nfs-ls", &url]).read()
        };
        wait_for("the export", || list(&["env"]))?;
        let refusal = list(&["setpriv", "--bounding-set=-net_bind_service"]);
        ensure!(refusal.is_err(), "the export admits any port, so this proves nothing");
        Ok(())
    })
}
