//! The `DT_NEEDED` graph of the loaded objects, and keeping an object loaded.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::CStr;

use super::list::locate;
use super::{Object, with_objects};

/// Objects are identified by their indices in the loader's list.
pub struct Dependencies<'a> {
    objects: &'a [Object<'a>],
    by_name: HashMap<&'a [u8], usize>,
}

fn file_name(path: &CStr) -> &[u8] {
    path.to_bytes().rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}

impl<'a> Dependencies<'a> {
    pub fn new(objects: &'a [Object<'a>]) -> Self {
        let mut by_name = HashMap::new();
        for (index, object) in objects.iter().enumerate() {
            for name in object.sonames().chain([object.name]) {
                by_name.entry(file_name(name)).or_insert(index);
            }
        }
        Dependencies { objects, by_name }
    }

    /// An object and all that it needs, in the order in which the loader searches them.
    pub fn scope(&self, index: usize) -> Vec<usize> {
        let (mut scope, mut done) = (vec![index], 0);
        while let Some(next) = scope.get(done).copied() {
            for needed in self.needed_by(next) {
                if !scope.contains(&needed) {
                    scope.push(needed);
                }
            }
            done += 1;
        }
        scope
    }

    /// How many objects the program started with. They come first, and preloaded objects precede
    /// those that the program needs.
    fn at_start(&self) -> usize {
        let (mut count, mut done) = (1, 0);
        while done < count {
            count = self.needed_by(done).map(|index| index + 1).fold(count, usize::max);
            done += 1;
        }
        count
    }

    fn needed_by(&self, index: usize) -> impl Iterator<Item = usize> {
        let names = self.objects[index].needed();
        names.filter_map(|name| self.by_name.get(file_name(name)).copied())
    }
}

/// Keeps the object at `address` loaded permanently. This may take the loader's lock.
///
/// The objects that the program started with are never unloaded, and must not be passed to
/// `dlopen`: their constructors run without the loader's lock, so they may not have run yet. Any
/// other object's constructors have run, unless this thread is running them.
pub fn keep_loaded(address: u64) {
    let came_at_start = with_objects(|all| {
        all[..Dependencies::new(all).at_start()].iter().any(|object| object.contains(address))
    });
    let Some((_, link)) = (!came_at_start).then(|| locate(address)).flatten() else { return };
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    let mut namespace = libc::LM_ID_BASE;
    // SAFETY: a `link_map` is a handle, and the caller is using the object. The loader knows the
    // object by that name, even if the file has gone.
    unsafe {
        libc::dlinfo(link.cast(), libc::RTLD_DI_LMID, (&raw mut namespace).cast());
        libc::dlmopen(namespace, (*link).name, flags);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_objects_at_start_are_told_from_those_that_were_opened() {
        let counts = || with_objects(|all| (Dependencies::new(all).at_start(), all.len()));
        let (at_start, before) = counts();
        assert_eq!(at_start, before);
        // SAFETY: a part of glibc, with no constructor that matters.
        assert!(!unsafe { libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW) }.is_null());
        assert_eq!(counts(), (before, before + 1));
    }
}
