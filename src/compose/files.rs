//! Finds a project's files as Compose does, and reads them within limits.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::variables::{self, Environment, Lookup, Variables};
use super::{PlanRequest, dotenv};
use crate::config;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// For the whole project, since a few small files can include or extend each other without end.
const MAX_BYTES: usize = 32 << 20;
const BYTES_TO_OPEN: usize = 8 << 10;

const NAMES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];
const OVERRIDES: [&str; 4] = [
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
];

/// A path, which is displayed as it was written: with `${NAME}`, and not its value.
#[derive(Clone)]
pub struct Location {
    pub path: PathBuf,
    shown: PathBuf,
}

impl Location {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { shown: path.clone(), path }
    }

    pub fn join(&self, path: &str, written: &str) -> Self {
        Self { path: self.path.join(path), shown: self.shown.join(written) }
    }

    pub fn folder(&self) -> Self {
        let parent = |path: &Path| path.parent().unwrap_or(path).to_owned();
        Self { path: parent(&self.path), shown: parent(&self.shown) }
    }

    /// The same for every spelling of one file.
    pub fn identity(&self) -> PathBuf {
        self.path.canonicalize().unwrap_or_else(|_| self.path.clone())
    }

    /// The folder's `.env`, if it has one.
    pub fn dotenv(&self) -> Option<Self> {
        Some(self.join(".env", ".env")).filter(|file| file.path.is_file())
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.shown.display().fmt(f)
    }
}

#[derive(Default)]
pub struct Reader {
    spent_bytes: usize,
    /// A note for each variable that was used and not set.
    unset: BTreeMap<String, String>,
}

impl Reader {
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent_bytes += bytes;
        ensure!(
            self.spent_bytes <= MAX_BYTES,
            "with all that it includes, extends and expands, the project is past the limit of {} MiB",
            MAX_BYTES >> 20
        );
        Ok(())
    }

    pub fn text(&mut self, file: &Location) -> Result<String> {
        self.spend(BYTES_TO_OPEN)?;
        let text = config::read_input(&file.path, MAX_FILE_BYTES)
            .map_err(|error| anyhow!("cannot read {file}: {error}"))?;
        self.spend(text.len())?;
        Ok(text)
    }

    /// `say` puts the place before a message.
    pub fn interpolate(
        &mut self,
        text: &str,
        lookup: Lookup,
        say: &dyn Fn(&str) -> String,
    ) -> Result<String> {
        let mut unset = Vec::new();
        let filled = variables::interpolate(text, lookup, &mut unset);
        // Compose sets this one itself.
        for name in unset.into_iter().filter(|name| name != "COMPOSE_PROJECT_NAME") {
            let note = |name: &String| say(&format!("{name} is not set, and is read as empty"));
            self.unset.entry(name).or_insert_with_key(note);
        }
        filled.map_err(|error| anyhow!(say(&error.to_string())))
    }

    pub fn unset_notes(self) -> impl Iterator<Item = String> {
        self.unset.into_values()
    }

    /// Puts the files' variables under `outer`. Among the files, the later wins.
    pub fn layer(&mut self, outer: Rc<Variables>, files: &[Location]) -> Result<Rc<Variables>> {
        let mut own = Environment::new();
        for file in files {
            dotenv::read(&self.text(file)?, file, &outer, &mut own, self)?;
        }
        Ok(Rc::new(Variables { outer: Some(outer), own }))
    }
}

pub struct Project {
    pub files: Vec<Location>,
    pub folder: Location,
    pub variables: Rc<Variables>,
}

pub fn find(request: PlanRequest, reader: &mut Reader) -> Result<Project> {
    let mut variables = Rc::new(Variables { outer: None, own: request.environment });
    let env_files = named(request.env_files, variables.get("COMPOSE_ENV_FILES"), ",");
    let is_disabled = variables
        .get("COMPOSE_DISABLE_ENV_FILE")
        .is_some_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "t" | "true"));
    let dotenv =
        |folder: &Location| folder.dotenv().filter(|_| env_files.is_empty() && !is_disabled);
    variables = reader.layer(variables, &env_files)?;
    // This folder's `.env` may name the files, and then the project's own gives way to it.
    if request.files.is_empty() {
        variables = reader.layer(variables, dotenv(&Location::at("")).as_slice())?;
    }
    let separator = variables.get("COMPOSE_PATH_SEPARATOR").filter(|text| !text.is_empty());
    let mut files =
        named(request.files, variables.get("COMPOSE_FILE"), separator.as_deref().unwrap_or(":"));
    if files.is_empty() {
        files = nearest()?;
    }
    let folder = files[0].folder();
    variables = reader.layer(variables, dotenv(&folder).as_slice())?;
    Ok(Project { files, folder, variables })
}

/// Those on the command line, or else those in a variable.
fn named(arguments: &[PathBuf], variable: Option<String>, separator: &str) -> Vec<Location> {
    match variable.filter(|_| arguments.is_empty()) {
        Some(list) => {
            list.split(separator).filter(|name| !name.is_empty()).map(Location::at).collect()
        }
        None => arguments.iter().map(Location::at).collect(),
    }
}

fn nearest() -> Result<Vec<Location>> {
    let here = std::env::current_dir().context("cannot tell the current folder")?;
    for levels in 0..here.ancestors().count() {
        let folder = Location::at("../".repeat(levels));
        let first = |names: [&str; 4]| {
            names.map(|name| folder.join(name, name)).into_iter().find(|file| file.path.is_file())
        };
        if let Some(file) = first(NAMES) {
            return Ok([file].into_iter().chain(first(OVERRIDES)).collect());
        }
    }
    bail!(
        "no compose.yaml or docker-compose.yaml here or in a folder above: run `sgpu compose FILE`"
    )
}
