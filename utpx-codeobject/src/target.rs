//! Target ids, such as `gfx90a:sramecc+:xnack-`.

use std::fmt;

use crate::processor;

/// A processor, then the features that the code needs on (`+`) or off (`-`).
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Target(String);

impl Target {
    /// From `<offload kind>-<triple>-<target id>`. Every kind is read alike: `hip` and `hipv4`
    /// differ only in history.
    pub(crate) fn from_entry_id(id: &str) -> Option<Self> {
        Self::from_triple(id.split_once('-')?.1)
    }

    /// From `<arch>-<vendor>-<os>-<environment>-<target id>`. Old compilers leave the environment
    /// out, and a target id may hold dashes of its own.
    pub(crate) fn from_triple(triple: &str) -> Option<Self> {
        let rest = triple.splitn(4, '-').nth(3)?;
        let id = if rest.starts_with("gfx") { rest } else { rest.split_once('-')?.1 };
        let plausible = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_graphic());
        plausible.then(|| Self(id.to_owned()))
    }

    /// From the `e_flags` of a code object of the given version.
    pub(crate) fn from_elf_flags(flags: u32, version: u8) -> Self {
        let number = flags & 0xff;
        let mut id =
            processor::name(number).map_or_else(|| format!("mach-{number:#x}"), Into::into);
        // Version 3 has one bit for each feature, so it cannot tell "off" from "not supported".
        let settings: &[(u32, u32, &str)] = match version {
            3 => &[(0x200, 0x200, ":sramecc+"), (0x100, 0x100, ":xnack+")],
            _ => &[
                (0xc00, 0x800, ":sramecc-"),
                (0xc00, 0xc00, ":sramecc+"),
                (0x300, 0x200, ":xnack-"),
                (0x300, 0x300, ":xnack+"),
            ],
        };
        id.extend(settings.iter().filter(|(mask, bits, _)| flags & mask == *bits).map(|s| s.2));
        Self(id)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_entry_id_gives_its_target() {
        for (id, target) in [
            ("hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-", Some("gfx90a:xnack-")),
            ("hip-amdgcn-amd-amdhsa--gfx10-3-generic", Some("gfx10-3-generic")),
            ("hip-amdgcn-amd-amdhsa-gfx906", Some("gfx906")),
            ("hipv4-amdgcn-amd-amdhsa-unknown-gfx942", Some("gfx942")),
            ("hip-spirv64-amd-amdhsa--amdgcnspirv", Some("amdgcnspirv")),
            ("hip-amdgcn-amd-amdhsa--", None),
            ("hip-amdgcn-amd-amdhsa--gfx\x1b[2J", None),
            ("hip", None),
        ] {
            assert_eq!(Target::from_entry_id(id).as_ref().map(Target::as_str), target, "{id}");
        }
    }

    #[test]
    fn a_processor_newer_than_the_table_is_named_by_its_number() {
        assert_eq!(Target::from_elf_flags(0x2fe, 6).as_str(), "mach-0xfe:xnack-");
    }
}
