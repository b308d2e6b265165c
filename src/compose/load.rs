//! Joins a project's files into its services: merging, `include`, `extends` and profiles.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::PlanRequest;
use super::files::{self, Project, ProjectPath, ProjectReader};
use super::yaml::{self, SourceFile, YamlNode, YamlValue};

const MAX_CHAIN_LENGTH: usize = 64;

type Services = BTreeMap<String, YamlNode>;

pub fn running_services(request: PlanRequest, reader: &mut ProjectReader) -> Result<Services> {
    let mut profiles = request.profiles.to_vec();
    let project = files::find(request, reader)?;
    if profiles.is_empty()
        && let Some(list) = project.variables.get("COMPOSE_PROFILES")
    {
        profiles = list.split(',').map(|profile| profile.trim().to_owned()).collect();
    }
    let mut services = Loader { reader, including: Vec::new() }.project(&project, None)?;
    ensure!(!services.is_empty(), "{} has no `services`: is it a Compose file?", project.files[0]);
    services.retain(|_, service| {
        let listed = service.items("profiles");
        let is_enabled = |profile: &String| {
            profile == "*" || listed.iter().any(|node| node.as_text() == Some(profile))
        };
        listed.is_empty() || profiles.iter().any(is_enabled)
    });
    Ok(services)
}

struct Loader<'a> {
    reader: &'a mut ProjectReader,
    /// The chain of files that are being included, for finding cycles.
    including: Vec<PathBuf>,
}

/// The other files that `extends` has led to.
type ExtendedFiles = BTreeMap<PathBuf, Rc<Services>>;

impl Loader<'_> {
    /// `named_by` is the line that asks for the file.
    fn documents(
        &mut self,
        origin: SourceFile,
        named_by: Option<&YamlNode>,
    ) -> Result<Vec<YamlNode>> {
        let text = self.reader.text(&origin.file).map_err(|error| match named_by {
            Some(node) => node.position.error(error),
            None => error,
        })?;
        yaml::parse(&text, origin, self.reader)
    }

    fn project(&mut self, project: &Project, named_by: Option<&YamlNode>) -> Result<Services> {
        let mut all = Services::new();
        let mut extended = ExtendedFiles::new();
        for file in &project.files {
            if let Some(include) = named_by {
                let is_cycle = self.including.contains(&file.identity());
                ensure!(
                    !is_cycle,
                    include.position.locate(format!("{file} includes itself: break the cycle"))
                );
                let too_deep = format!("includes nest more than {MAX_CHAIN_LENGTH} deep");
                ensure!(self.including.len() < MAX_CHAIN_LENGTH, include.position.locate(too_deep));
            }
            self.including.push(file.identity());
            let origin = SourceFile {
                file: file.clone(),
                folder: project.folder.clone(),
                variables: project.variables.clone(),
            };
            for document in self.documents(origin, named_by)? {
                let mut declared = services(&document)?;
                for include in document.items("include") {
                    let included = self.included(include)?;
                    let mut under = self.project(&included, Some(include))?;
                    merge_maps(&mut under, declared);
                    declared = under;
                }
                let mut merged = Services::new();
                for (name, service) in &declared {
                    let service =
                        self.extend(service, &declared, &mut Vec::new(), &mut extended)?;
                    merged.insert(name.clone(), service);
                }
                if document.get("services").is_some_and(|services| services.replaces) {
                    all.clear();
                }
                merge_maps(&mut all, merged);
            }
            self.including.pop();
        }
        all.retain(|_, service| !matches!(service.value, YamlValue::Removed));
        for service in all.values_mut() {
            self.finish_merge(service, &service.position.service.clone())?;
        }
        Ok(all)
    }

    fn included(&mut self, include: &YamlNode) -> Result<Project> {
        let locations = |nodes: &[YamlNode]| {
            nodes.iter().map(YamlNode::location).collect::<Result<Vec<ProjectPath>>>()
        };
        let files = match include.value {
            YamlValue::Map(_) => locations(include.items("path"))?,
            _ => vec![include.location()?],
        };
        let first =
            files.first().ok_or_else(|| include.position.error("give the include a `path`"))?;
        let folder =
            include.get("project_directory").map_or(Ok(first.folder()), YamlNode::location)?;
        let mut env_files = locations(include.items("env_file"))?;
        if env_files.is_empty() {
            env_files.extend(folder.dotenv());
        }
        let variables = self.reader.layer(include.position.origin.variables.clone(), &env_files);
        Ok(Project {
            files,
            folder,
            variables: variables.map_err(|error| include.position.error(error))?,
        })
    }

    /// Gives the service merged over all that it extends. `chain` has the services that led to it.
    fn extend(
        &mut self,
        service: &YamlNode,
        siblings: &Services,
        chain: &mut Vec<*const YamlNode>,
        extended: &mut ExtendedFiles,
    ) -> Result<YamlNode> {
        let Some(extends) = service.get("extends") else { return Ok(service.clone()) };
        let position = &extends.position;
        // Each file is read once, so a service met again is the very same node.
        ensure!(
            !chain.contains(&&raw const *service),
            position.locate("it extends itself: break the cycle")
        );
        ensure!(
            chain.len() < MAX_CHAIN_LENGTH,
            position.locate(format!("`extends` goes more than {MAX_CHAIN_LENGTH} deep"))
        );
        chain.push(service);
        let other = extends.get("file").map(|file| self.extended(file, extended)).transpose()?;
        let siblings = other.as_deref().unwrap_or(siblings);
        let name = extends.get("service").unwrap_or(extends);
        let base = name.as_text().and_then(|name| siblings.get(name)).ok_or_else(|| {
            let file = extends.get("file").map_or("this file", YamlNode::written);
            position.error(format!(
                "it extends {:?}, but no service of {file} has that name",
                name.written()
            ))
        })?;
        let mut merged = self.extend(base, siblings, chain, extended)?;
        self.finish_merge(&mut merged, &service.position.service)?;
        merge(&mut merged, service.clone());
        if let YamlValue::Map(keys) = &mut merged.value {
            keys.remove("extends");
        }
        Ok(YamlNode { position: service.position.clone(), replaces: service.replaces, ..merged })
    }

    fn extended(
        &mut self,
        named_by: &YamlNode,
        extended: &mut ExtendedFiles,
    ) -> Result<Rc<Services>> {
        let file = named_by.location()?;
        let identity = file.identity();
        if let Some(known) = extended.get(&identity) {
            return Ok(known.clone());
        }
        let variables = named_by.position.origin.variables.clone();
        let mut all = Services::new();
        for document in
            self.documents(SourceFile { folder: file.folder(), file, variables }, Some(named_by))?
        {
            merge_maps(&mut all, services(&document)?);
        }
        Ok(extended.entry(identity).or_insert(Rc::new(all)).clone())
    }

    /// Removes the `!reset` and `!override` tags after a merge, and marks each node as part of
    /// `service`.
    fn finish_merge(&mut self, node: &mut YamlNode, service: &Option<Rc<str>>) -> Result<()> {
        node.replaces = false;
        node.position.service.clone_from(service);
        self.reader.count_bytes(node.own_bytes()).map_err(|error| node.position.error(error))?;
        let is_kept = |node: &YamlNode| !matches!(node.value, YamlValue::Removed);
        match &mut node.value {
            YamlValue::List(items) => {
                items.retain(is_kept);
                items.iter_mut().try_for_each(|item| self.finish_merge(item, service))
            }
            YamlValue::Map(map) => {
                map.retain(|_, node| is_kept(node));
                map.values_mut().try_for_each(|node| self.finish_merge(node, service))
            }
            _ => Ok(()),
        }
    }
}

fn services(document: &YamlNode) -> Result<Services> {
    let mapping = |node: &YamlNode, what: &str| match &node.value {
        YamlValue::Map(map) => Ok(map.clone()),
        YamlValue::Null | YamlValue::Removed => Ok(Services::new()),
        _ => Err(node
            .position
            .error(format!("{what} must be a mapping, with lines of `key: value`"))),
    };
    mapping(document, "a Compose file")?;
    let all =
        document.get("services").map_or(Ok(Services::new()), |all| mapping(all, "`services`"))?;
    for service in all.values() {
        mapping(service, "a service")?;
    }
    Ok(all)
}

fn merge_maps(base: &mut BTreeMap<String, YamlNode>, over: BTreeMap<String, YamlNode>) {
    for (key, node) in over {
        // Compose replaces a command, and does not append to it as it does to other lists.
        let is_replaced = key == "command" || key == "entrypoint";
        if !is_replaced && let Some(under) = base.get_mut(&key) {
            merge(under, node);
        } else {
            base.insert(key, node);
        }
    }
}

fn merge(base: &mut YamlNode, over: YamlNode) {
    match (&mut base.value, over.value) {
        (YamlValue::Map(under), YamlValue::Map(map)) if !over.replaces => merge_maps(under, map),
        (YamlValue::List(under), YamlValue::List(items)) if !over.replaces => under.extend(items),
        (YamlValue::Map(_) | YamlValue::List(_), YamlValue::Null) if !over.replaces => {}
        (_, YamlValue::Removed) if base.is_listed => {}
        (_, value) => *base = YamlNode { value, ..over },
    }
}
