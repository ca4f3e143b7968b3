//! The VIP on the real kernel. Needs root, iproute2, util-linux and keepalived.

mod api_server;
mod lan;

use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use bootlace_vip::health::{API_SERVER_URL, Health};
use bootlace_vip::packet::{self, Advertisement};
use bootlace_vip::report::{self, IgnoreReason, Role};
use libtest_mimic::{Arguments, Trial};
use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use socket2::{Domain, Socket, Type};

use crate::api_server::{ApiServer, NO_ANSWER};
use crate::lan::{Family, Host, Lan, Process, VIP, wait_until, who_answers};

fn main() {
    lan::run_vip_if_asked();
    let mut trials = Vec::new();
    let mut add = |name: String, test: Box<dyn FnOnce() + Send>| {
        trials.push(Trial::test(name, || {
            test();
            Ok(())
        }));
    };
    macro_rules! add {
        ($($test:ident),* => $case:expr) => {$(
            let case = $case;
            add(format!("{}::{case}", stringify!($test)), Box::new(move || $test(Scene::new(case))));
        )*};
    }
    for family in [Family::V4, Family::V6] {
        for unicast in [false, true] {
            add!(hands_over_on_a_clean_stop, elects_with_keepalived => Case { family, unicast });
        }
        add!(
            a_killed_holder_loses_the_address,
            a_frozen_holder_loses_the_address_and_stays_backup,
            a_holder_that_was_unplugged_stays_backup,
            strangers_are_reported_and_ignored,
            the_nodes_own_address_is_left_alone
            => Case { family, unicast: false }
        );
    }
    add!(
        the_healthiest_node_holds,
        a_missing_capability_is_named,
        a_second_process_waits_for_the_first
        => Case { family: Family::V4, unicast: false }
    );
    let mut arguments = Arguments::from_args();
    // The tests spend their time waiting, so more can run than there are cores.
    arguments.test_threads.get_or_insert(6);
    libtest_mimic::run(&arguments, trials).exit();
}

#[derive(Clone, Copy)]
struct Case {
    family: Family,
    unicast: bool,
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}_{}", self.family, if self.unicast { "unicast" } else { "multicast" })
    }
}

/// Two nodes and a client. `high` has the higher address, so it wins a tie.
struct Scene {
    lan: Lan,
    low: Host,
    high: Host,
    client: Host,
    unicast: bool,
}

impl Scene {
    fn new(case: Case) -> Self {
        let lan = Lan::new(case.family);
        Self { low: lan.host(1), high: lan.host(2), client: lan.host(50), lan, unicast: case.unicast }
    }

    fn start(&self, host: &Host, flags: &str) -> Process {
        let peers = format!("--peer {} --peer {}", self.low.address, self.high.address);
        host.start(&format!("{flags} {}", if self.unicast { &peers } else { "" }))
    }

    /// Leaves `high` holding and `low` following.
    fn start_both(&self, flags: &str) -> (Process, Process) {
        let high = self.start(&self.high, flags);
        self.wait_for_holder(&self.high);
        let low = self.start(&self.low, flags);
        self.low.wait_to_follow();
        (low, high)
    }

    #[track_caller]
    fn wait_for_client_to_reach(&self, host: &Host) {
        let ask = || who_answers(self.client.vip, Duration::from_millis(200));
        wait_until("the client reaches the holder", || self.client.namespace.enter(ask) == Some(host.number));
    }

    #[track_caller]
    fn wait_for_holder(&self, host: &Host) {
        self.wait_for_client_to_reach(host);
        let other = if host.number == self.low.number { &self.high } else { &self.low };
        wait_until("only one node has the address", || !other.has_vip());
    }

    /// The limit is on the kernel's timer, not on this test: a late look cannot fail it.
    fn assert_address_expires_on_high(&self) {
        let since = Instant::now();
        wait_until("the address expires", || {
            let age = since.elapsed();
            let gone = !self.high.has_vip();
            assert!(gone || age < Duration::from_secs(3), "the address is still there after {age:?}");
            gone
        });
    }
}

#[track_caller]
fn assert_throughout(time: Duration, condition: impl Fn() -> bool) {
    let since = Instant::now();
    wait_until("the time has passed", || !condition() || since.elapsed() > time);
    assert!(since.elapsed() > time && condition());
}

fn takeovers(process: &Process) -> usize {
    process.log().matches("this node holds the address").count()
}

fn hands_over_on_a_clean_stop(scene: Scene) {
    let Scene { low, high, client, .. } = &scene;
    let (_low, mut holder) = scene.start_both("");
    let source = high.namespace.enter(|| {
        let socket = UdpSocket::bind("[::]:0").unwrap();
        // This neighbour's address is closer to the VIP than to the node's.
        socket.connect((scene.lan.family.address(VIP + 1), 9)).unwrap();
        socket.local_addr().unwrap().ip().to_canonical()
    });
    assert_eq!(source, high.address);
    let report = high.reading().unwrap().report;
    assert_eq!((report.role, report.holder), (Role::Holder, low.reading().unwrap().report.holder));
    assert_eq!(report::problems(low.directory.path()), []);

    // The backup would take over anyway, only later, so look for the farewell itself.
    let listener = low.namespace.enter(|| vrrp_socket(client));
    holder.signal(SIGTERM);
    assert!(holder.wait().success());
    assert!(!high.has_vip() && high.reading().is_none());
    listener.set_nonblocking(true).unwrap();
    let priority_at = if client.vip.is_ipv4() { 22 } else { 2 };
    wait_until("priority 0 is heard", || {
        let mut packet = [0; 64];
        std::io::Read::read(&mut &listener, &mut packet).is_ok() && packet[priority_at] == 0
    });
    scene.wait_for_holder(low);

    let returned = scene.start(high, "--priority 254");
    high.wait_to_follow();
    // Watching for longer than the address's lifetime also shows that the holder renews it.
    assert_throughout(Duration::from_millis(2500), || low.has_vip());
    assert_eq!(takeovers(&returned), 0);
}

fn a_killed_holder_loses_the_address(scene: Scene) {
    let (_low, mut holder) = scene.start_both("");
    holder.signal(SIGKILL);
    holder.wait();
    scene.assert_address_expires_on_high();
    scene.wait_for_holder(&scene.low);
    assert_eq!(scene.high.reading().unwrap().process, report::Process::Gone);
}

fn a_frozen_holder_loses_the_address_and_stays_backup(scene: Scene) {
    let (_low, holder) = scene.start_both("");
    holder.signal(SIGSTOP);
    scene.assert_address_expires_on_high();
    scene.wait_for_holder(&scene.low);
    wait_until("its report is stale", || scene.high.reading().unwrap().process == report::Process::Stalled);
    holder.signal(SIGCONT);
    scene.high.wait_to_follow();
    scene.wait_for_holder(&scene.low);
    assert_eq!(takeovers(&holder), 1);
}

fn a_holder_that_was_unplugged_stays_backup(scene: Scene) {
    let (_low, holder) = scene.start_both("");
    scene.lan.set_cable(&scene.high, false);
    scene.wait_for_holder(&scene.low);
    scene.high.wait_for_report("it names the fault", |r| r.fault.as_deref() == Some("eth0 is down"));
    scene.lan.set_cable(&scene.high, true);
    scene.high.wait_to_follow();
    assert_eq!((takeovers(&holder), report::problems(scene.high.directory.path())), (1, vec![]));
}

fn the_healthiest_node_holds(scene: Scene) {
    let Scene { low, high, .. } = &scene;
    let (low_api, high_api) =
        (ApiServer::start(low, "localhost"), ApiServer::start(high, &high.vip.to_string()));
    let (on_low, on_high) = scene.start_both(&format!("--health {API_SERVER_URL}"));
    low.wait_for_report("it misses the VIP in its certificate", |r| r.certificate_names_vip == Some(false));
    high.wait_for_report("it finds the VIP in its certificate", |r| r.certificate_names_vip == Some(true));

    high_api.set(401);
    scene.wait_for_holder(low);
    wait_until("401 is explained", || {
        high.reading().unwrap().for_status().health.as_deref() == Some("listening, readiness unknown")
    });
    low_api.set(NO_ANSWER);
    scene.wait_for_holder(high);
    high_api.set(500);
    high.wait_for_report("it fails too", |r| r.health == Some(Health::Failing));
    high_api.wait_for_probes();
    let problems = report::problems(high.directory.path());
    assert!(matches!(&problems[..], [only] if only.message.contains("HTTP 500")), "{problems:?}");
    scene.wait_for_holder(high);
    assert_eq!((takeovers(&on_low), takeovers(&on_high)), (1, 2));
}

fn vrrp_socket(host: &Host) -> Socket {
    let domain = Domain::for_address(SocketAddr::new(host.address, 0));
    Socket::new(domain, Type::RAW, Some(i32::from(packet::PROTOCOL).into())).unwrap()
}

fn strangers_are_reported_and_ignored(mut scene: Scene) {
    scene.high.vip = scene.lan.family.address(VIP + 1);
    let Scene { low, high, client, .. } = &scene;
    let other_cluster = high.start(&format!("--router-id {VIP} --priority 200"));
    let ours = low.start("");
    for host in [low, high] {
        host.wait_for_report("it holds beside another cluster", |r| {
            r.role == Role::Holder && r.other_cluster().is_some()
        });
        assert!(
            report::problems(host.directory.path())[0]
                .message
                .contains("another cluster uses the same router id")
        );
    }

    let interval = Duration::from_secs(1);
    let winning = Advertisement {
        router_id: VIP,
        is_standby: false,
        priority: 254,
        interval,
        addresses: vec![low.vip],
    };
    let winning = winning.encode(client.address, low.address);
    let mut damaged = winning.clone();
    damaged[7] ^= 1;
    let socket = client.namespace.enter(|| vrrp_socket(client));
    for (bytes, hops, reason) in [
        (&winning[..], 254, IgnoreReason::OffLink),
        (&winning[..9], 255, IgnoreReason::Malformed),
        (&damaged[..], 255, IgnoreReason::BadChecksum),
    ] {
        if low.vip.is_ipv4() { socket.set_ttl_v4(hops) } else { socket.set_unicast_hops_v6(hops) }.unwrap();
        socket.send_to(bytes, &SocketAddr::new(low.address, 0).into()).unwrap();
        low.wait_for_report("the packet is counted", |r| {
            r.ignored.get(&reason).is_some_and(|ignored| (ignored.count, ignored.from) == (1, client.address))
        });
    }
    scene.wait_for_client_to_reach(low);
    assert_eq!((takeovers(&ours), takeovers(&other_cluster)), (1, 1));
    assert_eq!(low.reading().unwrap().report.role, Role::Holder);
}

fn the_nodes_own_address_is_left_alone(scene: Scene) {
    let host = &scene.low;
    host.namespace.ip(&format!("address add {} dev eth0", host.vip));
    let _process = host.start("--interface eth0");
    host.wait_for_report("it refuses", |r| r.fault.as_ref().is_some_and(|why| why.contains("already has")));
    assert!(host.namespace.ip(&format!("address show to {}", host.vip)).contains("valid_lft forever"));
    host.namespace.ip(&format!("address del {} dev eth0", ipnet::IpNet::from(host.vip)));
    host.wait_for_report("it takes the freed address", |r| r.role == Role::Holder && r.fault.is_none());
    scene.wait_for_holder(host);
}

fn a_missing_capability_is_named(scene: Scene) {
    for only in ["+net_admin", "+net_raw"] {
        let mut process = scene.low.start_with(only, "");
        assert_eq!(process.wait().code(), Some(2));
        assert!(process.log().contains("NET_ADMIN and NET_RAW"), "{}", process.log());
    }
}

fn a_second_process_waits_for_the_first(scene: Scene) {
    let first = scene.low.start("");
    scene.wait_for_holder(&scene.low);
    let second = scene.low.start("");
    wait_until("the second waits", || second.log().contains("another process"));
    assert!(!second.log().contains("electing"));
    drop(first);
    wait_until("the second takes over", || takeovers(&second) == 1);
}

fn elects_with_keepalived(scene: Scene) {
    let Scene { low: ours, high: theirs, .. } = &scene;
    let process = scene.start(ours, "");
    scene.wait_for_holder(ours);
    let mut backup = keepalived(&scene, 50);
    wait_until("keepalived starts", || backup.log().contains("Entering BACKUP STATE"));
    // Unless it accepts our advertisements, it takes over in 0.4 s.
    assert_throughout(Duration::from_secs(1), || !backup.log().contains("Entering MASTER STATE"));
    process.signal(SIGTERM);
    scene.wait_for_holder(theirs);
    assert!(backup.log().contains("received priority 0"));

    let process = scene.start(ours, "");
    ours.wait_to_follow();
    backup.signal(SIGTERM);
    backup.wait();
    scene.wait_for_holder(ours);

    let _preempting = keepalived(&scene, 150);
    scene.wait_for_holder(theirs);
    ours.wait_to_follow();
    assert_eq!((takeovers(&process), ours.reading().unwrap().report.ignored), (1, [].into()));
}

fn keepalived(scene: &Scene, priority: u8) -> Process {
    let program = bootlace_lab::tools::find("keepalived").unwrap();
    let Host { address, vip, directory, .. } = &scene.high;
    let unicast =
        format!("unicast_ttl 255\n unicast_src_ip {address}\n unicast_peer {{\n {}\n }}", scene.low.address);
    let unicast = if scene.unicast { &unicast } else { "" };
    let config = format!(
        "vrrp_instance vip {{\n version 3\n interface eth0\n virtual_router_id {VIP}\n priority {priority}\n \
         advert_int 0.1\n {unicast}\n virtual_ipaddress {{\n {vip}\n }}\n}}\n"
    );
    let path = |name| directory.path().join(name);
    std::fs::write(path("keepalived.conf"), config).unwrap();
    scene.high.spawn(|command| {
        command.arg(program).args(["--dont-fork", "--vrrp", "--log-console", "--log-detail", "--no-syslog"]);
        command.arg("--use-file").arg(path("keepalived.conf"));
        command.arg("--pid").arg(path("main.pid")).arg("--vrrp_pid").arg(path("vrrp.pid"));
    })
}
