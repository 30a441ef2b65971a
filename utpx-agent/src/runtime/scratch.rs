//! The first words of the scratch granule, through the program's view, for the start-up check.

#![allow(unsafe_code)]

use crate::pages::Pages;

type Words = [u64; 4];

pub fn write(pages: &Pages, words: Words) {
    // SAFETY: the scratch granule is mapped, writable, unwatched, and used for nothing else.
    unsafe { (pages.scratch().start.0 as *mut Words).write_volatile(words) }
}

pub fn read(pages: &Pages) -> Words {
    // SAFETY: as in `write`.
    unsafe { (pages.scratch().start.0 as *const Words).read_volatile() }
}
