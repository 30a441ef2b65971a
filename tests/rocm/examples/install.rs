//! Installs the tested stacks, and says where their runtimes are:
//! `cargo run -p rocm --example install`.

use rocm::Stack;

fn main() -> anyhow::Result<()> {
    for stack in Stack::tested() {
        println!("{stack}: {}", stack.install()?.runtime_library().display());
    }
    Ok(())
}
