//! Reads a JSON document one record at a time. As a tree, a document can take ninety times its size.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, value::RawValue};

use crate::model::Invalid;

/// Ten for each node of the largest fleet: a list may hold dead nodes, or a node once a service.
const MOST_ENTRIES: usize = 10 * crate::model::range::MOST_NODES;
const LARGEST_RECORD: usize = 8 << 20;
/// In one record's tree. A large Chef node takes a few megabytes.
const MOST_MEMORY: usize = 64 << 20;

/// A value that is still text.
#[derive(Clone, Copy)]
pub struct Json<'a>(&'a RawValue);

impl<'a> Json<'a> {
    pub fn parse(input: &'a str) -> Result<Self, Invalid> {
        serde_json::from_str(input)
            .map(Self)
            .map_err(|error| Invalid(format!("the input is not JSON ({error})")))
    }

    /// Nothing, if this is no object.
    pub fn members(self) -> Result<Vec<(String, Self)>, Invalid> {
        if self.is_object() { self.entries() } else { Ok(Vec::new()) }
    }

    pub fn is_object(self) -> bool {
        self.0.get().starts_with('{')
    }

    pub fn get(self, key: &str) -> Result<Option<Self>, Invalid> {
        Ok(self.members()?.into_iter().rfind(|(name, _)| name == key).map(|(_, value)| value))
    }

    pub fn list(list: Option<Self>, what: &str) -> Result<impl Iterator<Item = Self>, Invalid> {
        let list = list.filter(|list| list.0.get().starts_with('['));
        let list = list.ok_or_else(|| Invalid(format!("the input has no list of {what}")))?;
        Ok(list.entries()?.into_iter().map(|(_, item)| item))
    }

    pub fn tree(self) -> Result<Value, Invalid> {
        if self.0.get().len() > LARGEST_RECORD {
            return Err(Invalid("one entry is larger than the limit of 8 MB".into()));
        }
        // Roughly what the smallest map, list and value allocate.
        let cost = |byte| match byte {
            b'{' => 640,
            b'[' => 128,
            b',' => 64,
            _ => 0,
        };
        if self.0.get().bytes().map(cost).sum::<usize>() > MOST_MEMORY {
            return Err(Invalid("one entry has too many values to be a node".into()));
        }
        serde_json::from_str(self.0.get())
            .map_err(|error| Invalid(format!("an entry cannot be read ({error})")))
    }

    fn entries(self) -> Result<Vec<(String, Self)>, Invalid> {
        serde_json::from_str::<Entries>(self.0.get())
            .map(|entries| entries.0)
            .map_err(|error| Invalid(error.to_string()))
    }
}

/// An object's members, or a list's items with empty names.
struct Entries<'a>(Vec<(String, Json<'a>)>);

impl<'a> Entries<'a> {
    fn push<E: de::Error>(&mut self, name: String, value: &'a RawValue) -> Result<(), E> {
        if self.0.len() == MOST_ENTRIES {
            return Err(E::custom(format!("a list has more than {MOST_ENTRIES} entries")));
        }
        self.0.push((name, Json(value)));
        Ok(())
    }
}

impl<'a> Deserialize<'a> for Entries<'a> {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Entries<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.push(String::new(), item)?;
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = members.next_entry()? {
            self.push(name, value)?;
        }
        Ok(self)
    }
}
