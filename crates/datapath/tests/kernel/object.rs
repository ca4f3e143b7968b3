//! What the compiler has made of the programs.

use bootlace_datapath::bpf::Programs;
use bootlace_model::settings::RoutingMode;
use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

use crate::fixture::namespace::Bpffs;
use crate::fixture::node::settings;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/hooks.o"));

/// Many are loaded only for devices that few tests have.
#[test]
fn every_program_passes_the_verifier() {
    let (file, bpffs) = (object::File::parse(OBJECT).unwrap(), Bpffs::new());
    let section = file.section_by_name("classifier").unwrap().index();
    let in_section = file.symbols().filter(|symbol| symbol.section_index() == Some(section));
    let names: Vec<_> = in_section.filter(|symbol| symbol.is_global()).map(|it| it.name().unwrap()).collect();
    assert!(names.contains(&"from_bridge"), "{names:?}");
    let mut programs = Programs::load(&bpffs.root(), &settings(RoutingMode::Tunnel)).unwrap();
    names.iter().for_each(|name| programs.ensure(name).unwrap());
}

/// From clang 20 on, some C becomes atomic instructions that Linux 5.10 refuses.
#[test]
fn the_only_atomic_instruction_is_a_plain_add() {
    const ATOMIC_OPCODES: [u8; 2] = [0xc3, 0xdb];
    let file = object::File::parse(OBJECT).unwrap();
    let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
    let instructions = code.flat_map(|section| section.data().unwrap().as_chunks::<8>().0);
    let atomics: Vec<_> = instructions.filter(|it| ATOMIC_OPCODES.contains(&it[0])).collect();
    assert!(!atomics.is_empty() && atomics.iter().all(|it| it[4..] == [0; 4]), "{atomics:?}");
}
