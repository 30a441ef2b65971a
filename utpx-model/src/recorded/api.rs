//! The stored names of the API table's functions, vendors and kinds of memory.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utpx_common::api::{Memory, SYMBOLS, Symbol, Vendor};

/// A row of the API table. It is stored by name, so no row may ever leave the table.
#[derive(Clone, Copy, Debug)]
pub struct Function(pub &'static Symbol);

impl Function {
    pub fn named(name: &str) -> Option<Self> {
        static ROWS: LazyLock<HashMap<&str, &Symbol>> =
            LazyLock::new(|| SYMBOLS.iter().map(|symbol| (symbol.name, symbol)).collect());
        ROWS.get(name).copied().map(Self)
    }
}

impl std::ops::Deref for Function {
    type Target = Symbol;

    fn deref(&self) -> &Symbol {
        self.0
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Serialize for Function {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.name)
    }
}

impl<'de> Deserialize<'de> for Function {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::named(<&str>::deserialize(input)?)
            .ok_or_else(|| de::Error::custom("unknown function"))
    }
}

/// A [`Vendor`] that can be serialised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VendorName(#[serde(with = "VendorVariant")] pub Vendor);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Vendor", rename_all = "lowercase")]
enum VendorVariant {
    Cuda,
    Hip,
    Xpu,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Memory", rename_all = "lowercase")]
pub enum MemoryName {
    Device,
    Managed,
    Pinned,
}
