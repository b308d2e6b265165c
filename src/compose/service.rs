//! One running service, read for what it takes of the GPUs.

use anyhow::{Result, bail, ensure};

use super::devices::{self, Given};
use super::files::Reader;
use super::host::{GpuId, TargetHost};
use super::plan::{MemoryReservation, PlacedService};
use super::server::{Image, Launch, SHARDS, Server};
use super::shell::{self, Program, UNKNOWN};
use super::variables::{Environment, Variables};
use super::yaml::{Position, Value, YamlNode};
use super::{Remarks, dotenv, quoted};

const CUDA_VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const NVIDIA_VISIBLE: &str = "NVIDIA_VISIBLE_DEVICES";

/// None for a service that has nothing to do with GPUs. An error if it cannot start.
pub fn read(
    name: String,
    node: &YamlNode,
    host: &TargetHost,
    reader: &mut Reader,
    remarks: &mut Remarks,
) -> Result<Option<PlacedService>> {
    let copies = copies(node)?;
    if copies == 0 {
        return Ok(None);
    }
    let service = Service {
        node,
        host,
        image: Image::read(node.text_at("image").unwrap_or_default()),
        environment: environment(node, reader)?,
    };
    let mut requests = service.requests(remarks)?;
    let place_of = |setting: &str| service.place_of(setting);
    let launch = service.launch(!requests.is_empty(), remarks)?;
    let launch = launch.map(|(server, program)| Launch { server, program, place_of: &place_of });
    if requests.is_empty() && (launch.is_none() || service.image.is_foreign) {
        return Ok(None);
    }
    ensure!(
        node.get("image").or(node.get("build")).is_some(),
        node.place
            .say("it has neither `image` nor `build`: is a file missing that this one overrides?")
    );
    let is_privileged = node.flag_at("privileged") == Some(true);
    if is_privileged {
        service.warn(
            "privileged",
            "it is privileged, so it sees every GPU whatever it asks for, and is planned so",
            remarks,
        );
        requests = vec![Given::All];
    }
    let reach = Given::union(requests.clone());
    let Some(launch) = launch else { return Ok(Some(PlacedService::LeftOut(name, reach))) };
    let fraction = launch.fraction(&service.image, remarks)?;
    let Some(gpus) = service.gpus(&launch, &requests, remarks)? else {
        return Ok(Some(PlacedService::LeftOut(name, reach)));
    };
    Ok(Some(PlacedService::Planned(MemoryReservation {
        name,
        server: launch.server.name(),
        copies,
        fraction: fraction.map(|fraction| fraction.times(copies)),
        gpus,
        can_move: !is_privileged,
        if_shared: (launch.server == Server::Vllm && matches!(service.image.vllm_release, Some(7 | 8))).then(|| {
            service.place_of("image").say(
                "it shares a GPU, and vLLM 0.7 and 0.8 are reported to count other servers' memory against their own share: use a later release",
            )
        }),
        reach,
    })))
}

fn copies(service: &YamlNode) -> Result<u32> {
    let read = |key: &str| {
        let Some(node) = service.get(key) else { return Ok(None) };
        let text = node.as_text().unwrap_or_default();
        let refusal =
            || node.place.fault(format!("`{key}` cannot be {}: give a whole number", quoted(text)));
        text.parse::<u32>().map(Some).map_err(|_| refusal())
    };
    let copies = match (read("scale")?, read("deploy.replicas")?) {
        (Some(scale), Some(replicas)) if scale != replicas => {
            bail!(service.place.say("`scale` and `deploy.replicas` differ: keep one"))
        }
        (scale, replicas) => scale.or(replicas).unwrap_or(1),
    };
    if let Some(name) = service.get("container_name").filter(|_| copies > 1) {
        bail!(name.place.say("several copies cannot have one `container_name`: remove it"));
    }
    Ok(copies)
}

fn environment(service: &YamlNode, reader: &mut Reader) -> Result<Environment> {
    let (mut own, mut unset) = (Environment::new(), Vec::new());
    if let Some(Value::Map(entries)) = service.get("environment").map(|node| &node.value) {
        for (name, node) in entries {
            // A name with no value takes that of the project, or is unset.
            match node
                .as_text()
                .map(str::to_owned)
                .or_else(|| node.place.origin.variables.get(name))
            {
                Some(value) => {
                    reader.spend(value.len()).map_err(|error| node.place.fault(error))?;
                    own.insert(name.clone(), value);
                }
                None => unset.push(name),
            }
        }
    }
    let outer = Variables { outer: Some(service.place.origin.variables.clone()), own };
    let mut found = Environment::new();
    for entry in service.items("env_file") {
        let (file, place) = (entry.get("path").unwrap_or(entry).location()?, &entry.place);
        if entry.flag_at("required") == Some(false) && !file.path.exists() {
            continue;
        }
        let text = reader.text(&file).map_err(|error| place.fault(error))?;
        if entry.text_at("format") == Some("raw") {
            let pairs = text.lines().filter_map(|line| line.trim_start().split_once('='));
            found.extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
        } else {
            dotenv::read(&text, &file, &outer, &mut found, reader)
                .map_err(|error| place.fault(error))?;
        }
    }
    for name in unset {
        found.remove(name);
    }
    found.extend(outer.own);
    Ok(found)
}

struct Service<'a> {
    node: &'a YamlNode,
    host: &'a TargetHost,
    image: Image,
    environment: Environment,
}

impl Service<'_> {
    /// Where a key, a flag or a variable is written, or else where the service begins.
    fn place_of(&self, setting: &str) -> &Position {
        let plain = |text: &str| text.replace('_', "-");
        let command = self.node.items("entrypoint").iter().chain(self.node.items("command"));
        let in_command = || {
            command.rev().find(|word| {
                word.as_text().is_some_and(|text| plain(text).contains(&plain(setting)))
            })
        };
        let in_file =
            || self.node.get("env_file").filter(|_| self.environment.contains_key(setting));
        let node = self.node.get(setting).or_else(in_command);
        let node = node.or_else(|| self.node.get("environment")?.get(setting)).or_else(in_file);
        &node.unwrap_or(self.node).place
    }

    fn warn(&self, near: &str, message: &str, remarks: &mut Remarks) {
        remarks.warnings.push(self.place_of(near).say(message));
    }

    fn requests(&self, remarks: &mut Remarks) -> Result<Vec<Given>> {
        let mut requests = devices::requests(self.node, self.host, remarks)?;
        if requests.is_empty() && self.node.text_at("runtime") == Some("nvidia") {
            // CUDA's images set it to `all`.
            match self.environment.get(NVIDIA_VISIBLE).map_or("all", |list| list.trim()) {
                "" | "none" | "void" => {}
                list => {
                    let list = list.replace("nvidia.com/gpu=", "");
                    requests.push(devices::listed(
                        &list,
                        self.place_of(NVIDIA_VISIBLE),
                        self.host,
                        remarks,
                    )?);
                }
            }
        }
        requests.retain(|given| *given != Given::NONE);
        Ok(requests)
    }

    /// `entrypoint` and `command`, and what is amiss in how they are written.
    fn words(&self) -> Result<(Vec<String>, Vec<String>)> {
        let (mut all, mut slips) = (Vec::new(), Vec::new());
        for (key, node) in
            ["entrypoint", "command"].into_iter().filter_map(|key| Some((key, self.node.get(key)?)))
        {
            if let Value::List(items) = &node.value {
                for item in items {
                    let word = item.string()?;
                    let flag = word.trim().split('=').next().unwrap_or_default();
                    if flag.starts_with("--") && flag.contains(' ') {
                        slips.push(item.place.say("a flag and its value are one item, which the server refuses: make them two, or join them with ="));
                    }
                    all.push(word.to_owned());
                }
                continue;
            }
            let (words, is_cut) =
                shell::split(node.string()?).map_err(|error| node.place.fault(error))?;
            if is_cut {
                slips.push(node.place.say(format!("no shell reads `{key}`, and Compose drops all from the first ; & | < or >: use sh -c '...'")));
            }
            let is_stray = |word: &String| {
                word == "#" || word.starts_with([' ', '\n']) && word.split_whitespace().count() < 2
            };
            if words.iter().any(is_stray) {
                slips.push(node.place.say(format!("no shell reads `{key}`, so a # comment or a \\ at a line's end reaches the server: remove it")));
            }
            all.extend(words);
        }
        Ok((all, slips))
    }

    /// None unless it starts one known server. That is worth a warning if it has GPUs.
    fn launch(&self, has_gpus: bool, remarks: &mut Remarks) -> Result<Option<(Server, Program)>> {
        let (words, slips) = self.words()?;
        let is_server = |words: &[String]| Server::of_command(words).is_some();
        let mut programs =
            match shell::programs(&words, &self.environment, !self.image.is_official, is_server) {
                Ok(programs) => programs,
                Err(_) if !has_gpus => Vec::new(),
                Err(error) => bail!(self.place_of("command").say(error)),
            };
        if has_gpus {
            remarks.warnings.extend(slips);
            if self.image.is_official
                && self.image.server != Some(Server::Sglang)
                && self.node.get("entrypoint").is_none()
                && words.first().is_some_and(|word| shell::is_shell(word))
            {
                self.warn("command", "its image hands the command to the server, not to a shell: put the shell in `entrypoint`", remarks);
            }
        }
        if programs.len() > 1 {
            self.warn(
                "command",
                "it starts more than one server, so it is left out: give each a service",
                remarks,
            );
            return Ok(None);
        }
        if let Some(program) = programs.pop() {
            return Ok(Server::of_command(&program.words).map(|server| (server, program)));
        }
        let has_own_program = self.node.get("entrypoint").is_some()
            || self.image.server == Some(Server::Sglang)
            || !self.image.is_official && words.first().is_some_and(|word| !word.starts_with('-'));
        let Some(server) =
            self.image.server.filter(|_| has_gpus || self.image.is_official && !has_own_program)
        else {
            if has_gpus {
                let message =
                    "it has GPUs and is none of vLLM, SGLang and TGI, so its memory is left out";
                remarks.warnings.push(self.node.place.say(message));
            }
            return Ok(None);
        };
        let is_script = words.windows(2).any(|pair| shell::is_shell(&pair[0]) && pair[1] == "-c");
        let program = Program { words, environment: self.environment.clone() };
        let launch = Launch { server, program, place_of: &|_| &self.node.place };
        // A script may hand its arguments on to the server, but `sh -c` runs only the first.
        if has_own_program && (is_script || !launch.has_fraction()) {
            let message = format!(
                "its command does not show how {} is started, so its memory is left out",
                server.name()
            );
            self.warn("entrypoint", &message, remarks);
            return Ok(None);
        }
        Ok(Some((server, launch.program)))
    }

    /// None, with a warning, if they cannot be told.
    fn gpus(
        &self,
        launch: &Launch,
        requests: &[Given],
        remarks: &mut Remarks,
    ) -> Result<Option<Vec<GpuId>>> {
        let Some(width) = launch.width(remarks)? else { return Ok(None) };
        let variable = |name: &str| launch.program.environment.get(name).map(String::as_str);
        let visible = variable(CUDA_VISIBLE);
        if visible.is_some_and(|list| list.contains(UNKNOWN)) {
            self.warn(
                CUDA_VISIBLE,
                "CUDA_VISIBLE_DEVICES is known only in the container, so it is left out",
                remarks,
            );
            return Ok(None);
        }
        let is_card_file = |source: &str| {
            ["/dev/nvidia", "/dev/kfd", "/dev/dri"].iter().any(|start| source.starts_with(start))
        };
        if requests.is_empty()
            && devices::sources(self.node).any(|(source, _)| is_card_file(source))
        {
            self.warn(
                "devices",
                "its GPUs are given as device files, so it is left out: use `gpus` or a CDI name",
                remarks,
            );
            return Ok(None);
        }
        let used = |given: &Given, width: usize| devices::used(given, visible, width, self.host);
        let last = requests.last().filter(|last| used(last, width).is_ok());
        if requests.len() > 1 {
            let planned =
                if last.is_some() { "the last is planned" } else { "they are planned together" };
            let message = format!(
                "it has {} requests for GPUs, of which Docker may keep only the last; {planned}: make them one, or tag the list !override",
                requests.len()
            );
            remarks.warnings.push(self.node.place.say(message));
        }
        let given = last.cloned().unwrap_or_else(|| Given::union(requests.to_vec()));
        let gpus = used(&given, width).map_err(|error| self.place_of(CUDA_VISIBLE).fault(error))?;

        let (inside, mut doubts) = (given.ids(self.host), Vec::new());
        let picks_by_order =
            gpus.len() < inside.len() && !visible.is_some_and(|list| list.contains('-'));
        let mut models = inside.iter().filter_map(|id| self.host.device(id)?.name.as_ref());
        let is_mixed = models.next().is_some_and(|first| models.any(|model| model != first));
        if picks_by_order && inside.iter().any(GpuId::is_uuid) {
            doubts.push("which of its GPUs it takes depends on the host's order, which UUIDs do not tell: plan on the host");
        }
        if picks_by_order && is_mixed && variable("CUDA_DEVICE_ORDER") != Some("PCI_BUS_ID") {
            doubts.push("its GPUs are not alike, and CUDA puts the fastest first: set CUDA_DEVICE_ORDER=PCI_BUS_ID");
        }
        if launch.server == Server::Tgi
            && launch.setting(SHARDS).is_none()
            && used(&given, 2).is_ok()
        {
            doubts.push("it is planned on one GPU, but TGI may spread over all that it sees: give --num-shard");
        }
        remarks.warnings.extend(doubts.into_iter().map(|doubt| self.node.place.say(doubt)));
        if given == Given::All && self.host.count.is_none() && gpus != [GpuId::card(0)] {
            let note = "it is given all GPUs, and the host is taken to have enough: check with --host-gpus N";
            remarks.notes.push(self.node.place.say(note));
        }
        Ok(Some(gpus))
    }
}
