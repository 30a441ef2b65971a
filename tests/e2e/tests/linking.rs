//! What the agent's library brings into a process, besides its code.

use std::path::Path;

use e2e::Run;

e2e::main!();

const HEADER: &str = include_str!("../../../utpx-agent/include/utpx.h");
/// The loader calls the first, and the injector the others.
const ENTRIES: [&str; 3] = ["__gmon_start__", "utpx_attach", "utpx_request"];
const WRAPPED_LIBRARIES: [&str; 4] = ["MPI_", "PMPI_", "ibv_", "io_uring_"];

fn exports(library: &Path) -> Vec<String> {
    let outcome = Run::new("nm").args(["--dynamic", "--defined-only"]).arg(library).finish();
    let names =
        outcome.assert_success().stdout.lines().filter_map(|it| it.split([' ', '@']).nth(2));
    names.map(str::to_owned).collect()
}

/// A preload's symbol replaces the program's own of that name.
#[e2e::test]
fn it_exports_only_its_api_its_entries_and_what_it_wraps() {
    let libc = Run::new("cc").arg("-print-file-name=libc.so.6").finish();
    let libc = exports(Path::new(libc.stdout.trim()));
    let mut names = exports(&e2e::agent());
    assert!(ENTRIES.iter().all(|entry| names.iter().any(|name| name == entry)), "{names:?}");
    names.retain(|name| {
        let is_api = name.starts_with("utpx_") && HEADER.contains(&format!("{name}("));
        let is_wrapped = WRAPPED_LIBRARIES.iter().any(|it| name.starts_with(it));
        !(is_api || is_wrapped || ENTRIES.contains(&name.as_str()) || libc.contains(name))
    });
    assert_eq!(names, [""; 0]);
}

/// It would be loaded ahead of a newer one that a program brings.
#[e2e::test]
fn it_needs_no_libgcc() {
    let outcome = Run::new("readelf").arg("--dynamic").arg(e2e::agent()).finish();
    let needed = &outcome.assert_success().stdout;
    assert!(needed.contains("[libc.so.6]") && !needed.contains("libgcc"), "{needed}");
}
