//! Reads a whole hash map in a few system calls, which aya cannot. Unlike a walk from key to key,
//! this does not start again when a key is deleted.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use aya::Pod;
use aya::maps::{HashMap, IterableMap, MapData};
use aya_obj::generated::bpf_cmd;
use nix::errno::Errno;

const ENTRIES: usize = 1024;

/// `bpf_attr` for `BPF_MAP_LOOKUP_BATCH`.
#[repr(C)]
struct Lookup {
    in_batch: u64,
    out_batch: u64,
    keys: u64,
    values: u64,
    count: u32,
    map_fd: u32,
    elem_flags: u64,
    flags: u64,
}

pub fn entries<K: Pod, V: Pod>(map: &HashMap<MapData, K, V>) -> nix::Result<Vec<(K, V)>> {
    let (mut keys, mut values) = (Vec::<K>::new(), Vec::<V>::new());
    // A hash map's place in a batched walk is the number of a bucket.
    let mut bucket = 0u32;
    let cursor = (&raw mut bucket) as u64;
    let mut is_first = true;
    loop {
        keys.reserve(ENTRIES);
        values.reserve(ENTRIES);
        let mut attr = Lookup {
            in_batch: if std::mem::take(&mut is_first) { 0 } else { cursor },
            out_batch: cursor,
            keys: keys.spare_capacity_mut().as_mut_ptr() as u64,
            values: values.spare_capacity_mut().as_mut_ptr() as u64,
            count: ENTRIES as u32,
            map_fd: map.map().fd().as_fd().as_raw_fd() as u32,
            elem_flags: 0,
            flags: 0,
        };
        let (command, len) = (bpf_cmd::BPF_MAP_LOOKUP_BATCH as u32, size_of::<Lookup>());
        // SAFETY: aya has checked that `K` and `V` have the map's sizes, and there is room for
        // `count` of each.
        let result =
            Errno::result(unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut attr, len) });
        let is_last = result == Err(Errno::ENOENT);
        if !is_last {
            result?;
        }
        // SAFETY: the kernel has written `count` more of each, and any bytes are a `Pod`.
        unsafe {
            keys.set_len(keys.len() + attr.count as usize);
            values.set_len(keys.len());
        }
        if is_last {
            return Ok(keys.into_iter().zip(values).collect());
        }
    }
}
