//! Finds the instructions of a GPU library that the probes attach to.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use serde::{Deserialize, Serialize};
use utpx_common::api::{SYMBOLS, Vendor};
use utpx_common::sites::{self, PROLOGUE_LEN, Probe};

use crate::arch;

/// The instructions that take a function's probes, as [`sites::Sites`] describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    /// An index into the API table.
    pub symbol: usize,
    pub entry: Instruction,
    pub spare: Option<Instruction>,
    /// The size of the frame that the probes lie in, and the instruction probed as the return.
    pub frame: Option<(u32, Instruction)>,
    /// The library may forward the call to another library.
    pub may_forward: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instruction {
    /// Its offset in the file.
    pub offset: u64,
    /// The file's bytes at that offset. The kernel copies a probed instruction once, at attach.
    pub code: [u8; 16],
    /// How many of those bytes must be unchanged in memory.
    pub len: usize,
}

impl Site {
    pub fn instructions(&self) -> impl Iterator<Item = Instruction> + use<> {
        [self.entry].into_iter().chain(self.frame.map(|(_, exit)| exit))
    }
}

/// One site for each function of the API table that the file exports.
pub fn sites(bytes: &[u8], vendor: Vendor) -> Result<Vec<Site>> {
    let elf = Elf::parse(bytes).context("not an ELF library")?;
    ensure!(
        elf.is_64 && elf.header.e_machine == arch::ELF_MACHINE,
        "not an {} library",
        arch::NAME
    );
    let exports: HashMap<&str, u64> = elf
        .dynsyms
        .iter()
        .filter(|symbol| symbol.is_function() && symbol.st_shndx != 0)
        .filter_map(|symbol| Some((elf.dynstrtab.get_at(symbol.st_name)?, symbol.st_value)))
        .collect();
    let file_offset = |address: u64| {
        let segments = elf.program_headers.iter();
        segments.filter(|s| s.p_type == PT_LOAD && s.is_executable()).find_map(|segment| {
            let inside =
                address.checked_sub(segment.p_vaddr).filter(|&at| at < segment.p_filesz)?;
            segment.p_offset.checked_add(inside)
        })
    };

    let may_forward = super::vendor::may_forward(&elf, vendor);
    let mut found: Vec<Site> = Vec::new();
    for (symbol, row) in SYMBOLS.iter().enumerate().filter(|(_, row)| row.vendor == vendor) {
        let Some(&address) = exports.get(row.name) else { continue };
        let (start, code) = file_offset(address)
            .and_then(|start| Some((start, bytes.get(start as usize..)?)))
            .with_context(|| format!("{} lies outside the file's code", row.name))?;
        let sites = sites::sites(row.name, &code[..code.len().min(PROLOGUE_LEN)]);
        let instruction = |Probe { offset, len }| Instruction {
            offset: start + offset as u64,
            code: std::array::from_fn(|at| code.get(offset + at).copied().unwrap_or(0)),
            len,
        };
        let (entry, spare) = (instruction(sites.probe), sites.spare.map(instruction));
        // Probing both aliases of one function would count each call twice.
        if found.iter().all(|site| site.entry != entry) {
            let frame = sites.frame.map(|frame| (frame.size, instruction(frame.exit)));
            found.push(Site { symbol, entry, spare, frame, may_forward });
        }
    }
    ensure!(!found.is_empty(), "it exports no function of {}", vendor.library());
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_not_a_gpu_library_is_an_error() {
        let program = std::fs::read("/bin/sh").unwrap();
        let error = sites(&program, Vendor::Cuda).unwrap_err();
        assert_eq!(error.to_string(), "it exports no function of libcuda.so");
        for len in [0, 3, 64, 1000, program.len() / 2] {
            assert!(sites(&program[..len], Vendor::Cuda).is_err(), "{len}");
        }
    }
}
