fn main() {
    // Patched functions jump into this library and its threads never end, so it must stay loaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
