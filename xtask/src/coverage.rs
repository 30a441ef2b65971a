//! `cargo xtask coverage`: writes the end of `docs/coverage.md` from the API table.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use utpx_common::api::{Class, Kind, SYMBOLS, Vendor};

const MARK: &str = "<!-- `cargo xtask coverage` writes the rest of this page. -->\n";
/// The page lists a function once, without its per-thread variant.
const PER_THREAD_SUFFIXES: [&str; 3] = ["_ptsz", "_ptds", "_spt"];

pub fn write() -> Result<()> {
    fs::write(page(), up_to_date()?).with_context(|| format!("cannot write {}", page().display()))
}

fn page() -> PathBuf {
    e2e::workspace().join("docs/coverage.md")
}

fn up_to_date() -> Result<String> {
    let text = fs::read_to_string(page())?;
    let (prose, _) = text.split_once(MARK).with_context(|| format!("the page lacks {MARK}"))?;
    let sections: String = Vendor::ALL.iter().copied().map(section).collect();
    Ok([prose, MARK, &sections].concat())
}

fn section(vendor: Vendor) -> String {
    let rows = SYMBOLS.iter().filter(|symbol| symbol.vendor == vendor);
    let stopping = vendor.guards().filter(|guard| guard.stops()).map(|guard| guard.name);
    let mut groups: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for name in rows.clone().map(|symbol| symbol.name).chain(stopping) {
        let kind = rows.clone().find(|symbol| symbol.name == name).and_then(|it| it.kind);
        let class = vendor.class(name).filter(|_| vendor != Vendor::Xpu);
        groups.entry((kind.is_none(), kind, class)).or_default().insert(without_suffix(name));
    }
    let mut text = format!(
        "\n### `{}`\n\n| Traced as | Class | Functions |\n|---|---|---|\n",
        vendor.library()
    );
    for ((_, kind, class), names) in groups {
        let class = match class {
            Some(Class::Handled) => "Handled",
            Some(Class::HostPointers) => "Host pointers",
            Some(Class::Stops) => "Stops",
            Some(Class::Harmless) => "Harmless",
            None => "Not hooked",
        };
        let names: Vec<_> = names.iter().map(|name| format!("`{name}`")).collect();
        let kind = kind.map_or("not traced", Kind::name);
        text += &format!("| {kind} | {class} | {} |\n", names.join(", "));
    }
    text
}

fn without_suffix(name: &str) -> &str {
    PER_THREAD_SUFFIXES.iter().find_map(|it| name.strip_suffix(it)).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_matches_the_table() {
        let is_fresh = fs::read_to_string(page()).unwrap() == up_to_date().unwrap();
        assert!(is_fresh, "docs/coverage.md is stale; run `cargo xtask coverage`");
    }
}
