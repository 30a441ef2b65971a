//! Where a uprobe and the agent's patch go in a function, so that neither disturbs the other.
//!
//! A patch over a probed instruction crashes the process or blinds the probe, so the patch always
//! starts right after it. The probe goes on an instruction that the kernel emulates where one is
//! in reach: single-stepping costs over ten times as much.
//!
//! UCX writes a jump of 5 or 12 bytes over the start of NVIDIA's memory functions, and runs a copy
//! of the instructions there. It cannot copy an `int3` or a jump. In those functions both sites
//! lie further in, where its copy comes back.

use crate::injection::JUMP_LEN;

/// Enough of a function's first bytes for [`sites`].
pub const PROLOGUE_LEN: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sites {
    /// The arguments there are as at the entry, and so is the stack pointer, but for `frame`.
    pub probe: Probe,
    /// For when other code has been written over `probe`. It may be in the patch's way.
    pub spare: Option<Probe>,
    /// `None` when the prologue is of an unknown kind: it can be probed but not patched.
    pub patch: Option<Patch>,
    pub frame: Option<Frame>,
}

/// A probe needs these bytes to be as in the file: the kernel runs its own copy of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patch {
    pub offset: usize,
    /// How far the probed instruction lowered the stack pointer. Raising it by as much restores
    /// the state at the entry, unless the function has a [`Frame`].
    pub stack_used: u32,
}

/// The frame of a function that only passes its arguments to another, and is probed after it has
/// set up the frame. The patch replaces the call, and the hook returns to the function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// How far the stack pointer is below the return address, at both probes. `rbp` points to the
    /// caller's.
    pub size: u32,
    /// Where the status is in `eax`. The kernel's return probes cannot start inside a frame.
    pub exit: Probe,
}

/// Picks the sites from a function's first bytes as its file has them (memory may hold a probe's
/// `int3`).
pub fn sites(name: &str, code: &[u8]) -> Sites {
    let early = early_sites(code);
    if is_patched_by_ucx(name) { later_sites(code, early).unwrap_or(early) } else { early }
}

fn is_patched_by_ucx(name: &str) -> bool {
    let prefixes = ["cuMemAlloc", "cuMemFree", "cuModuleGetGlobal", "cuLibraryGetGlobal"];
    prefixes.iter().any(|it| name.starts_with(it)) || ["cuMemMap", "cuMemUnmap"].contains(&name)
}

fn early_sites(code: &[u8]) -> Sites {
    // `endbr64`
    let entry = if code.starts_with(&[0xf3, 0x0f, 0x1e, 0xfa]) { 4 } else { 0 };
    if let Some((len, stack_used)) = stack_growth(&code[entry..]) {
        adjacent(Probe { offset: entry, len }, stack_used)
    } else if let Some(jump) = shutdown_check(code, entry) {
        adjacent(jump, 0)
    } else {
        let probe = Probe { offset: entry, len: JUMP_LEN };
        Sites { probe, spare: None, patch: None, frame: None }
    }
}

fn later_sites(code: &[u8], early: Sites) -> Option<Sites> {
    let Some(jump) = shutdown_check(code, 0) else { return inside_frame(code) };
    let offset = jump.offset + jump.len;
    match code[offset..] {
        // Drivers 470 to 535 go on with `jmp [rip + x]`, which leaves no room for a patch after it.
        [0xff, 0x25, ..] => Some(Sites { spare: Some(Probe { offset, len: 6 }), ..early }),
        // Driver 595. An older agent has its patch here.
        ref next => stack_growth(next).map(|(len, stack_used)| Sites {
            spare: Some(jump),
            ..adjacent(Probe { offset, len }, stack_used)
        }),
    }
}

/// Drivers 575 to 590: a frame, the shutdown check, a call through a table, and a test of the
/// status.
fn inside_frame(code: &[u8]) -> Option<Sites> {
    // `push rbp; mov rbp, rsp`
    code.strip_prefix(&[0x55, 0x48, 0x89, 0xe5])?;
    let (mut offset, mut size) = (4, 8);
    while let Some((len, stack_used)) = stack_growth(&code[offset..]) {
        (offset, size) = (offset + len, size + stack_used);
    }
    let jump = shutdown_check(code, offset)?;
    // `call [rip + x]; mov r12d, eax; test eax, eax; jcc`
    let call = jump.offset + jump.len;
    let [0xff, 0x15, _, _, _, _, 0x41, 0x89, 0xc4, 0x85, 0xc0, 0x74 | 0x75, _, ..] = code[call..]
    else {
        return None;
    };
    let exit = Probe { offset: call + 11, len: 2 };
    Some(Sites { frame: Some(Frame { size, exit }), ..adjacent(jump, 0) })
}

fn adjacent(probe: Probe, stack_used: u32) -> Sites {
    let patch = Some(Patch { offset: probe.offset + probe.len, stack_used });
    Sites { probe, spare: None, patch, frame: None }
}

/// The length of an instruction that only lowers the stack pointer, and how far it does.
fn stack_growth(code: &[u8]) -> Option<(usize, u32)> {
    match *code {
        // `push reg`
        [0x50..=0x57, ..] => Some((1, 8)),
        [0x41, 0x50..=0x57, ..] => Some((2, 8)),
        // `sub rsp, imm`
        [0x48, 0x83, 0xec, bytes @ 0..0x80, ..] => Some((4, bytes.into())),
        [0x48, 0x81, 0xec, a, b, 0, 0, ..] => Some((7, u16::from_le_bytes([a, b]).into())),
        _ => None,
    }
}

/// The jump of `cmp dword [rip + x], imm32; je`, which is how NVIDIA's drivers check that they have
/// not shut down. Calls that take the jump only return an error, and need no hook.
fn shutdown_check(code: &[u8], offset: usize) -> Option<Probe> {
    let len = match code[offset..] {
        [0x81, 0x3d, _, _, _, _, _, _, _, _, 0x74, _, ..] => 2,
        [0x81, 0x3d, _, _, _, _, _, _, _, _, 0x0f, 0x84, _, _, _, _, ..] => 6,
        _ => return None,
    };
    Some(Probe { offset: offset + 10, len })
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::*;

    const COMPARE: &[u8] = &[0x81, 0x3d, 1, 2, 3, 4, 0x00, 0xba, 0x1c, 0x32];

    /// The offsets of the probe, the patch and the spare probe.
    fn offsets(name: &str, code: &[u8]) -> (usize, Option<usize>, Option<usize>) {
        let Sites { probe, patch, spare, .. } = sites(name, code);
        (probe.offset, patch.map(|it| it.offset), spare.map(|it| it.offset))
    }

    #[test]
    fn the_patch_follows_the_probed_instruction() {
        let guard = [COMPARE, &[0x74, 0x44, 0x55]].concat();
        let cases: [(&[u8], usize, usize, u32); 6] = [
            (&[0x55, 0x48, 0x89, 0xe5], 0, 1, 8),
            (&[0x41, 0x57, 0x41, 0x56], 0, 2, 8),
            (&[0xf3, 0x0f, 0x1e, 0xfa, 0x55], 4, 5, 8),
            (&[0x48, 0x83, 0xec, 0x18, 0xe8], 0, 4, 0x18),
            (&[0x48, 0x81, 0xec, 0x08, 0x01, 0, 0], 0, 7, 0x108),
            (&guard, 10, 12, 0),
        ];
        for (code, probe, offset, stack_used) in cases {
            let found = sites("cuLaunchKernel", code);
            assert_eq!(found.probe, Probe { offset: probe, len: offset - probe }, "{code:x?}");
            assert_eq!(found.patch, Some(Patch { offset, stack_used }), "{code:x?}");
        }
    }

    #[test]
    fn an_unknown_or_short_prologue_is_probed_but_never_patched() {
        for name in ["cuLaunchKernel", "cuMemFree_v2"] {
            assert_eq!(offsets(name, &[0xb8, 34, 0, 0, 0, 0xc3]), (0, None, None));
            assert_eq!(offsets(name, &[0xf3, 0x0f, 0x1e, 0xfa, 0xe9]), (4, None, None));
            assert_eq!(offsets(name, &[0x48, 0x83, 0xec, 0x80]), (0, None, None));
            assert_eq!(offsets(name, &[]), (0, None, None));
        }
    }

    #[test]
    fn only_the_memory_functions_leave_their_first_bytes_to_ucx() {
        let tail_jump = [COMPARE, &[0x74, 0x0c, 0xff, 0x25, 1, 2, 3, 4]].concat();
        let late_frame = [COMPARE, &[0x74, 0x34, 0x55, 0x48, 0x89, 0xe5]].concat();
        let frame = [0x55, 0x48, 0x89, 0xe5, 0x41, 0x54, 0x48, 0x83, 0xec, 0x08];
        let call = [0xff, 0x15, 1, 2, 3, 4, 0x41, 0x89, 0xc4, 0x85, 0xc0, 0x74, 0x0f];
        let early_frame = [&frame, COMPARE, &[0x0f, 0x84, 0x96, 0, 0, 0], &call].concat();

        assert_eq!(offsets("cuMemMap", &tail_jump), (10, Some(12), Some(12)));
        assert_eq!(offsets("cuMemMap", &late_frame), (12, Some(13), Some(10)));
        assert_eq!(offsets("cuMemMap", &early_frame), (20, Some(26), None));
        let exit = Probe { offset: 37, len: 2 };
        assert_eq!(sites("cuMemMap", &early_frame).frame, Some(Frame { size: 24, exit }));
        assert_eq!(offsets("cuGraphLaunch", &late_frame), (10, Some(12), None));
        assert_eq!(offsets("cuGraphLaunch", &early_frame), (0, Some(1), None));
        for len in 1..early_frame.len() {
            assert_eq!(offsets("cuMemMap", &early_frame[..len]), (0, Some(1), None));
        }
    }
}
