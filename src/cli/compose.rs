//! `sgpu compose`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::flags::Output;
use super::{print_message, warn};
use crate::compose::{self, FitStatus, MAX_GPUS, PlanRequest, Remarks, TargetHost};
use crate::config::Config;
use crate::gpu::{self, GpuListing};
use crate::model::Coverage;
use crate::query::local_gpus;
use crate::render;
use crate::sys::amd_aliases;

#[derive(clap::Args)]
pub struct Args {
    /// Files to read, like `docker compose -f`; - is standard input [default: as Compose finds
    /// them]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Plan for another host, which has this many GPUs
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(..=i64::from(MAX_GPUS)))]
    host_gpus: Option<u32>,
    /// Exit with 1 if a GPU is over-allocated or there is a warning
    #[arg(long)]
    check: bool,
    /// Include the services of this profile [default: COMPOSE_PROFILES]
    #[arg(long, value_name = "NAME")]
    profile: Vec<String>,
    /// Take variables from this file instead of .env
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let mut remarks = Remarks::default();
    let host =
        args.host_gpus.map_or_else(|| this_host(config, &mut remarks), TargetHost::with_count);
    let environment = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let request = PlanRequest {
        files: &args.files,
        env_files: &args.env_file,
        profiles: &args.profile,
        environment: environment.collect(),
    };
    let plan = compose::plan(request, &host, &mut remarks);
    for note in &remarks.notes {
        print_message(&format!("note: {note}"));
    }
    warn(remarks.warnings.clone());
    let plan = plan?;
    let printed = args.output.print(config.timezone, &Coverage::default(), |printer| {
        render::views::compose::print(printer, &plan, &remarks)
    });
    // The check comes before a printing error, so that a closed pipe does not hide its result.
    if args.check {
        let over: Vec<String> =
            plan.with_status(FitStatus::Over).map(|gpu| gpu.id.to_string()).collect();
        ensure!(
            over.is_empty(),
            "the check failed: over-allocated: GPU {}. Lower the shares of the services on it, or move \
             one to another GPU",
            over.join(", ")
        );
        ensure!(remarks.warnings.is_empty(), "the check failed: see the warnings above");
    }
    printed
}

/// A machine without GPUs is normal for this command, so the drivers' errors are not shown.
fn this_host(config: &Config, remarks: &mut Remarks) -> TargetHost {
    let GpuListing { gpus: cards, warnings } = local_gpus::this_machine(config);
    if !cards.is_empty() || gpu::machine_has_gpus() {
        remarks.notes.extend(warnings);
    }
    let mut host = TargetHost::with_cards(&cards);
    if host.has_amd() {
        host.amd_aliases = amd_aliases::read();
        host.rocm_order = gpu::render_nodes_in_rocm_order();
    }
    host
}
