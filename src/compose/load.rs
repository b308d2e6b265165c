//! Joins a project's files into its services: merging, `include`, `extends` and profiles.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::PlanRequest;
use super::files::{self, Location, Project, Reader};
use super::yaml::{self, Origin, Value, YamlNode};

const MAX_CHAIN: usize = 64;

type Services = BTreeMap<String, YamlNode>;

pub fn running_services(request: PlanRequest, reader: &mut Reader) -> Result<Services> {
    let mut profiles = request.profiles.to_vec();
    let project = files::find(request, reader)?;
    if let Some(list) = project.variables.get("COMPOSE_PROFILES").filter(|_| profiles.is_empty()) {
        profiles = list.split(',').map(|profile| profile.trim().to_owned()).collect();
    }
    let mut services = Loader { reader, including: Vec::new() }.project(&project, None)?;
    ensure!(!services.is_empty(), "{} has no `services`: is it a Compose file?", project.files[0]);
    services.retain(|_, service| {
        let own = service.items("profiles");
        let is_on = |on: &String| on == "*" || own.iter().any(|own| own.as_text() == Some(on));
        own.is_empty() || profiles.iter().any(is_on)
    });
    Ok(services)
}

struct Loader<'a> {
    reader: &'a mut Reader,
    including: Vec<PathBuf>,
}

/// The other files that `extends` has led to.
type Extended = BTreeMap<PathBuf, Rc<Services>>;

impl Loader<'_> {
    /// `named_by` is the line that asks for the file.
    fn documents(&mut self, origin: Origin, named_by: Option<&YamlNode>) -> Result<Vec<YamlNode>> {
        let text = self.reader.text(&origin.file).map_err(|error| match named_by {
            Some(node) => node.place.fault(error),
            None => error,
        })?;
        yaml::parse(&text, origin, self.reader)
    }

    fn project(&mut self, project: &Project, named_by: Option<&YamlNode>) -> Result<Services> {
        let (mut all, mut extended) = (Services::new(), Extended::new());
        for file in &project.files {
            if let Some(include) = named_by {
                let is_cycle = self.including.contains(&file.identity());
                ensure!(
                    !is_cycle,
                    include.place.say(format!("{file} includes itself: break the cycle"))
                );
                let too_deep = format!("includes nest more than {MAX_CHAIN} deep");
                ensure!(self.including.len() < MAX_CHAIN, include.place.say(too_deep));
            }
            self.including.push(file.identity());
            let (folder, variables) = (project.folder.clone(), project.variables.clone());
            let origin = Origin { file: file.clone(), folder, variables };
            for document in self.documents(origin, named_by)? {
                let mut own = services(&document)?;
                for include in document.items("include") {
                    let included = self.included(include)?;
                    let mut under = self.project(&included, Some(include))?;
                    merge_maps(&mut under, own);
                    own = under;
                }
                let mut whole = Services::new();
                for (name, service) in &own {
                    let service = self.extend(service, &own, &mut Vec::new(), &mut extended)?;
                    whole.insert(name.clone(), service);
                }
                if document.get("services").is_some_and(|services| services.replaces) {
                    all.clear();
                }
                merge_maps(&mut all, whole);
            }
            self.including.pop();
        }
        all.retain(|_, service| !matches!(service.value, Value::Removed));
        for service in all.values_mut() {
            self.settle(service, &service.place.service.clone())?;
        }
        Ok(all)
    }

    fn included(&mut self, include: &YamlNode) -> Result<Project> {
        let locations = |nodes: &[YamlNode]| {
            nodes.iter().map(YamlNode::location).collect::<Result<Vec<Location>>>()
        };
        let files = match include.value {
            Value::Map(_) => locations(include.items("path"))?,
            _ => vec![include.location()?],
        };
        let first =
            files.first().ok_or_else(|| include.place.fault("give the include a `path`"))?;
        let folder =
            include.get("project_directory").map_or(Ok(first.folder()), YamlNode::location)?;
        let mut env_files = locations(include.items("env_file"))?;
        if env_files.is_empty() {
            env_files.extend(folder.dotenv());
        }
        let variables = self.reader.layer(include.place.origin.variables.clone(), &env_files);
        Ok(Project {
            files,
            folder,
            variables: variables.map_err(|error| include.place.fault(error))?,
        })
    }

    /// The service on top of all that it extends. `chain` has those that led to it.
    fn extend(
        &mut self,
        service: &YamlNode,
        siblings: &Services,
        chain: &mut Vec<*const YamlNode>,
        extended: &mut Extended,
    ) -> Result<YamlNode> {
        let Some(extends) = service.get("extends") else { return Ok(service.clone()) };
        let place = &extends.place;
        // Each file is read once, so a service met again is the very same node.
        ensure!(
            !chain.contains(&&raw const *service),
            place.say("it extends itself: break the cycle")
        );
        ensure!(
            chain.len() < MAX_CHAIN,
            place.say(format!("`extends` goes more than {MAX_CHAIN} deep"))
        );
        chain.push(service);
        let other = extends.get("file").map(|file| self.extended(file, extended)).transpose()?;
        let siblings = other.as_deref().unwrap_or(siblings);
        let name = extends.get("service").unwrap_or(extends);
        let base = name.as_text().and_then(|name| siblings.get(name)).ok_or_else(|| {
            let file = extends.get("file").map_or("this file", YamlNode::written);
            place.fault(format!("it extends {:?}, which is no service of {file}", name.written()))
        })?;
        let mut whole = self.extend(base, siblings, chain, extended)?;
        self.settle(&mut whole, &service.place.service)?;
        merge(&mut whole, service.clone());
        if let Value::Map(keys) = &mut whole.value {
            keys.remove("extends");
        }
        Ok(YamlNode { place: service.place.clone(), replaces: service.replaces, ..whole })
    }

    fn extended(&mut self, named_by: &YamlNode, extended: &mut Extended) -> Result<Rc<Services>> {
        let file = named_by.location()?;
        let identity = file.identity();
        if let Some(known) = extended.get(&identity) {
            return Ok(known.clone());
        }
        let variables = named_by.place.origin.variables.clone();
        let mut all = Services::new();
        for document in
            self.documents(Origin { folder: file.folder(), file, variables }, Some(named_by))?
        {
            merge_maps(&mut all, services(&document)?);
        }
        Ok(extended.entry(identity).or_insert(Rc::new(all)).clone())
    }

    /// Drops the tags, which have done their work, and gives the nodes to a service.
    fn settle(&mut self, node: &mut YamlNode, service: &Option<Rc<str>>) -> Result<()> {
        node.replaces = false;
        node.place.service.clone_from(service);
        self.reader.spend(node.own_bytes()).map_err(|error| node.place.fault(error))?;
        let is_kept = |node: &YamlNode| !matches!(node.value, Value::Removed);
        match &mut node.value {
            Value::List(items) => {
                items.retain(is_kept);
                items.iter_mut().try_for_each(|item| self.settle(item, service))
            }
            Value::Map(map) => {
                map.retain(|_, node| is_kept(node));
                map.values_mut().try_for_each(|node| self.settle(node, service))
            }
            _ => Ok(()),
        }
    }
}

fn services(document: &YamlNode) -> Result<Services> {
    let mapping = |node: &YamlNode, what: &str| match &node.value {
        Value::Map(map) => Ok(map.clone()),
        Value::Null | Value::Removed => Ok(Services::new()),
        _ => Err(node.place.fault(format!("{what} must be a mapping, with lines of `key: value`"))),
    };
    mapping(document, "a Compose file")?;
    let all =
        document.get("services").map_or(Ok(Services::new()), |all| mapping(all, "`services`"))?;
    all.values().try_for_each(|service| mapping(service, "a service").map(drop))?;
    Ok(all)
}

fn merge_maps(base: &mut BTreeMap<String, YamlNode>, over: BTreeMap<String, YamlNode>) {
    for (key, node) in over {
        match base.get_mut(&key).filter(|_| key != "command" && key != "entrypoint") {
            Some(under) => merge(under, node),
            None => drop(base.insert(key, node)),
        }
    }
}

fn merge(base: &mut YamlNode, over: YamlNode) {
    match (&mut base.value, over.value) {
        (Value::Map(under), Value::Map(map)) if !over.replaces => merge_maps(under, map),
        (Value::List(under), Value::List(items)) if !over.replaces => under.extend(items),
        (Value::Map(_) | Value::List(_), Value::Null) if !over.replaces => {}
        (_, Value::Removed) if base.is_listed => {}
        (_, value) => *base = YamlNode { value, ..over },
    }
}
