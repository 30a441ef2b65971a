//! Reads the layouts of `utpx_common::event` from bytes.

#![allow(unsafe_code)]

use utpx_common::event::{
    Batch, Call, Config, Count, Header, Kernel, Key, Name, Pending, Process, ReturnFault, Spec,
    Strays,
};

/// Lets this crate tell aya that a layout of another crate is plain data.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

macro_rules! plain {
    ($($layout:ty),+) => {$(
        // SAFETY: the layout is `repr(C)`, and made of integers without padding.
        unsafe impl aya::Pod for Plain<$layout> {}
    )+};
}

plain!(Batch, Call, Config, Count, Header, Kernel, Key, Name, Pending, Process, Spec, Strays);
plain!(ReturnFault);

/// The value at the start of `bytes`, and what follows it.
pub fn read<T>(bytes: &[u8]) -> Option<(T, &[u8])>
where
    Plain<T>: aya::Pod,
{
    let (value, rest) = bytes.split_at_checked(size_of::<T>())?;
    // SAFETY: `value` is as long as a `T`, and any bytes are one.
    Some((unsafe { value.as_ptr().cast::<T>().read_unaligned() }, rest))
}
