//! One AMDGPU ELF file: its version, its target, and the notes that describe its kernels.

use goblin::elf::Header;
use goblin::elf::header::{EI_ABIVERSION, EI_OSABI};
use goblin::elf::program_header::PT_NOTE;
use goblin::elf::section_header::SHT_NOTE;

use crate::format::Format;
use crate::limits::{MAX_METADATA_LEN, within};
use crate::metadata::Metadata;
use crate::source::{Fields, Source, to_usize};
use crate::{Error, Kernel, RejectedKernel, Target, elf};

const OSABI_AMDGPU_HSA: u8 = 64;
const NOTE_OWNER: &[u8] = b"AMDGPU\0";
const NT_AMDGPU_METADATA: usize = 32;
const NOTES: &str = "the ELF note area";

/// The kernels of one translation unit, built for one target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CodeObject {
    /// The [`Unit::index`](crate::Unit::index) of its translation unit.
    pub unit: usize,
    pub target: Target,
    /// The code object version, 3 to 6.
    pub version: u8,
    pub kernels: Vec<Kernel>,
    /// Kernels whose stated layout is impossible. Treat their layout as unknown.
    pub rejected: Vec<RejectedKernel>,
}

impl CodeObject {
    /// `target` is what the bundle says, if there is one. The runtime uses that, so it wins.
    pub(crate) fn parse(
        mut bytes: &[u8],
        unit: usize,
        target: Option<&Target>,
    ) -> Result<Self, Error> {
        if Format::of(&mut bytes)? != Format::Elf {
            return Err(Error::Unsupported("a bundle inside a bundle".into()));
        }
        let header = elf::gpu_header(&mut bytes)?;
        let version = version(&header)?;
        let mut documents = Vec::new();
        for area in note_areas(bytes, &header)? {
            collect_metadata(area, &mut documents)?;
        }
        if documents.is_empty() {
            return Err(Error::corrupt("the code object", "it has no metadata note"));
        }

        let mut target = target.cloned();
        let (mut kernels, mut rejected) = (Vec::new(), Vec::new());
        // Linking several objects into one leaves a note from each.
        for document in documents {
            let metadata = Metadata::parse(document)?;
            target = target.or_else(|| metadata.target());
            for kernel in metadata.kernels() {
                match kernel {
                    Ok(kernel) => kernels.push(kernel),
                    Err(kernel) => rejected.push(kernel),
                }
            }
        }
        // Neither version 3 nor assembly need state a target in the metadata.
        let target = target.unwrap_or_else(|| Target::from_elf_flags(header.e_flags, version));
        Ok(Self { unit, target, version, kernels, rejected })
    }
}

fn version(header: &Header) -> Result<u8, Error> {
    // ABI version 0 is code object version 2.
    let version = header.e_ident[EI_ABIVERSION].saturating_add(2);
    match (header.e_ident[EI_OSABI], version) {
        (OSABI_AMDGPU_HSA, 3..=6) => Ok(version),
        (OSABI_AMDGPU_HSA, _) => Err(Error::Unsupported(format!("code object version {version}"))),
        (abi, _) => Err(Error::Unsupported(format!("a code object for ELF OS ABI {abi}"))),
    }
}

/// The note segments or, in an object that is not linked yet, the note sections.
fn note_areas<'a>(mut bytes: &'a [u8], header: &Header) -> Result<Vec<&'a [u8]>, Error> {
    let segments = elf::segments(&mut bytes, header)?;
    let places: Vec<_> = if segments.is_empty() {
        let sections = elf::sections(&mut bytes, header)?.into_iter();
        sections.filter(|s| s.sh_type == SHT_NOTE).map(|s| (s.sh_offset, s.sh_size)).collect()
    } else {
        segments.iter().filter(|s| s.p_type == PT_NOTE).map(|s| (s.p_offset, s.p_filesz)).collect()
    };
    let areas = places.into_iter().map(|(at, len)| bytes.read(to_usize(at), to_usize(len), NOTES));
    let areas = areas.collect::<Result<Vec<_>, _>>()?;
    let total = areas.iter().map(|area| area.len()).fold(0, usize::saturating_add);
    if within(MAX_METADATA_LEN, "the size of the ELF notes", total)? > bytes.len() {
        return Err(Error::corrupt(NOTES, "its parts overlap"));
    }
    Ok(areas)
}

/// Adds the body of each metadata note in `area` to `documents`.
fn collect_metadata<'a>(mut area: &'a [u8], documents: &mut Vec<&'a [u8]>) -> Result<(), Error> {
    const NOTE_HEADER_LEN: usize = 12;
    let padding = |len: usize| len.wrapping_neg() % 4;
    let end = area.len();
    let mut fields = Fields::new(&mut area, 0, NOTES);
    while end.saturating_sub(fields.position()) >= NOTE_HEADER_LEN {
        let (owner_len, body_len) = (fields.uint::<4>()?, fields.uint::<4>()?);
        let kind = fields.uint::<4>()?;
        let owner = fields.bytes(owner_len)?;
        fields.skip(padding(owner_len));
        let body = fields.bytes(body_len)?;
        fields.skip(padding(body_len));
        if owner == NOTE_OWNER && kind == NT_AMDGPU_METADATA {
            documents.push(body);
        }
    }
    Ok(())
}
