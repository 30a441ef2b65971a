//! Chooses where in a function a uprobe and the agent's patch go, so that they never overlap.
//!
//! Patching a probed instruction crashes the process or disables the probe, so the patch always
//! starts right after it. The probe goes on an instruction that the kernel emulates, if the
//! prologue has one: single-stepping costs over ten times as much.
//!
//! UCX hooks NVIDIA's memory functions by writing a 5- or 12-byte jump over their start, and runs
//! the displaced instructions from a trampoline. It cannot relocate an `int3` or a jump. In those
//! functions both sites therefore lie further in, past the point where its trampoline jumps back.

use crate::arch::{self, JUMP_LEN, STACK_SLOT, stack_growth};

/// How many of a function's first bytes [`sites`] needs.
pub const PROLOGUE_LEN: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sites {
    /// The argument registers are unchanged here. So is the stack pointer, unless `frame` is set.
    pub probe: Probe,
    /// The fallback for when another tool has overwritten `probe`. It may overlap the patch.
    pub spare: Option<Probe>,
    /// `None` when the prologue is not recognised: it can be probed but not patched.
    pub patch: Option<Patch>,
    pub frame: Option<Frame>,
}

/// A probed instruction. Its bytes in memory must match the file, because the kernel runs the
/// file's copy of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patch {
    pub offset: usize,
    /// How far the probed instruction lowered the stack pointer. Raising it by as much restores
    /// the state at the function's entry, unless the function has a [`Frame`].
    pub stack_used: u32,
}

/// The stack frame of a wrapper that only passes its arguments to another function, and is probed
/// after it has set up that frame. The patch replaces the call, and the hook returns to the wrapper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// How far the stack pointer is below the return address, at both probes. The frame pointer
    /// points to the caller's saved one.
    pub size: u32,
    /// An instruction at which the return register holds the call's status. A uprobe here replaces
    /// the uretprobe, which the kernel cannot install from inside a frame.
    pub exit: Probe,
}

/// Picks the sites from a function's first bytes. Pass the file's bytes: memory may hold a
/// probe's `int3`.
pub fn sites(name: &str, code: &[u8]) -> Sites {
    let early = early_sites(code);
    if is_patched_by_ucx(name) { later_sites(code, early).unwrap_or(early) } else { early }
}

fn is_patched_by_ucx(name: &str) -> bool {
    let prefixes = ["cuMemAlloc", "cuMemFree", "cuModuleGetGlobal", "cuLibraryGetGlobal"];
    prefixes.iter().any(|it| name.starts_with(it)) || ["cuMemMap", "cuMemUnmap"].contains(&name)
}

fn early_sites(code: &[u8]) -> Sites {
    let entry = arch::landing_pad_len(code);
    if let Some((len, stack_used)) = stack_growth(&code[entry..]) {
        adjacent(Probe { offset: entry, len }, stack_used)
    } else if let Some(jump) = shutdown_check(code, entry) {
        adjacent(jump, 0)
    } else {
        let probe = Probe { offset: entry, len: JUMP_LEN };
        Sites { probe, spare: None, patch: None, frame: None }
    }
}

/// Sites past the bytes that UCX overwrites.
fn later_sites(code: &[u8], early: Sites) -> Option<Sites> {
    let Some(jump) = shutdown_check(code, 0) else { return inside_frame(code) };
    let offset = jump.offset + jump.len;
    // Drivers 470 to 535 continue with a tail call, which leaves no room for a patch after it.
    if let Some(len) = arch::indirect_jump_len(&code[offset..]) {
        return Some(Sites { spare: Some(Probe { offset, len }), ..early });
    }
    // Driver 595. Older versions of the agent put their patch here.
    let (len, stack_used) = stack_growth(&code[offset..])?;
    Some(Sites { spare: Some(jump), ..adjacent(Probe { offset, len }, stack_used) })
}

/// Drivers 575 to 590: a frame, the shutdown check, a call through a table, and a test of the
/// status.
fn inside_frame(code: &[u8]) -> Option<Sites> {
    let (mut offset, mut size) = (arch::frame_setup_len(code)?, STACK_SLOT);
    while let Some((len, stack_used)) = stack_growth(&code[offset..]) {
        (offset, size) = (offset + len, size + stack_used);
    }
    let jump = shutdown_check(code, offset)?;
    let call = jump.offset + jump.len;
    let (branch, len) = arch::branch_on_call_result(&code[call..])?;
    let exit = Probe { offset: call + branch, len };
    Some(Sites { frame: Some(Frame { size, exit }), ..adjacent(jump, 0) })
}

/// A probe with the patch right after it.
fn adjacent(probe: Probe, stack_used: u32) -> Sites {
    let patch = Some(Patch { offset: probe.offset + probe.len, stack_used });
    Sites { probe, spare: None, patch, frame: None }
}

/// The branch by which NVIDIA's drivers check that they have not shut down. Calls that take it
/// only return an error, and need no hook.
fn shutdown_check(code: &[u8], offset: usize) -> Option<Probe> {
    let (branch, len) = arch::branch_on_global(&code[offset..])?;
    Some(Probe { offset: offset + branch, len })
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
