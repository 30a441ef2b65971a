//! Tables from the driver's opaque handles to its objects.
//!
//! As in the real driver, a handle is the address of a record, and the next object of a kind gets
//! the handle that was freed last. A kernel's record has the address of its name at +8.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpu_sim::lock;

use crate::error::{Error, Result};

pub type Handle = u64;

type Record = &'static [AtomicUsize; 2];

pub struct Handles<T>(Mutex<Table<T>>);

struct Table<T> {
    live: BTreeMap<Handle, (Record, T)>,
    spare: Vec<Record>,
}

impl<T: Clone> Handles<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Table { live: BTreeMap::new(), spare: Vec::new() }))
    }

    pub fn insert(&self, object: T) -> Handle {
        self.insert_named(c"", object)
    }

    /// `object` must keep `name` alive.
    pub fn insert_named(&self, name: &CStr, object: T) -> Handle {
        let mut table = lock(&self.0);
        let record = table.spare.pop().unwrap_or_else(|| Box::leak(Box::default()));
        record[1].store(name.as_ptr().expose_provenance(), Relaxed);
        let handle = record.as_ptr().expose_provenance() as Handle;
        table.live.insert(handle, (record, object));
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<T> {
        let table = lock(&self.0);
        table.live.get(&handle).map(|(_, object)| object.clone()).ok_or(Error::INVALID_HANDLE)
    }

    pub fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<Handle> {
        lock(&self.0).live.iter().find(|(_, (_, object))| wanted(object)).map(|(handle, _)| *handle)
    }

    pub fn remove(&self, handle: Handle) -> Result<T> {
        let mut table = lock(&self.0);
        let (record, object) = table.live.remove(&handle).ok_or(Error::INVALID_HANDLE)?;
        table.spare.push(record);
        Ok(object)
    }

    pub fn remove_all(&self, unwanted: impl Fn(&T) -> bool) {
        let Table { live, spare } = &mut *lock(&self.0);
        let removed = live.extract_if(.., |_, (_, object)| unwanted(object));
        spare.extend(removed.map(|(_, (record, _))| record));
    }
}
