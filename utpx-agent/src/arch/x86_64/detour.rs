//! The machine code of one inline hook, derived from the function's bytes.
//!
//! ```text
//! function:  push rbp      <- a uprobe may sit here      stub:      undo the push
//!            jmp stub      <- the patch                             jump to `call::entry`
//! resume:    ...                                         original:  push rbp
//!                                                                   what the patch displaced
//!                                                                   jmp resume
//! ```
//!
//! In a function with a [`Frame`](sites::Frame) the patch replaces a call, and the stub pushes that
//! call's return address.

use std::ops::Range;

use iced_x86::{
    BlockEncoder, BlockEncoderOptions, Code, Decoder, DecoderOptions, FlowControl, IcedError,
    Instruction, InstructionBlock, InstructionInfoFactory, Register,
};
use utpx_common::injection::{JUMP_LEN, Site};
use utpx_common::sites::{self, sites};

#[derive(Clone, Copy, Debug)]
pub struct Function<'file> {
    pub address: u64,
    pub code: &'file [u8],
}

pub struct Patch {
    pub name: &'static str,
    pub at: u64,
    pub old: [u8; JUMP_LEN],
    pub new: [u8; JUMP_LEN],
    /// As in a [`Site`]. `None` if a thread in the old bytes could not be moved out of them.
    pub moves: Option<[u64; JUMP_LEN - 1]>,
}

impl Patch {
    pub fn site(&self) -> Option<Site> {
        let mut jump = [0; 8];
        jump[..JUMP_LEN].copy_from_slice(&self.new);
        Some(Site { at: self.at, jump: u64::from_le_bytes(jump), moves: self.moves? })
    }
}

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

impl From<IcedError> for DetourError {
    fn from(_: IcedError) -> Self {
        Self::Immovable
    }
}

/// The instruction by which a patch reaches its stub.
#[derive(Clone, Copy)]
pub enum Branch {
    Jump { stub: u64 },
    Call { relay: u64 },
}

pub struct Detour<'file> {
    function: Function<'file>,
    site: sites::Patch,
    replaces_call: bool,
    /// From the entry to the end of the last instruction that the patch overlaps.
    moved: Vec<Instruction>,
    resume: u64,
}

impl<'file> Detour<'file> {
    pub fn plan(name: &str, function: Function<'file>) -> Result<Self, DetourError> {
        let Function { address, code } = function;
        let sites = sites(name, code);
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
        Ok(Detour { function, site, replaces_call: sites.frame.is_some(), moved, resume })
    }

    /// The patch's address.
    pub fn at(&self) -> u64 {
        self.function.address + self.site.offset as u64
    }

    /// The offsets of the instructions that the patch overlaps.
    pub fn displaced(&self) -> Range<usize> {
        self.site.offset..(self.resume - self.function.address) as usize
    }

    /// The trampoline: code for the address `at` that behaves as the unpatched function.
    pub fn original(&self, at: u64) -> Result<Vec<u8>, DetourError> {
        Ok(self.encode(at)?.0)
    }

    /// The code, and the offset in it of each moved instruction.
    fn encode(&self, at: u64) -> Result<(Vec<u8>, Vec<u32>), DetourError> {
        let (mut instructions, mut starts) = (Vec::new(), Vec::new());
        for instruction in &self.moved {
            starts.push(instructions.len());
            instructions.extend(self.relocate(*instruction, at)?);
        }
        instructions.push(Instruction::with_branch(Code::Jmp_rel32_64, self.resume)?);
        let block = InstructionBlock::new(&instructions, at);
        let encoded =
            BlockEncoder::encode(64, block, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
        let offsets = starts.into_iter().map(|start| encoded.new_instruction_offsets[start]);
        Ok((encoded.code_buffer, offsets.collect()))
    }

    /// Instructions that do near `at` what this one does in the function.
    fn relocate(&self, mut moved: Instruction, at: u64) -> Result<Vec<Instruction>, DetourError> {
        // The margin covers the length of the copy.
        let is_far = |target: u64| target.abs_diff(at) > i32::MAX as u64 - 4096;
        let load_r11 = |word: u64| match self.uses_r11() {
            true => Err(DetourError::Immovable),
            false => Ok(Instruction::with2(Code::Mov_r64_imm64, Register::R11, word)?),
        };
        let mut instructions = Vec::new();
        if self.replaces_call && moved.next_ip() == self.resume {
            // The return address must be in the function, since the copy has no unwind information.
            let push = Instruction::with1(Code::Push_r64, Register::R11)?;
            instructions.extend([load_r11(self.resume)?, push]);
            moved.set_code(Code::Jmp_rm64);
        }
        if moved.is_ip_rel_memory_operand() && is_far(moved.ip_rel_memory_address()) {
            instructions.push(load_r11(moved.ip_rel_memory_address())?);
            moved.set_memory_base(Register::R11);
            moved.set_memory_displacement64(0);
            moved.set_memory_displ_size(0);
        } else if moved.near_branch_target() != 0 && is_far(moved.near_branch_target()) {
            // The encoder replaces such a branch, and then gives no offset for it.
            instructions.push(Instruction::with(Code::Nopd));
        }
        instructions.push(moved);
        if let [first, .., last] = &mut instructions[..] {
            first.set_ip(last.ip());
            last.set_ip(0);
        }
        Ok(instructions)
    }

    fn uses_r11(&self) -> bool {
        let mut factory = InstructionInfoFactory::new();
        self.moved.iter().any(|instruction| {
            let mut used = factory.info(instruction).used_registers().iter();
            used.any(|it| it.register().full_register() == Register::R11)
        })
    }

    /// Where in `original` each instruction is that starts inside the patch.
    fn moves(&self, original: u64) -> Option<[u64; JUMP_LEN - 1]> {
        let inside = self.at() + 1..self.at() + JUMP_LEN as u64;
        let (_, offsets) = self.encode(original).ok()?;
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

    /// Code that restores the stack to its state at the function's entry, and jumps to `entry` with
    /// `hook` in r11, a caller-saved register that carries no argument.
    pub fn stub(&self, hook: u64, entry: u64) -> Vec<u8> {
        let mov_r11 = |word: u64| [&[0x49, 0xbb][..], &word.to_le_bytes()].concat();
        let stack = match self.replaces_call {
            // `push r11`
            true => [&mov_r11(self.resume)[..], &[0x41, 0x53]].concat(),
            // `lea rsp, [rsp + x]`
            false => [&[0x48, 0x8d, 0xa4, 0x24][..], &self.site.stack_used.to_le_bytes()].concat(),
        };
        let jmp_absolute = [&[0xff, 0x25, 0, 0, 0, 0][..], &entry.to_le_bytes()].concat();
        [stack, mov_r11(hook), jmp_absolute].concat()
    }

    /// The patch's 32-bit displacement, if `target` is in range.
    pub fn distance(&self, target: u64) -> Option<i32> {
        target.wrapping_sub(self.at() + JUMP_LEN as u64).cast_signed().try_into().ok()
    }

    pub fn patch(
        &self,
        name: &'static str,
        branch: Branch,
        original: u64,
    ) -> Result<Patch, DetourError> {
        let (opcode, target) = match branch {
            Branch::Jump { stub } => (0xe9, stub),
            Branch::Call { relay } => (0xe8, relay),
        };
        let [a, b, c, d] = self.distance(target).ok_or(DetourError::OutOfReach)?.to_le_bytes();
        let old =
            self.function.code[self.site.offset..].first_chunk().ok_or(DetourError::TooShort)?;
        let new = [opcode, a, b, c, d];
        Ok(Patch { name, at: self.at(), old: *old, new, moves: self.moves(original) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT: u64 = 0x7000_0000;

    fn plan(code: &[u8]) -> Result<Detour<'_>, DetourError> {
        Detour::plan("f", Function { address: AT, code })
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
        assert_eq!(detour.at(), AT + 12);
    }

    #[test]
    fn a_thread_inside_the_patch_moves_to_the_same_instruction_of_the_copy() {
        let moves = |code| {
            plan(code).unwrap().patch("f", Branch::Jump { stub: AT }, AT + 0x100).unwrap().moves
        };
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
        let branch = Branch::Jump { stub: AT + (1 << 32) };
        assert_eq!(detour.patch("f", branch, AT).err(), Some(DetourError::OutOfReach));
    }

    #[test]
    fn a_distant_copy_reaches_the_functions_data_and_callees() {
        const FAR: u64 = AT + (1 << 40);
        let decode = |code: &[u8]| {
            let original = plan(code).unwrap().original(FAR).unwrap();
            Decoder::with_ip(64, &original, FAR, 0).into_iter().collect::<Vec<_>>()
        };
        // push rbx; mov rax, [rip + 0x1000]; ret
        let copy = decode(&[0x53, 0x48, 0x8b, 0x05, 0, 0x10, 0, 0, 0xc3]);
        assert_eq!((copy[1].op0_register(), copy[1].immediate64()), (Register::R11, AT + 0x1008));
        assert_eq!((copy[2].op0_register(), copy[2].memory_base()), (Register::RAX, Register::R11));

        // push rbp; mov rbp, rsp; call +0x1000; ret
        let calling = plan(&[0x55, 0x48, 0x89, 0xe5, 0xe8, 0, 0x10, 0, 0, 0xc3]).unwrap();
        assert_eq!(calling.moves(FAR), Some([0, 0, FAR + 4, 0]));

        // push rbx; mov r11d, edi; mov rax, [rip]; ret
        let taken = plan(&[0x53, 0x41, 0x89, 0xfb, 0x48, 0x8b, 0x05, 0, 0, 0, 0, 0xc3]).unwrap();
        assert_eq!(taken.original(FAR).err(), Some(DetourError::Immovable));
    }
}
