//! A kernel's parameter layout, and a private copy of its arguments.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, RwLock};

use super::Runtime;
use super::driver::{Driver, Kernel};
use super::ffi::Code;
use super::session::{Admitted, Session};
use crate::addr::{HostAddr, Span};
use crate::hook::{Pointer, Staged};
use crate::mirror::arguments::Pointers;
use crate::mirror::{Interest, Reason};
use crate::status::STATUS;

/// The keys of a launch's `extra` list.
const BUFFER_POINTER: u64 = 1;
const BUFFER_SIZE: u64 = 2;
/// Above any GPU's limit on a kernel's arguments.
const MAX_BUFFER: usize = 64 << 10;

/// Where each parameter lies in the packed arguments.
type Layout = Arc<[Range<usize>]>;

#[derive(Default)]
pub struct Layouts(RwLock<HashMap<Kernel, Layout>>);

impl Layouts {
    fn get(&self, driver: &Driver, kernel: Kernel) -> Result<Layout, String> {
        if let Some(layout) = self.0.read().expect("a panic ends the process").get(&kernel) {
            return Ok(layout.clone());
        }
        let layout: Layout = driver.dialect.parameters(kernel)?.into();
        self.0.write().expect("a panic ends the process").insert(kernel, layout.clone());
        Ok(layout)
    }

    pub fn clear(&self) {
        self.0.write().expect("a panic ends the process").clear();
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
    pub pointers: Option<Interest>,
}

impl Invocation {
    /// `None` when the program's own arguments will do.
    pub fn stage_for(self, session: &Session) -> Result<Option<Arguments>, Code> {
        let runtime = session.runtime;
        let pointers = session.rewrites().then(|| runtime.interest(session));
        self.stage(runtime, Needs { closing: session.mirror.arena(), pointers }).or_else(|why| {
            if session.rewrites() {
                runtime.stand_down(|| Reason::UnknownLayout(why.leak()))?;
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

fn stage_params(params: Pointer, layout: &Layout, needs: Needs) -> Option<Arguments> {
    let closing = |pointer: Pointer| needs.closing.contains(pointer.address());
    let sources = || (0..layout.len()).map(|index| params.element(index).follow());
    let closes = closing(params) || sources().flatten().any(closing);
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
    let find = |interest| Pointers::find(values.bytes_mut(), places, interest);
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
