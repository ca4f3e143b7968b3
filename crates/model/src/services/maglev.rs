//! Maglev hashing (Eisenbud et al., NSDI 2016). Every node, in every release, must compute the same table.

use std::net::SocketAddr;

use crate::hash::score;

/// Names the table of these backends. Never zero.
pub fn id(backends: &[SocketAddr]) -> u64 {
    backends.iter().fold(0, |id, backend| score(&id.to_string(), &backend.to_string())) | 1
}

/// The position in `backends` for each hash value. `size` must be prime.
pub fn table(backends: &[SocketAddr], size: usize) -> Vec<u16> {
    const FREE: u16 = u16::MAX;
    let preferences = |backend: &SocketAddr| {
        let hash = |purpose| (score(purpose, &backend.to_string()) >> 32) as usize;
        (hash("offset") % size, hash("skip") % (size - 1) + 1)
    };
    let mut cursors: Vec<_> = backends.iter().take(size).map(preferences).collect();
    let mut table = vec![FREE; size];
    for backend in (0..cursors.len()).cycle().take(size) {
        let (position, skip) = &mut cursors[backend];
        while table[*position] != FREE {
            *position = (*position + *skip) % size;
        }
        table[*position] = backend as u16;
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 16_319;

    fn picks(numbers: impl Iterator<Item = u8>) -> Vec<SocketAddr> {
        let backends: Vec<_> = numbers.map(|number| SocketAddr::from(([10, 42, 0, number], 80))).collect();
        table(&backends, SIZE).into_iter().map(|position| backends[usize::from(position)]).collect()
    }

    #[test]
    fn shares_are_equal_and_a_backends_loss_moves_few_others() {
        let (before, after) = (picks(0..50), picks((0..50).filter(|number| *number != 7)));
        let lost = SocketAddr::from(([10, 42, 0, 7], 80));
        assert_eq!(before.iter().filter(|pick| **pick == lost).count(), SIZE.div_ceil(50));
        let moved = before.iter().zip(&after).filter(|(old, new)| old != new && **old != lost).count();
        assert!(moved < SIZE / 50, "{moved}");
    }
}
