//! An allocation that failed, and who held the memory at that moment.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use utpx_common::api::Memory;

use super::account::Account;
use crate::aggregate;
use crate::aggregate::Origin;
use crate::recorded::{Action, Call};
use crate::report::{Holder, Shortage};

const MAX_HOLDERS: usize = 8;

/// `None` unless the call is an allocation that failed.
pub fn of<'a>(
    call: &Call,
    caller: &Account,
    everyone: impl Iterator<Item = &'a Account>,
) -> Option<Shortage> {
    let status = call.status.filter(|&status| status != 0)?;
    let (memory, bytes, device) = match call.action {
        // A registration or a mapping has an address, and takes no memory.
        Action::Allocate { memory, bytes: bytes @ 1.., address: 0, .. } => (memory, bytes, None),
        Action::AllocateOpaque { bytes, .. } => (Memory::Device, bytes, None),
        Action::CreateMemory { memory, device, bytes, .. } => (memory, bytes, device),
        _ => return None,
    };
    let device = device.or(caller.model.device_of(call.thread));
    let gpu = |account: &Account, device: Option<u32>| {
        account.facts.gpus.get(device? as usize).map(|gpu| gpu.index)
    };
    let competes = |account: &Account, origin: &Origin| {
        // Two processes' numbers for their devices cannot be compared.
        let devices = match std::ptr::eq(account, caller) {
            true => device.zip(origin.device),
            false => gpu(caller, device).zip(gpu(account, origin.device)),
        };
        match (memory, origin.memory) {
            (Memory::Pinned, held) => held == Memory::Pinned,
            (_, held) => held != Memory::Pinned && devices.is_none_or(|(ours, its)| ours == its),
        }
    };

    let (mut holders, mut partly_known) = (Vec::new(), Vec::new());
    for account in everyone {
        holders.extend(holdings(account).filter(|holder| competes(account, &holder.origin)));
        let lost = account.counters.lost;
        if account.facts.late_attach || lost.events != 0 || lost.returns != 0 {
            partly_known.push(account.facts.pid);
        }
    }
    holders.sort_by_key(|holder| Reverse(holder.bytes));
    holders.truncate(MAX_HOLDERS);
    Some(Shortage {
        process: (caller.facts.pid, caller.facts.name.clone()),
        at_seconds: aggregate::seconds(call.entered),
        function: call.function,
        status,
        bytes,
        device,
        holders,
        partly_known,
    })
}

fn holdings(account: &Account) -> impl Iterator<Item = Holder> {
    let mut sites: Vec<_> =
        account.model.sites().iter().filter(|it| it.usage.live_bytes != 0).collect();
    sites.sort_by_key(|site| Reverse(site.usage.live_bytes));
    let mut holders = BTreeMap::new();
    for site in sites {
        let Origin { memory, device, library } = &site.origin;
        let holder = holders.entry((memory, device, library)).or_insert_with(|| Holder {
            pid: account.facts.pid,
            name: account.facts.name.clone(),
            origin: site.origin.clone(),
            allocations: 0,
            bytes: 0,
            stack: site.stack.clone(),
        });
        holder.allocations += site.usage.live_allocations;
        holder.bytes += site.usage.live_bytes;
    }
    holders.into_values()
}
