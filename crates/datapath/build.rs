//! Compiles the BPF programs, and generates Rust types from the header that they share with us.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, exit};

const NEEDS: &str = "building Bootlace needs clang 14 or later and the libbpf headers \
                     (Debian, Ubuntu: apt install clang libbpf-dev; Fedora: dnf install clang libbpf-devel)";

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let defines: &[&str] = if cfg!(feature = "layout-drill") { &["-DLAYOUT_DRILL"] } else { &[] };

    let clang = find_clang().unwrap_or_else(|| fail(NEEDS));
    compile(&clang, defines, &out.join("hooks.o"));
    compile(&clang, &[defines, &["-DHANDOVER"]].concat(), &out.join("handover.o"));
    bindgen::builder()
        .header("bpf/layout.h")
        .clang_args(defines)
        .prepend_enum_name(false)
        .derive_default(true)
        .no_default("dns_record")
        .derive_eq(true)
        .derive_hash(true)
        .layout_tests(false)
        .parse_callbacks(Box::new(PlainBytes))
        .generate()
        .unwrap_or_else(|error| fail(&format!("bpf/layout.h cannot be read: {error}")))
        .write_to_file(out.join("layout.rs"))
        .expect("OUT_DIR is writable");
}

/// `$CLANG`, else the newest on the path.
fn find_clang() -> Option<String> {
    let versioned = (14..=30).rev().map(|version| format!("clang-{version}"));
    let mut names = env::var("CLANG").into_iter().chain(versioned).chain(["clang".into()]);
    names
        .find(|name| Command::new(name).arg("--version").output().is_ok_and(|output| output.status.success()))
}

fn compile(clang: &str, defines: &[&str], object: &Path) {
    // Debian keeps <asm/types.h> in a folder that clang does not search for this target.
    let multiarch = format!("/usr/include/{}-linux-gnu", env::consts::ARCH);
    let output = Command::new(clang)
        .args([
            "--target=bpfel",
            "-mcpu=v3",
            "-O2",
            "-g",
            "-fno-strict-aliasing",
            "-fdebug-compilation-dir=.",
        ])
        .args(["-Wall", "-Wextra", "-Werror", "-idirafter", &multiarch])
        .args(defines)
        .args(["-c", "bpf/hooks.c", "-o"])
        .arg(object)
        .output()
        .unwrap_or_else(|_| fail(NEEDS));
    let complaints = String::from_utf8_lossy(&output.stderr);
    if complaints.contains("file not found") {
        fail(NEEDS);
    }
    assert!(output.status.success(), "{clang} failed:\n{complaints}");
}

fn fail(message: &str) -> ! {
    println!("cargo::error={message}");
    exit(0)
}

/// Makes the compiler prove that each struct is plain bytes, with no hidden padding.
#[derive(Debug)]
struct PlainBytes;

impl bindgen::callbacks::ParseCallbacks for PlainBytes {
    fn add_derives(&self, _: &bindgen::callbacks::DeriveInfo<'_>) -> Vec<String> {
        ["FromBytes", "IntoBytes", "Immutable"].map(|name| format!("zerocopy::{name}")).into()
    }
}
