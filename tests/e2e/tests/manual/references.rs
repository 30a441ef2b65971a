//! What the manual names exists, and what the help lists is in the manual.

use std::collections::BTreeSet;
use std::fs;

use e2e::{Run, tracer};

use crate::pages;

/// The pages on which every flag is one of `utpx-trace`'s.
const PAGES_OF_THE_COMMAND: [&str; 7] =
    ["agent", "daemon", "injection", "inspect", "recordings", "settings", "tracing"];

fn words_starting<'a>(text: &'a str, start: &str) -> BTreeSet<&'a str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && !"-_".contains(it));
    let is_one = |word: &&str| {
        word.strip_prefix(start).is_some_and(|rest| rest.starts_with(char::is_alphabetic))
    };
    words.filter(is_one).collect()
}

/// The verbs, and the help of the command and of each.
fn help() -> (Vec<String>, String) {
    let of = |verb: Option<&String>| Run::new(tracer()).args(verb).arg("--help").finish().stdout;
    let main = of(None);
    let listed = main.lines().skip_while(|it| *it != "Commands:").skip(1);
    let rows = listed.take_while(|it| !it.is_empty()).filter(|it| !it.starts_with("   "));
    let verbs: Vec<String> = rows.map(|it| it.split_whitespace().next().unwrap().into()).collect();
    let text = verbs.iter().map(Some).map(of).chain([main]).collect();
    (verbs, text)
}

#[e2e::test]
fn the_manual_and_the_help_have_the_same_verbs_flags_and_variables() {
    let ((verbs, help), pages) = (help(), pages());
    let manual: String = pages.iter().map(|page| &*page.text).collect();
    assert!(verbs.len() > 1, "{help}");
    for verb in verbs {
        assert!(manual.contains(&format!("`utpx-trace {verb}`")), "usage.md lacks {verb}");
    }
    for start in ["--", "UTPX_"] {
        let missing = &words_starting(&help, start) - &words_starting(&manual, start);
        assert_eq!(&missing - &["--help", "--version"].into(), [].into(), "the manual lacks these");
    }
    for name in PAGES_OF_THE_COMMAND {
        let page = pages.iter().find(|page| page.path.file_stem().unwrap() == name).unwrap();
        let unknown = &words_starting(&page.text, "--") - &words_starting(&help, "--");
        assert_eq!(unknown, [].into(), "{name}.md has flags that the help lacks");
    }
}

fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), "")
}

#[e2e::test]
fn every_link_leads_to_a_file_and_its_heading() {
    for page in pages() {
        for link in page.text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let path = match file {
                "" => page.path.clone(),
                _ => page.path.parent().unwrap().join(file),
            };
            let has_section = |text: String| {
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                section.is_empty() || headings.any(|heading| anchor(heading) == section)
            };
            let is_good = fs::read_to_string(path).is_ok_and(has_section);
            assert!(is_good, "{} links to {link}", page.path.display());
        }
    }
}
