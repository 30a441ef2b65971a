//! The exported MPI functions' entry into Rust, and forwarding to the MPI library.
//!
//! These functions take only integers, handles and pointers, so a call is its argument words. The
//! only difference between MPI ABIs that then matters is the size of a handle in memory.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem;
use std::sync::OnceLock;

use super::buffer::{Extent, Extents};
use super::{Effect, Event, Report, Requests, SUCCESS, Until};
use crate::next::Next;
use crate::{arch, boundary};

/// An argument's position.
pub type Arg = usize;

/// `MPI_Rget_accumulate` has 13, and an even number keeps the stack aligned.
const MAX_ARGS: usize = 14;

pub struct Export {
    next: Next,
    effect: Effect,
}

impl Export {
    pub(super) const fn new(name: &'static str, effect: Effect) -> Export {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no final NUL") };
        Export { next: Next::new(name, None), effect }
    }
}

/// Exports `MPI_X` and `PMPI_X` for each name.
macro_rules! exports {
    ($($($name:ident)|+ => $effect:expr;)+) => {$($(
        $crate::interpose::mpi::entry::exports!(@one "MPI_" $name $effect);
        $crate::interpose::mpi::entry::exports!(@one "PMPI_" $name $effect);
    )+)+};
    (@one $prefix:literal $name:ident $effect:expr) => {
        const _: () = {
            use $crate::interpose::mpi::entry::{Export, enter};

            static EXPORT: Export = Export::new(concat!($prefix, stringify!($name), "\0"), $effect);

            $crate::arch::export_stub!(concat!($prefix, stringify!($name)), EXPORT => enter);
        };
    };
}
pub(super) use exports;

arch::word_shim!(pub fn enter: MAX_ARGS => dispatch);

/// An error handler may throw a C++ exception through here.
extern "C-unwind" fn dispatch(
    export: &'static Export,
    words: &[u64; MAX_ARGS],
    caller: u64,
) -> i32 {
    let function = export.next.called_from(caller);
    super::serve(&Call { function, effect: &export.effect, words: *words }, export.effect)
}

/// It reads only through the pointers, and uses only the handles, that its row of the table
/// declares. The MPI standard makes those valid.
pub struct Call {
    function: u64,
    effect: &'static Effect,
    /// Those past the function's last argument are garbage, and are passed on unused.
    words: [u64; MAX_ARGS],
}

impl Call {
    pub fn forward(&self) -> i32 {
        type W = u64;
        type Function =
            unsafe extern "C-unwind" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> i32;
        let [a, b, c, d, e, f, g, h, i, j, k, l, m, n] = self.words;
        // SAFETY: it is the function that the program called, which ignores words beyond its own.
        unsafe {
            mem::transmute::<u64, Function>(self.function)(a, b, c, d, e, f, g, h, i, j, k, l, m, n)
        }
    }

    /// Runs `after` if the call succeeds.
    pub fn forward_then<T>(&self, after: impl FnOnce() -> T) -> i32 {
        let code = self.forward();
        if code == SUCCESS {
            after();
        }
        code
    }

    pub fn word(&self, arg: Arg) -> u64 {
        self.words[arg]
    }

    pub fn int(&self, arg: Arg) -> i32 {
        self.words[arg] as i32
    }

    /// An element of an array of results. `None` if it is null, or has no such element.
    pub fn int_at(&self, arg: Arg, index: usize) -> Option<i32> {
        let Effect::Completes(_, report) = *self.effect else { return None };
        match report {
            Report::AllIfFlag(it) | Report::Index(it) | Report::Indices { count: it, .. }
                if it == arg =>
            {
                self.element(arg, index, 1)
            }
            Report::Indices { array, .. } if array == arg => self.element(arg, index, self.int(0)),
            _ => None,
        }
    }

    /// `None`, here and below, if the library is a serial stub with no profiling interface.
    pub fn handle(&self, arg: Arg) -> Option<u64> {
        Some(if self.has_wide_handles()? { self.word(arg) } else { self.word(arg) & 0xffff_ffff })
    }

    pub fn handle_at(&self, arg: Arg, index: usize) -> Option<u64> {
        use Effect::{Abandons, Completes, Ends, Starts, Uses};
        let (declared, len) = match *self.effect {
            Starts(Requests::Array) | Completes(Requests::Array, _) => (1, self.int(0)),
            Starts(Requests::One) | Completes(Requests::One, _) | Abandons => (0, 1),
            Uses(_, Until::Complete(arg) | Until::EachComplete(arg))
            | Uses(_, Until::Ended(Event::Window(arg)))
            | Ends(Event::Window(arg)) => (arg, 1),
            _ => return None,
        };
        assert_eq!(arg, declared);
        if self.has_wide_handles()? {
            self.element(arg, index, len)
        } else {
            self.element::<u32>(arg, index, len).map(u64::from)
        }
    }

    pub fn extents(&self, datatype: Arg) -> Option<Extents> {
        type Query = unsafe extern "C-unwind" fn(u64, &mut i64, &mut i64) -> i32;
        static EXTENT: Next = Next::new(c"PMPI_Type_get_extent", None);
        static TRUE_EXTENT: Next = Next::new(c"PMPI_Type_get_true_extent", None);

        let Effect::Uses(buffers, _) = self.effect else { return None };
        buffers.iter().find(
            |it| matches!(it.extent, Extent::Items { datatype: arg, .. } if arg == datatype),
        )?;
        let ask = |query: &Next| {
            let query = boundary::enter(|| query.visible_from(self.function))?;
            let (mut lower, mut extent) = (0, 0);
            // SAFETY: both functions have this signature, whatever a handle's width.
            let code = unsafe {
                mem::transmute::<u64, Query>(query)(self.word(datatype), &mut lower, &mut extent)
            };
            (code == SUCCESS).then_some((lower, extent))
        };
        let ((_, stride), (offset, len)) = (ask(&EXTENT)?, ask(&TRUE_EXTENT)?);
        Some(Extents { stride, offset, len })
    }

    fn element<T: Copy>(&self, arg: Arg, index: usize, len: i32) -> Option<T> {
        let array = self.word(arg) as *const T;
        let exists = !array.is_null() && index < usize::try_from(len).ok()?;
        // SAFETY: the row declares an array of `len` such elements.
        exists.then(|| unsafe { array.add(index).read_unaligned() })
    }

    /// Handles are pointers in Open MPI, and `int`s in MPICH and its derivatives. Creating one
    /// shows which.
    fn has_wide_handles(&self) -> Option<bool> {
        type Function = unsafe extern "C-unwind" fn(&mut u64) -> i32;
        static CREATE: Next = Next::new(c"PMPI_Info_create", None);
        static FREE: Next = Next::new(c"PMPI_Info_free", None);
        static WIDE: OnceLock<bool> = OnceLock::new();

        if let Some(wide) = WIDE.get() {
            return Some(*wide);
        }
        let find = |next: &Next| boundary::enter(|| next.visible_from(self.function));
        // SAFETY: each takes a pointer to a handle, which is at most a word.
        let run = |function, info: &mut u64| unsafe {
            mem::transmute::<u64, Function>(function)(info) == SUCCESS
        };
        let (create, free, mut info) = (find(&CREATE)?, find(&FREE)?, u64::MAX);
        let wide = run(create, &mut info).then_some(info >> 32 != u64::MAX >> 32)?;
        run(free, &mut info);
        Some(*WIDE.get_or_init(|| wide))
    }
}
