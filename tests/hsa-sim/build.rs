//! Links the library under ROCr's name, and with its symbol version.

fn main() {
    let versions = concat!(env!("CARGO_MANIFEST_DIR"), "/versions.map");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libhsa-runtime64.so.1");
    // A second script beside rustc's own needs lld, which is rustc's default.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--version-script={versions}");
    // The library has threads, which `dlclose` must not unmap.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=versions.map");
}
