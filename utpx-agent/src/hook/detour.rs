//! The machine code of one hook, worked out from the function's bytes.
//!
//! ```text
//! function:  push rbp      <- a uprobe may sit here      stub:      undo the push
//!            jmp stub      <- the patch                             jump to `call::entry`
//! resume:    ...                                         original:  push rbp
//!                                                                   what the patch displaced
//!                                                                   jmp resume
//! ```

use std::ops::Range;

use iced_x86::{
    BlockEncoder, BlockEncoderOptions, BlockEncoderResult, Code, Decoder, DecoderOptions,
    FlowControl, Instruction, InstructionBlock,
};
use utpx_common::injection::JUMP_LEN;
use utpx_common::sites::{self, sites};

use super::code::Patch;
use super::library::Function;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DetourError {
    #[error("starts with unknown instructions")]
    UnknownPrologue,
    #[error("is too short to patch")]
    TooShort,
    #[error("jumps back into its first instructions")]
    JumpedInto,
    #[error("starts with instructions that cannot be moved")]
    Immovable,
    #[error("is out of a jump's reach")]
    OutOfReach,
}

pub struct Detour<'file> {
    function: Function<'file>,
    probe: usize,
    site: sites::Patch,
    /// From the entry to the end of the last instruction that the patch overlaps.
    moved: Vec<Instruction>,
    resume: u64,
}

impl<'file> Detour<'file> {
    pub fn plan(function: Function<'file>) -> Result<Self, DetourError> {
        let Function { address, code } = function;
        let sites = sites(code);
        let site = sites.patch.ok_or(DetourError::UnknownPrologue)?;
        let patched = address + site.offset as u64..address + (site.offset + JUMP_LEN) as u64;
        let decode = || Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();

        let moved: Vec<_> = decode().take_while(|it| it.ip() < patched.end).collect();
        let resume = moved.last().map_or(address, Instruction::next_ip);
        if resume < patched.end || moved.iter().any(Instruction::is_invalid) {
            return Err(DetourError::TooShort);
        }
        if decode().any(|it| (address + 1..patched.end).contains(&it.near_branch_target())) {
            return Err(DetourError::JumpedInto);
        }
        Ok(Detour { function, probe: sites.probe, site, moved, resume })
    }

    pub fn probe(&self) -> usize {
        self.probe
    }

    /// The offsets of the bytes that `original` runs a copy of.
    pub fn displaced(&self) -> Range<usize> {
        0..(self.resume - self.function.address) as usize
    }

    /// Code for the address `at` that behaves as the unpatched function.
    pub fn original(&self, at: u64) -> Result<Vec<u8>, DetourError> {
        Ok(self.encode(at)?.code_buffer)
    }

    fn encode(&self, at: u64) -> Result<BlockEncoderResult, DetourError> {
        let immovable = |_| DetourError::Immovable;
        let back = Instruction::with_branch(Code::Jmp_rel32_64, self.resume).map_err(immovable)?;
        let instructions = [&self.moved[..], &[back]].concat();
        let block = InstructionBlock::new(&instructions, at);
        BlockEncoder::encode(64, block, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)
            .map_err(immovable)
    }

    /// Where in `original` each instruction is that starts inside the patch at `at`.
    fn moves(&self, at: u64, original: u64) -> Option<[u64; JUMP_LEN - 1]> {
        let inside = at + 1..at + JUMP_LEN as u64;
        let offsets = self.encode(original).ok()?.new_instruction_offsets;
        let mut moves = [0; JUMP_LEN - 1];
        for (instruction, offset) in self.moved.iter().zip(offsets) {
            // A thread that is in such a call would return into the patch.
            let calls = instruction.flow_control() == FlowControl::IndirectCall;
            if calls && inside.contains(&instruction.next_ip()) {
                return None;
            }
            if inside.contains(&instruction.ip()) {
                // The encoder gives no offset for an instruction that it had to replace.
                let offset = Some(offset).filter(|offset| *offset != u32::MAX)?;
                moves[(instruction.ip() - inside.start) as usize] = original + u64::from(offset);
            }
        }
        Some(moves)
    }

    /// Code that restores the state at the function's entry, and goes to `entry` with `hook` in
    /// r11, which carries no argument and which callers expect to lose.
    pub fn stub(&self, hook: u64, entry: u64) -> Vec<u8> {
        let lea_rsp = [&[0x48, 0x8d, 0xa4, 0x24][..], &self.site.stack_used.to_le_bytes()].concat();
        let mov_r11 = [&[0x49, 0xbb][..], &hook.to_le_bytes()].concat();
        let jmp_absolute = [&[0xff, 0x25, 0, 0, 0, 0][..], &entry.to_le_bytes()].concat();
        [lea_rsp, mov_r11, jmp_absolute].concat()
    }

    pub fn patch(
        &self,
        name: &'static str,
        stub: u64,
        original: u64,
    ) -> Result<Patch, DetourError> {
        let at = self.function.address + self.site.offset as u64;
        let distance = stub.wrapping_sub(at + JUMP_LEN as u64).cast_signed();
        let [a, b, c, d] =
            i32::try_from(distance).map_err(|_| DetourError::OutOfReach)?.to_le_bytes();
        let old =
            self.function.code[self.site.offset..].first_chunk().ok_or(DetourError::TooShort)?;
        Ok(Patch { name, at, old: *old, new: [0xe9, a, b, c, d], moves: self.moves(at, original) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT: u64 = 0x7000_0000;

    fn plan(code: &[u8]) -> Result<Detour<'_>, DetourError> {
        Detour::plan(Function { address: AT, code })
    }

    #[test]
    fn moved_instructions_keep_their_targets() {
        // cmp dword [rip + 0x1000], 0; je +0x20; push rbp; mov rbp, rsp; sub rsp, 0x18; ret
        let code = [
            0x81, 0x3d, 0, 0x10, 0, 0, 0, 0, 0, 0, 0x74, 0x20, 0x55, 0x48, 0x89, 0xe5, 0x48, 0x83,
            0xec, 0x18, 0xc3,
        ];
        let detour = plan(&code).unwrap();
        let elsewhere = AT + 0x10_0000;
        let original = detour.original(elsewhere).unwrap();
        let moved: Vec<_> = Decoder::with_ip(64, &original, elsewhere, 0).into_iter().collect();
        assert_eq!(moved[0].ip_rel_memory_address(), AT + 10 + 0x1000);
        assert_eq!(moved[1].near_branch_target(), AT + 12 + 0x20);
        assert_eq!(moved[5].near_branch_target(), AT + 20);
        assert_eq!(detour.patch("f", elsewhere, elsewhere).unwrap().at, AT + 12);
    }

    #[test]
    fn a_thread_inside_the_patch_moves_to_the_same_instruction_of_the_copy() {
        let moves = |code| plan(code).unwrap().patch("f", AT, AT + 0x100).unwrap().moves;
        // push rbp; mov rbp, rsp; push r12; ret
        assert_eq!(moves(&[0x55, 0x48, 0x89, 0xe5, 0x41, 0x54, 0xc3]), Some([0, 0, AT + 0x104, 0]));
        // push rbp; call rax; mov rbp, rsp; ret
        assert_eq!(moves(&[0x55, 0xff, 0xd0, 0x48, 0x89, 0xe5, 0xc3]), None);
    }

    #[test]
    fn a_function_that_cannot_be_patched_safely_is_refused() {
        // push rbp; pop rbp; ret
        assert_eq!(plan(&[0x55, 0x5d, 0xc3]).err(), Some(DetourError::TooShort));
        // push rbp; nop; again: dec edi; jnz again; pop rbp; ret
        let looping = [0x55, 0x90, 0xff, 0xcf, 0x75, 0xfc, 0x5d, 0xc3];
        assert_eq!(plan(&looping).err(), Some(DetourError::JumpedInto));
        // mov eax, 34; ret
        assert_eq!(plan(&[0xb8, 34, 0, 0, 0, 0xc3]).err(), Some(DetourError::UnknownPrologue));
    }

    #[test]
    fn a_stub_beyond_a_jumps_reach_is_refused() {
        let detour = plan(&[0x55, 0x48, 0x89, 0xe5, 0x41, 0x54, 0xc3]).unwrap();
        assert_eq!(detour.patch("f", AT + (1 << 32), AT).err(), Some(DetourError::OutOfReach));
    }
}
