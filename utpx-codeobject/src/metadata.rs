//! The MessagePack document in a metadata note. Versions 3 to 6 agree on the keys read here.

use serde::Deserialize;

use crate::{Argument, ArgumentKind, Error, Kernel, RejectedKernel, Target};

/// Real documents nest five deep. Skipping an unknown key recurses, perhaps on a small stack.
const MAX_DEPTH: usize = 16;

#[derive(Deserialize)]
pub struct Metadata<'a> {
    #[serde(rename = "amdhsa.target")]
    target: Option<&'a str>,
    #[serde(rename = "amdhsa.kernels", borrow)]
    kernels: Vec<RawKernel<'a>>,
}

#[derive(Deserialize)]
struct RawKernel<'a> {
    #[serde(rename = ".name")]
    name: &'a str,
    #[serde(rename = ".symbol")]
    symbol: &'a str,
    #[serde(rename = ".kernarg_segment_size")]
    kernarg_size: usize,
    #[serde(rename = ".args", borrow, default)]
    arguments: Vec<RawArgument<'a>>,
}

#[derive(Deserialize)]
struct RawArgument<'a> {
    #[serde(rename = ".name")]
    name: Option<&'a str>,
    #[serde(rename = ".offset")]
    offset: usize,
    #[serde(rename = ".size")]
    size: usize,
    #[serde(rename = ".value_kind")]
    kind: &'a str,
    #[serde(rename = ".access")]
    access: Option<&'a str>,
    #[serde(rename = ".actual_access")]
    actual_access: Option<&'a str>,
}

impl<'a> Metadata<'a> {
    pub fn parse(document: &'a [u8]) -> Result<Self, Error> {
        let mut decoder = rmp_serde::Deserializer::from_read_ref(document);
        decoder.set_max_depth(MAX_DEPTH);
        Self::deserialize(&mut decoder).map_err(|e| Error::corrupt("the kernel metadata", e))
    }

    pub fn target(&self) -> Option<Target> {
        Target::from_triple(self.target?)
    }

    pub fn kernels(self) -> impl Iterator<Item = Result<Kernel, RejectedKernel>> {
        self.kernels.into_iter().map(|raw| {
            Kernel {
                name: raw.name.to_owned(),
                symbol: raw.symbol.to_owned(),
                kernarg_size: raw.kernarg_size,
                arguments: raw.arguments.iter().map(RawArgument::decode).collect(),
            }
            .checked()
        })
    }
}

impl RawArgument<'_> {
    fn decode(&self) -> Argument {
        let kind = match self.kind {
            // Older compilers, ROCm 5.2's among them, put what they proved under `.access`.
            // `.is_const` is no proof: a cast defeats it.
            "global_buffer" => ArgumentKind::Pointer {
                read_only: self.actual_access.or(self.access) == Some("read_only"),
            },
            "by_value" => ArgumentKind::ByValue,
            "dynamic_shared_pointer" => ArgumentKind::DynamicSharedPointer,
            hidden if hidden.starts_with("hidden_") => ArgumentKind::Hidden(hidden.to_owned()),
            other => ArgumentKind::Unknown(other.to_owned()),
        };
        Argument { name: self.name.map(Into::into), offset: self.offset, size: self.size, kind }
    }
}
