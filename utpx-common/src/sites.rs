//! Where a uprobe and the agent's patch go in a function, so that neither disturbs the other.
//!
//! A patch over a probed instruction crashes the process or blinds the probe, so the patch always
//! starts right after it. The probe goes on an instruction that the kernel emulates where one is
//! in reach: single-stepping costs over ten times as much.

/// Enough of a function's first bytes for [`sites`].
pub const PROLOGUE_LEN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sites {
    /// The probe's offset. The arguments and the stack pointer there are as at the entry.
    pub probe: usize,
    /// `None` when the prologue is of an unknown kind: it can be probed but not patched.
    pub patch: Option<Patch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patch {
    pub offset: usize,
    /// How far the probed instruction lowered the stack pointer. Raising it by as much restores
    /// the state at the entry.
    pub stack_used: u32,
}

/// Picks both sites from a function's first bytes as its file has them (memory may hold a
/// probe's `int3`).
pub fn sites(code: &[u8]) -> Sites {
    // `endbr64`
    let entry = if code.starts_with(&[0xf3, 0x0f, 0x1e, 0xfa]) { 4 } else { 0 };
    let at = |probe: usize, len: usize, stack_used| Sites {
        probe,
        patch: Some(Patch { offset: probe + len, stack_used }),
    };
    match code[entry..] {
        // `push reg`
        [0x50..=0x57, ..] => at(entry, 1, 8),
        [0x41, 0x50..=0x57, ..] => at(entry, 2, 8),
        // `sub rsp, imm`
        [0x48, 0x83, 0xec, bytes @ 0..0x80, ..] => at(entry, 4, bytes.into()),
        [0x48, 0x81, 0xec, a, b, 0, 0, ..] => at(entry, 7, u16::from_le_bytes([a, b]).into()),
        // `cmp dword [rip + x], imm32; je`: how NVIDIA's driver 595 checks that it has not shut
        // down. Calls that take the jump only return an error, and need no hook.
        [0x81, 0x3d, _, _, _, _, _, _, _, _, 0x74, _, ..] => at(entry + 10, 2, 0),
        [0x81, 0x3d, _, _, _, _, _, _, _, _, 0x0f, 0x84, _, _, _, _, ..] => at(entry + 10, 6, 0),
        _ => Sites { probe: entry, patch: None },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_patch_follows_the_probed_instruction() {
        let guard = [0x81, 0x3d, 1, 2, 3, 4, 0x00, 0xba, 0x1c, 0x32, 0x74, 0x44, 0x55];
        let cases: [(&[u8], usize, usize, u32); 6] = [
            (&[0x55, 0x48, 0x89, 0xe5], 0, 1, 8),
            (&[0x41, 0x57, 0x41, 0x56], 0, 2, 8),
            (&[0xf3, 0x0f, 0x1e, 0xfa, 0x55], 4, 5, 8),
            (&[0x48, 0x83, 0xec, 0x18, 0xe8], 0, 4, 0x18),
            (&[0x48, 0x81, 0xec, 0x08, 0x01, 0, 0], 0, 7, 0x108),
            (&guard, 10, 12, 0),
        ];
        for (code, probe, offset, stack_used) in cases {
            let patch = Some(Patch { offset, stack_used });
            assert_eq!(sites(code), Sites { probe, patch }, "{code:x?}");
        }
    }

    #[test]
    fn an_unknown_or_short_prologue_is_probed_but_never_patched() {
        assert_eq!(sites(&[0xb8, 34, 0, 0, 0, 0xc3]), Sites { probe: 0, patch: None });
        assert_eq!(sites(&[0xf3, 0x0f, 0x1e, 0xfa, 0xe9]), Sites { probe: 4, patch: None });
        assert_eq!(sites(&[0x48, 0x83, 0xec, 0x80]), Sites { probe: 0, patch: None });
        assert_eq!(sites(&[]), Sites { probe: 0, patch: None });
    }
}
