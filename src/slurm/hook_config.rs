//! The lines that put sgpu's hook into slurm.conf, and the scripts that they name. A line of the
//! site's is only ever commented out under a mark, so that all of it can be undone.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::conf::{self, SlurmConf};

const BEGIN: &str = "# Begin of `sgpu setup`. Undo it with `sgpu setup --undo --apply`.\n";
const END: &str = "# End of `sgpu setup`.\n";
const MARK: &str = "#sgpu setup# ";
pub const HOOKS: [&str; 2] = ["Prolog", "Epilog"];
/// From this release on, every Prolog line runs. Before it, only the last does.
const ALL_LINES_RUN: (u32, u32) = (24, 5);

/// A file as it is to be.
pub struct Wanted {
    pub path: PathBuf,
    pub text: String,
    pub is_program: bool,
}

/// The site that a plan is made for.
pub struct Target<'a> {
    /// Slurm's release, as year and month.
    pub version: (u32, u32),
    /// The scripts are named without a path, so that a configless controller sends them to its nodes.
    pub ships_scripts: bool,
    /// Where `sgpu` is.
    pub program_folder: &'a Path,
}

/// The comment repeats the value, so that one which the site has changed since can be told.
fn flags_line(flags: &str) -> String {
    format!("PrologFlags={flags} {MARK}{flags}")
}

/// By line, since a site may have edited or re-saved the rest of the block.
fn is_ours(line: &str) -> bool {
    let line = line.trim();
    let names_script = |kind: &&str| {
        line.strip_prefix(&format!("{kind}=")).is_some_and(|value| is_script(kind, value))
    };
    [BEGIN, END].iter().any(|mark| mark.trim() == line)
        || HOOKS.iter().any(names_script)
        || line.rsplit_once(MARK).is_some_and(|(_, flags)| line == flags_line(flags))
}

/// True if a Prolog or an Epilog setting names the script that setup writes.
pub fn is_script(kind: &str, value: &str) -> bool {
    value.rsplit('/').next() == Some(&script_name(kind))
}

pub fn can_run(program: &Path) -> bool {
    program.metadata().is_ok_and(|file| file.mode() & 0o100 != 0)
}

pub(super) fn script_name(kind: &str) -> String {
    format!("sgpu-{}", kind.to_lowercase())
}

/// A config file's text without what setup did to it.
pub fn unwired(text: &str) -> String {
    let others = text.split_inclusive('\n').filter(|line| !is_ours(line));
    others.map(|line| line.strip_prefix(MARK).unwrap_or(line)).collect()
}

/// True for a script, or a pattern for several, that has the hook in it.
pub fn calls_sgpu(pattern: &Path) -> bool {
    let is_call = |line: &str| {
        !line.trim_start().starts_with('#')
            && (line.contains("sgpu-hook") || line.contains("sgpu hook"))
    };
    programs(pattern).iter().any(|path| {
        crate::config::read_text(path, 1 << 20).is_ok_and(|text| text.lines().any(is_call))
    })
}

/// The files that a Prolog or an Epilog line names.
pub fn programs(pattern: &Path) -> Vec<PathBuf> {
    glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten().collect()
}

/// `own` is the site's, which runs as Slurm would run it: a pattern in reverse order, up to the first failure.
fn script(kind: &str, folder: &Path, own: Option<&Path>) -> String {
    let word = kind.to_lowercase();
    let quoted = |text: &str| shell_words::quote(text).into_owned();
    let ending = own.map(Path::to_string_lossy).map_or("exit 0".to_owned(), |own| {
        if !own.contains(['*', '?', '[']) {
            return format!("exec {}", quoted(&own));
        }
        format!("IFS='' pattern={}\nset --\nfor program in $pattern; do set -- \"$program\" \"$@\"; done\nfor program; do \"$program\" || exit; done", quoted(&own))
    });
    format!(
        "#!/bin/sh\n\
         # Slurm's {kind}, which `sgpu setup` overwrites. Slurm drains the node if this file is missing.\n\
         # Whatever becomes of sgpu, its line ends within a second and fails nothing.\n\
         (PATH=/usr/bin:/bin; export PATH; timeout --signal=KILL 0.8 env PATH={}:/usr/local/bin:$PATH sgpu hook {word}) </dev/null >/dev/null 2>&1\n\
         {ending}\n",
        quoted(&folder.to_string_lossy())
    )
}

/// The scripts, then the config files.
pub fn plan(path: &Path, target: &Target) -> Result<Vec<Wanted>> {
    let conf = SlurmConf::load_with(path, unwired)?;
    let as_written = SlurmConf::load_with(path, str::to_owned)?;
    let mut wanted = Vec::new();
    let mut replaced = Vec::new();
    // The lines for the top of slurm.conf, and those for its end.
    let mut first_lines = String::new();
    let mut last_lines = String::new();
    for kind in HOOKS {
        let own: Vec<PathBuf> =
            conf.values(kind).map(|value| path.with_file_name("").join(value)).collect();
        // A script that calls the site's goes on doing so after Slurm is upgraded. Otherwise
        // nothing would call the site's between this setup and the next `scontrol reconfigure`.
        let is_chained = !own.is_empty() && as_written.values(kind).all(|v| is_script(kind, v));
        let is_only_line = target.version < ALL_LINES_RUN || is_chained;
        let chained = if is_only_line { own.last().cloned() } else { None };
        let running = if is_only_line { chained.as_slice() } else { &own };
        if running.iter().any(|pattern| calls_sgpu(pattern)) {
            continue;
        }
        // Configless nodes have such a script in a folder of their own.
        ensure!(
            chained.is_none() || conf.values(kind).last().is_some_and(|own| own.starts_with('/')),
            "the {kind} has a relative path, so sgpu's script cannot call it, and before Slurm 24.05 only one {kind} line runs: give its whole path, or add the hook by hand"
        );
        let file = path.with_file_name(script_name(kind));
        let is_caught = |pattern: &PathBuf| {
            glob::Pattern::new(&pattern.to_string_lossy())
                .is_ok_and(|pattern| pattern.matches_path(&file))
        };
        ensure!(
            !running.iter().any(is_caught),
            "the {kind} pattern would match {} too: add the hook by hand",
            file.display()
        );
        let name =
            if target.ships_scripts { script_name(kind) } else { file.display().to_string() };
        // Where all lines run, they run in order and up to the first failure. Elsewhere the last wins.
        let lines = if is_only_line { &mut last_lines } else { &mut first_lines };
        *lines += &format!("{kind}={name}\n");
        replaced.extend(chained.is_some().then_some(kind));
        wanted.push(Wanted {
            text: script(kind, target.program_folder, chained.as_deref()),
            path: file,
            is_program: true,
        });
    }
    let flags = conf.values("PrologFlags").last();
    let starts_early = |flags: &str| {
        flags
            .to_lowercase()
            .split(',')
            .any(|flag| ["alloc", "contain", "runinjob", "x11"].contains(&flag))
    };
    if !flags.is_some_and(starts_early) {
        let flags = flags.map_or("Alloc".to_owned(), |flags| format!("{flags},Alloc"));
        last_lines += &(flags_line(&flags) + "\n");
        replaced.push("PrologFlags");
    }

    for file in conf.files() {
        let is_replaced = |line: &str| replaced.iter().any(|key| conf::sets_only(line, key));
        let mut text: String = unwired(&read(file)?)
            .split_inclusive('\n')
            .map(|line| format!("{}{line}", if is_replaced(line) { MARK } else { "" }))
            .collect();
        if file == path && !first_lines.is_empty() {
            text = format!("{BEGIN}{first_lines}{END}{text}");
        }
        if file == path && !last_lines.is_empty() {
            let newline = if text.ends_with('\n') { "" } else { "\n" };
            text = format!("{text}{newline}{BEGIN}{last_lines}{END}");
        }
        wanted.push(Wanted { path: file.clone(), text, is_program: false });
    }
    Ok(wanted)
}

/// What an admin must still do for a node whose slurm.conf, at `path`, comes from the controller.
pub fn what_a_configless_node_lacks(path: &Path) -> Result<Option<String>> {
    let conf = SlurmConf::load_with(path, str::to_owned)?;
    let in_force = |value: &str| path.with_file_name("").join(value);
    for kind in HOOKS {
        if conf.values(kind).any(|value| calls_sgpu(&in_force(value))) {
            continue;
        }
        return Ok(Some(match conf.values(kind).find(|value| is_script(kind, value)) {
            Some(script) => {
                format!("the next job will drain this node: {}", how_to_get_script(script))
            }
            None => format!(
                "this node gets slurm.conf from the controller, and its {kind} does not call sgpu yet: run `sgpu setup` on the controller"
            ),
        }));
    }
    Ok(None)
}

/// For a configless node that lacks one of setup's scripts, named as in slurm.conf.
pub fn how_to_get_script(name: &str) -> String {
    if name.starts_with('/') {
        format!("copy {name} from the controller, and keep it executable")
    } else {
        format!("put {name} beside slurm.conf on every controller, and run `scontrol reconfigure`")
    }
}

/// The scripts stay, since Slurm goes on calling them until it is reconfigured.
pub fn undo(path: &Path) -> Result<Vec<Wanted>> {
    let restored = |file: &PathBuf| {
        Ok(Wanted { path: file.clone(), text: unwired(&read(file)?), is_program: false })
    };
    SlurmConf::load_with(path, unwired)?.files().iter().map(restored).collect()
}

/// Strictly, since it is to be written back.
fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {} as UTF-8: add the hook by hand", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(version: (u32, u32)) -> Target<'static> {
        Target { version, ships_scripts: false, program_folder: "/opt/my bin".as_ref() }
    }

    /// Writes the files, and gives their texts.
    fn apply(wanted: Vec<Wanted>) -> Vec<String> {
        wanted.iter().for_each(|file| std::fs::write(&file.path, &file.text).unwrap());
        wanted.into_iter().map(|file| file.text).collect()
    }

    fn prologs(path: &Path) -> Vec<String> {
        let conf = SlurmConf::load_with(path, str::to_owned).unwrap();
        conf.values("Prolog").map(|value| value.rsplit('/').next().unwrap().to_owned()).collect()
    }

    #[test]
    fn where_all_lines_run_ours_come_first_even_if_an_earlier_setup_put_them_last() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("slurm.conf");
        let site = "Prolog=/site\nPrologFlags=Contain\n";
        for earlier in [String::new(), format!("{BEGIN}Prolog=/etc/sgpu-prolog\n{END}")] {
            for ships_scripts in [false, true] {
                std::fs::write(&path, format!("{site}{earlier}")).unwrap();
                let texts =
                    apply(plan(&path, &Target { ships_scripts, ..target((24, 5)) }).unwrap());
                assert_eq!(prologs(&path), ["sgpu-prolog", "site"]);
                assert_eq!(texts[2].contains("\nProlog=sgpu-prolog\n"), ships_scripts);
                assert_eq!(apply(undo(&path).unwrap()), [site]);
            }
        }
    }

    #[test]
    fn a_script_that_calls_the_sites_still_does_after_slurm_is_upgraded() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("slurm.conf");
        std::fs::write(&path, "Prolog=/site\nEpilog=/site\n").unwrap();
        let before = apply(plan(&path, &target((23, 2))).unwrap());
        assert!(before[0].ends_with("exec /site\n"));
        assert_eq!(apply(plan(&path, &target((24, 11))).unwrap()), before);
    }

    #[test]
    fn the_sites_hooks_go_on_running_and_all_of_it_can_be_undone() {
        let site = "ClusterName=a\r\nprolog = /old\ninclude more.conf\nEpilog=/e.d/* KillWait=5\n";
        for (version, added, marked) in [((22, 5), "exec /new\n", 2), ((24, 5), "exit 0\n", 1)] {
            let folder = tempfile::tempdir().unwrap();
            let [main, more] = ["slurm.conf", "more.conf"].map(|name| folder.path().join(name));
            std::fs::write(&main, site).unwrap();
            std::fs::write(&more, "Prolog=/new # ours\nPrologFlags=Serial\n").unwrap();

            let texts = apply(plan(&main, &target(version)).unwrap());
            assert!(
                texts[0].contains("PATH='/opt/my bin':") && texts[0].ends_with(added),
                "{}",
                texts[0]
            );
            assert!(
                texts[2].contains("\nEpilog=/e.d/* KillWait=5\n")
                    && texts[2].ends_with(&format!("{}\n{END}", flags_line("Serial,Alloc")))
            );
            assert_eq!(texts[3].matches(MARK).count(), marked);
            assert_eq!(apply(plan(&main, &target(version)).unwrap()), texts);
            assert_eq!(
                apply(undo(&main).unwrap()),
                [site, "Prolog=/new # ours\nPrologFlags=Serial\n"]
            );
        }
    }

    #[test]
    fn what_the_site_has_changed_in_the_block_stays_and_the_rest_goes() {
        let block = format!("{BEGIN}Prolog=/etc/sgpu-prolog\n{}\n{END}", flags_line("Alloc"));
        assert_eq!(unwired(&block.replace('\n', "\r\n")), "");
        let edited = block.replace("=Alloc", "=X11").replace("Prolog=", "KillWait=5\nProlog=");
        assert_eq!(unwired(&edited), format!("KillWait=5\nPrologFlags=X11 {MARK}Alloc\n"));
    }
}
