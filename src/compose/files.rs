//! Finds a project's files as Compose does, and reads them within limits.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::variables::{self, EnvironmentVariables, Lookup, Variables};
use super::{PlanRequest, dotenv};
use crate::config;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// This limit is for the whole project, since a few small files can include or extend each other
/// without end.
const MAX_BYTES: usize = 32 << 20;
/// Opening a file counts as this many bytes, so that even empty files reach the limit.
const BYTES_TO_OPEN: usize = 8 << 10;

const FILE_NAMES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];
const OVERRIDE_NAMES: [&str; 4] = [
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
];

/// A path, which is displayed as it was written: with `${NAME}`, and not its value.
#[derive(Clone)]
pub struct ProjectPath {
    pub path: PathBuf,
    shown: PathBuf,
}

impl ProjectPath {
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

    /// Gives a path that is the same for every spelling of one file.
    pub fn identity(&self) -> PathBuf {
        self.path.canonicalize().unwrap_or_else(|_| self.path.clone())
    }

    /// The folder's `.env`, if it has one.
    pub fn dotenv(&self) -> Option<Self> {
        Some(self.join(".env", ".env")).filter(|file| file.path.is_file())
    }
}

impl fmt::Display for ProjectPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.shown.display().fmt(f)
    }
}

#[derive(Default)]
pub struct ProjectReader {
    counted_bytes: usize,
    /// A note for each variable that was used and not set.
    unset: BTreeMap<String, String>,
}

impl ProjectReader {
    /// Counts bytes against the limit for the whole project.
    pub fn count_bytes(&mut self, bytes: usize) -> Result<()> {
        self.counted_bytes += bytes;
        ensure!(
            self.counted_bytes <= MAX_BYTES,
            "with all that it includes, extends and expands, \
             the project is past the limit of {} MiB",
            MAX_BYTES >> 20
        );
        Ok(())
    }

    pub fn text(&mut self, file: &ProjectPath) -> Result<String> {
        self.count_bytes(BYTES_TO_OPEN)?;
        let text = config::read_input(&file.path, MAX_FILE_BYTES)
            .map_err(|error| anyhow!("cannot read {file}: {error}"))?;
        self.count_bytes(text.len())?;
        Ok(text)
    }

    /// `locate` puts the file and line before a message.
    pub fn interpolate(
        &mut self,
        text: &str,
        lookup: Lookup,
        locate: &dyn Fn(&str) -> String,
    ) -> Result<String> {
        let mut unset = Vec::new();
        let filled = variables::interpolate(text, lookup, &mut unset);
        // Compose sets this one itself.
        for name in unset.into_iter().filter(|name| name != "COMPOSE_PROJECT_NAME") {
            let note = |name: &String| locate(&format!("{name} is not set, and is read as empty"));
            self.unset.entry(name).or_insert_with_key(note);
        }
        filled.map_err(|error| anyhow!(locate(&error.to_string())))
    }

    pub fn unset_notes(self) -> impl Iterator<Item = String> {
        self.unset.into_values()
    }

    /// Puts the files' variables under `outer`. Among the files, the later wins.
    pub fn layer(&mut self, outer: Rc<Variables>, files: &[ProjectPath]) -> Result<Rc<Variables>> {
        let mut values = EnvironmentVariables::new();
        for file in files {
            dotenv::read(&self.text(file)?, file, &outer, &mut values, self)?;
        }
        Ok(Rc::new(Variables { outer: Some(outer), values }))
    }
}

pub struct Project {
    pub files: Vec<ProjectPath>,
    pub folder: ProjectPath,
    pub variables: Rc<Variables>,
}

pub fn find(request: PlanRequest, reader: &mut ProjectReader) -> Result<Project> {
    let mut variables = Rc::new(Variables { outer: None, values: request.environment });
    let env_files = named_files(request.env_files, variables.get("COMPOSE_ENV_FILES"), ",");
    let is_disabled = variables
        .get("COMPOSE_DISABLE_ENV_FILE")
        .is_some_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "t" | "true"));
    let dotenv = |folder: &ProjectPath| {
        if env_files.is_empty() && !is_disabled { folder.dotenv() } else { None }
    };
    variables = reader.layer(variables, &env_files)?;
    // The current folder's `.env` may name the Compose files. It then wins over the project's
    // `.env`.
    if request.files.is_empty() {
        variables = reader.layer(variables, dotenv(&ProjectPath::at("")).as_slice())?;
    }
    let separator = variables.get("COMPOSE_PATH_SEPARATOR").filter(|text| !text.is_empty());
    let mut files = named_files(
        request.files,
        variables.get("COMPOSE_FILE"),
        separator.as_deref().unwrap_or(":"),
    );
    if files.is_empty() {
        files = nearest_files()?;
    }
    let folder = files[0].folder();
    variables = reader.layer(variables, dotenv(&folder).as_slice())?;
    Ok(Project { files, folder, variables })
}

/// Gives the files on the command line, or else the files that a variable lists.
fn named_files(
    arguments: &[PathBuf],
    variable: Option<String>,
    separator: &str,
) -> Vec<ProjectPath> {
    match variable {
        Some(list) if arguments.is_empty() => {
            list.split(separator).filter(|name| !name.is_empty()).map(ProjectPath::at).collect()
        }
        _ => arguments.iter().map(ProjectPath::at).collect(),
    }
}

/// Finds the Compose file, with its override file, in the current folder or the nearest above it.
fn nearest_files() -> Result<Vec<ProjectPath>> {
    let here = std::env::current_dir().context("cannot find the current folder")?;
    for levels in 0..here.ancestors().count() {
        let folder = ProjectPath::at("../".repeat(levels));
        let first = |names: [&str; 4]| {
            names.map(|name| folder.join(name, name)).into_iter().find(|file| file.path.is_file())
        };
        if let Some(file) = first(FILE_NAMES) {
            return Ok([file].into_iter().chain(first(OVERRIDE_NAMES)).collect());
        }
    }
    bail!(
        "no compose.yaml or docker-compose.yaml here or in a folder above: run `sgpu compose FILE`"
    )
}
