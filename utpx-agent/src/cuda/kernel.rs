//! A kernel's parameter layout, and a private copy of its arguments.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, RwLock};

use super::Cuda;
use super::driver::{Code, Driver, Kernel};
use super::session::{Admitted, Session};
use crate::addr::HostAddr;
use crate::hook::{Pointer, Staged};
use crate::mirror::Reason;
use crate::mirror::arguments::Pointers;
use crate::stats::STATUS;

/// The keys of a launch's `extra` list.
const END: u64 = 0;
const BUFFER_POINTER: u64 = 1;
const BUFFER_SIZE: u64 = 2;
/// Above any driver's limit on a kernel's arguments.
const MAX_BUFFER: usize = 64 << 10;

/// Where each parameter lies in the packed arguments.
type Layout = Arc<[Range<usize>]>;

#[derive(Default)]
pub struct Layouts(RwLock<HashMap<Kernel, Layout>>);

impl Layouts {
    fn get(&self, driver: &Driver, kernel: Kernel) -> Option<Layout> {
        if let Some(layout) = self.0.read().expect("a panic ends the process").get(&kernel) {
            return Some(layout.clone());
        }
        let parameters = driver.parameters(kernel)?.into_iter();
        let layout: Layout = parameters.map(|(offset, size)| offset..offset + size).collect();
        self.0.write().expect("a panic ends the process").insert(kernel, layout.clone());
        Some(layout)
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

impl Invocation {
    /// `None` when the program's own arguments will do. They are copied when a pointer among them
    /// must be rewritten, or when they themselves lie in memory that the launch will close.
    pub fn stage(self, cuda: &Cuda, session: &Session) -> Result<Option<Arguments>, Code> {
        let layout =
            || (self.kernel.0 != 0).then(|| cuda.layouts.get(&cuda.driver, self.kernel))?;
        Ok(match (self.params, self.extra) {
            (Some(params), None) => match layout() {
                Some(layout) => stage_params(session, params, &layout),
                None if session.rewrites() && self.kernel.0 != 0 => {
                    cuda.stand_down(Reason::Untranslatable)?;
                    None
                }
                None => None,
            },
            (None, Some(extra)) => stage_extra(session, extra, layout),
            // No arguments, or an error for the driver to report.
            _ => None,
        })
    }
}

fn stage_params(session: &Session, params: Pointer, layout: &Layout) -> Option<Arguments> {
    let mirrored = |pointer: Pointer| session.in_arena(pointer.address().0).is_some();
    let sources = || (0..layout.len()).map(|index| params.element(index).follow());
    let closes = mirrored(params) || sources().flatten().any(mirrored);
    if !(closes || session.rewrites()) {
        return None;
    }
    let mut values = Staged::zeroed(layout.iter().map(|place| place.end).max()?);
    for (source, place) in sources().zip(layout.iter()) {
        source?.read_into(&mut values.bytes_mut()[place.clone()]);
    }
    let pointers = find(session, &mut values, layout.iter().cloned());
    if !closes && pointers.addresses().is_empty() {
        return None;
    }
    let base = values.address();
    let list = Staged::from_words(layout.iter().map(|place| base + place.start as u64).collect());
    Some(Arguments { values, list, pointers })
}

fn stage_extra(
    session: &Session,
    extra: Pointer,
    layout: impl FnOnce() -> Option<Layout>,
) -> Option<Arguments> {
    let (mut buffer, mut len) = (None, None);
    for key in (0..).step_by(2).map(|index| extra.element(index)) {
        match key.read::<u64>() {
            END => break,
            BUFFER_POINTER => buffer = key.element(1).follow(),
            BUFFER_SIZE => len = Some(key.element(1).follow()?.read::<u64>() as usize),
            _ => return None,
        }
    }
    let len = len.filter(|len| *len <= MAX_BUFFER)?;
    let mut values = buffer?.stage(len);
    // Without a layout, the buffer is one opaque argument.
    let layout = layout().unwrap_or_else(|| std::iter::once(0..len).collect());
    let places = layout.iter().map(|place| place.start.min(len)..place.end.min(len));
    let pointers = find(session, &mut values, places);
    // The size is kept behind the end of the list, which holds its address.
    let mut list =
        Staged::from_words(vec![BUFFER_POINTER, values.address(), BUFFER_SIZE, 0, END, len as u64]);
    list.words_mut()[3] = list.address() + 5 * 8;
    Some(Arguments { values, list, pointers })
}

fn find(
    session: &Session,
    values: &mut Staged,
    places: impl Iterator<Item = Range<usize>>,
) -> Pointers {
    if session.rewrites() {
        Pointers::find(values.bytes_mut(), places, session.mirror.arena())
    } else {
        Pointers::default()
    }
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
