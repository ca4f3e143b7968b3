//! From the peers to the device.

use std::io::Write;
use std::os::fd::AsFd;
use std::sync::mpsc::SyncSender;
use std::time::Instant;

use boringtun::noise::{Packet, Tunn, TunnResult};

use super::gate::{Gate, Verdict};
use super::handshakes::{Message, send_waiting};
use super::offload::Merger;
use super::peers::Peer;
use super::udp::Udp;
use super::{BUFFER_SIZE, ROUND, Shared};

pub fn run(shared: &Shared, handshakes: &SyncSender<Message>) {
    let [mut received, mut opened, mut reply] = [(); 3].map(|()| vec![0; BUFFER_SIZE]);
    // A write fails while the device is down, and then the packet is lost as on any link.
    let mut merger = Merger::new(|frame: &[u8]| _ = (&shared.tun).write(frame));
    let (udp, mut gate) = (&shared.udp, Gate::new(shared.peers().key.public()));
    let hand_over = |message: &[u8], sender| _ = handshakes.try_send((message.into(), sender));

    while shared.wait_for(udp.as_fd()) {
        let peers = shared.peers();
        if gate.key != peers.key.public() {
            gate = Gate::new(peers.key.public());
        }
        for _ in 0..ROUND {
            let Some((datagrams, sender)) = udp.receive(&mut received) else { break };
            for datagram in datagrams {
                match Tunn::parse_incoming_packet(datagram) {
                    Ok(Packet::PacketData(data)) => {
                        let peer = peers.with_session(data.receiver_idx);
                        match peer.and_then(|peer| open(peer, datagram, udp, &mut opened, &mut reply)) {
                            Some([]) => {}
                            Some(packet) => merger.push(packet),
                            // After our restart a peer would go on with the session that we have lost for 15 s.
                            None => peers.at(sender.ip()).into_iter().for_each(Peer::greet),
                        }
                    }
                    Ok(Packet::PacketCookieReply(cookie)) => {
                        if peers.with_session(cookie.receiver_idx).is_some() {
                            hand_over(datagram, sender);
                        }
                    }
                    Ok(_) => match gate.check(sender.ip(), datagram, Instant::now(), &mut reply) {
                        Verdict::Admit => hand_over(datagram, sender),
                        Verdict::Challenge(cookie) => udp.send(cookie, sender),
                        Verdict::Ignore => {}
                    },
                    Err(_) => {}
                }
            }
        }
        merger.flush();
    }
}

/// `None` unless the datagram is authentic. Empty for a keepalive, and for a source that is not the peer's.
fn open<'a>(
    peer: &Peer,
    datagram: &[u8],
    udp: &Udp,
    into: &'a mut [u8],
    spare: &mut [u8],
) -> Option<&'a [u8]> {
    let mut tunnel = peer.tunnel();
    let tunnel = tunnel.as_mut()?;
    let packet: &[u8] = match tunnel.decapsulate(None, datagram, into) {
        TunnResult::WriteToTunnelV4(packet, source) if peer.owns(source.into()) => packet,
        TunnResult::WriteToTunnelV6(packet, source) if peer.owns(source.into()) => packet,
        TunnResult::Err(_) => return None,
        _ => &[],
    };
    send_waiting(tunnel, peer, udp, spare);
    Some(packet)
}
