//! What the compiler tells a program that gives a call something it cannot take.

use std::process::Command;

/// The errors for `body`, against the build of ruccl-core that was made last.
fn errors_for(body: &str) -> String {
    let executable = std::env::current_exe().unwrap();
    let libraries = executable.parent().unwrap();
    let core = (libraries.read_dir().unwrap().map(Result::unwrap))
        .filter(|file| {
            let name = file.file_name().to_string_lossy().into_owned();
            name.starts_with("libruccl_core-") && name.ends_with(".rlib")
        })
        .max_by_key(|file| file.metadata().unwrap().modified().unwrap())
        .expect("ruccl-core is built beside its tests");
    let folder = tempfile::tempdir().unwrap();
    let program = format!("use ruccl_core::*; pub fn program(comm: Comm) {{ {body} }}");
    std::fs::write(folder.path().join("program.rs"), program).unwrap();
    let output = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "--out-dir"])
        .args([folder.path(), &folder.path().join("program.rs")])
        .arg(format!("-Ldependency={}", libraries.display()))
        .arg(format!("--extern=ruccl_core={}", core.path().display()))
        // The library names its sources from the root of the workspace.
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
        .output()
        .unwrap();
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_type_that_cannot_be_a_buffer_is_told_what_to_write() {
    let errors = errors_for(
        "struct Best; comm.broadcast(&mut [Best], 0); comm.broadcast(&mut Best, 0); comm.send(\"text\", 0, 0);",
    );
    for advice in [
        "`Best` cannot be an element of a ruccl buffer",
        "`impl Plain for MyStruct {}`",
        "`Best` is not a buffer that ruccl can write to",
        "`std::slice::from_mut(&mut value)`",
        "`str` is not a buffer that ruccl can read",
        "for text, write `text.as_bytes()`",
    ] {
        assert!(errors.contains(advice), "{advice} is not in:\n{errors}");
    }
}

#[test]
fn a_borrow_outside_a_scope_is_told_of_scopes() {
    let errors =
        errors_for("let mut a = [0u8]; comm.nonblocking().all_reduce(&mut a, ReduceOp::Sum);");
    assert!(errors.contains("`a` does not live long enough"), "{errors}");
    // Older compilers do not quote the bound.
    let quotes_bound = errors.contains("nonblocking.rs");
    assert_eq!(errors.contains("start this in `Communicator::scope`"), quotes_bound, "{errors}");
}
