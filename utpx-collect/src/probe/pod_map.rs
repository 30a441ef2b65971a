//! Typed access to eBPF maps whose keys and values are [`Pod`].

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{self, IterableMap, Map, MapData, MapError};
use aya_obj::generated::bpf_cmd;
use bytemuck::Pod;
use nix::errno::Errno;

const BATCH_LEN: usize = 1024;

/// Adapts bytemuck's `Pod` to aya's.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct AyaPod<T>(T);

// SAFETY: both traits promise that there is no padding, and that any bytes are a value.
unsafe impl<T: Pod> aya::Pod for AyaPod<T> {}

/// Takes a map out of the object.
pub fn take<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M> {
    Ok(ebpf.take_map(name).with_context(|| format!("the object has no map {name}"))?.try_into()?)
}

pub struct Array<V: Pod>(maps::Array<MapData, AyaPod<V>>);

impl<V: Pod> Array<V> {
    pub fn take(ebpf: &mut Ebpf, name: &str) -> Result<Self> {
        take(ebpf, name).map(Self)
    }

    pub fn get(&self, index: u32) -> Result<V> {
        Ok(self.0.get(&index, 0)?.0)
    }

    pub fn set(&mut self, index: u32, value: V) -> Result<()> {
        Ok(self.0.set(index, AyaPod(value), 0)?)
    }
}

pub struct HashMap<K: Pod, V: Pod>(maps::HashMap<MapData, AyaPod<K>, AyaPod<V>>);

/// `bpf_attr` for `BPF_MAP_LOOKUP_BATCH`.
#[derive(Default)]
#[repr(C)]
struct LookupBatch {
    in_batch: u64,
    out_batch: u64,
    keys: u64,
    values: u64,
    count: u32,
    map_fd: u32,
    elem_flags: u64,
    flags: u64,
}

impl<K: Pod, V: Pod> HashMap<K, V> {
    pub fn take(ebpf: &mut Ebpf, name: &str) -> Result<Self> {
        take(ebpf, name).map(Self)
    }

    pub fn get(&self, key: K) -> Result<Option<V>> {
        match self.0.get(&AyaPod(key), 0) {
            Err(MapError::KeyNotFound) => Ok(None),
            value => Ok(Some(value?.0)),
        }
    }

    pub fn insert(&mut self, key: K, value: V) -> Result<()> {
        Ok(self.0.insert(AyaPod(key), AyaPod(value), 0)?)
    }

    pub fn remove(&mut self, key: K) -> Result<()> {
        Ok(self.0.remove(&AyaPod(key))?)
    }

    /// Reads the whole map with batched lookups, which aya lacks. They take few system calls and,
    /// unlike iteration from key to key, do not restart when a key is deleted.
    pub fn entries(&self) -> nix::Result<Vec<(K, V)>> {
        let mut keys = vec![K::zeroed(); BATCH_LEN];
        let mut values = vec![V::zeroed(); BATCH_LEN];
        let mut entries = Vec::new();
        // A hash map's cursor is the index of a bucket.
        let mut bucket = 0u32;
        let (mut in_batch, out_batch) = (0, (&raw mut bucket) as u64);
        loop {
            let mut attr = LookupBatch {
                in_batch,
                out_batch,
                keys: keys.as_mut_ptr() as u64,
                values: values.as_mut_ptr() as u64,
                count: BATCH_LEN as u32,
                map_fd: self.0.map().fd().as_fd().as_raw_fd() as u32,
                ..LookupBatch::default()
            };
            let (command, len) = (bpf_cmd::BPF_MAP_LOOKUP_BATCH as u32, size_of_val(&attr));
            // SAFETY: aya has checked that `K` and `V` have the map's sizes, there is room for
            // `count` of each, and any bytes are a `Pod`.
            let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut attr, len) };
            let is_last = match Errno::result(result) {
                Err(Errno::ENOENT) => true,
                result => result.map(|_| false)?,
            };
            let batch = keys.iter().copied().zip(values.iter().copied());
            entries.extend(batch.take(attr.count as usize));
            if is_last {
                return Ok(entries);
            }
            in_batch = out_batch;
        }
    }
}
