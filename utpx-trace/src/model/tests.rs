use utpx_common::api::SYMBOLS;
use utpx_common::event::Lost;

use super::*;

fn alloc(memory: Memory, address: u64, bytes: u64, time: u64) -> Effect {
    Effect::Allocated { memory, address, bytes, outlives_context: false, time }
}

fn free(address: u64, entered: u64) -> Effect {
    Effect::Freed { address, bytes: 0, entered }
}

fn copy(dst: u64, src: u64, bytes: u64) -> Effect {
    Effect::Copied(Copied { dst: End::At(dst), src: End::At(src), bytes })
}

fn tally(name: &str, outcome: Outcome, calls: u64, bytes: u64) -> Tally {
    let symbol = SYMBOLS.iter().find(|symbol| symbol.name == name).unwrap();
    Tally { symbol, outcome, calls, bytes }
}

fn process(effects: impl IntoIterator<Item = Effect>) -> Process {
    let mut process = Process::default();
    effects.into_iter().for_each(|effect| process.apply(Event::Call { launches: 0, effect }));
    process
}

fn totals(effects: impl IntoIterator<Item = Effect>) -> Totals {
    process(effects).finish(Counters::default(), Missed::default())
}

fn lookup(handle: u64, generation: u64, name: &str) -> Event {
    Event::Lookup { handle, generation, name: name.as_bytes().into() }
}

fn sighting(handle: u64, generation: u64, earlier_launches: u64, guess: &[u8]) -> Event {
    Event::Sighting { handle, generation, earlier_launches, guess: guess.into() }
}

/// Each kernel as `name launches`.
fn kernels(events: impl IntoIterator<Item = Event>, handles: &[(u64, u64)]) -> Vec<String> {
    let mut process = Process::default();
    events.into_iter().for_each(|event| process.apply(event));
    let launches = handles.iter().map(|(_, launches)| launches).sum();
    let tallies = vec![tally("cuLaunchKernel", Outcome::Entered { watched: false }, launches, 0)];
    let counters = Counters { tallies, handles: handles.to_vec(), ..Counters::default() };
    let kernels = process.finish(counters, Missed::default()).kernels;
    kernels.iter().map(|k| format!("{} {}", k.name.as_deref().unwrap_or("?"), k.launches)).collect()
}

#[test]
fn live_and_peak_bytes_are_kept_by_kind() {
    let totals = totals([
        alloc(Memory::Device, 1000, 100, 1),
        alloc(Memory::Device, 1100, 50, 2),
        alloc(Memory::Pinned, 2000, 7, 3),
        free(1000, 4),
        free(1101, 5),
        free(0, 6),
    ]);
    assert_eq!(totals.memory.device, Usage { allocations: 2, live_bytes: 50, peak_bytes: 150 });
    assert_eq!(totals.memory.pinned, Usage { allocations: 1, live_bytes: 7, peak_bytes: 7 });
    assert_eq!(totals.memory.managed, Usage::default());
}

#[test]
fn a_free_reported_after_its_address_was_reused_spares_the_new_allocation() {
    let reuse = alloc(Memory::Device, 1000, 30, 3);
    let totals = totals([alloc(Memory::Device, 1000, 100, 1), reuse, free(1000, 2)]);
    assert_eq!(totals.memory.device, Usage { allocations: 2, live_bytes: 30, peak_bytes: 100 });
}

#[test]
fn an_unmap_ends_every_mapping_in_its_range() {
    let maps = [0, 10, 20].map(|offset| alloc(Memory::Device, 1000 + offset, 10, 1));
    let unmap = Effect::Freed { address: 1000, bytes: 20, entered: 2 };
    assert_eq!(totals(maps.into_iter().chain([unmap])).memory.device.live_bytes, 10);
}

#[test]
fn a_context_takes_its_allocations_along_but_not_those_of_a_pool() {
    let memory = Memory::Device;
    let pooled =
        Effect::Allocated { memory, address: 5000, bytes: 9, outlives_context: true, time: 1 };
    let totals = totals([alloc(memory, 1000, 100, 1), pooled, Effect::ContextEnded { entered: 2 }]);
    assert_eq!((totals.memory.device.live_bytes, totals.missed), (9, Missed::default()));
}

#[test]
fn an_allocation_that_proves_to_be_of_another_context_is_owned_up_to() {
    let ended = Effect::ContextEnded { entered: 2 };
    let totals = totals([alloc(Memory::Device, 1000, 100, 1), ended, free(1000, 3)]);
    assert_eq!(totals.missed.early_releases, 1);
}

#[test]
fn unified_copies_take_their_direction_from_the_allocations() {
    let effects = || {
        [
            alloc(Memory::Device, 1000, 100, 1),
            alloc(Memory::Managed, 2000, 100, 1),
            alloc(Memory::Pinned, 3000, 100, 1),
            copy(1099, 3000, 1),
            copy(1000, 1100, 2),
            copy(9000, 2000, 4),
            copy(2000, 1000, 8),
            copy(3000, 3050, 16),
            copy(9000, 9500, 32),
        ]
    };
    let known = CopiedBytes { device_to_device: 8, host_to_host: 16, ..CopiedBytes::default() };
    let expected = CopiedBytes { host_to_device: 3, device_to_host: 4, unknown: 32, ..known };
    assert_eq!(totals(effects()).copied_bytes, expected);

    let late = Missed { late_attach: true, ..Missed::default() };
    let copied = process(effects()).finish(Counters::default(), late).copied_bytes;
    assert_eq!(copied, CopiedBytes { host_to_device: 1, unknown: 38, ..known });
}

#[test]
fn the_kernels_tallies_give_calls_failures_and_losses() {
    let tallies = vec![
        tally("cuMemcpyHtoD_v2", Outcome::Returned { status: 1 }, 2, 0),
        tally("cuMemcpyHtoD_v2", Outcome::Entered { watched: true }, 5, 0),
        tally("cuMemcpyHtoD_v2", Outcome::Returned { status: 0 }, 3, 300),
        tally("cuMemcpy3DBatchAsync", Outcome::Entered { watched: true }, 4, 0),
        tally("cuGraphLaunch", Outcome::Entered { watched: false }, 6, 0),
    ];
    let lost = Lost { events: 7, updates: 8, operands: 1 };
    let counters = Counters { tallies, lost, ..Counters::default() };
    let totals = Process::default().finish(counters, Missed::default());
    let error_codes = [(1, 2)].into();
    let copies = Calls { count: 5, bytes: 300, errors: 2, errors_watched: true, error_codes };
    assert_eq!(totals.calls["cuMemcpyHtoD_v2"], copies);
    assert_eq!((totals.copied_bytes.host_to_device, totals.launches), (300, 0));
    assert_eq!(totals.graph_launches, 6);
    let Missed { dropped_events, dropped_updates, unmeasured_calls, .. } = totals.missed;
    assert_eq!((dropped_events, dropped_updates, unmeasured_calls), (7, 8, 5));
}

#[test]
fn launches_are_split_at_the_prefetch_and_count_only_with_managed_memory() {
    let mut process = Process::default();
    for (launches, effect) in [
        (1, alloc(Memory::Managed, 1000, 100, 1)),
        (3, Effect::Prefetched),
        (13, free(1000, 2)),
        (100, alloc(Memory::Managed, 1000, 100, 3)),
    ] {
        process.apply(Event::Call { launches, effect });
    }
    let totals =
        process.finish(Counters { launches: 104, ..Counters::default() }, Missed::default());
    assert_eq!(totals.managed, ManagedUse { before_prefetch: 2 + 4, after_prefetch: 10 });
}

#[test]
fn a_lookup_names_a_kernel_under_both_its_handles() {
    let alias = Event::Alias { handle: 2, of: 1 };
    let events =
        [lookup(1, 0, "_Z3addPi"), alias, sighting(1, 0, 0, b"wrong"), sighting(2, 0, 0, b"")];
    assert_eq!(kernels(events, &[(1, 3), (2, 4)]), ["add(int*) 7"]);
}

#[test]
fn without_a_lookup_only_a_plausible_guess_is_believed() {
    let events = [sighting(1, 0, 0, b"scale"), sighting(2, 0, 0, b"H\x89\xe5")];
    assert_eq!(kernels(events, &[(1, 5), (2, 2), (3, 1)]), ["scale 5", "? 3"]);
}

#[test]
fn a_reused_handle_shares_its_launches_between_its_names() {
    let events = [
        lookup(1, 0, "first"),
        sighting(1, 0, 0, b""),
        sighting(1, 2, 1, b""),
        lookup(1, 4, "second"),
        sighting(1, 4, 11, b""),
        sighting(1, 4, 10, b""),
        sighting(1, 6, 15, b"third"),
    ];
    assert_eq!(kernels(events, &[(1, 17)]), ["first 10", "second 5", "third 2"]);
}

#[test]
fn an_exec_that_is_noticed_late_leaves_the_new_program_its_launches() {
    let managed = || alloc(Memory::Managed, 1000, 100, 1);
    for (old, expected) in [(None, 400), (Some(managed()), 7 + 400)] {
        let mut process = process(old);
        process.exec(407);
        process.exec(407);
        process.apply(Event::Call { launches: 7, effect: managed() });
        let counters = Counters { launches: 407, ..Counters::default() };
        assert_eq!(process.finish(counters, Missed::default()).managed.before_prefetch, expected);
    }
}
