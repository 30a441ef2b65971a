//! Links the library under the name of the one that it replaces.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libdrm_amdgpu.so.1");
    // The library has threads, and libc jumps into it, so `dlclose` must not unmap it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
