//! The lines that put sgpu's hook into slurm.conf, and the scripts that they name. Setup never
//! deletes one of the site's lines. It comments the line out with a mark, so that it can be undone.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::conf::SlurmConf;
use super::conf_file;

const BEGIN: &str = "# Begin of `sgpu setup`. Undo it with `sgpu setup --undo --apply`.\n";
const END: &str = "# End of `sgpu setup`.\n";
const MARK: &str = "#sgpu setup# ";
pub const HOOKS: [&str; 2] = ["Prolog", "Epilog"];
/// From this release on, every Prolog line runs. Before it, only the last does.
const ALL_LINES_RUN: (u32, u32) = (24, 5);

/// A file with the text that setup wants it to have.
pub struct PlannedFile {
    pub path: PathBuf,
    pub text: String,
    pub is_program: bool,
}

/// The site that a plan is made for.
pub struct SetupTarget<'a> {
    /// Slurm's release, as year and month.
    pub version: (u32, u32),
    /// The scripts are named without a path, so that a configless controller sends them to its
    /// nodes.
    pub ships_scripts: bool,
    /// The folder that holds the `sgpu` program.
    pub program_folder: &'a Path,
}

/// The line's comment repeats the value, so that setup can see if the site has changed it since.
fn flags_line(flags: &str) -> String {
    format!("PrologFlags={flags} {MARK}{flags}")
}

/// Returns a line as an admin is shown it. The comment of [`flags_line`] is only for setup to read.
pub fn without_own_comment(line: &str) -> &str {
    match line.rsplit_once(MARK) {
        Some((setting, flags)) if line == flags_line(flags) => setting.trim_end(),
        _ => line,
    }
}

/// True for a line that setup wrote. Each line is judged alone, since the site may have edited or
/// re-saved the rest of the block.
fn is_from_setup(line: &str) -> bool {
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

/// Returns a config file's text as it was before setup changed it.
fn without_setup_changes(text: &str) -> String {
    let others = text.split_inclusive('\n').filter(|line| !is_from_setup(line));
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

/// Returns the text of a hook script. If `site_hook` is given, the script then runs it as Slurm
/// would: the matches of a pattern run in reverse order, up to the first failure.
fn script(kind: &str, folder: &Path, site_hook: Option<&Path>) -> String {
    let word = kind.to_lowercase();
    let quoted = |text: &str| shell_words::quote(text).into_owned();
    let ending = match site_hook.map(Path::to_string_lossy) {
        None => "exit 0".to_owned(),
        Some(pattern) if pattern.contains(['*', '?', '[']) => format!(
            "IFS='' pattern={}\n\
             set --\n\
             for program in $pattern; do set -- \"$program\" \"$@\"; done\n\
             for program; do \"$program\" || exit; done",
            quoted(&pattern)
        ),
        Some(program) => format!("exec {}", quoted(&program)),
    };
    format!(
        "#!/bin/sh\n\
         # Slurm's {kind}, which `sgpu setup` overwrites. \
         Slurm drains the node if this file is missing.\n\
         # Whatever becomes of sgpu, its line ends within a second and fails nothing.\n\
         (PATH=/usr/bin:/bin; export PATH; timeout --signal=KILL 0.8 \
         env PATH={}:/usr/local/bin:$PATH sgpu hook {word}) </dev/null >/dev/null 2>&1\n\
         {ending}\n",
        quoted(&folder.to_string_lossy())
    )
}

/// What setup changes in the config files.
#[derive(Default)]
struct ConfEdits {
    /// The lines to add at the top of slurm.conf.
    first_lines: String,
    /// The lines to add at the end of slurm.conf.
    last_lines: String,
    /// The site's lines that set one of these keys are commented out.
    replaced_keys: Vec<&'static str>,
}

impl ConfEdits {
    fn comment_out_replaced(&self, text: &str) -> String {
        let mut edited = String::new();
        for line in text.split_inclusive('\n') {
            if self.replaced_keys.iter().any(|key| conf_file::sets_only(line, key)) {
                edited.push_str(MARK);
            }
            edited.push_str(line);
        }
        edited
    }

    fn add_blocks(&self, mut text: String) -> String {
        let Self { first_lines, last_lines, .. } = self;
        if !first_lines.is_empty() {
            text = format!("{BEGIN}{first_lines}{END}{text}");
        }
        if !last_lines.is_empty() {
            let newline = if text.ends_with('\n') { "" } else { "\n" };
            text = format!("{text}{newline}{BEGIN}{last_lines}{END}");
        }
        text
    }
}

/// Returns the files that setup wants: first the scripts, and then the config files.
pub fn plan(path: &Path, target: &SetupTarget) -> Result<Vec<PlannedFile>> {
    let conf = SlurmConf::load_with(path, without_setup_changes)?;
    let as_written = SlurmConf::load(path)?;
    let mut wanted = Vec::new();
    let mut edits = ConfEdits::default();
    for kind in HOOKS {
        let site_hooks: Vec<PathBuf> =
            conf.values(kind).map(|value| path.with_file_name("").join(value)).collect();
        // A script that calls the site's hook keeps doing so after Slurm is upgraded. Otherwise
        // nothing would call that hook between this setup and the next `scontrol reconfigure`.
        let is_chained =
            !site_hooks.is_empty() && as_written.values(kind).all(|value| is_script(kind, value));
        let is_only_line = target.version < ALL_LINES_RUN || is_chained;
        let chained = if is_only_line { site_hooks.last().cloned() } else { None };
        let running = if is_only_line { chained.as_slice() } else { &site_hooks };
        if running.iter().any(|pattern| calls_sgpu(pattern)) {
            continue;
        }
        if chained.is_some() {
            // A configless node keeps a script with a relative path in a different folder.
            ensure!(
                conf.values(kind).last().is_some_and(|value| value.starts_with('/')),
                "the {kind} has a relative path, so sgpu's script cannot call it, and before \
                 Slurm 24.05 only one {kind} line runs: give its whole path, \
                 or add the hook by hand"
            );
            edits.replaced_keys.push(kind);
        }
        let file = path.with_file_name(script_name(kind));
        ensure!(
            !running.iter().any(|pattern| pattern_matches(pattern, &file)),
            "the {kind} pattern would match {} too: add the hook by hand",
            file.display()
        );
        let name =
            if target.ships_scripts { script_name(kind) } else { file.display().to_string() };
        // Where all lines run, they stop at the first failure, so sgpu's line must come first.
        // Where only one line runs, it is the last one.
        let lines = if is_only_line { &mut edits.last_lines } else { &mut edits.first_lines };
        *lines += &format!("{kind}={name}\n");
        wanted.push(PlannedFile {
            text: script(kind, target.program_folder, chained.as_deref()),
            path: file,
            is_program: true,
        });
    }
    let flags = conf.values("PrologFlags").last();
    if !flags.is_some_and(implies_alloc) {
        let flags = flags.map_or("Alloc".to_owned(), |flags| format!("{flags},Alloc"));
        edits.last_lines += &(flags_line(&flags) + "\n");
        edits.replaced_keys.push("PrologFlags");
    }

    for file in conf.files() {
        let mut text = edits.comment_out_replaced(&without_setup_changes(&read(file)?));
        if file == path {
            text = edits.add_blocks(text);
        }
        wanted.push(PlannedFile { path: file.clone(), text, is_program: false });
    }
    Ok(wanted)
}

fn pattern_matches(pattern: &Path, file: &Path) -> bool {
    glob::Pattern::new(&pattern.to_string_lossy()).is_ok_and(|pattern| pattern.matches_path(file))
}

/// True if these `PrologFlags` make the Prolog run as soon as a job is allocated.
fn implies_alloc(flags: &str) -> bool {
    let flags = flags.to_lowercase();
    flags.split(',').any(|flag| ["alloc", "contain", "runinjob", "x11"].contains(&flag))
}

/// Says what an admin must still do for a configless node, whose cached slurm.conf is at `path`.
pub fn what_a_configless_node_lacks(path: &Path) -> Result<Option<String>> {
    let conf = SlurmConf::load(path)?;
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
                "this node gets slurm.conf from the controller, and its {kind} does not call sgpu \
                 yet: run `sgpu setup` on the controller"
            ),
        }));
    }
    Ok(None)
}

/// Returns advice for a configless node that lacks a script. `name` is as in slurm.conf.
pub fn how_to_get_script(name: &str) -> String {
    if name.starts_with('/') {
        format!("copy {name} from the controller, and keep it executable")
    } else {
        format!("put {name} beside slurm.conf on every controller, and run `scontrol reconfigure`")
    }
}

/// Returns the config files without setup's changes.
/// The scripts stay, since Slurm goes on calling them until it is reconfigured.
pub fn undo(path: &Path) -> Result<Vec<PlannedFile>> {
    let restored = |file: &PathBuf| {
        Ok(PlannedFile {
            path: file.clone(),
            text: without_setup_changes(&read(file)?),
            is_program: false,
        })
    };
    SlurmConf::load_with(path, without_setup_changes)?.files().iter().map(restored).collect()
}

/// Invalid UTF-8 is an error here, since the text will be written back.
fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {} as UTF-8: add the hook by hand", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(version: (u32, u32)) -> SetupTarget<'static> {
        SetupTarget { version, ships_scripts: false, program_folder: "/opt/my bin".as_ref() }
    }

    /// Writes the files, and returns their texts.
    fn apply(wanted: Vec<PlannedFile>) -> Vec<String> {
        for file in &wanted {
            std::fs::write(&file.path, &file.text).unwrap();
        }
        wanted.into_iter().map(|file| file.text).collect()
    }

    fn prologs(path: &Path) -> Vec<String> {
        let conf = SlurmConf::load(path).unwrap();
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
                    apply(plan(&path, &SetupTarget { ships_scripts, ..target((24, 5)) }).unwrap());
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
        assert_eq!(without_setup_changes(&block.replace('\n', "\r\n")), "");
        let edited = block.replace("=Alloc", "=X11").replace("Prolog=", "KillWait=5\nProlog=");
        assert_eq!(
            without_setup_changes(&edited),
            format!("KillWait=5\nPrologFlags=X11 {MARK}Alloc\n")
        );
    }
}
