//! A set of kinds of call, as the command line gives it and a recording keeps it.

use serde::{Deserialize, Serialize};
use utpx_common::api::{Kind, Symbol};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Vec<&str>", from = "Vec<String>")]
pub struct Kinds(u16);

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self((1 << Kind::ALL.len()) - 1);

    pub fn of(kinds: impl IntoIterator<Item = Kind>) -> Self {
        Self(kinds.into_iter().fold(0, |bits, kind| bits | 1 << kind as u16))
    }

    /// Names with commas between them. A minus before one takes it out: of all, if it is first.
    pub fn parse(list: &str) -> Result<Self, String> {
        let first = if list.starts_with('-') { Self::ALL } else { Self::NONE };
        list.split(',').map(str::trim).try_fold(first, |kinds, word| {
            let name = word.strip_prefix('-').unwrap_or(word);
            let named = match Kind::named(name) {
                Some(kind) => Self::of([kind]),
                None if name.eq_ignore_ascii_case("all") => Self::ALL,
                None => {
                    return Err(format!("use all, or some of {}", Vec::from(Self::ALL).join(",")));
                }
            };
            Ok(if name == word { kinds.with(named) } else { Self(kinds.0 & !named.0) })
        })
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn has(self, kind: Kind) -> bool {
        self.0 & Self::of([kind]).0 != 0
    }

    pub fn covers(self, function: &Symbol) -> bool {
        function.kind().is_some_and(|kind| self.has(kind))
    }
}

impl From<Kinds> for Vec<&str> {
    fn from(kinds: Kinds) -> Self {
        Kind::ALL.into_iter().filter(|kind| kinds.has(*kind)).map(Kind::name).collect()
    }
}

impl From<Vec<String>> for Kinds {
    fn from(names: Vec<String>) -> Self {
        Self::of(names.iter().filter_map(|name| Kind::named(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_adds_kinds_and_a_minus_takes_them_out() {
        let names = |list| Kinds::parse(list).map(Vec::from);
        assert_eq!(names("Copy, alloc"), Ok(vec!["alloc", "copy"]));
        assert_eq!(names("-wait,-stream").unwrap().len(), Kind::ALL.len() - 2);
        assert_eq!(Kinds::parse("all,-wait"), Kinds::parse("-wait"));
        for list in ["", "alloc,", "malloc", "-"] {
            assert!(names(list).unwrap_err().contains("alloc,free,copy"), "{list}");
        }
    }
}
