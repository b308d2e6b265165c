//! Recognises the model servers, and reads their memory share and GPU count from their flags.

use anyhow::{Result, bail};

use super::host::MAX_GPUS;
use super::plan::Fraction;
use super::shell::{Program, UNKNOWN, base_name};
use super::yaml::YamlPosition;
use super::{Remarks, quoted};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModelServer {
    Vllm,
    Sglang,
    Tgi,
}

/// The spellings of one setting: flags, and perhaps a variable that stands in for them.
type Spellings = &'static [&'static str];

impl ModelServer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Vllm => "vLLM",
            Self::Sglang => "SGLang",
            Self::Tgi => "TGI",
        }
    }

    pub fn of_command(words: &[String]) -> Option<Self> {
        words.iter().enumerate().find_map(|(at, word)| {
            let serves = words.get(at + 1).is_some_and(|next| next == "serve");
            let module = word.strip_prefix("-m").unwrap_or(word).replace('/', ".");
            match base_name(word) {
                "vllm" | "vllm.entrypoints.cli.main" if serves => Some(Self::Vllm),
                "sglang" if serves => Some(Self::Sglang),
                "text-generation-launcher" | "tgi-entrypoint.sh" => Some(Self::Tgi),
                _ if module.contains("vllm.entrypoints.") && module.contains("api_server") => {
                    Some(Self::Vllm)
                }
                _ => module.contains("sglang.launch_server").then_some(Self::Sglang),
            }
        })
    }

    fn fraction(self) -> Spellings {
        match self {
            Self::Vllm => &["--gpu-memory-utilization", "--device-memory-utilization"],
            Self::Sglang => &["--mem-fraction-static"],
            Self::Tgi => &["--cuda-memory-fraction", "CUDA_MEMORY_FRACTION"],
        }
    }

    fn parallel_sizes(self) -> &'static [Spellings] {
        match self {
            Self::Vllm => &[
                &["--tensor-parallel-size", "-tp"],
                &["--pipeline-parallel-size", "-pp"],
                &["--data-parallel-size", "-dp"],
            ],
            Self::Sglang => &[
                &["--tp-size", "--tp", "--tensor-parallel-size"],
                &["--pp-size", "--pipeline-parallel-size"],
                &["--dp-size", "--dp", "--data-parallel-size"],
            ],
            Self::Tgi => &[SHARDS],
        }
    }
}

/// Flags that begin like this take no value.
const SWITCHES: [&str; 5] = ["--enable", "--disable", "--enforce", "--no-", "--trust"];
/// The index of the data parallel size in `Server::parallel_sizes`, for vLLM and SGLang.
const DATA_PARALLEL: usize = 2;
const NODES: Spellings = &["--nnodes"];
const LOCAL_COPIES: Spellings = &["--data-parallel-size-local", "-dpl"];
pub const SHARDS: Spellings = &["--num-shard", "NUM_SHARD"];

pub struct Image {
    pub server: Option<ModelServer>,
    /// True for the server project's own image, even if it comes from a mirror.
    pub is_official: bool,
    /// True if the image is built for CPUs, or for another vendor's accelerators.
    pub is_not_for_nvidia: bool,
    /// True if the image's name or tag says that it is built for AMD's ROCm.
    pub is_for_amd: bool,
    /// The N of vLLM 0.N.
    pub vllm_release: Option<u32>,
}

impl Image {
    pub fn read(reference: &str) -> Self {
        let is_for_amd = reference.split(['/', '-', ':', '_']).any(|part| part.starts_with("rocm"));
        let reference = base_name(reference.split('@').next().unwrap_or_default());
        let (name, tag) = reference.split_once(':').unwrap_or((reference, ""));
        let known = [
            ("vllm", "vllm-openai", ModelServer::Vllm),
            ("sglang", "sglang", ModelServer::Sglang),
            ("text-generation-inference", "text-generation-inference", ModelServer::Tgi),
        ];
        let known = known.into_iter().find(|(part, ..)| name.contains(part));
        let release = if name.contains("vllm") {
            // The tags of AMD's own images are like `rocm6.4.1_vllm_0.10.1_20250909`.
            let in_amds_tag = || Some(tag.split_once("_vllm_0.")?.1);
            tag.trim_start_matches('v').strip_prefix("0.").or_else(in_amds_tag)
        } else {
            None
        };
        Self {
            server: known.map(|(.., server)| server),
            is_official: known
                .is_some_and(|(_, official, _)| name.trim_end_matches("-rocm") == official),
            is_for_amd,
            is_not_for_nvidia: reference.split(['-', ':', '_']).any(|part| {
                ["cpu", "rocm", "xpu", "tpu", "gaudi", "neuron"]
                    .iter()
                    .any(|kind| part.starts_with(kind))
            }),
            vllm_release: release
                .and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()),
        }
    }
}

/// A server as a service starts it.
pub struct Launch<'a> {
    pub server: ModelServer,
    pub program: Program,
    /// Finds the line that has a flag or a variable.
    pub position_of: &'a dyn Fn(&str) -> &'a YamlPosition,
}

impl Launch<'_> {
    /// Gives the last spelling of the setting that was used, with its value.
    pub fn setting(&self, spellings: Spellings) -> Option<(&'static str, &str)> {
        let words = &self.program.words;
        let flag = words.iter().enumerate().rev().find_map(|(at, word)| {
            let next =
                words.get(at + 1).map(|next| next.trim()).filter(|next| !next.starts_with("--"));
            let (flag, value) =
                word.trim().split_once('=').unwrap_or((word.trim(), next.unwrap_or_default()));
            let flag = flag.replace('_', "-");
            // Python's argparse accepts an abbreviated flag. A one-word flag may be a different
            // flag, so it must match exactly.
            let may_be_abbreviated = self.server != ModelServer::Tgi
                && flag.trim_matches('-').contains('-')
                && !flag.ends_with("-size");
            let matches_flag = |spelling: &&&str| {
                **spelling == flag || (may_be_abbreviated && spelling.starts_with(&flag))
            };
            Some((*spellings.iter().find(matches_flag)?, value))
        });
        let variable =
            |name: &&'static str| Some((*name, self.program.environment.get(*name)?.as_str()));
        flag.or_else(|| spellings.iter().find_map(variable))
    }

    pub fn has_fraction(&self) -> bool {
        self.setting(self.server.fraction()).is_some()
    }

    fn warn(&self, near: &str, message: String, remarks: &mut Remarks) {
        remarks.warnings.push((self.position_of)(near).locate(message));
    }

    /// Gives the share that one copy takes of each of its GPUs. If that is unknown, this warns and
    /// gives None.
    pub fn fraction(&self, image: &Image, remarks: &mut Remarks) -> Result<Option<Fraction>> {
        let share_flag = self.server.fraction()[0];
        let has_config = self.server != ModelServer::Tgi && self.setting(&["--config"]).is_some();
        if has_config {
            let message = "sgpu does not read the --config file, which may set the share or \
                the parallel sizes: give them as flags";
            self.warn("--config", message.to_owned(), remarks);
        }
        let given = self
            .setting(self.server.fraction())
            .map(|(flag, value)| self.read_fraction(flag, value, remarks))
            .transpose()?;
        if let Some((flag, _)) = self.setting(&["--kv-cache-memory-bytes", "--kv-cache-memory"]) {
            let message = format!("with {flag} vLLM ignores {share_flag}, so its share is unknown");
            self.warn(flag, message, remarks);
            return Ok(None);
        }
        if given.is_some() || has_config {
            return Ok(given.flatten());
        }
        Ok(self.default_fraction(image, remarks))
    }

    /// True if a word that only the container knows, such as `$(cat flags)`, could be a flag.
    fn may_hide_flags(&self) -> bool {
        self.program.words.windows(2).any(|pair| {
            let is_switch = SWITCHES.iter().any(|start| pair[0].starts_with(start));
            let takes_value = (pair[0].starts_with('-') && !is_switch) || pair[0] == "serve";
            pair[1] == UNKNOWN.to_string() && !takes_value
        })
    }

    /// Gives the share that the server takes when no flag sets it.
    fn default_fraction(&self, image: &Image, remarks: &mut Remarks) -> Option<Fraction> {
        let flag = self.server.fraction()[0];
        let mut warn = |cause: &str| self.warn(flag, format!("{cause}: give {flag}"), remarks);
        if self.may_hide_flags() {
            warn("some of its flags are known only in the container, so its share is unknown");
            return None;
        }
        match (self.server, image.vllm_release) {
            (ModelServer::Sglang, _) => {
                warn("SGLang chooses its share when it starts, so the share is unknown");
                None
            }
            (ModelServer::Vllm, Some(..20)) => Some(Fraction::percent(90)),
            (ModelServer::Vllm, Some(20..34)) => Some(Fraction::percent(92)),
            (ModelServer::Vllm, Some(_)) | (ModelServer::Tgi, _) => Some(Fraction::WHOLE),
            (ModelServer::Vllm, None) => {
                warn(
                    "its image tag names no vLLM release, so sgpu assumes the newest default, 1.0",
                );
                Some(Fraction::WHOLE)
            }
        }
    }

    fn read_fraction(
        &self,
        flag: &str,
        value: &str,
        remarks: &mut Remarks,
    ) -> Result<Option<Fraction>> {
        if value.contains(UNKNOWN) {
            let message = format!("{flag} is known only in the container, so its share is unknown");
            self.warn(flag, message, remarks);
            return Ok(None);
        }
        match Fraction::parse(value).filter(|number| *number > Fraction::NONE) {
            Some(number) if number <= Fraction::WHOLE => Ok(Some(number)),
            Some(number) if number <= Fraction::WHOLE.times(100) => {
                let share = number.hundredth();
                let server = self.server.name();
                let message = format!(
                    "{number} is read as {number}%, but {server} refuses values above 1; \
                     write {share}"
                );
                self.warn(flag, message, remarks);
                Ok(Some(share))
            }
            _ => bail!(self.bad_value_message(
                flag,
                value,
                "a fraction above 0 and up to 1, such as 0.45"
            )),
        }
    }

    fn bad_value_message(&self, flag: &str, value: &str, wanted: &str) -> String {
        let given = if value.is_empty() {
            "has no value".to_owned()
        } else {
            format!("cannot be {}", quoted(value))
        };
        (self.position_of)(flag).locate(format!("{flag} {given}: give {wanted}"))
    }

    /// Gives the number of GPUs that the server takes. If it is unknown which GPUs those are, this
    /// warns and gives None.
    pub fn gpu_count(&self, remarks: &mut Remarks) -> Result<Option<usize>> {
        if let Some((flag, _)) = self.setting(&["--device-ids", "--base-gpu-id", "--gpu-id-step"]) {
            let message = format!(
                "it picks its GPUs with {flag}, which sgpu does not read, so it is left out"
            );
            self.warn(flag, message, remarks);
            return Ok(None);
        }
        let mut sizes = self.server.parallel_sizes().to_vec();
        // With this flag, SGLang's data parallel ranks lie within its tensor parallel ranks.
        if self.server == ModelServer::Sglang && self.setting(&["--enable-dp-attention"]).is_some()
        {
            sizes.truncate(DATA_PARALLEL);
        }
        // Only this host's part of a server that spans several is planned.
        if self.server == ModelServer::Vllm && self.setting(LOCAL_COPIES).is_some() {
            sizes[DATA_PARALLEL] = LOCAL_COPIES;
        } else {
            sizes.push(NODES);
        }
        let mut gpu_count: usize = 1;
        for (flag, value) in sizes.iter().filter_map(|size| self.setting(size)) {
            if value.contains(UNKNOWN) {
                let message = format!("{flag} is known only in the container, so it is left out");
                self.warn(flag, message, remarks);
                return Ok(None);
            }
            match value.trim().parse::<u32>() {
                Ok(nodes @ 1..) if NODES.contains(&flag) => {
                    gpu_count = gpu_count.div_ceil(nodes as usize)
                }
                Ok(0) if LOCAL_COPIES.contains(&flag) => {
                    let message = format!("with {flag} 0 it runs no model here, so it is left out");
                    self.warn(flag, message, remarks);
                    return Ok(None);
                }
                Ok(size @ 1..=MAX_GPUS) => gpu_count *= size as usize,
                _ => bail!(self.bad_value_message(flag, value, "a number of GPUs, 1 or more")),
            }
        }
        Ok(Some(gpu_count))
    }
}
