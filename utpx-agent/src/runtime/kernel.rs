//! A kernel's parameter layout, and a private copy of its arguments.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};

use utpx_mirror::addr::{HostAddr, Span};
use utpx_mirror::arguments::Pointers;
use utpx_mirror::{AddressFilter, Reason};

use super::Runtime;
use super::driver::{Driver, Kernel};
use super::ffi::Code;
use super::session::{Admitted, Session};
use crate::hook::{Pointer, Staged};
use crate::status::STATUS;
use crate::{boundary, sanitizers};

/// The keys of a launch's `extra` list.
const BUFFER_POINTER: u64 = 1;
const BUFFER_SIZE: u64 = 2;
/// Above any GPU's limit on a kernel's arguments.
const MAX_BUFFER: usize = 64 << 10;

/// Where each parameter lies in the packed arguments.
type Layout = Arc<[Range<usize>]>;

/// The bits of an entry of `Layouts::counts` that hold the count. The handle lies above them.
const COUNT_BITS: u32 = 16;

#[derive(Default)]
pub struct Layouts {
    all: RwLock<BTreeMap<u64, Layout>>,
    /// How many parameters some recent kernels have, to be read without a lock.
    counts: [[AtomicU64; 32]; 8],
}

impl Layouts {
    fn get(&self, driver: &Driver, kernel: Kernel) -> Result<Layout, String> {
        if let Some(layout) = self.all.read().expect("a panic ends the process").get(&kernel.0) {
            return Ok(layout.clone());
        }
        boundary::defer_cancellation();
        let layout: Layout = driver.dialect.parameters(kernel)?.into();
        self.all.write().expect("a panic ends the process").insert(kernel.0, layout.clone());
        Ok(layout)
    }

    fn count(&self, driver: &Driver, kernel: Kernel) -> Option<usize> {
        let hash = kernel.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
        let slot = &self.counts.as_flattened()[hash as usize];
        let entry = slot.load(Ordering::Acquire);
        if entry >> COUNT_BITS == kernel.0 {
            return Some(usize::from(entry as u16));
        }
        let count = u16::try_from(self.get(driver, kernel).ok()?.len()).ok()?;
        if kernel.0.leading_zeros() >= COUNT_BITS {
            slot.store(kernel.0 << COUNT_BITS | u64::from(count), Ordering::Release);
        }
        Some(count.into())
    }

    pub fn clear(&self) {
        self.all.write().expect("a panic ends the process").clear();
        self.counts.as_flattened().iter().for_each(|slot| slot.store(0, Ordering::Release));
    }
}

/// A kernel and its arguments, in either form, as the program passed them.
#[derive(Clone, Copy)]
pub struct Invocation {
    pub kernel: Kernel,
    pub params: Option<Pointer>,
    pub extra: Option<Pointer>,
}

pub struct Arguments {
    values: Staged,
    /// The stand-in for `params` or for `extra`, whichever was passed.
    list: Staged,
    pointers: Pointers,
}

/// What calls for a private copy of the arguments.
#[derive(Clone, Copy)]
pub struct Needs {
    /// Memory that the launch will close, where the library must not read them.
    pub closing: Span,
    /// The pointers to look for among them.
    pub pointers: Option<AddressFilter>,
}

impl Invocation {
    /// Whether the library can be given the arguments as they are, as under `same` it nearly always
    /// can. This is the quick test; `stage_for` decides the rest.
    pub fn is_plain(self, session: &Session) -> bool {
        let (Some(params), None, false) = (self.params, self.extra, session.rewrites()) else {
            return false;
        };
        let runtime = session.runtime;
        let count = runtime.layouts.count(&runtime.driver, self.kernel);
        count.is_some_and(|count| !lie_in(session.mirror.arena(), params, count))
    }

    /// `None` when the program's own arguments will do.
    pub fn stage_for(self, session: &Session) -> Result<Option<Arguments>, Code> {
        let runtime = session.runtime;
        let pointers = session.rewrites().then(|| runtime.filter(session));
        self.stage(runtime, Needs { closing: session.mirror.arena(), pointers }).or_else(|why| {
            if session.rewrites() {
                runtime
                    .stand_down(|| Reason::UnknownLayout(sanitizers::leak(why.into_boxed_str())))?;
            }
            Ok(None)
        })
    }

    /// The error says why the kernel's layout is unknown.
    pub fn stage(self, runtime: &Runtime, needs: Needs) -> Result<Option<Arguments>, String> {
        let layout = || runtime.layouts.get(&runtime.driver, self.kernel);
        Ok(match (self.params, self.extra) {
            _ if self.kernel.0 == 0 => None,
            (Some(params), None) => stage_params(params, &layout()?, needs),
            (None, Some(extra)) => {
                stage_extra(extra, runtime.driver.constants().extra_end, layout().ok(), needs)
            }
            // No arguments, or an error for the library to report.
            _ => None,
        })
    }
}

/// Whether the list of parameters, or any of their values, starts in `span`.
fn lie_in(span: Span, params: Pointer, count: usize) -> bool {
    let values = (0..count).filter_map(|index| params.element(index).follow());
    std::iter::once(params).chain(values).any(|pointer| span.contains(pointer.address()))
}

fn stage_params(params: Pointer, layout: &Layout, needs: Needs) -> Option<Arguments> {
    let sources = || (0..layout.len()).map(|index| params.element(index).follow());
    let closes = lie_in(needs.closing, params, layout.len());
    if !closes && needs.pointers.is_none() {
        return None;
    }
    let mut values = Staged::zeroed(layout.iter().map(|place| place.end).max()?);
    for (source, place) in sources().zip(layout.iter()) {
        source?.read_into(&mut values.bytes_mut()[place.clone()]);
    }
    let pointers = find(&mut values, layout.iter().cloned(), needs);
    if !closes && pointers.addresses().is_empty() {
        return None;
    }
    let base = values.address();
    let list = Staged::from_words(layout.iter().map(|place| base + place.start as u64).collect());
    Some(Arguments { values, list, pointers })
}

fn stage_extra(
    extra: Pointer,
    end: u64,
    layout: Option<Layout>,
    needs: Needs,
) -> Option<Arguments> {
    let (mut buffer, mut len) = (None, None);
    for key in [0, 2].map(|index| extra.element(index)) {
        match key.read::<u64>() {
            BUFFER_POINTER => buffer = key.element(1).follow(),
            BUFFER_SIZE => len = Some(key.element(1).follow()?.read::<u64>() as usize),
            _ => return None,
        }
    }
    let len = len.filter(|len| *len <= MAX_BUFFER && extra.element(4).read::<u64>() == end)?;
    // Without a layout, the buffer is one opaque argument.
    let layout = layout.unwrap_or_else(|| std::iter::once(0..len).collect());
    // HIP reads all the parameters, whatever size it is told.
    let whole = layout.iter().map(|place| place.end).fold(len, usize::max);
    let mut values = Staged::zeroed(whole);
    let readable = if whole == len || buffer?.is_readable(whole) { whole } else { len };
    buffer?.read_into(&mut values.bytes_mut()[..readable]);
    let pointers = find(&mut values, layout.iter().cloned(), needs);
    // The size is kept behind the end of the list, which holds its address.
    let words = vec![BUFFER_POINTER, values.address(), BUFFER_SIZE, 0, end, len as u64];
    let mut list = Staged::from_words(words);
    list.words_mut()[3] = list.address() + 5 * 8;
    Some(Arguments { values, list, pointers })
}

fn find(values: &mut Staged, places: impl Iterator<Item = Range<usize>>, needs: Needs) -> Pointers {
    let find = |filter| Pointers::find(values.bytes_mut(), places, filter);
    needs.pointers.map(find).unwrap_or_default()
}

impl Arguments {
    /// The possible pointers among them.
    pub fn addresses(&self) -> Vec<HostAddr> {
        self.pointers.addresses().to_vec()
    }

    /// Rewrites the pointers, and returns the address to pass as `params` or `extra`.
    pub fn finish(&mut self, admitted: &Admitted<'_>) -> u64 {
        let changed =
            self.pointers.rewrite(self.values.bytes_mut(), |word| admitted.translate(word));
        STATUS.rewritten.add(changed);
        self.list.address()
    }
}
