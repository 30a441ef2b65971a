//! Gathers a file's kernels by name, with each distinct layout once. No I/O.
//!
//! Every string is already escaped. The names of the serialised fields are those of the JSON
//! report.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, ensure};
use serde::{Serialize, Serializer};
use utpx_codeobject::{self as parsed, ArgumentKind, CodeObject, Skipped};
use utpx_model::{demangle, text};

/// Compression and name mangling both let a small file expand into a vast report.
const MAX_BYTES: usize = 1 << 30;
/// The approximate size of an item, besides its strings.
const ITEM_BYTES: usize = 128;

#[derive(Default, Serialize)]
pub struct Catalog {
    /// The targets of every readable code object, with or without kernels.
    pub targets: BTreeSet<Target>,
    /// By symbol.
    #[serde(serialize_with = "values")]
    pub kernels: BTreeMap<String, Kernel>,
    pub unreadable: Vec<Unreadable>,
    #[serde(skip)]
    budget: Budget,
}

#[derive(Default)]
struct Budget {
    spent: usize,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Target {
    pub architecture: String,
    pub code_object_version: u8,
}

#[derive(Serialize)]
pub struct Kernel {
    pub name: String,
    pub symbol: String,
    /// Why the agent would not translate its arguments.
    pub unknown_layout: Option<String>,
    #[serde(serialize_with = "with_targets")]
    pub layouts: BTreeMap<Layout, BTreeSet<Target>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Layout {
    /// Hidden arguments included.
    pub size: usize,
    pub arguments: Vec<Argument>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Argument {
    pub offset: usize,
    pub size: usize,
    pub kind: String,
    pub hidden: bool,
    pub name: Option<String>,
}

#[derive(Serialize)]
pub struct Unreadable {
    pub unit: usize,
    pub architecture: Option<String>,
    pub error: String,
}

impl Catalog {
    pub fn of(objects: impl IntoIterator<Item = Result<CodeObject, Skipped>>) -> Result<Self> {
        let mut catalog = Self::default();
        for object in objects {
            match object {
                Ok(object) => catalog.add(object)?,
                Err(Skipped { unit, target, error }) => {
                    let error = plain(&error.to_string());
                    let architecture = target.map(|target| plain(target.as_str()));
                    catalog
                        .budget
                        .spend(error.len() + architecture.as_ref().map_or(0, String::len))?;
                    catalog.unreadable.push(Unreadable { unit, architecture, error });
                }
            }
        }
        Ok(catalog)
    }

    fn add(
        &mut self,
        CodeObject { target, version, kernels, rejected, .. }: CodeObject,
    ) -> Result<()> {
        let target = Target { architecture: plain(target.as_str()), code_object_version: version };
        for kernel in kernels {
            let bytes = self.kernel(&kernel.name)?.add(&kernel, &target);
            self.budget.spend(bytes)?;
        }
        for kernel in rejected {
            let why = plain(&format!("its metadata is unsound: {}", kernel.error));
            self.kernel(&kernel.name)?.unknown_layout.get_or_insert(why);
        }
        self.budget.spend(target.architecture.len())?;
        self.targets.insert(target);
        Ok(())
    }

    fn kernel(&mut self, symbol: &str) -> Result<&mut Kernel> {
        Ok(match self.kernels.entry(symbol.into()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let (name, symbol) = (demangle::readable(symbol.as_bytes()), plain(symbol));
                self.budget.spend(name.len() + 2 * symbol.len())?;
                let layouts = BTreeMap::new();
                place.insert(Kernel { name, symbol, unknown_layout: None, layouts })
            }
        })
    }
}

impl Budget {
    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent += ITEM_BYTES + bytes;
        ensure!(self.spent <= MAX_BYTES, "its kernels take over {MAX_BYTES} bytes to describe");
        Ok(())
    }
}

impl Kernel {
    /// Returns the approximate number of bytes that were added.
    fn add(&mut self, kernel: &parsed::Kernel, target: &Target) -> usize {
        let arguments = kernel.arguments.iter().map(Argument::of).collect();
        let layout = Layout { size: kernel.kernarg_size, arguments };
        if self.unknown_layout.is_none() {
            self.unknown_layout = unknown_kind(kernel).or_else(|| self.conflict(&layout));
        }
        let bytes = if self.layouts.contains_key(&layout) { 0 } else { layout.bytes() };
        self.layouts.entry(layout).or_default().insert(target.clone());
        bytes + target.architecture.len()
    }

    /// The agent knows a launched kernel only by its name, so the name must determine the
    /// arguments' offsets.
    fn conflict(&self, layout: &Layout) -> Option<String> {
        let (known, _) = self.layouts.first_key_value()?;
        let place = |argument: &Argument| (argument.offset, argument.size);
        let agree = known.explicit().map(place).eq(layout.explicit().map(place));
        (!agree).then(|| "two different kernels have this name".into())
    }
}

impl Layout {
    /// The arguments that a launch supplies.
    pub fn explicit(&self) -> impl Iterator<Item = &Argument> {
        self.arguments.iter().filter(|argument| !argument.hidden)
    }

    fn bytes(&self) -> usize {
        let strings = |it: &Argument| it.kind.len() + it.name.as_ref().map_or(0, String::len);
        self.arguments.iter().map(|argument| ITEM_BYTES + strings(argument)).sum()
    }
}

impl Argument {
    fn of(parsed::Argument { name, offset, size, kind }: &parsed::Argument) -> Self {
        Self {
            offset: *offset,
            size: *size,
            kind: plain(&kind.to_string()),
            hidden: matches!(kind, ArgumentKind::Hidden(_)),
            name: name.as_deref().map(plain),
        }
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "translation unit {}", self.unit)?;
        self.architecture.iter().try_for_each(|architecture| write!(f, ", {architecture}"))?;
        write!(f, ": {}", self.error)
    }
}

fn unknown_kind(kernel: &parsed::Kernel) -> Option<String> {
    kernel.arguments.iter().find_map(|argument| match &argument.kind {
        ArgumentKind::Unknown(kind) => Some(format!("an argument is of the kind {}", plain(kind))),
        _ => None,
    })
}

fn plain(string: &str) -> String {
    text::plain(string.as_bytes())
}

fn values<S: Serializer>(kernels: &BTreeMap<String, Kernel>, out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(kernels.values())
}

fn with_targets<S: Serializer>(
    layouts: &BTreeMap<Layout, BTreeSet<Target>>,
    out: S,
) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Row<'a> {
        targets: &'a BTreeSet<Target>,
        #[serde(flatten)]
        layout: &'a Layout,
    }
    out.collect_seq(layouts.iter().map(|(layout, targets)| Row { targets, layout }))
}
