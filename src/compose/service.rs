//! Reads which GPUs one service uses, and how much of their memory.

use anyhow::{Result, bail, ensure};

use super::devices::{self, DeviceRequests, GivenGpus};
use super::files::ProjectReader;
use super::host::{GpuId, TargetHost};
use super::plan::{MemoryReservation, PlacedService};
use super::server::{Image, Launch, ModelServer, SHARDS};
use super::shell::{self, Program, SplitCommand, UNKNOWN, UnsetVariable};
use super::variables::{EnvironmentVariables, Variables};
use super::yaml::{YamlNode, YamlPosition, YamlValue};
use super::{Remarks, amd, dotenv, quoted};
use crate::model::Vendor;
use crate::model::amd_access::{AMD_RUNTIME, AMD_VISIBLE_DEVICES};

const CUDA_VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const NVIDIA_VISIBLE: &str = "NVIDIA_VISIBLE_DEVICES";

/// The GPUs that a service is given. A server uses only one make.
struct ServiceGpus {
    vendor: Vendor,
    /// No request is empty. All the ways to ask for AMD's GPUs count as one request.
    requests: Vec<GivenGpus>,
    /// This is a warning that says why the GPUs are unknown. The request is then for all of them.
    why_unknown: Option<String>,
}

/// Gives None for a service that has nothing to do with GPUs, and an error if it cannot start.
pub fn read(
    name: String,
    node: &YamlNode,
    host: &TargetHost,
    reader: &mut ProjectReader,
    remarks: &mut Remarks,
) -> Result<Option<PlacedService>> {
    let copies = copies(node)?;
    if copies == 0 {
        return Ok(None);
    }
    let service = ComposeService {
        node,
        host,
        image: Image::read(node.text_at("image").unwrap_or_default()),
        environment: environment(node, reader)?,
    };
    let ServiceGpus { vendor, mut requests, why_unknown } = service.given_gpus(remarks)?;
    let position_of = |setting: &str| service.position_of(setting);
    let launch = service.launch(&requests, remarks)?;
    let launch =
        launch.map(|(server, program)| Launch { server, program, position_of: &position_of });
    let is_privileged = node.flag_at("privileged") == Some(true);
    let expects_gpus = match vendor {
        Vendor::Amd if service.image.is_for_amd => {
            host.has_amd() || (is_privileged && !host.is_measured())
        }
        _ => !service.image.is_not_for_nvidia,
    };
    if requests.is_empty() && (launch.is_none() || !expects_gpus) {
        return Ok(None);
    }
    ensure!(
        node.get("image").or(node.get("build")).is_some(),
        node.position.locate(
            "it has neither `image` nor `build`: is a file missing that this one overrides?"
        )
    );
    if let Some(warning) = why_unknown.filter(|_| !is_privileged || !host.has_amd()) {
        remarks.warnings.push(warning);
        return Ok(Some(PlacedService::LeftOut(name, GivenGpus::union(requests))));
    }
    if is_privileged {
        service.warn(
            "privileged",
            "it is privileged, so it sees every GPU whatever it asks for: the plan assumes that",
            remarks,
        );
        requests = vec![GivenGpus::all_of(vendor, host)];
    }
    let given = GivenGpus::union(requests.clone());
    let Some(launch) = launch else { return Ok(Some(PlacedService::LeftOut(name, given))) };
    let fraction = launch.fraction(&service.image, remarks)?;
    let gpus = match vendor {
        Vendor::Nvidia => service.nvidia_gpus(&launch, &requests, remarks)?,
        Vendor::Amd => service.amd_gpus(&launch, &given, remarks)?,
    };
    let Some(gpus) = gpus else {
        return Ok(Some(PlacedService::LeftOut(name, given)));
    };
    let counts_other_servers =
        launch.server == ModelServer::Vllm && matches!(service.image.vllm_release, Some(7 | 8));
    let warning_if_shared = counts_other_servers.then(|| {
        service.position_of("image").locate(
            "it shares a GPU, and vLLM 0.7 and 0.8 are reported to count other servers' memory \
             against their own share: use a later release",
        )
    });
    Ok(Some(PlacedService::Planned(MemoryReservation {
        name,
        server: launch.server.name(),
        vendor,
        copies,
        fraction: fraction.map(|fraction| fraction.times(copies)),
        gpus,
        can_move: !is_privileged,
        warning_if_shared,
        given,
    })))
}

fn copies(service: &YamlNode) -> Result<u32> {
    let read = |key: &str| {
        let Some(node) = service.get(key) else { return Ok(None) };
        let text = node.as_text().unwrap_or_default();
        let error = || {
            node.position.error(format!("`{key}` cannot be {}: give a whole number", quoted(text)))
        };
        text.parse::<u32>().map(Some).map_err(|_| error())
    };
    let copies = match (read("scale")?, read("deploy.replicas")?) {
        (Some(scale), Some(replicas)) if scale != replicas => {
            let message =
                format!("`scale` is {scale}, but `deploy.replicas` is {replicas}: keep one");
            bail!(service.position.locate(message))
        }
        (scale, replicas) => scale.or(replicas).unwrap_or(1),
    };
    if copies > 1
        && let Some(name) = service.get("container_name")
    {
        let message = format!("its {copies} copies cannot share one `container_name`: remove it");
        bail!(name.position.locate(message));
    }
    Ok(copies)
}

fn environment(service: &YamlNode, reader: &mut ProjectReader) -> Result<EnvironmentVariables> {
    let mut values = EnvironmentVariables::new();
    let mut unset = Vec::new();
    if let Some(YamlValue::Map(entries)) = service.get("environment").map(|node| &node.value) {
        for (name, node) in entries {
            // A name with no value takes the project's value. If the project has none, it is unset.
            match node
                .as_text()
                .map(str::to_owned)
                .or_else(|| node.position.origin.variables.get(name))
            {
                Some(value) => {
                    reader.count_bytes(value.len()).map_err(|error| node.position.error(error))?;
                    values.insert(name.clone(), value);
                }
                None => unset.push(name),
            }
        }
    }
    let outer = Variables { outer: Some(service.position.origin.variables.clone()), values };
    let mut found = EnvironmentVariables::new();
    for entry in service.items("env_file") {
        let file = entry.get("path").unwrap_or(entry).location()?;
        let position = &entry.position;
        if entry.flag_at("required") == Some(false) && !file.path.exists() {
            continue;
        }
        let text = reader.text(&file).map_err(|error| position.error(error))?;
        if entry.text_at("format") == Some("raw") {
            let pairs = text.lines().filter_map(|line| line.trim_start().split_once('='));
            found.extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
        } else {
            dotenv::read(&text, &file, &outer, &mut found, reader)
                .map_err(|error| position.error(error))?;
        }
    }
    for name in unset {
        found.remove(name);
    }
    found.extend(outer.values);
    Ok(found)
}

struct ComposeService<'a> {
    node: &'a YamlNode,
    host: &'a TargetHost,
    image: Image,
    environment: EnvironmentVariables,
}

impl ComposeService<'_> {
    /// Gives the line on which a key, a flag or a variable is written, or else where the service
    /// begins.
    fn position_of(&self, setting: &str) -> &YamlPosition {
        let with_hyphens = |text: &str| text.replace('_', "-");
        let command = self.node.items("entrypoint").iter().chain(self.node.items("command"));
        let in_command = || {
            command.rev().find(|word| {
                word.as_text()
                    .is_some_and(|text| with_hyphens(text).contains(&with_hyphens(setting)))
            })
        };
        let in_file = || {
            if self.environment.contains_key(setting) { self.node.get("env_file") } else { None }
        };
        let node = self.node.get(setting).or_else(in_command);
        let node = node.or_else(|| self.node.get("environment")?.get(setting)).or_else(in_file);
        &node.unwrap_or(self.node).position
    }

    fn warn(&self, near: &str, message: &str, remarks: &mut Remarks) {
        remarks.warnings.push(self.position_of(near).locate(message));
    }

    /// Gives the make that a request means if it names no driver. The host decides, if it is known.
    fn default_vendor(&self) -> Vendor {
        let is_amd = if self.host.is_measured() {
            self.host.has_only_amd()
        } else {
            self.image.is_for_amd || self.node.text_at("runtime") == Some(AMD_RUNTIME)
        };
        if is_amd { Vendor::Amd } else { Vendor::Nvidia }
    }

    fn given_gpus(&self, remarks: &mut Remarks) -> Result<ServiceGpus> {
        let DeviceRequests { nvidia, amd: mut access } =
            devices::requests(self.node, self.default_vendor(), self.host, remarks)?;
        let nvidia = self.with_nvidia_runtime(nvidia, remarks)?;
        if self.node.text_at("runtime") == Some(AMD_RUNTIME) {
            let list = self.environment.get(AMD_VISIBLE_DEVICES);
            access.runtime_list = Some(list.cloned().unwrap_or_default());
        }
        let asks_for_amd = access.names_amd() || !access.requests.is_empty();
        let is_amd = if nvidia.is_empty() {
            asks_for_amd || self.image.is_for_amd || self.host.has_only_amd()
        } else {
            asks_for_amd && self.image.is_for_amd
        };
        if !is_amd {
            return Ok(ServiceGpus { vendor: Vendor::Nvidia, requests: nvidia, why_unknown: None });
        }
        let has_list = self.environment.contains_key(AMD_VISIBLE_DEVICES);
        let position = self.position_of(if has_list { AMD_VISIBLE_DEVICES } else { "devices" });
        let (requests, why_unknown) = match amd::given(&access, position, self.host, remarks) {
            Ok(given) if given == GivenGpus::NONE => (Vec::new(), None),
            Ok(given) => (vec![given], None),
            Err(why) => {
                (vec![GivenGpus::all_of(Vendor::Amd, self.host)], Some(position.locate(why)))
            }
        };
        Ok(ServiceGpus { vendor: Vendor::Amd, requests, why_unknown })
    }

    fn with_nvidia_runtime(
        &self,
        mut requests: Vec<GivenGpus>,
        remarks: &mut Remarks,
    ) -> Result<Vec<GivenGpus>> {
        if requests.is_empty() && self.node.text_at("runtime") == Some("nvidia") {
            // CUDA's images set the variable to `all`.
            match self.environment.get(NVIDIA_VISIBLE).map_or("all", |list| list.trim()) {
                "" | "none" | "void" => {}
                list => {
                    let list = list.replace("nvidia.com/gpu=", "");
                    requests.push(devices::listed(
                        &list,
                        self.position_of(NVIDIA_VISIBLE),
                        self.host,
                        remarks,
                    )?);
                }
            }
        }
        requests.retain(|given| *given != GivenGpus::NONE);
        Ok(requests)
    }

    /// Gives the words of `entrypoint` and `command`, and warnings about how they are written.
    fn to_text(&self) -> Result<(Vec<String>, Vec<String>)> {
        let mut all = Vec::new();
        let mut warnings = Vec::new();
        for key in ["entrypoint", "command"] {
            let Some(node) = self.node.get(key) else { continue };
            if let YamlValue::List(items) = &node.value {
                for item in items {
                    let word = item.string()?;
                    let flag = word.trim().split('=').next().unwrap_or_default();
                    if flag.starts_with("--") && flag.contains(' ') {
                        warnings.push(item.position.locate(
                            "a flag and its value are one item, which the server refuses: \
                             make them two items, or join them with =",
                        ));
                    }
                    all.push(word.to_owned());
                }
                continue;
            }
            let SplitCommand { words, is_cut } =
                shell::split(node.string()?).map_err(|error| node.position.error(error))?;
            if is_cut {
                warnings.push(node.position.locate(format!(
                    "`{key}` is not run by a shell, and Compose drops everything from the \
                     first ; & | < or >: use sh -c '...'"
                )));
            }
            let is_stray = |word: &String| {
                word == "#"
                    || (word.starts_with([' ', '\n']) && word.split_whitespace().count() < 2)
            };
            if words.iter().any(is_stray) {
                warnings.push(node.position.locate(format!(
                    "`{key}` is not run by a shell, so a # comment or a \\ at the end of a \
                     line reaches the server: remove it"
                )));
            }
            all.extend(words);
        }
        Ok((all, warnings))
    }

    /// Finds the one known server that the service starts. If there is none and the service has
    /// GPUs, this warns.
    fn launch(
        &self,
        requests: &[GivenGpus],
        remarks: &mut Remarks,
    ) -> Result<Option<(ModelServer, Program)>> {
        let has_gpus = !requests.is_empty();
        let unset =
            if self.image.is_official { UnsetVariable::Empty } else { UnsetVariable::Unknown };
        let (words, warnings) = self.to_text()?;
        let is_server = |words: &[String]| ModelServer::of_command(words).is_some();
        let mut programs = match shell::programs(&words, &self.environment, unset, is_server) {
            Ok(programs) => programs,
            Err(_) if !has_gpus => Vec::new(),
            Err(error) => bail!(self.position_of("command").locate(error)),
        };
        if has_gpus {
            remarks.warnings.extend(warnings);
            if self.image.is_official
                && self.image.server != Some(ModelServer::Sglang)
                && self.node.get("entrypoint").is_none()
                && words.first().is_some_and(|word| shell::is_shell(word))
            {
                self.warn(
                    "command",
                    "its image hands the command to the server, not to a shell: \
                     put the shell in `entrypoint`",
                    remarks,
                );
            }
        }
        if programs.len() > 1 {
            self.warn(
                "command",
                "it starts more than one server, so it is left out: give each its own service",
                remarks,
            );
            return Ok(None);
        }
        if let Some(program) = programs.pop() {
            return Ok(ModelServer::of_command(&program.words).map(|server| (server, program)));
        }
        Ok(self.launch_by_image(words, requests, remarks))
    }

    /// Finds the server from the image's name, for a command that names no server.
    fn launch_by_image(
        &self,
        words: Vec<String>,
        requests: &[GivenGpus],
        remarks: &mut Remarks,
    ) -> Option<(ModelServer, Program)> {
        let has_gpus = !requests.is_empty();
        let has_own_program = self.node.get("entrypoint").is_some()
            || self.image.server == Some(ModelServer::Sglang)
            || (!self.image.is_official
                && words.first().is_some_and(|word| !word.starts_with('-')));
        if !has_gpus && (has_own_program || !self.image.is_official) {
            return None;
        }
        let Some(server) = self.image.server else {
            if has_gpus {
                let message =
                    "it has GPUs and is none of vLLM, SGLang and TGI, so its memory is left out";
                remarks.warnings.push(self.node.position.locate(message));
            }
            return None;
        };
        let is_script = words.windows(2).any(|pair| shell::is_shell(&pair[0]) && pair[1] == "-c");
        let program = Program { words, environment: self.environment.clone() };
        let launch = Launch { server, program, position_of: &|_| &self.node.position };
        // A script may hand its arguments on to the server, but `sh -c` runs only the first.
        if has_own_program && (is_script || !launch.has_fraction()) {
            let message = format!(
                "its command does not show how {} is started, so its memory is left out",
                server.name()
            );
            self.warn("entrypoint", &message, remarks);
            return None;
        }
        Some((server, launch.program))
    }

    /// Gives the AMD GPUs that the server uses. If they are unknown, this warns and gives None.
    fn amd_gpus(
        &self,
        launch: &Launch,
        given: &GivenGpus,
        remarks: &mut Remarks,
    ) -> Result<Option<Vec<GpuId>>> {
        let Some(gpu_count) = launch.gpu_count(remarks)? else { return Ok(None) };
        let filters = amd::filters(&launch.program.environment);
        if let Some((name, message)) = amd::unknown_filter(given, &filters, self.host) {
            self.warn(name, &message, remarks);
            return Ok(None);
        }
        let used = |gpu_count: usize| amd::used(given, &filters, gpu_count, self.host);
        let position = self.position_of(filters.last().map_or("devices", |(name, _)| name));
        let gpus = used(gpu_count).map_err(|error| position.error(error))?;
        let order_warning = amd::order_warning(given, &filters, &gpus, self.host);
        remarks.warnings.extend(order_warning.map(|warning| self.node.position.locate(warning)));
        self.warn_of_uncertain_count(launch, given, &gpus, used(2).is_ok(), remarks);
        Ok(Some(gpus))
    }

    /// Gives the NVIDIA GPUs that the server uses. If they are unknown, this warns and gives None.
    fn nvidia_gpus(
        &self,
        launch: &Launch,
        requests: &[GivenGpus],
        remarks: &mut Remarks,
    ) -> Result<Option<Vec<GpuId>>> {
        let Some(gpu_count) = launch.gpu_count(remarks)? else { return Ok(None) };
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
        let used = |given: &GivenGpus, gpu_count: usize| {
            devices::used(given, visible, gpu_count, self.host)
        };
        let last = requests.last().filter(|last| used(last, gpu_count).is_ok());
        if requests.len() > 1 {
            let planned =
                if last.is_some() { "the last is planned" } else { "they are planned together" };
            let message = format!(
                "it has {} requests for GPUs, of which Docker may keep only the last; \
                 {planned}: make them one, or tag the list !override",
                requests.len()
            );
            remarks.warnings.push(self.node.position.locate(message));
        }
        let given = last.cloned().unwrap_or_else(|| GivenGpus::union(requests.to_vec()));
        let gpus =
            used(&given, gpu_count).map_err(|error| self.position_of(CUDA_VISIBLE).error(error))?;

        self.warn_of_cuda_order(launch, &given, &gpus, remarks);
        self.warn_of_uncertain_count(launch, &given, &gpus, used(&given, 2).is_ok(), remarks);
        Ok(Some(gpus))
    }

    /// Warns where the server might take other GPUs than the planned `gpus`.
    fn warn_of_cuda_order(
        &self,
        launch: &Launch,
        given: &GivenGpus,
        gpus: &[GpuId],
        remarks: &mut Remarks,
    ) {
        let variable = |name: &str| launch.program.environment.get(name).map(String::as_str);
        let visible = variable(CUDA_VISIBLE);
        let in_container = given.ids(self.host);
        let mut warnings = Vec::new();
        // Only a UUID has a hyphen, and a UUID names one GPU whatever the order is.
        let picks_by_order =
            gpus.len() < in_container.len() && !visible.is_some_and(|list| list.contains('-'));
        let mut models = in_container.iter().filter_map(|id| self.host.device(id)?.name.as_ref());
        let is_mixed = models.next().is_some_and(|first| models.any(|model| model != first));
        if picks_by_order && in_container.iter().any(GpuId::is_uuid) {
            warnings.push(
                "which of its GPUs it takes depends on the host's order, which UUIDs do not \
                 show: run `sgpu compose` on that host",
            );
        }
        if picks_by_order && is_mixed && variable("CUDA_DEVICE_ORDER") != Some("PCI_BUS_ID") {
            warnings.push(
                "its GPUs are different models, and CUDA puts the fastest first: \
                 set CUDA_DEVICE_ORDER=PCI_BUS_ID",
            );
        }
        remarks
            .warnings
            .extend(warnings.into_iter().map(|warning| self.node.position.locate(warning)));
    }

    /// Warns where the server might take more GPUs than the planned `gpus`, or the host have fewer.
    fn warn_of_uncertain_count(
        &self,
        launch: &Launch,
        given: &GivenGpus,
        gpus: &[GpuId],
        sees_several: bool,
        remarks: &mut Remarks,
    ) {
        if launch.server == ModelServer::Tgi && launch.setting(SHARDS).is_none() && sees_several {
            remarks.warnings.push(self.node.position.locate(
                "it is planned on one GPU, but TGI may spread over every GPU that it sees: \
                 give --num-shard",
            ));
        }
        if *given == GivenGpus::All && self.host.count.is_none() && gpus != [GpuId::card(0)] {
            let note = "it is given all GPUs, and the host is assumed to have enough: \
                check with --host-gpus N";
            remarks.notes.push(self.node.position.locate(note));
        }
    }
}
