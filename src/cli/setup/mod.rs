//! `sgpu setup` adds the hooks to slurm.conf, installs the daemon's unit and checks the GPU map.

mod gpu_map;
pub(super) mod unit;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use similar::{ChangeTag, TextDiff};

use super::warn;
use crate::config::Config;
use crate::model::Uid;
use crate::render::escape_control;
use crate::slurm::hook_config::{self, PlannedFile};
use crate::slurm::{Shipping, SlurmClient, conf};
use crate::sys::atomic_write::{Draft, Durability};
use crate::sys::exec::ExecError;
use crate::sys::state_dir::GPU_MAP_FILE;
use crate::sys::whoami::current_uid;

const TIMEOUT: Duration = Duration::from_secs(10);
const START: &str = "systemctl daemon-reload && systemctl enable --now sgpu";
const RESTART: &str =
    "systemctl daemon-reload && systemctl reenable sgpu && systemctl restart sgpu";

#[derive(clap::Args)]
pub struct Args {
    /// Make the changes. Without this flag they are only shown
    #[arg(long, visible_short_alias = 'y', alias = "yes")]
    apply: bool,
    /// Remove sgpu's lines from slurm.conf. The recorded data is kept
    #[arg(long)]
    undo: bool,
}

/// Prints each line with its control characters escaped.
fn print_lines(text: &str) -> io::Result<()> {
    text.split('\n').try_for_each(|line| writeln!(io::stdout(), "{}", escape_control(line)))
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let path = conf::find(&config.slurm).context(
        "this host has no slurm.conf: name it as `conf` under [slurm], or in SLURM_CONF",
    )?;
    let path = std::path::absolute(path)?;
    ensure!(
        !(args.undo && conf::is_cache(&path)),
        "this node gets slurm.conf from the controller: undo it there, with `sgpu setup --undo`"
    );
    ensure!(
        !args.apply || current_uid() == Uid::ROOT,
        "only root can change Slurm's config: use sudo"
    );
    let plan = if args.undo { plan_undo(&path)? } else { plan(&path, config)? };
    plan.show()?;
    if plan.files.is_empty() && plan.old_unit.is_none() {
        return Ok(print_lines(if args.undo {
            "There is nothing to undo."
        } else {
            "There is nothing to change. `sgpu doctor` checks the rest."
        })?);
    }
    if !args.apply {
        return Ok(print_lines("Nothing was changed. To make these changes, add --apply.")?);
    }
    if !args.undo {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&config.state_dir)
            .with_context(|| format!("cannot make {}", config.state_dir.display()))?;
    }
    plan.apply()?;
    print_lines("Done. Next:")?;
    for (step, number) in plan.next_steps.iter().zip(1..) {
        print_lines(&format!("  {number}. {}", step.replace('\n', "\n     ")))?;
    }
    Ok(())
}

#[derive(Default)]
struct SetupPlan {
    /// The files that differ from what is on disk.
    files: Vec<PlannedFile>,
    /// A unit from an earlier setup, which is to be renamed.
    old_unit: Option<PathBuf>,
    /// What is left for the admin to do afterwards.
    next_steps: Vec<String>,
}

impl SetupPlan {
    fn show(&self) -> io::Result<()> {
        if let Some(old) = &self.old_unit {
            print_lines(&format!(
                "Rename {}, which an earlier setup wrote, to {}.\n\
                 systemd would run it in place of this version's unit.\n",
                old.display(),
                unit::backup_of(old).display()
            ))?;
        }
        self.files.iter().try_for_each(show_diff)
    }

    fn apply(&self) -> Result<()> {
        if let Some(old) = &self.old_unit {
            fs::rename(old, unit::backup_of(old))
                .with_context(|| format!("cannot rename {}", old.display()))?;
        }
        self.files.iter().try_for_each(|file| {
            write(file).with_context(|| format!("cannot write {}", file.path.display()))
        })
    }
}

fn only_changed(mut files: Vec<PlannedFile>) -> Vec<PlannedFile> {
    files.retain(|file| {
        let has_text = fs::read_to_string(&file.path).is_ok_and(|text| text == file.text);
        !has_text || (file.is_program && !hook_config::can_run(&file.path))
    });
    files
}

fn plan_undo(path: &Path) -> Result<SetupPlan> {
    let next_steps = vec![
        "scontrol reconfigure".to_owned(),
        format!(
            "Only after that may sgpu-prolog and sgpu-epilog be deleted from {}.",
            path.with_file_name("").display()
        ),
    ];
    Ok(SetupPlan { files: only_changed(hook_config::undo(path)?), old_unit: None, next_steps })
}

fn plan(path: &Path, config: &Config) -> Result<SetupPlan> {
    let program = std::env::current_exe()?;
    ensure_only_root_can_change(&program)?;
    let mut plan = SetupPlan::default();
    if conf::is_cache(path) {
        warn(hook_config::what_a_configless_node_lacks(path)?);
    } else {
        let (files, shipping) = hook_changes(path, config)?;
        if !files.is_empty() {
            if let Shipping::Impossible(reason) = &shipping {
                warn([format!(
                    "the controller will not send the scripts to its configless nodes, \
                     since {reason}. You must copy them there"
                )]);
            }
            plan.next_steps = reconfigure_steps(path, &shipping);
        }
        plan.files = files;
    }
    let unit = unit::plan("/".as_ref(), &program);
    let start = if unit.to_rename.is_some() { RESTART } else { START };
    plan.next_steps.extend([format!("{start}    (on GPU nodes)"), "sgpu doctor".to_owned()]);
    plan.old_unit = unit.to_rename;
    plan.files.extend(unit.write);
    match gpu_map::plan(path, config) {
        Ok(Some(record)) => plan.files.extend(only_changed(vec![record])),
        Ok(None) => {}
        Err(error) => warn([format!("the GPU map was not checked against `slurmd -G`: {error:#}")]),
    }
    Ok(plan)
}

/// Returns the changes to slurm.conf and the two scripts, and how the scripts reach the nodes.
pub(super) fn hook_changes(path: &Path, config: &Config) -> Result<(Vec<PlannedFile>, Shipping)> {
    let client = SlurmClient::new(&config.slurm, TIMEOUT);
    let version = client.try_version().map_err(|error| match error.downcast_ref() {
        Some(ExecError::Start { .. }) => anyhow!("{error}: set `bin_dir` under [slurm]"),
        _ => error.context("cannot find out Slurm's version"),
    })?;
    let shipping = client.shipping(path, version)?;
    let program = std::env::current_exe()?;
    let target = hook_config::SetupTarget {
        version,
        ships_scripts: matches!(shipping, Shipping::Ships),
        program_folder: program.parent().unwrap_or(&program),
    };
    Ok((only_changed(hook_config::plan(path, &target)?), shipping))
}

fn reconfigure_steps(path: &Path, shipping: &Shipping) -> Vec<String> {
    let folder = path.with_file_name("");
    let folder = folder.display();
    let distribute = match shipping {
        Shipping::NotNeeded => format!(
            "Unless {folder} is shared, do the same on the controller and on EVERY node,\n\
             with GPUs or not: Slurm drains a node that lacks the scripts."
        ),
        Shipping::Ships => format!(
            "The controller sends the scripts to its configless nodes. \
             Each backup controller, and each node\n\
             that is NOT configless, needs them beside its own slurm.conf: \
             unless that is in a shared {folder},\n\
             do the same there. Slurm drains a node that lacks the scripts."
        ),
        Shipping::Impossible(_) => format!(
            "Copy sgpu-prolog and sgpu-epilog from {folder} to the same folder on EVERY node,\n\
             with GPUs or not: Slurm drains a node that lacks the scripts."
        ),
    };
    let reconfigure = "scontrol reconfigure\n\
        Do not restart any slurmd before that: Slurm drains a node whose PrologFlags\n\
        differs from the controller's.";
    vec![distribute, reconfigure.to_owned()]
}

fn ensure_only_root_can_change(program: &Path) -> Result<()> {
    for path in program.ancestors() {
        let Ok(file) = path.metadata() else { continue };
        // In a sticky folder, such as /tmp, nobody can replace another user's file. That does not
        // protect the program's own folder: the scripts search it, and on a node where the
        // program is missing, anyone could add one.
        let is_protected = file.mode() & 0o1000 != 0 && Some(path) != program.parent();
        let is_world_writable = file.mode() & 0o002 != 0 && !is_protected;
        ensure!(
            file.uid() == 0 && !is_world_writable,
            "root will run this program for every job, and others can change {}: \
             install it in /usr/local/bin, and run that one",
            path.display()
        );
    }
    Ok(())
}

fn show_diff(file: &PlannedFile) -> io::Result<()> {
    if file.path.ends_with(GPU_MAP_FILE) {
        return print_lines(&format!("Save slurmd's GPU numbers in {}.\n", file.path.display()));
    }
    let old = fs::read_to_string(&file.path).ok();
    if old.as_ref() == Some(&file.text) {
        return print_lines(&format!("Make {} executable.\n", file.path.display()));
    }
    print_lines(&format!(
        "{} {}:",
        if old.is_some() { "Change" } else { "Write" },
        file.path.display()
    ))?;
    let diff = TextDiff::from_lines(old.as_deref().unwrap_or_default(), file.text.as_str());
    for change in diff.iter_all_changes().filter(|change| change.tag() != ChangeTag::Equal) {
        let line = hook_config::without_own_comment(change.value().trim_end());
        print_lines(&format!("  {} {line}", change.tag()))?;
    }
    print_lines("")
}

/// Replaces the file by a rename, since Slurm may read it at any moment. A symbolic link is
/// followed, and the file keeps its owner. A config file also keeps its mode.
fn write(file: &PlannedFile) -> io::Result<()> {
    let path = file.path.canonicalize().unwrap_or(file.path.clone());
    let old = path.metadata().ok();
    let mode = if file.is_program { 0o755 } else { old.as_ref().map_or(0o644, |old| old.mode()) };
    let mut draft = Draft::new(&path, mode)?;
    if let Some(old) = old {
        std::os::unix::fs::fchown(&draft.file, Some(old.uid()), Some(old.gid()))?;
    }
    draft.file.write_all(file.text.as_bytes())?;
    draft.publish(Durability::Synced)
}
