//! The daemon finds a library by what it exports.

use std::fs;

use super::Node;

#[e2e::test(root)]
fn libraries_of_any_name_are_found_in_old_jobs_and_in_new_ones() {
    let node = Node::new("");
    let driver = e2e::Program::new("trace/stand_in.c").library().build().unwrap();
    node.workdir.install(&e2e::compile("trace/plugins.c"), "plugins");
    let start = |name: &str| {
        node.workdir.install(&driver, name);
        let mut job = node.job("", &format!("./plugins ./{name}")).spawn();
        job.wait_for("ready");
        fs::remove_file(node.workdir.path(name)).unwrap();
        job
    };
    let mut old = start("first");
    old.send_line("-");
    e2e::eventually(|| fs::read_link(format!("/proc/{}/exe", old.pid())).is_err());
    let daemon = node.start(&[]);
    let mut new = start("second");
    daemon.reaches(&["utpx_processes{", r#"vendor="cuda",program="plugins""#], 2.0);
    old.send_line("");
    new.send_line("");
    daemon.reaches(&["utpx_launches_total{"], 10.0);
}
