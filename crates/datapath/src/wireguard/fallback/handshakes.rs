//! Answers handshakes, and runs the sessions' timers.

use std::net::SocketAddr;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use bootlace_model::key::PublicKey;
use boringtun::noise::handshake::parse_handshake_anon;
use boringtun::noise::{Packet, Tunn, TunnResult};
use tracing::subscriber::{NoSubscriber, set_default};

use super::peers::{Peer, Peers};
use super::udp::Udp;
use super::{BUFFER_SIZE, Shared};

const TICK: Duration = Duration::from_millis(200);

/// A message that is not data, and its sender.
pub type Message = (Vec<u8>, SocketAddr);

pub fn run(shared: &Shared, messages: &Receiver<Message>) {
    // boringtun logs every retry and every idle session as a fault, and names no peer. The probes do better.
    let _silence = set_default(NoSubscriber::new());
    let (mut buffer, mut next_tick) = (vec![0; BUFFER_SIZE], Instant::now());
    loop {
        match messages.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
            Ok(message) => _ = answer(&shared.peers(), &shared.udp, &message, &mut buffer),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if Instant::now() >= next_tick {
            let peers = shared.peers();
            peers.all().for_each(|peer| tick(&peers, peer, &shared.udp, &mut buffer));
            next_tick = Instant::now() + TICK;
        }
    }
}

fn answer(peers: &Peers, udp: &Udp, (message, sender): &Message, buffer: &mut [u8]) -> Option<()> {
    let packet = Tunn::parse_incoming_packet(message).ok()?;
    let peer = match &packet {
        Packet::HandshakeInit(initiation) => {
            let half = parse_handshake_anon(&peers.key.secret, &peers.key.public().0.into(), initiation);
            peers.with_key(&PublicKey(half.ok()?.peer_static_public))
        }
        Packet::HandshakeResponse(response) => peers.with_session(response.receiver_idx),
        Packet::PacketCookieReply(reply) => peers.with_session(reply.receiver_idx),
        Packet::PacketData(_) => None,
    }?;
    peers.tunnel(peer, |tunnel| {
        if let TunnResult::WriteToNetwork(reply) = tunnel.decapsulate(Some(sender.ip()), message, buffer) {
            udp.send(reply, peer.endpoint());
            if matches!(packet, Packet::HandshakeResponse(_)) {
                send_waiting(tunnel, peer, udp, buffer);
            }
        }
    });
    Some(())
}

/// Sends the packets that were held back for want of a session, now that there is one.
pub fn send_waiting(tunnel: &mut Tunn, peer: &Peer, udp: &Udp, buffer: &mut [u8]) {
    while let TunnResult::WriteToNetwork(datagram) = tunnel.decapsulate(None, &[], buffer) {
        udp.send(datagram, peer.endpoint());
    }
}

fn tick(peers: &Peers, peer: &Peer, udp: &Udp, buffer: &mut [u8]) {
    let send = |outcome: TunnResult| {
        if let TunnResult::WriteToNetwork(message) = outcome {
            udp.send(message, peer.endpoint());
        }
    };
    peer.tunnel().take_if(|tunnel| {
        send(tunnel.update_timers(buffer));
        tunnel.is_expired()
    });
    if peer.take_greeting() {
        peers.tunnel(peer, |tunnel| {
            if tunnel.time_since_last_handshake().is_none() {
                send(tunnel.format_handshake_initiation(buffer, false));
            }
        });
    }
}
