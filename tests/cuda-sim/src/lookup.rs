//! `cuGetProcAddress`: from a function's plain name to the export that a CUDA version means by it.

use std::ffi::c_char;

use crate::abi::{In, Out};
use crate::error::{Error, Status, require};
use crate::exports::EXPORTS;

const VERSION: i32 = 13000;
const PER_THREAD_STREAM: u64 = 2;

/// Revisions that callers built for an older version do not get. All others predate any caller.
const INTRODUCED: [(&str, i32); 5] = [
    ("cuGetProcAddress_v2", 12000),
    ("cuMemAdvise_v2", 12020),
    ("cuMemPrefetchAsync_v2", 12020),
    ("cuCtxCreate_v4", 12050),
    ("cuCtxSynchronize_v2", 13000),
];

type Function = Option<extern "C" fn()>;

fn find(name: &str, version: i32, flags: u64) -> Function {
    let streams: &[&str] = if flags == PER_THREAD_STREAM { &["_ptsz", "_ptds", ""] } else { &[""] };
    ["_v4", "_v2", ""]
        .map(|revision| format!("{name}{revision}"))
        .iter()
        .filter(|revised| INTRODUCED.iter().all(|(new, since)| new != revised || version >= *since))
        .flat_map(|revised| streams.iter().map(move |stream| format!("{revised}{stream}")))
        .find_map(|wanted| EXPORTS.iter().find(|(symbol, _)| *symbol == wanted))
        .map(|(_, function)| *function)
}

pub extern "C" fn version(out: Out<i32>) -> Status {
    out.set(VERSION)
}

pub extern "C" fn address(
    name: In<c_char>,
    out: Out<Function>,
    version: i32,
    flags: u64,
) -> Status {
    require(version <= VERSION && flags <= PER_THREAD_STREAM)?;
    let function = find(&name.string()?.to_string_lossy(), version, flags);
    out.set(function)?;
    function.map(drop).ok_or(Error::NOT_FOUND)
}

/// Reports an unknown name through `missing`, and succeeds.
pub extern "C" fn address_v2(
    name: In<c_char>,
    out: Out<Function>,
    version: i32,
    flags: u64,
    missing: Out<u32>,
) -> Status {
    let status = address(name, out, version, flags);
    missing.set_if_wanted(status.is_err().into());
    if status == Err(Error::NOT_FOUND) { Ok(()) } else { status }
}
