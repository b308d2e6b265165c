//! The model servers: how each is known, and what its flags promise.

use anyhow::{Result, bail};

use super::host::MAX_GPUS;
use super::plan::Fraction;
use super::shell::{Program, UNKNOWN, base_name};
use super::yaml::Position;
use super::{Remarks, quoted};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Server {
    Vllm,
    Sglang,
    Tgi,
}

/// The spellings of one setting: flags, and perhaps a variable that stands in for them.
type Setting = &'static [&'static str];

impl Server {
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

    fn fraction(self) -> Setting {
        match self {
            Self::Vllm => &["--gpu-memory-utilization", "--device-memory-utilization"],
            Self::Sglang => &["--mem-fraction-static"],
            Self::Tgi => &["--cuda-memory-fraction", "CUDA_MEMORY_FRACTION"],
        }
    }

    fn parallel_sizes(self) -> &'static [Setting] {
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

/// How the flags that take no value begin.
const SWITCHES: [&str; 5] = ["--enable", "--disable", "--enforce", "--no-", "--trust"];
const NODES: Setting = &["--nnodes"];
const LOCAL_COPIES: Setting = &["--data-parallel-size-local", "-dpl"];
pub const SHARDS: Setting = &["--num-shard", "NUM_SHARD"];

pub struct Image {
    pub server: Option<Server>,
    /// The makers' own, perhaps through a mirror.
    pub is_official: bool,
    /// Built for processors or for other makers' GPUs.
    pub is_foreign: bool,
    /// The N of vLLM 0.N.
    pub vllm_release: Option<u32>,
}

impl Image {
    pub fn read(reference: &str) -> Self {
        let reference = base_name(reference.split('@').next().unwrap_or_default());
        let (name, tag) = reference.split_once(':').unwrap_or((reference, ""));
        let known = [
            ("vllm", "vllm-openai", Server::Vllm),
            ("sglang", "sglang", Server::Sglang),
            ("text-generation-inference", "text-generation-inference", Server::Tgi),
        ];
        let known = known.into_iter().find(|(part, ..)| name.contains(part));
        let release =
            tag.trim_start_matches('v').strip_prefix("0.").filter(|_| name.contains("vllm"));
        Self {
            server: known.map(|(.., server)| server),
            is_official: known.is_some_and(|(_, official, _)| name == official),
            is_foreign: reference.split(['-', ':', '_']).any(|part| {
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
    pub server: Server,
    pub program: Program,
    /// Finds the line that has a flag or a variable.
    pub place_of: &'a dyn Fn(&str) -> &'a Position,
}

impl Launch<'_> {
    /// The last spelling used, with its value.
    pub fn setting(&self, spellings: Setting) -> Option<(&'static str, &str)> {
        let words = &self.program.words;
        let flag = words.iter().enumerate().rev().find_map(|(at, word)| {
            let next =
                words.get(at + 1).map(|next| next.trim()).filter(|next| !next.starts_with("--"));
            let (flag, value) =
                word.trim().split_once('=').unwrap_or((word.trim(), next.unwrap_or_default()));
            let flag = flag.replace('_', "-");
            // Python's argparse takes a flag that is cut short. A single word may be another flag.
            let may_be_cut = self.server != Server::Tgi
                && flag.trim_matches('-').contains('-')
                && !flag.ends_with("-size");
            let is_it = |own: &&&str| **own == flag || (may_be_cut && own.starts_with(&flag));
            Some((*spellings.iter().find(is_it)?, value))
        });
        let variable =
            |name: &&'static str| Some((*name, self.program.environment.get(*name)?.as_str()));
        flag.or_else(|| spellings.iter().find_map(variable))
    }

    pub fn has_fraction(&self) -> bool {
        self.setting(self.server.fraction()).is_some()
    }

    fn warn<T>(&self, near: &str, message: String, remarks: &mut Remarks) -> Option<T> {
        remarks.warnings.push((self.place_of)(near).say(message));
        None
    }

    /// What one copy takes of each of its GPUs. None, with a warning, if that cannot be told.
    pub fn fraction(&self, image: &Image, remarks: &mut Remarks) -> Result<Option<Fraction>> {
        let (server, usual) = (self.server.name(), self.server.fraction()[0]);
        let has_config = self.server != Server::Tgi && self.setting(&["--config"]).is_some();
        if has_config {
            let message = "the file of --config is not read, and may set its share or parallel sizes: give them as flags";
            self.warn::<()>("--config", message.to_owned(), remarks);
        }
        let given = self
            .setting(self.server.fraction())
            .map(|given| self.read_fraction(given, remarks))
            .transpose()?;
        if let Some((flag, _)) = self.setting(&["--kv-cache-memory-bytes", "--kv-cache-memory"]) {
            let message = format!("with {flag} vLLM ignores {usual}, so its share is unknown");
            return Ok(self.warn(flag, message, remarks));
        }
        if given.is_some() || has_config {
            return Ok(given.flatten());
        }
        let may_hide_flags = self.program.words.windows(2).any(|pair| {
            let is_switch = SWITCHES.iter().any(|start| pair[0].starts_with(start));
            let takes_value = (pair[0].starts_with('-') && !is_switch) || pair[0] == "serve";
            pair[1] == UNKNOWN.to_string() && !takes_value
        });
        Ok(match (self.server, image.vllm_release) {
            _ if may_hide_flags => self.warn(usual, format!("some of its flags are known only in the container, so its share is unknown: give {usual}"), remarks),
            (Server::Sglang, _) => self.warn(usual, format!("{server} picks its share as it starts, so it is unknown: give {usual}"), remarks),
            (Server::Vllm, Some(..20)) => Some(Fraction::percent(90)),
            (Server::Vllm, Some(20..34)) => Some(Fraction::percent(92)),
            (Server::Vllm, Some(_)) | (Server::Tgi, _) => Some(Fraction::WHOLE),
            (Server::Vllm, None) => {
                let message = format!("its image's tag names no vLLM release, so the newest default, 1.0, is taken: give {usual}");
                self.warn(usual, message, remarks).or(Some(Fraction::WHOLE))
            }
        })
    }

    fn read_fraction(
        &self,
        (flag, value): (&str, &str),
        remarks: &mut Remarks,
    ) -> Result<Option<Fraction>> {
        if value.contains(UNKNOWN) {
            let message = format!("{flag} is known only in the container, so its share is unknown");
            return Ok(self.warn(flag, message, remarks));
        }
        match Fraction::parse(value).filter(|number| *number > Fraction::NONE) {
            Some(number) if number <= Fraction::WHOLE => Ok(Some(number)),
            Some(number) if number <= Fraction::WHOLE.times(100) => {
                let (share, server) = (number.hundredth(), self.server.name());
                let message = format!(
                    "{number} is read as {number}%, but {server} refuses values above 1; write {share}"
                );
                Ok(self.warn(flag, message, remarks).or(Some(share)))
            }
            _ => bail!(self.refusal(flag, value, "a fraction above 0 and up to 1, such as 0.45")),
        }
    }

    fn refusal(&self, flag: &str, value: &str, wanted: &str) -> String {
        let given = if value.is_empty() {
            "has no value".to_owned()
        } else {
            format!("cannot be {}", quoted(value))
        };
        (self.place_of)(flag).say(format!("{flag} {given}: give {wanted}"))
    }

    /// How many GPUs it takes. None, with a warning, if it cannot be told which.
    pub fn width(&self, remarks: &mut Remarks) -> Result<Option<usize>> {
        if let Some((flag, _)) = self.setting(&["--device-ids", "--base-gpu-id", "--gpu-id-step"]) {
            let message =
                format!("it picks its GPUs with {flag}, which is not followed, so it is left out");
            return Ok(self.warn(flag, message, remarks));
        }
        let mut sizes = self.server.parallel_sizes().to_vec();
        // Then SGLang's data parallel ranks lie within the tensor parallel ones.
        if self.server == Server::Sglang && self.setting(&["--enable-dp-attention"]).is_some() {
            sizes.truncate(2);
        }
        // Only this host's part of a server that spans several is planned.
        if self.server == Server::Vllm && self.setting(LOCAL_COPIES).is_some() {
            sizes[2] = LOCAL_COPIES;
        } else {
            sizes.push(NODES);
        }
        let mut width: usize = 1;
        for (flag, value) in sizes.iter().filter_map(|size| self.setting(size)) {
            if value.contains(UNKNOWN) {
                return Ok(self.warn(
                    flag,
                    format!("{flag} is known only in the container, so it is left out"),
                    remarks,
                ));
            }
            match value.trim().parse::<u32>() {
                Ok(nodes @ 1..) if NODES.contains(&flag) => width = width.div_ceil(nodes as usize),
                Ok(0) if LOCAL_COPIES.contains(&flag) => {
                    let message = format!("with {flag} 0 it runs no model here, so it is left out");
                    return Ok(self.warn(flag, message, remarks));
                }
                Ok(size @ 1..=MAX_GPUS) => width *= size as usize,
                _ => bail!(self.refusal(flag, value, "a number of GPUs, from 1 up")),
            }
        }
        Ok(Some(width))
    }
}
