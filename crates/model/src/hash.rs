//! A hash that is the same on every node and in every release.

/// Orders nodes differently for each subject, as rendezvous hashing needs.
pub fn score(subject: &str, node: &str) -> u64 {
    of_words([subject, node])
}

pub fn of_words<'a>(words: impl IntoIterator<Item = &'a str>) -> u64 {
    let bytes = words.into_iter().flat_map(|word| [0].into_iter().chain(word.bytes())).skip(1);
    let fnv = bytes.fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    // FNV alone leaves names that differ in their last letter close together.
    (fnv ^ fnv >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
