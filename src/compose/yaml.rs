//! A Compose file as a tree, with its variables filled in, whose every node knows where it stands.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use anyhow::{Error, Result, anyhow};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::granit_parser::{Event, Parser};
use serde_saphyr::{NonFiniteFloatPolicy, Spanned, Tagged, UserMessageFormatter};

use super::files::{Location, Reader};
use super::variables::Variables;

const MAX_NODES: usize = 50_000;
const MAX_TEXT_BYTES: usize = 4 << 20;

/// A file, and what its paths and variables refer to.
pub struct Origin {
    pub file: Location,
    pub folder: Location,
    pub variables: Rc<Variables>,
}

#[derive(Clone)]
pub struct Position {
    pub origin: Rc<Origin>,
    pub line: u64,
    pub service: Option<Rc<str>>,
}

impl Position {
    pub fn say(&self, message: impl fmt::Display) -> String {
        let service = self.service.as_ref().map(|name| format!(", service {name}"));
        format!(
            "{}, line {}{}: {message}",
            self.origin.file,
            self.line,
            service.unwrap_or_default()
        )
    }

    pub fn fault(&self, message: impl fmt::Display) -> Error {
        anyhow!(self.say(message))
    }
}

#[derive(Clone)]
pub struct YamlNode {
    pub value: Value,
    /// Tagged `!override` or `!reset`.
    pub replaces: bool,
    /// A variable written as `- NAME=VALUE`, which Compose's `!reset` does not reach.
    pub is_listed: bool,
    pub place: Position,
}

#[derive(Clone)]
pub enum Value {
    Null,
    /// Tagged `!reset`: as if the key were absent.
    Removed,
    Text {
        text: String,
        /// Before interpolation. None for a number or a boolean.
        written: Option<String>,
    },
    List(Vec<YamlNode>),
    Map(BTreeMap<String, YamlNode>),
}

impl YamlNode {
    /// Follows keys that have dots between them. A null is as good as absent.
    pub fn get(&self, path: &str) -> Option<&Self> {
        path.split('.').try_fold(self, |node, key| match &node.value {
            Value::Map(map) => {
                map.get(key).filter(|node| !matches!(node.value, Value::Null | Value::Removed))
            }
            _ => None,
        })
    }

    /// A list's items. Anything else is a list of one.
    pub fn items(&self, path: &str) -> &[Self] {
        match self.get(path) {
            Some(Self { value: Value::List(items), .. }) => items,
            other => other.map_or(&[], std::slice::from_ref),
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Value::Text { text, .. } = &self.value { Some(text) } else { None }
    }

    pub fn text_at(&self, path: &str) -> Option<&str> {
        self.get(path)?.as_text()
    }

    pub fn flag_at(&self, path: &str) -> Option<bool> {
        let text = self.text_at(path)?.to_ascii_lowercase();
        Some(matches!(text.as_str(), "true" | "yes" | "y" | "on"))
    }

    /// Where Compose insists on a string.
    pub fn string(&self) -> Result<&str> {
        match &self.value {
            Value::Text { text, written: Some(_) } => Ok(text),
            _ => Err(self.place.fault("Compose takes only text here: put the value in quotes")),
        }
    }

    /// The text with its `${NAME}`s, which is safe to print.
    pub fn written(&self) -> &str {
        match &self.value {
            Value::Text { text, written } => written.as_ref().unwrap_or(text),
            _ => "",
        }
    }

    /// The file or folder that this names.
    pub fn location(&self) -> Result<Location> {
        Ok(self.place.origin.folder.join(self.string()?, self.written()))
    }

    /// Roughly the memory that it takes, without its children.
    pub fn own_bytes(&self) -> usize {
        64 + match &self.value {
            Value::Map(map) => map.keys().map(String::len).sum(),
            _ => self.written().len() + self.as_text().map_or(0, str::len),
        }
    }
}

/// Gives each of the file's documents.
pub fn parse(text: &str, origin: Origin, reader: &mut Reader) -> Result<Vec<YamlNode>> {
    let top = Position { origin: Rc::new(origin), line: 1, service: None };
    let options = serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_nodes: MAX_NODES,
            max_total_scalar_bytes: MAX_TEXT_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let documents: Vec<Raw> =
        serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
            let line = error.location().map_or(1, |location| location.line());
            let place = Position { line, service: service_at(text, line), ..top.clone() };
            if error.budget_breach().is_some() {
                return place.fault(format!(
                    "with its aliases expanded, the file is past the limit of {MAX_NODES} values, {} MiB or 64 levels",
                    MAX_TEXT_BYTES >> 20
                ));
            }
            let cause = error.render_with_formatter(&UserMessageFormatter).replace("unknown value", "an anchor that is not defined above");
            place.fault(format!("not valid YAML: {}", cause.split(" at line ").next().unwrap_or_default()))
        })?;
    documents.into_iter().map(|raw| build(raw, top.clone(), NestingLevel::Top, reader)).collect()
}

/// The service that the parser was in, for an error that left no tree.
fn service_at(text: &str, line: u64) -> Option<Rc<str>> {
    // For each open collection: its last key, and how many nodes it has had.
    let mut open: Vec<(String, usize)> = Vec::new();
    let events = Parser::new_from_str(text).map_while(Result::ok);
    for (event, _) in events.take_while(|(_, span)| span.start.line() as u64 <= line) {
        if let Some((key, count)) = open.last_mut().filter(|_| event.is_node()) {
            if let Some((scalar, _)) = event.scalar().filter(|_| *count % 2 == 0) {
                scalar.clone_into(key);
            }
            *count += 1;
        }
        match event {
            Event::MappingStart { .. } | Event::SequenceStart { .. } => {
                open.push(Default::default())
            }
            // A collection ends at the next line's start, which may be the faulty one.
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } if open.len() == 1 => break,
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } => drop(open.pop()),
            _ => {}
        }
    }
    match open.as_slice() {
        [(top, _), (name, 1..), ..] if top == "services" => Some(name.as_str().into()),
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum NestingLevel {
    Top,
    Services,
    Service,
    Other,
}

fn build(
    raw: Raw,
    mut place: Position,
    level: NestingLevel,
    reader: &mut Reader,
) -> Result<YamlNode> {
    let Tagged(value, tag) = raw.value;
    if matches!(value, RawValue::Text(_) | RawValue::Bare(_)) {
        place.line = raw.defined.line();
    }
    let value = match value {
        _ if tag.as_deref() == Some("!reset") => Value::Removed,
        RawValue::Null => Value::Null,
        RawValue::Bare(text) => Value::Text { text, written: None },
        RawValue::Text(written) => {
            let lookup = |name: &str| place.origin.variables.get(name);
            let text = reader.interpolate(&written, &lookup, &|message| place.say(message))?;
            Value::Text { text, written: Some(written) }
        }
        RawValue::List(items) => {
            let item = |raw: Raw| {
                let place = Position { line: raw.defined.line(), ..place.clone() };
                build(raw, place, NestingLevel::Other, reader)
            };
            Value::List(items.into_iter().map(item).collect::<Result<Vec<YamlNode>>>()?)
        }
        RawValue::Map(mut entries) => {
            // Services before `x-` blocks, so that a fault in an anchor names a service.
            entries.sort_by_key(|(key, _)| key.value.starts_with("x-"));
            let mut map = BTreeMap::new();
            for (Spanned { value: key, defined, .. }, raw) in entries {
                let mut place = Position { line: defined.line(), ..place.clone() };
                let inner = match level {
                    NestingLevel::Top if key == "services" => NestingLevel::Services,
                    NestingLevel::Services => {
                        place.service = Some(key.as_str().into());
                        NestingLevel::Service
                    }
                    _ => NestingLevel::Other,
                };
                let mut node = build(raw, place, inner, reader)?;
                if level == NestingLevel::Service {
                    node.value = in_one_form(&key, node.value, &node.place)?;
                }
                map.insert(key, node);
            }
            Value::Map(map)
        }
    };
    let replaces = matches!(tag.as_deref(), Some("!reset" | "!override"));
    let node = YamlNode { value, replaces, is_listed: false, place };
    reader.spend(node.own_bytes()).map_err(|error| node.place.fault(error))?;
    Ok(node)
}

/// So that a service's key merges alike however it is written.
fn in_one_form(key: &str, value: Value, place: &Position) -> Result<Value> {
    let entry = |item: YamlNode| {
        let text = item.string()?;
        let (name, value) = text.split_once('=').map_or((text, Value::Null), |(name, text)| {
            (name, Value::Text { text: text.to_owned(), written: Some(String::new()) })
        });
        Ok((name.to_owned(), YamlNode { value, is_listed: true, ..item.clone() }))
    };
    Ok(match (key, value) {
        ("environment", Value::List(items)) => {
            Value::Map(items.into_iter().map(entry).collect::<Result<_>>()?)
        }
        ("environment", Value::Text { .. }) => {
            return Err(place.fault("give `environment` as a list of NAME=VALUE, or a mapping"));
        }
        ("env_file", value @ Value::Text { .. }) => Value::List(vec![YamlNode {
            value,
            replaces: false,
            is_listed: false,
            place: place.clone(),
        }]),
        (_, value) => value,
    })
}

type Raw = Spanned<Tagged<RawValue>>;

enum RawValue {
    Null,
    Text(String),
    /// A number or a boolean.
    Bare(String),
    List(Vec<Raw>),
    Map(Vec<(Spanned<String>, Raw)>),
}

impl<'de> Deserialize<'de> for RawValue {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(AnyValue)
    }
}

struct AnyValue;

macro_rules! bare {
    ($($visit:ident($type:ty)),*) => {
        $(fn $visit<E>(self, value: $type) -> Result<RawValue, E> {
            Ok(RawValue::Bare(value.to_string()))
        })*
    };
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = RawValue;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a YAML value")
    }

    bare!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_unit<E>(self) -> Result<RawValue, E> {
        Ok(RawValue::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<RawValue, E> {
        Ok(RawValue::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<RawValue, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(RawValue::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<RawValue, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(RawValue::Map)
    }
}
