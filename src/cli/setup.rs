//! `sgpu setup`.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{flags, warn};
use crate::accounting::inventory::Inventory;
use crate::accounting::mapping::GpuMap;
use crate::config::Config;
use crate::gpu::Reader;
use crate::model::{SlurmIndex, Uid, UnixMs};
use crate::output::inert;
use crate::slurm::conf::{self, Conf};
use crate::slurm::wiring::{self, Wanted};
use crate::slurm::{Client, listing};

const UNIT: &str = include_str!("../../deploy/systemd/sgpu.service");
const START: &str = "systemctl daemon-reload && systemctl enable --now sgpu";
const OWN_UNIT: &str = "/etc/systemd/system/sgpu.service";
const PACKAGED_UNIT: &str = "/usr/lib/systemd/system/sgpu.service";

#[derive(clap::Args)]
pub struct Args {
    /// Make the changes. Without it they are only shown
    #[arg(long, visible_short_alias = 'y', alias = "yes")]
    apply: bool,
    /// Take sgpu out of slurm.conf again. The records stay
    #[arg(long)]
    undo: bool,
}

fn say(text: &str) -> io::Result<()> {
    text.split('\n').try_for_each(|line| writeln!(io::stdout(), "{}", inert(line)))
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let path = conf::find(&config.slurm).context(
        "this host has no slurm.conf: name it as `conf` under [slurm], or in SLURM_CONF",
    )?;
    let path = std::path::absolute(path)?;
    let elsewhere = "this node gets slurm.conf from the controller: run `sgpu setup` there too, and copy the two scripts that it writes to the same place on every node";
    ensure!(
        !(args.undo && conf::is_cache(&path)),
        "this node gets slurm.conf from the controller: undo it there"
    );
    warn(conf::is_cache(&path).then(|| elsewhere.to_owned()));
    ensure!(
        !args.apply || flags::caller() == Uid::ROOT,
        "only root can change Slurm's config: use sudo"
    );
    let mut wanted = if args.undo { wiring::undo(&path)? } else { plan(&path, config)? };
    wanted.retain(|file| fs::read_to_string(&file.path).ok().as_ref() != Some(&file.text));
    wanted.iter().try_for_each(show)?;
    if wanted.is_empty() {
        return Ok(say(if args.undo {
            "There is nothing to undo."
        } else {
            "There is nothing to change. `sgpu doctor` checks the rest."
        })?);
    }
    if !args.apply {
        return Ok(say("Nothing was changed. To make these changes, add --apply.")?);
    }
    if !args.undo {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&config.state_dir)
            .with_context(|| format!("cannot make {}", config.state_dir.display()))?;
    }
    wanted.iter().try_for_each(|file| {
        write(file).with_context(|| format!("cannot write {}", file.path.display()))
    })?;
    let folder = path.with_file_name("");
    Ok(say(&if args.undo {
        format!(
            "Done. Run `scontrol reconfigure`. Only after that may sgpu-prolog and sgpu-epilog be deleted from {}.",
            folder.display()
        )
    } else if conf::is_cache(&path) {
        format!("Done. Next:\n  1. {START}\n  2. sgpu doctor")
    } else {
        format!(
            "Done. Next:\n  1. Unless {} is shared, do the same on the controller and on EVERY node,\n     with GPUs or not: Slurm drains a node that lacks the scripts.\n  \
             2. scontrol reconfigure\n     Restart no slurmd before that: if its PrologFlags is not the controller's, it drains.\n  \
             3. {START}    (on GPU nodes)\n  4. sgpu doctor",
            folder.display()
        )
    })?)
}

fn plan(path: &Path, config: &Config) -> Result<Vec<Wanted>> {
    let version = Client::new(&config.slurm, Duration::from_secs(10))
        .version()
        .context("cannot run squeue, to learn Slurm's version: set `bin_dir` under [slurm]")?;
    let program = std::env::current_exe()?;
    let mut folders = program.ancestors().filter_map(|each| Some((each, each.metadata().ok()?)));
    // A sticky folder, such as /tmp, lets nobody replace another's file.
    let exposed = folders
        .find(|(_, file)| {
            file.uid() != 0 || (file.mode() & 0o002 != 0 && file.mode() & 0o1000 == 0)
        })
        .map(|(each, _)| each.display());
    if let Some(exposed) = exposed {
        anyhow::bail!(
            "root will run this program for every job, and others can change {exposed}: install it in /usr/local/bin, and run that one"
        );
    }
    let mut wanted = Vec::new();
    if !conf::is_cache(path) {
        wanted = wiring::plan(path, version, program.parent().unwrap_or(&program))?;
    }
    if Path::new("/run/systemd/system").exists()
        && [PACKAGED_UNIT, OWN_UNIT].iter().all(|unit| !Path::new(unit).exists())
    {
        wanted.push(Wanted {
            path: OWN_UNIT.into(),
            text: UNIT.replace("/usr/bin/sgpu", &format!("{program:?}")),
            is_program: false,
        });
    }
    let map = gpu_map(path, config).unwrap_or_else(|error| {
        warn([format!("the GPU map was not checked against `slurmd -G`: {error:#}")]);
        None
    });
    wanted.extend(map);
    Ok(wanted)
}

/// None on a host with no GPU, and where they go by UUID.
fn gpu_map(path: &Path, config: &Config) -> Result<Option<Wanted>> {
    let conf = Conf::of(&config.slurm)?;
    let node = flags::slurm_node(config, &conf)?;
    let Some(gres) = node.map(|node| conf.gres(&node, None)).filter(|gres| !gres.gpus.is_empty())
    else {
        return Ok(None);
    };
    ensure!(flags::caller() == Uid::ROOT, "that needs root");
    let Some(files) = listing::of_slurmd(config.slurm.bin_dir.as_deref(), path)?
        .filter(|files| !files.is_empty())
    else {
        return Ok(None);
    };

    let (round, mut inventory) = (Reader::silent().first_round(), Inventory::default());
    inventory.observe(&round.cards, round.complete, &gres, UnixMs::EPOCH);

    let map = GpuMap {
        inventory: &inventory,
        conf: &gres,
        setting: &config.slurm.gpu_map,
        mig_interleaved: false,
    };
    let places: Option<Vec<Option<SlurmIndex>>> =
        files.iter().map(|file| Some(map.index_of(map.named(file)?.id))).collect();
    let in_order = |places: Vec<Option<SlurmIndex>>| {
        places.into_iter().zip(0..).all(|(own, index)| own == Some(SlurmIndex(index)))
    };
    // With no driver, gres.conf's own files still tell.
    let listed: Option<Vec<String>> =
        gres.gpus.iter().map(|gpu| Some(format!("/dev/nvidia{}", gpu.minor?))).collect();
    let agrees = places.map(in_order).or(listed
        .filter(|_| gres.detect.is_none() && config.slurm.gpu_map.is_empty())
        .map(|listed| listed == files));
    let differs = !agrees.context("the driver does not show all of its GPUs")?;
    ensure!(
        !differs || config.slurm.gpu_map.is_empty(),
        "`gpu_map` contradicts slurmd's {files:?}: correct it, or remove it"
    );
    let verdict = if differs {
        "sgpu reads gres.conf otherwise, and will follow slurmd"
    } else {
        "sgpu agrees"
    };
    say(&format!(
        "slurmd numbers this node's GPUs, from 0, as {}; {verdict}.\n",
        files.join(" ").replace("/dev/", "")
    ))?;
    let text = serde_json::to_string(&listing::Recorded::new(&gres, files, differs))? + "\n";
    Ok(Some(Wanted { path: config.state_dir.join(listing::FILE), text, is_program: false }))
}

fn show(file: &Wanted) -> io::Result<()> {
    let old = fs::read_to_string(&file.path).ok();
    say(&format!("{} {}:", if old.is_some() { "Change" } else { "Write" }, file.path.display()))?;
    let (old, new) = (old.as_deref().unwrap_or_default(), file.text.as_str());
    for (sign, text, other) in [('-', old, new), ('+', new, old)] {
        text.lines()
            .filter(|line| other.lines().all(|same| same != *line))
            .try_for_each(|line| say(&format!("  {sign} {line}")))?;
    }
    say("")
}

/// By rename, since Slurm may read it at any moment. A link, its owner and its mode are kept.
fn write(file: &Wanted) -> io::Result<()> {
    let path = file.path.canonicalize().unwrap_or(file.path.clone());
    let (draft, old) = (path.with_added_extension("sgpu-draft"), path.metadata().ok());
    let mut handle = fs::File::create(&draft)?;
    handle.write_all(file.text.as_bytes())?;
    old.iter()
        .try_for_each(|old| std::os::unix::fs::fchown(&handle, Some(old.uid()), Some(old.gid())))?;
    handle.set_permissions(Permissions::from_mode(if file.is_program {
        0o755
    } else {
        old.map_or(0o644, |old| old.mode())
    }))?;
    handle.sync_all()?;
    fs::rename(draft, path)
}
