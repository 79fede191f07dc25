//! Gives the library the driver's name.

fn main() -> Result<(), std::env::VarError> {
    println!("cargo::rerun-if-changed=build.rs");
    // Asked for `libcuda.so`, the loader takes a library of that name that is already loaded.
    if std::env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so");
    }
    Ok(())
}
