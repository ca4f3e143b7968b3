//! Keeps one pod from using up the proxy's sockets.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;

pub struct PerPod {
    limit: usize,
    in_use: Rc<RefCell<HashMap<IpAddr, usize>>>,
}

/// Counts until it is dropped.
pub struct Permit {
    pod: IpAddr,
    in_use: Rc<RefCell<HashMap<IpAddr, usize>>>,
}

impl PerPod {
    pub fn new(limit: usize) -> Self {
        Self { limit, in_use: Rc::default() }
    }

    pub fn take(&self, pod: IpAddr) -> Option<Permit> {
        let mut in_use = self.in_use.borrow_mut();
        *Some(in_use.entry(pod).or_default()).filter(|count| **count < self.limit)? += 1;
        Some(Permit { pod, in_use: self.in_use.clone() })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut in_use = self.in_use.borrow_mut();
        if let Some(count @ 2..) = in_use.remove(&self.pod) {
            in_use.insert(self.pod, count - 1);
        }
    }
}

#[test]
fn a_pod_at_its_limit_takes_nothing_from_another() {
    let (limit, [busy, other]) = (PerPod::new(2), [1, 2].map(|last| IpAddr::from([10, 0, 0, last])));
    let mut permits: Vec<_> = (0..5).filter_map(|_| limit.take(busy)).collect();
    assert!(permits.len() == 2 && limit.take(other).is_some());
    permits.pop();
    assert!(limit.take(busy).is_some());
    drop(permits);
    assert!(limit.in_use.borrow().is_empty());
}
