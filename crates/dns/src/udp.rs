//! DNS over UDP. A flow has its own socket towards the resolver, for as long as an answer is due.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use bootlace_model::net::Protocol;
use socket2::SockRef;
use tokio::net::UdpSocket;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::exchange::{Ends, Query, Unanswered};
use crate::limits::Permit;
use crate::sockets::{AnyAddress, connect_udp_as_pod};
use crate::{PATIENCE, Proxy};

pub const MAX_FLOWS_PER_POD: usize = 512;
const LARGEST_DATAGRAM: usize = u16::MAX as usize;

struct Server {
    proxy: Rc<Proxy>,
    socket: AnyAddress,
    flows: RefCell<HashMap<Ends, Rc<Flow>>>,
    /// For every flow's answers, since none is held across a wait.
    answer: RefCell<Box<[u8]>>,
}

struct Flow {
    upstream: UdpSocket,
    unanswered: RefCell<Unanswered>,
    _permit: Permit,
}

pub async fn serve(proxy: Rc<Proxy>, socket: AnyAddress) {
    let mut buffer = vec![0; LARGEST_DATAGRAM];
    let answer = RefCell::new(buffer.clone().into());
    let server = Rc::new(Server { proxy, socket, flows: RefCell::default(), answer });
    loop {
        let Ok((length, ends)) = server.socket.receive(&mut buffer).await else { continue };
        let query = &buffer[..length];
        match Query::check(&server.proxy, ends, Protocol::Udp, query) {
            Query::Refused(answer) => answer.iter().for_each(|answer| server.socket.reply(ends, answer)),
            Query::Allowed(question) => {
                if let Some(flow) =
                    server.flow(ends).filter(|flow| SockRef::from(&flow.upstream).send(query).is_ok())
                {
                    flow.unanswered.borrow_mut().add(question);
                }
            }
        }
    }
}

impl Server {
    fn flow(self: &Rc<Self>, ends: Ends) -> Option<Rc<Flow>> {
        if let Some(flow) = self.flows.borrow().get(&ends) {
            return Some(flow.clone());
        }
        let _permit = self.proxy.datagram_flows.take(ends.pod.ip())?;
        let upstream = connect_udp_as_pod(ends).ok()?;
        let flow = Rc::new(Flow { upstream, unanswered: RefCell::default(), _permit });
        self.flows.borrow_mut().insert(ends, flow.clone());
        spawn_local(self.clone().relay_answers(ends, flow.clone()));
        Some(flow)
    }

    async fn relay_answers(self: Rc<Self>, ends: Ends, flow: Rc<Flow>) {
        // Returns whether that was the last.
        let relay = || {
            let mut buffer = self.answer.borrow_mut();
            let length = flow.upstream.try_recv(&mut buffer)?;
            flow.unanswered.borrow_mut().settle(&self.proxy, ends, &buffer[..length]);
            self.socket.reply(ends, &buffer[..length]);
            io::Result::Ok(flow.unanswered.borrow().is_empty())
        };
        while timeout(PATIENCE, flow.upstream.readable()).await.is_ok() {
            if relay().unwrap_or_else(|error| error.kind() != io::ErrorKind::WouldBlock) {
                break;
            }
        }
        self.flows.borrow_mut().remove(&ends);
    }
}
