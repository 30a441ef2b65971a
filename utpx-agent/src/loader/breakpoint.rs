//! The empty function that the loader calls, for a debugger's sake, before and after it changes the
//! list of any namespace. A jump in its place hears of every load.

#![allow(unsafe_code)]

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::FileExt;

use iced_x86::{Decoder, DecoderOptions, Mnemonic};

use super::with_objects;

const END_BRANCH: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
const RETURN: u8 = 0xc3;
/// Functions are aligned to this, so the function and its padding take as much.
const ROOM: usize = 16;

/// Has the loader call `listener`, with its lock held. Other threads may be loading meanwhile. An
/// object that the listener sees may not be relocated yet.
pub fn divert(listener: extern "C" fn()) -> io::Result<()> {
    let find = |it: &super::Object<'_>| it.symbols()?.function(b"_dl_debug_state", None);
    let function = with_objects(|all| all.iter().find_map(find));
    let function = function.ok_or_else(|| io::Error::other("the loader is of an unknown kind"))?;
    let memory = OpenOptions::new().read(true).write(true).open("/proc/thread-self/mem")?;
    let mut code = [0; ROOM];
    memory.read_exact_at(&mut code, function)?;
    let offset = return_offset(&code).ok_or_else(|| {
        io::Error::other("a debugger or another tool has changed the loader's `_dl_debug_state`")
    })?;
    // `mov rax, listener; jmp rax`. The first byte goes last, so no thread runs a part of it.
    let jump = [&[0x48, 0xb8][..], &(listener as usize).to_le_bytes(), &[0xff, 0xe0]].concat();
    let at = function + offset as u64;
    memory.write_all_at(&jump[1..], at + 1)?;
    memory.write_all_at(&jump[..1], at)
}

/// Where the function returns, if it does nothing else and only padding follows.
fn return_offset(code: &[u8; ROOM]) -> Option<usize> {
    let body = code.strip_prefix(END_BRANCH).unwrap_or(code);
    let mut padding = Decoder::new(64, body.strip_prefix(&[RETURN])?, DecoderOptions::NONE);
    let is_padding =
        padding.iter().all(|it| matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3));
    is_padding.then_some(ROOM - body.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_return_with_padding_behind_it_is_replaced() {
        let offset = |start: &[u8]| return_offset([start, &[0x90; ROOM]].concat().first_chunk()?);
        assert_eq!(offset(&[RETURN, 0x0f, 0x1f, 0x40, 0]), Some(0));
        assert_eq!(offset(&[END_BRANCH, &[RETURN]].concat()), Some(4));
        // A breakpoint, and the next function right behind.
        assert_eq!([offset(&[0xcc]), offset(&[RETURN, 0x55])], [None; 2]);
    }
}
