//! Pins the recording format to the bytes that version 1 wrote.
//!
//! Each line of `encodings.txt` is a type and one value of it, as hexadecimal MessagePack.
//! `functions.txt` has the function names that a recording may hold. Both files only ever grow.

mod samples;

use std::fmt::Debug;

use serde::Serialize;
use serde::de::{self, DeserializeOwned, Visitor};

use super::*;

fn pinned(type_name: &str) -> Vec<Vec<u8>> {
    let byte = |hex: &str, at: usize| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    let lines = include_str!("encodings.txt").lines();
    let values = lines.filter_map(|line| line.strip_prefix(type_name)?.strip_prefix(' '));
    values.map(|hex| (0..hex.len()).step_by(2).map(|at| byte(hex, at)).collect()).collect()
}

/// Each sample must encode to a pinned value and decode from it, and every pinned value, including
/// those from before a field was added, must still decode.
fn check<T: Debug + Serialize + DeserializeOwned>(type_name: &str, samples: Vec<T>) {
    let pinned = pinned(type_name);
    let decode = |bytes: &[u8]| rmp_serde::from_slice::<T>(bytes).unwrap();
    for sample in &samples {
        let bytes = rmp_serde::to_vec(sample).unwrap();
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        assert!(pinned.contains(&bytes), "`{type_name} {hex}` is not pinned: {sample:?}");
        assert_eq!(format!("{:?}", decode(&bytes)), format!("{sample:?}"));
    }
    pinned.iter().for_each(|bytes| drop(decode(bytes)));
}

/// Also checks that the samples are the enum's variants: all of them, in their order.
fn check_enum<T: Debug + Serialize + DeserializeOwned>(type_name: &str, samples: Vec<T>) {
    let variant = |sample| match serde_json::to_value(sample).unwrap() {
        serde_json::Value::Object(tagged) => tagged.keys().next().unwrap().clone(),
        unit => unit.as_str().unwrap().to_owned(),
    };
    let (mut sampled, mut declared) = (Vec::from_iter(samples.iter().map(variant)), &[][..]);
    sampled.dedup();
    assert!(T::deserialize(VariantList(&mut declared)).is_err());
    assert_eq!(sampled, declared, "the variants of {type_name}");
    check(type_name, samples);
}

/// A deserializer that only notes the variants that an enum declares.
struct VariantList<'a>(&'a mut &'static [&'static str]);

impl<'de> serde::Deserializer<'de> for VariantList<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("there is no value"))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = variants;
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

#[test]
fn every_variant_keeps_its_encoding() {
    check_enum("Entry", samples::entries());
    check_enum("Scope", samples::scopes());
    check_enum("Event", samples::events());
    check_enum("FaultCause", samples::fault_causes());
    check_enum("Action", samples::actions());
    check_enum("Endpoint", samples::endpoints());
    check_enum("Outcome", samples::outcomes());
}

/// The other structs are inside these samples, or inside those of the variants.
#[test]
fn every_struct_keeps_its_encoding() {
    check("TraceHeader", samples::headers());
    check("ProcessInfo", samples::process_infos());
    check("Identity", samples::identities());
    check("AgentStatus", samples::agent_statuses());
    check("Counters", samples::counters());
}

#[test]
fn the_api_tables_names_keep_their_encoding() {
    check("Kinds", samples::kinds());
    check("VendorName", samples::vendors());
    for name in include_str!("functions.txt").split_whitespace() {
        let bytes = rmp_serde::to_vec(name).unwrap();
        let function = rmp_serde::from_slice::<Function>(&bytes);
        let function = function.unwrap_or_else(|_| panic!("{name} has left the API table"));
        assert_eq!(rmp_serde::to_vec(&function).unwrap(), bytes);
    }
}

#[test]
fn a_field_that_was_added_last_may_be_absent() {
    fn decode<T: DeserializeOwned>(fields: impl Serialize) -> T {
        rmp_serde::from_slice(&rmp_serde::to_vec(&fields).unwrap()).unwrap()
    }
    assert_eq!(decode::<Lost>([0, 0, 0, 0, 5]), Lost { stacks: 5, ..Lost::default() });
    assert_eq!(
        decode::<AgentStatus>(["a"]),
        AgentStatus { mode: "a".into(), ..Default::default() }
    );
    let (name, empty, identity) = (Raw::default(), [0; 0], Identity::default());
    let ten_fields = (7, name, 0, false, empty, (), false, false, identity, empty);
    assert_eq!(decode::<ProcessInfo>(ten_fields), ProcessInfo { pid: 7, ..Default::default() });
}
