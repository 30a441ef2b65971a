//! The files of the program and its libraries, which hold the code of registered kernels.

#![forbid(unsafe_code)]

use crate::loader::{self, Object, Origin};

/// The object at `address` comes first.
pub fn loaded(address: u64) -> Vec<Origin> {
    loader::with_objects(|all| {
        let mut files: Vec<_> = all.iter().filter(|it| it.name != c"linux-vdso.so.1").collect();
        files.sort_by_key(|object| !object.contains(address));
        files.into_iter().map(Object::origin).collect()
    })
}
