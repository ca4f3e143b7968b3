//! Runs the election of LoadBalancer addresses' holders, and keeps the map from which the programs answer for them.
//!
//! It has a thread of its own, so that a failover never waits for the control loop.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::mpsc;
use std::time::Duration;

use bootlace_datapath::bpf::{Maps, WriteError, window};
use bootlace_datapath::neighbours::NeighbourSocket;
use bootlace_datapath::uptime;
use bootlace_model::announce::{Candidacy, Election, NodeId};
use bootlace_model::net::Family;
use bootlace_model::node::Event;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::versioned::{Changes, Seen};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::controllers::{DRIFT_WINDOW, map_problem};
use crate::shared::{Message, Shared};

const REPORT_INTERVAL: Duration = Duration::from_millis(100);
const DRIFT_INTERVAL: Duration = Duration::from_secs(1);
/// Between bursts of frames.
const SHORTEST_WAIT: Duration = Duration::from_millis(2);
/// More than a socket holds, so a backlog is read whole, yet a flood cannot hold up the timers.
const BATCH: usize = 8192;

/// Changed candidacies, and whether they are all.
type Job = (BTreeMap<IpAddr, Option<Candidacy>>, bool);

pub struct Handle {
    jobs: mpsc::Sender<Job>,
    bell: UnixDatagram,
}

pub struct Inbox {
    jobs: mpsc::Receiver<Job>,
    bell: UnixDatagram,
}

pub fn channel() -> io::Result<(Handle, Inbox)> {
    let ((sender, jobs), (ringer, bell)) = (mpsc::channel(), UnixDatagram::pair()?);
    ringer.set_nonblocking(true).and(bell.set_nonblocking(true))?;
    Ok((Handle { jobs: sender, bell: ringer }, Inbox { jobs, bell }))
}

impl Handle {
    pub fn send(&self, job: Job) {
        // A full socket is ringing already.
        let _ = (self.jobs.send(job), self.bell.send(&[]));
    }
}

/// What an earlier run answers for, as the loop's first [`Event::Announced`].
pub fn resume(me: &str, maps: &Maps) -> (Election, Event) {
    let election = Election::resume(NodeId::of(me), maps.read_announcements());
    let announced = announced(&election);
    (election, announced)
}

fn announced(election: &Election) -> Event {
    Event::Announced(election.held.keys().map(|&(device, address)| (address, device)).collect())
}

pub fn run(election: Election, inbox: &Inbox, maps: &Maps, shared: &Shared) {
    let (
        sockets,
        seen_written,
        seen_told,
        write_error,
        told_problems,
        report_at,
        drift_check_at,
        drift_checks,
    ) = Default::default();
    let mut worker = Worker {
        election,
        maps,
        sockets,
        seen_written,
        seen_told,
        write_error,
        told_problems,
        report_at,
        drift_check_at,
        drift_checks,
    };
    while !shared.inbox.is_closed() {
        while inbox.bell.recv(&mut []).is_ok() {}
        inbox
            .jobs
            .try_iter()
            .for_each(|(candidacies, is_all)| worker.election.set(candidacies, is_all, uptime()));
        worker.elect();
        let is_told = worker.report(shared);
        worker.wait(inbox, is_told);
    }
}

struct Worker<'a> {
    election: Election,
    maps: &'a Maps,
    /// Only while there are addresses of that family.
    sockets: BTreeMap<Family, io::Result<NeighbourSocket>>,
    seen_written: Seen,
    seen_told: Seen,
    write_error: Option<WriteError>,
    told_problems: Vec<Problem>,
    report_at: Duration,
    drift_check_at: Duration,
    drift_checks: usize,
}

impl Worker<'_> {
    fn elect(&mut self) {
        self.sockets
            .retain(|family, socket| socket.is_ok() && self.election.families().any(|it| it == *family));
        for family in self.election.families() {
            self.sockets.entry(family).or_insert_with(|| NeighbourSocket::open(family));
        }
        // Before the sockets are read, so that an answer which came in time is never taken for a miss.
        let now = uptime();
        for socket in self.sockets.values().flatten() {
            let heard = std::iter::from_fn(|| socket.receive()).take(BATCH).flatten();
            heard.for_each(|(device, heard)| self.election.receive(device, heard, now));
        }
        let frames = self.election.advance(now);
        self.write(now);
        for frame in &frames {
            // One that cannot be sent is as good as lost.
            let _ = self
                .sockets
                .get(&Family::of(frame.address))
                .into_iter()
                .flatten()
                .try_for_each(|it| it.send(frame));
        }
    }

    fn write(&mut self, now: Duration) {
        let held = &self.election.held;
        let mut changes = held.changes(&mut self.seen_written);
        if self.drift_check_at <= now && changes.is_empty() {
            (self.drift_check_at, self.drift_checks) = (now + DRIFT_INTERVAL, self.drift_checks + 1);
            let mut sample = window(held.iter(), self.drift_checks * DRIFT_WINDOW, DRIFT_WINDOW);
            let is_intact = sample.all(|(place, wanted)| self.maps.has_announcement(*place, *wanted));
            changes = changes.or_all_if(!is_intact || self.write_error.is_some());
        }
        match changes {
            Changes::All => self.write_error = self.maps.set_announcements(held).err(),
            Changes::Keys(places) => {
                let written = places
                    .into_iter()
                    .map(|place| self.maps.set_announcement(place, held.get(&place).copied()));
                self.write_error = written.fold(Ok(()), Result::and).err().or(self.write_error.take());
            }
        }
    }

    /// Returns whether the loop knows all. It never waits for the loop.
    fn report(&mut self, shared: &Shared) -> bool {
        let (now, version) = (uptime(), self.election.held.version());
        if now < self.report_at {
            return false;
        }
        self.report_at = now + REPORT_INTERVAL;
        let tell = |event| shared.inbox.try_send(Message::Event(event, std::time::Instant::now())).is_ok();
        if !self.seen_told.is(version) && tell(announced(&self.election)) {
            self.seen_told.update(version);
        }
        let effect = "some LoadBalancer addresses are not announced";
        let unopened = self.sockets.values().filter_map(|socket| socket.as_ref().err()).map(|error| {
            Problem::new(
                Reason::AnnouncingFailed,
                format!("{effect}: {error}"),
                "use a kernel with CONFIG_PACKET",
            )
        });
        let unwritten = self.write_error.iter().map(|error| map_problem(error, effect));
        let problems: Vec<_> = unopened.chain(unwritten).chain(self.election.problems(now)).collect();
        if problems != self.told_problems && tell(Event::Problems("election", problems.clone())) {
            self.told_problems.clone_from(&problems);
        }
        self.seen_told.is(version) && problems == self.told_problems
    }

    fn wait(&self, inbox: &Inbox, is_told: bool) {
        let drift_check = (!self.election.held.is_empty()).then_some(self.drift_check_at);
        let deadlines = [self.election.next_deadline(), drift_check, (!is_told).then_some(self.report_at)];
        let wait =
            deadlines.into_iter().flatten().min().map(|at| at.saturating_sub(uptime()) + SHORTEST_WAIT);
        let descriptors = self.sockets.values().flatten().map(AsFd::as_fd).chain([inbox.bell.as_fd()]);
        let mut descriptors: Vec<_> = descriptors.map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
        // A signal only ends the wait early.
        let _ =
            poll(&mut descriptors, wait.and_then(|wait| wait.try_into().ok()).unwrap_or(PollTimeout::NONE));
    }
}
