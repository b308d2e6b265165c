//! Parses a Compose file into a tree, with its variables expanded. Each node knows its file and
//! line.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use anyhow::{Error, Result, anyhow};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::granit_parser::{Event, Parser};
use serde_saphyr::{NonFiniteFloatPolicy, Spanned, Tagged, UserMessageFormatter};

use super::files::{ProjectPath, ProjectReader};
use super::variables::Variables;

const MAX_NODES: usize = 50_000;
const MAX_TEXT_BYTES: usize = 4 << 20;

/// A file, and what its paths and variables refer to.
pub struct SourceFile {
    pub file: ProjectPath,
    pub folder: ProjectPath,
    pub variables: Rc<Variables>,
}

#[derive(Clone)]
pub struct YamlPosition {
    pub origin: Rc<SourceFile>,
    pub line: u64,
    pub service: Option<Rc<str>>,
}

impl YamlPosition {
    /// Puts the file, the line and the service before a message.
    pub fn locate(&self, message: impl fmt::Display) -> String {
        let service = self.service.as_ref().map(|name| format!(", service {name}"));
        format!(
            "{}, line {}{}: {message}",
            self.origin.file,
            self.line,
            service.unwrap_or_default()
        )
    }

    pub fn error(&self, message: impl fmt::Display) -> Error {
        anyhow!(self.locate(message))
    }
}

#[derive(Clone)]
pub struct YamlNode {
    pub value: YamlValue,
    /// True if the node is tagged `!override` or `!reset`.
    pub replaces: bool,
    /// True for a variable written as `- NAME=VALUE`. Compose's `!reset` does not remove those.
    pub is_listed: bool,
    pub position: YamlPosition,
}

#[derive(Clone)]
pub enum YamlValue {
    Null,
    /// The node is tagged `!reset`, so its key counts as absent.
    Removed,
    Text {
        text: String,
        /// The text before interpolation. It is None for a number or a boolean.
        written: Option<String>,
    },
    List(Vec<YamlNode>),
    Map(BTreeMap<String, YamlNode>),
}

impl YamlNode {
    /// Follows a path such as `deploy.replicas`. A null counts as absent.
    pub fn get(&self, path: &str) -> Option<&Self> {
        path.split('.').try_fold(self, |node, key| match &node.value {
            YamlValue::Map(map) => map
                .get(key)
                .filter(|node| !matches!(node.value, YamlValue::Null | YamlValue::Removed)),
            _ => None,
        })
    }

    /// Gives the items of a list. Any other value counts as a list of one item.
    pub fn items(&self, path: &str) -> &[Self] {
        match self.get(path) {
            Some(Self { value: YamlValue::List(items), .. }) => items,
            other => other.map_or(&[], std::slice::from_ref),
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let YamlValue::Text { text, .. } = &self.value { Some(text) } else { None }
    }

    pub fn text_at(&self, path: &str) -> Option<&str> {
        self.get(path)?.as_text()
    }

    pub fn flag_at(&self, path: &str) -> Option<bool> {
        let text = self.text_at(path)?.to_ascii_lowercase();
        Some(matches!(text.as_str(), "true" | "yes" | "y" | "on"))
    }

    /// Gives the text, or an error for a number or a boolean. Use it where Compose requires a
    /// string.
    pub fn string(&self) -> Result<&str> {
        match &self.value {
            YamlValue::Text { text, written: Some(_) } => Ok(text),
            _ => Err(self.position.error("Compose takes only text here: put the value in quotes")),
        }
    }

    /// The text with its `${NAME}`s, which is safe to print.
    pub fn written(&self) -> &str {
        match &self.value {
            YamlValue::Text { text, written } => written.as_ref().unwrap_or(text),
            _ => "",
        }
    }

    /// The file or folder that this names.
    pub fn location(&self) -> Result<ProjectPath> {
        Ok(self.position.origin.folder.join(self.string()?, self.written()))
    }

    /// Estimates the memory that this node takes, without its children.
    pub fn own_bytes(&self) -> usize {
        64 + match &self.value {
            YamlValue::Map(map) => map.keys().map(String::len).sum(),
            _ => self.written().len() + self.as_text().map_or(0, str::len),
        }
    }
}

/// Gives each of the file's documents.
pub fn parse(text: &str, origin: SourceFile, reader: &mut ProjectReader) -> Result<Vec<YamlNode>> {
    let top = YamlPosition { origin: Rc::new(origin), line: 1, service: None };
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
    let documents: Vec<Raw> = serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| describe_parse_error(&error, text, &top))?;
    documents.into_iter().map(|raw| build(raw, top.clone(), NestingLevel::Top, reader)).collect()
}

fn describe_parse_error(error: &serde_saphyr::Error, text: &str, top: &YamlPosition) -> Error {
    let line = error.location().map_or(1, |location| location.line());
    let position = YamlPosition { line, service: service_at(text, line), ..top.clone() };
    if error.budget_breach().is_some() {
        return position.error(format!(
            "with its aliases expanded, the file is past the limit of {MAX_NODES} values, \
             {} MiB or 64 levels",
            MAX_TEXT_BYTES >> 20
        ));
    }
    let cause = error
        .render_with_formatter(&UserMessageFormatter)
        .replace("unknown value", "an anchor that is not defined above");
    let cause = cause.split(" at line ").next().unwrap_or_default();
    position.error(format!("not valid YAML: {cause}"))
}

/// A mapping or a list that the parser has entered and not yet left.
#[derive(Default)]
struct OpenCollection {
    last_key: String,
    nodes: usize,
}

/// Finds the service that contains a line. A syntax error leaves no tree in which to look it up.
fn service_at(text: &str, line: u64) -> Option<Rc<str>> {
    let mut open: Vec<OpenCollection> = Vec::new();
    let events = Parser::new_from_str(text).map_while(Result::ok);
    for (event, _) in events.take_while(|(_, span)| span.start.line() as u64 <= line) {
        if event.is_node()
            && let Some(collection) = open.last_mut()
        {
            // In a mapping, keys and values alternate.
            if collection.nodes % 2 == 0
                && let Some((scalar, _)) = event.scalar()
            {
                scalar.clone_into(&mut collection.last_key);
            }
            collection.nodes += 1;
        }
        match event {
            Event::MappingStart { .. } | Event::SequenceStart { .. } => {
                open.push(Default::default())
            }
            // A collection ends at the next line's start, which may be the faulty one.
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } if open.len() == 1 => break,
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } => {
                open.pop();
            }
            _ => {}
        }
    }
    match open.as_slice() {
        [top, services, ..] if top.last_key == "services" && services.nodes > 0 => {
            Some(services.last_key.as_str().into())
        }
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
    mut position: YamlPosition,
    level: NestingLevel,
    reader: &mut ProjectReader,
) -> Result<YamlNode> {
    let Tagged(value, tag) = raw.value;
    if matches!(value, RawValue::Text(_) | RawValue::Bare(_)) {
        position.line = raw.defined.line();
    }
    let value = match value {
        _ if tag.as_deref() == Some("!reset") => YamlValue::Removed,
        RawValue::Null => YamlValue::Null,
        RawValue::Bare(text) => YamlValue::Text { text, written: None },
        RawValue::Text(written) => {
            let lookup = |name: &str| position.origin.variables.get(name);
            let text =
                reader.interpolate(&written, &lookup, &|message| position.locate(message))?;
            YamlValue::Text { text, written: Some(written) }
        }
        RawValue::List(items) => {
            let item = |raw: Raw| {
                let position = YamlPosition { line: raw.defined.line(), ..position.clone() };
                build(raw, position, NestingLevel::Other, reader)
            };
            YamlValue::List(items.into_iter().map(item).collect::<Result<Vec<YamlNode>>>()?)
        }
        RawValue::Map(mut entries) => {
            // Services are built before `x-` blocks, so that an error in an anchor names a service.
            entries.sort_by_key(|(key, _)| key.value.starts_with("x-"));
            let mut map = BTreeMap::new();
            for (Spanned { value: key, defined, .. }, raw) in entries {
                let mut position = YamlPosition { line: defined.line(), ..position.clone() };
                let inner = match level {
                    NestingLevel::Top if key == "services" => NestingLevel::Services,
                    NestingLevel::Services => {
                        position.service = Some(key.as_str().into());
                        NestingLevel::Service
                    }
                    _ => NestingLevel::Other,
                };
                let mut node = build(raw, position, inner, reader)?;
                if level == NestingLevel::Service {
                    node.value = normalize(&key, node.value, &node.position)?;
                }
                map.insert(key, node);
            }
            YamlValue::Map(map)
        }
    };
    let replaces = matches!(tag.as_deref(), Some("!reset" | "!override"));
    let node = YamlNode { value, replaces, is_listed: false, position };
    reader.count_bytes(node.own_bytes()).map_err(|error| node.position.error(error))?;
    Ok(node)
}

/// Converts a service's key to one form, so that it merges the same way however it is written.
fn normalize(key: &str, value: YamlValue, position: &YamlPosition) -> Result<YamlValue> {
    let entry = |item: YamlNode| {
        let text = item.string()?;
        let (name, value) = text.split_once('=').map_or((text, YamlValue::Null), |(name, text)| {
            (name, YamlValue::Text { text: text.to_owned(), written: Some(String::new()) })
        });
        Ok((name.to_owned(), YamlNode { value, is_listed: true, ..item.clone() }))
    };
    Ok(match (key, value) {
        ("environment", YamlValue::List(items)) => {
            YamlValue::Map(items.into_iter().map(entry).collect::<Result<_>>()?)
        }
        ("environment", YamlValue::Text { .. }) => {
            return Err(position.error("give `environment` as a list of NAME=VALUE, or a mapping"));
        }
        ("env_file", value @ YamlValue::Text { .. }) => YamlValue::List(vec![YamlNode {
            value,
            replaces: false,
            is_listed: false,
            position: position.clone(),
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
