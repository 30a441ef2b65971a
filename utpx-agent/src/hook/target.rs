//! Which of a library's functions are patched.

use std::collections::{HashMap, HashSet};

use utpx_common::api::{Guard, SYMBOLS, Symbol, Vendor};

use crate::arch::detour::Function;

pub struct Target<'file> {
    pub name: &'static str,
    pub function: Function<'file>,
    pub symbol: Option<&'static Symbol>,
    pub guard: Option<Guard>,
}

impl Target<'_> {
    /// A function that has only host pointers gives correct results without its hook: the library
    /// faults on a protected page as the program would.
    pub fn is_required(&self) -> bool {
        self.symbol.is_some() || self.guard.is_some_and(|guard| guard.stops())
    }
}

/// The table's symbols that `wanted` picks, and `guards`, if the library exports them.
pub fn choose<'file>(
    vendor: Vendor,
    functions: &HashMap<&str, Function<'file>>,
    wanted: impl Fn(&Symbol) -> bool,
    guards: &[Guard],
) -> Vec<Target<'file>> {
    let target = |name, symbol, guard| {
        functions.get(name).map(|&function| Target { name, function, symbol, guard })
    };
    let mut by_name: HashMap<_, _> = guards.iter().map(|guard| (guard.name, *guard)).collect();
    let mut targets: Vec<_> = (SYMBOLS.iter())
        .filter(|symbol| symbol.vendor == vendor && wanted(symbol))
        .filter_map(|symbol| target(symbol.name, Some(symbol), by_name.remove(symbol.name)))
        .collect();

    // Two names can share their code, and a second patch would replace the first.
    let mut taken: HashSet<_> = targets.iter().map(|target| target.function.address).collect();
    let only_guarded = (guards.iter())
        .filter(|guard| by_name.contains_key(guard.name))
        .filter_map(|guard| target(guard.name, None, Some(*guard)));
    targets.extend(only_guarded.filter(|target| taken.insert(target.function.address)));
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names that are chosen among functions at these addresses, and whether each is required.
    fn chosen(library: &[(&'static str, u64)]) -> Vec<(&'static str, bool)> {
        let function = |&(name, address)| (name, Function { address, code: &[] });
        let functions = library.iter().map(function).collect();
        let guards: Vec<_> = Vendor::Cuda.guards().collect();
        let targets = choose(Vendor::Cuda, &functions, |_| true, &guards);
        targets.iter().map(|target| (target.name, target.is_required())).collect()
    }

    #[test]
    fn only_a_function_with_nothing_but_host_pointers_is_optional() {
        let library =
            [("cuInit", 1), ("cuDeviceGet", 2), ("cuIpcGetMemHandle", 3), ("cuGraphAddNode", 4)];
        let expected =
            [("cuGraphAddNode", true), ("cuIpcGetMemHandle", true), ("cuDeviceGet", false)];
        assert_eq!(chosen(&library), expected);
    }

    #[test]
    fn a_guard_never_replaces_the_hook_of_another_name_for_the_same_code() {
        assert_eq!(chosen(&[("cuMemAlloc", 1), ("cuMemAlloc_v2", 1)]), [("cuMemAlloc_v2", true)]);
    }
}
