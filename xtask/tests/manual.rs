//! Each task that the manual names exists.

use std::process::Command;

#[test]
fn the_page_on_testing_lists_every_task_and_no_other() {
    let help = Command::new(env!("CARGO_BIN_EXE_xtask")).arg("--help").output().unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    let rows = help.lines().skip_while(|it| *it != "Commands:").skip(1);
    let rows = rows.take_while(|it| !it.is_empty()).filter(|it| !it.starts_with("   "));
    let mut tasks: Vec<_> = rows.filter_map(|row| row.split_whitespace().next()).collect();
    tasks.retain(|task| *task != "help");

    let rows = include_str!("../../docs/testing.md").lines();
    let rows = rows.filter_map(|line| line.strip_prefix("| `cargo xtask "));
    let mut listed: Vec<_> = rows.filter_map(|row| row.split([' ', '`']).next()).collect();
    tasks.sort_unstable();
    listed.sort_unstable();
    assert_eq!(listed, tasks);
}
