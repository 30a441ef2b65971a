//! Turns a copy of a stack into frames.

use std::collections::HashMap;

use utpx_common::event;
use utpx_model::aggregate::is_runtime_library;
use utpx_model::recorded::Frame;

use crate::discover::address_space::AddressSpace;
use crate::files::{Base, Reader, Rule};
use crate::probe::StackCopy;

const MAX_DEPTH: usize = 128;
/// For one process. Later ones are not kept.
const MAX_STACKS: u32 = 1 << 14;
const MAX_RULES: usize = 1 << 16;

/// One process's stacks.
#[derive(Default)]
pub struct Stacks {
    numbers: HashMap<(Vec<u64>, bool), u32>,
    /// A return address is several frames where functions are inlined.
    named: HashMap<u64, Vec<Frame>>,
    count: u32,
}

/// The return addresses, innermost first. Unless `is_whole`, they end with the calling library's.
pub fn unwind(
    copy: &StackCopy,
    is_whole: bool,
    pid: u32,
    space: &AddressSpace,
    reader: &mut Reader,
) -> Vec<u64> {
    let (mut frame, mut addresses) = (Some(copy.frame), Vec::new());
    while let Some(current) = frame.filter(|it| it.instruction != 0 && addresses.len() < MAX_DEPTH)
    {
        addresses.push(current.instruction);
        // The call may be its function's last instruction.
        let spot = space.find(current.instruction - 1);
        if !is_whole && !spot.as_ref().is_some_and(|spot| is_runtime_library(&spot.file_name())) {
            break;
        }
        let rule = spot.map_or(Rule::BY_FRAME_POINTER, |spot| {
            let mut rules = spot.file.rules.borrow_mut();
            if rules.len() == MAX_RULES {
                rules.clear();
            }
            *rules.entry(spot.offset).or_insert_with(|| {
                let rule = spot.locate(pid).and_then(|file| reader.rule(file, spot.offset));
                rule.unwrap_or(Rule::BY_FRAME_POINTER)
            })
        });
        frame = caller(current, rule, copy);
    }
    addresses
}

fn caller(frame: event::Frame, rule: Rule, copy: &StackCopy) -> Option<event::Frame> {
    let Rule::Caller { base, offset, saved_at } = rule else { return None };
    let word = |address: u64| {
        let bytes = copy.bytes.get(address.checked_sub(copy.start)? as usize..)?;
        bytes.first_chunk().copied().map(u64::from_ne_bytes)
    };
    let from = if base == Base::StackPointer { frame.stack } else { frame.base };
    let stack = from.checked_add_signed(offset).filter(|&stack| stack > frame.stack)?;
    let base = saved_at.map_or(Some(frame.base), |at| word(stack.checked_add_signed(at)?))?;
    Some(event::Frame { instruction: word(stack.checked_sub(8)?)?, stack, base })
}

impl Stacks {
    /// The addresses may now be other code's.
    pub fn forget_addresses(&mut self) {
        self.numbers.clear();
        self.named.clear();
    }

    /// Also gives the frames of a stack that is new. Only a whole one's are named.
    pub fn number(
        &mut self,
        addresses: Vec<u64>,
        is_whole: bool,
        pid: u32,
        space: &AddressSpace,
        reader: &mut Reader,
    ) -> (Option<u32>, Option<Vec<Frame>>) {
        let key = (addresses, is_whole);
        if self.numbers.contains_key(&key) || self.count == MAX_STACKS {
            return (self.numbers.get(&key).copied(), None);
        }
        let mut frames = Vec::new();
        for &address in &key.0 {
            if is_whole {
                let named =
                    self.named.entry(address).or_insert_with(|| name(address, pid, space, reader));
                frames.extend_from_slice(named);
            } else {
                frames.push(unnamed(address, space));
            }
        }
        self.numbers.insert(key, self.count);
        self.count += 1;
        (Some(self.count - 1), Some(frames))
    }
}

fn unnamed(address: u64, space: &AddressSpace) -> Frame {
    let spot = space.find(address - 1);
    let offset = spot.as_ref().map_or(address, |spot| spot.offset.saturating_add(1));
    Frame {
        library: spot.map(|spot| spot.file_name()),
        offset,
        symbol: None,
        file: None,
        line: None,
    }
}

fn name(address: u64, pid: u32, space: &AddressSpace, reader: &mut Reader) -> Vec<Frame> {
    let frame = unnamed(address, space);
    let names =
        space.find(address - 1).and_then(|spot| Some(reader.names(spot.locate(pid)?, spot.offset)));
    let named = names.into_iter().flatten().map(|name| Frame {
        symbol: Some(name.symbol),
        file: name.file,
        line: name.line,
        ..frame.clone()
    });
    Some(named.collect::<Vec<_>>())
        .filter(|frames| !frames.is_empty())
        .unwrap_or_else(|| vec![frame])
}
