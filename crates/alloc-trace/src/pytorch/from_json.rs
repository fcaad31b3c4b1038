//! Reads a snapshot that was saved as JSON into the tables of a pickle.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, Read};

use serde::Deserializer;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::json;
use super::pickle::{Pickle, Value};
use crate::error::Fault;
use crate::history::clip;
use crate::input::budget::{Budget, Room};

/// Returns the tables and the outermost value.
pub(super) fn read(input: impl Read, budget: &Budget) -> Result<(Pickle, Value), Fault> {
    let (pickle, texts, frames) = Default::default();
    let mut tables = Tables { pickle, budget, texts, frames };
    let mut parser = json::parser(input, usize::MAX);
    let root = (&mut tables).deserialize(&mut parser).map_err(json::fault)?;
    parser.end().map_err(json::fault)?;
    Ok((tables.pickle, root))
}

/// JSON spells each text and frame again wherever a pickle would refer to it.
struct Tables<'a> {
    pickle: Pickle,
    budget: &'a Budget,
    texts: HashMap<Box<str>, Value>,
    frames: HashMap<[Value; 6], Value>,
}

impl Tables<'_> {
    fn text(&mut self, text: &str) -> io::Result<Value> {
        if let Some(&known) = self.texts.get(text) {
            return Ok(known);
        }
        let value = self.pickle.add_text(text, self.budget)?;
        self.budget.keep(64 + text.len())?;
        self.texts.make_room(1)?;
        self.texts.insert(text.into(), value);
        Ok(value)
    }

    fn dict(&mut self, items: &[Value]) -> io::Result<Value> {
        let frame = <[Value; 6]>::try_from(items).ok();
        if let Some(&known) = frame.and_then(|frame| self.frames.get(&frame)) {
            return Ok(known);
        }
        let value = Value::Dict(self.pickle.add_container(items, self.budget)?);
        self.frames.make_room(1)?;
        self.frames.extend(frame.map(|frame| (frame, value)));
        Ok(value)
    }

    fn number<E: de::Error>(&mut self, number: i128) -> Result<Value, E> {
        self.pickle.add_number(number, self.budget).map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Tables<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Tables<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::None)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Value, E> {
        self.number(number.into())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Value, E> {
        self.number(number.into())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Value, E> {
        super::scalar::whole(number).map_or(Ok(Value::Other), |whole| self.number(whole.into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.text(clip(text)).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(&mut *self)? {
            items.make_room(1).map_err(de::Error::custom)?;
            items.push(item);
        }
        self.pickle.add_container(&items, self.budget).map(Value::List).map_err(de::Error::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(key) = map.next_key_seed(&mut *self)? {
            items.make_room(2).map_err(de::Error::custom)?;
            items.extend([key, map.next_value_seed(&mut *self)?]);
        }
        self.dict(&items).map_err(de::Error::custom)
    }
}
