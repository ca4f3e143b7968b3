//! What the compiler has made of the programs.

use object::{Object, ObjectSection, SectionKind};

/// From clang 20 on, some C becomes atomic instructions that Linux 5.10 refuses.
#[test]
fn the_only_atomic_instruction_is_a_plain_add() {
    const ATOMIC_OPCODES: [u8; 2] = [0xc3, 0xdb];
    let bytes = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/hooks.o"));
    let file = object::File::parse(bytes).unwrap();
    let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
    let instructions = code.flat_map(|section| section.data().unwrap().as_chunks::<8>().0);
    let atomics: Vec<_> = instructions.filter(|it| ATOMIC_OPCODES.contains(&it[0])).collect();
    assert!(!atomics.is_empty() && atomics.iter().all(|it| it[4..] == [0; 4]), "{atomics:?}");
}
