//! Tells the routers this node's routes.
//!
//! A router takes one session from each address. So where the VIP's process has one, that carries the routes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bootlace_bgp::{Advertisement, Config, Speaker};
use bootlace_model::bgp::Peer;
use bootlace_model::node::{Event, NodeState};
use bootlace_model::report::SessionReport;
use bootlace_vip::{relay, report};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::shared::Shared;

/// The programs note BFD's state in a map, which wakes nobody.
const BFD_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Default, PartialEq)]
pub struct Wanted {
    local_asn: u32,
    routers: Vec<Peer>,
    advertisement: Arc<Advertisement>,
    sessions_of_vips: Vec<SessionReport>,
}

impl Wanted {
    pub fn of(node: &NodeState) -> Self {
        let advertisement = Advertisement {
            routes: node.announce.routes.keys().map(|route| (*route, 0)).collect(),
            communities: node.settings.bgp.communities.clone(),
            next_hops: node.local().underlay.clone(),
        };
        Self {
            local_asn: node.settings.bgp.local_asn,
            routers: node.announce.routers.clone(),
            advertisement: advertisement.into(),
            sessions_of_vips: node.vips.iter().flat_map(|vip| vip.bgp.iter().cloned()).collect(),
        }
    }

    fn session_of_a_vip(&self, router: &Peer) -> Option<&SessionReport> {
        self.sessions_of_vips.iter().find(|session| session.peer == router.address)
    }

    fn apply(&self, speaker: &mut Speaker, secrets: &Path) {
        speaker.retain(|address| self.routers.iter().any(|router| router.address == address));
        for router in &self.routers {
            let config = Config {
                local_asn: self.local_asn,
                peer: (router.address, router.port).into(),
                peer_asn: router.asn,
                hold_time: router.hold_time,
                multihop: router.ebgp_multihop,
                password_file: (!router.password_secret.is_empty())
                    .then(|| secrets.join(&router.password_secret).join("password")),
            };
            match self.session_of_a_vip(router) {
                Some(_) => speaker.hand_over(router.address),
                None => speaker.set(config, self.advertisement.clone()),
            }
        }
        // Also before a VIP asks, so that its first session withdraws nothing.
        let routers = self.routers.iter().map(|router| router.address).collect();
        if let Err(error) = relay::write(Path::new(report::DIRECTORY), routers, &self.advertisement) {
            tracing::warn!("the routes cannot be handed to a VIP's process: {error}");
        }
    }
}

/// `secrets` has a folder for each Secret that the pod mounts.
pub async fn run(mut source: watch::Receiver<Wanted>, secrets: PathBuf, shared: Arc<Shared>) {
    let (mut speaker, mut wanted, mut told) = (Speaker::default(), Wanted::default(), Vec::new());
    loop {
        tokio::select! {
            changed = source.changed() => {
                let Ok(()) = changed else { return };
                wanted.clone_from(&source.borrow_and_update());
                wanted.apply(&mut speaker, &secrets);
            }
            () = speaker.changed() => {}
            () = sleep(BFD_POLL), if wanted.routers.iter().any(|router| router.bfd) => {}
        }
        let mut sessions = speaker.sessions();
        sessions.extend(wanted.routers.iter().filter_map(|router| wanted.session_of_a_vip(router)).cloned());
        for session in &mut sessions {
            session.bfd = shared.maps.get().and_then(|maps| maps.bfd_is_up(session.peer));
        }
        if sessions != told {
            told.clone_from(&sessions);
            shared.tell(Event::BgpSessions(sessions)).await;
        }
    }
}
