//! Shared virtual memory, which is how HIP makes managed memory: it maps pages itself, and then
//! sets attributes on them. The pages stay on the host whatever is advised or prefetched.

use std::ops::Range;
use std::sync::Mutex;

use gpu_sim::{Kind, lock};

use crate::abi::{In, Out, Pointer};
use crate::agent::Agent;
use crate::copy;
use crate::process::machine;
use crate::signal::Signal;
use crate::status::{Error, Status};

const PREFETCH_LOCATION: u64 = 5;
/// HIP sets this on each new managed allocation, and otherwise only to undo "accessed by" advice.
const ACCESSIBLE: u64 = 0x200;
const ACCESSIBLE_IN_PLACE: u64 = 0x201;
const NO_ACCESS: u64 = 0x202;
const ACCESS_QUERY: u64 = 0x203;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Attribute {
    name: u64,
    value: u64,
}

/// Each attribute that was set, oldest first.
static SET: Mutex<Vec<(Range<u64>, Attribute)>> = Mutex::new(Vec::new());

fn remember(range: Range<u64>, attribute: Attribute) {
    let mut set = lock(&SET);
    set.retain(|(old_range, old)| {
        (old_range, old.name, old.value) != (&range, attribute.name, attribute.value)
    });
    set.push((range, attribute));
}

fn check_on_host(start: u64) -> Status {
    let kind = machine().space.find(start).map(|region| region.kind);
    kind.filter(|kind| *kind != Kind::Device).map(drop).ok_or(Error::INVALID_ARGUMENT)
}

pub extern "C" fn set(start: Pointer, len: u64, list: In<Attribute>, count: usize) -> Status {
    let (machine, list) = (machine(), list.elements(count));
    if list.iter().any(|attribute| attribute.name == ACCESSIBLE) {
        machine.space.share_managed(start.on_cpu(), len);
        machine.counters.managed_allocations.add(1);
        lock(&SET)
            .retain(|(range, _)| range.end <= start.get() || start.get() + len <= range.start);
    } else {
        check_on_host(start.get())?;
        machine.counters.advice.add(1);
    }
    list.into_iter().for_each(|attribute| remember(start.get()..start.get() + len, attribute));
    Ok(())
}

/// Answers for the range's first byte.
pub extern "C" fn get(start: u64, _len: u64, list: Out<Attribute>, count: usize) -> Status {
    check_on_host(start)?;
    let newest = |matches: &dyn Fn(Attribute) -> bool| {
        let set = lock(&SET);
        let mut here = set.iter().filter(|(range, _)| range.contains(&start)).map(|(_, set)| *set);
        here.rfind(|set| matches(*set))
    };
    for (index, asked) in list.input().elements(count).into_iter().enumerate() {
        let answer = if asked.name == ACCESS_QUERY {
            let is_access = |name| matches!(name, ACCESSIBLE | ACCESSIBLE_IN_PLACE | NO_ACCESS);
            newest(&|set| is_access(set.name) && set.value == asked.value)
                .unwrap_or(Attribute { name: NO_ACCESS, ..asked })
        } else {
            newest(&|set| set.name == asked.name).unwrap_or(Attribute { value: 0, ..asked })
        };
        list.element(index).set(answer)?;
    }
    Ok(())
}

pub extern "C" fn prefetch(
    start: u64,
    len: u64,
    to: Agent,
    count: u32,
    after: In<&'static Signal>,
    done: Option<&'static Signal>,
) -> Status {
    check_on_host(start)?;
    machine().counters.prefetches.add(1);
    remember(start..start + len, Attribute { name: PREFETCH_LOCATION, value: to.handle() });
    copy::submit(copy::Engine::Migration, after.elements(count as usize), None, done);
    Ok(())
}
