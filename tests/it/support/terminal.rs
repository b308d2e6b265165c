//! A terminal in tmux, for the views that draw on one.

use super::*;

/// A terminal of 80x24.
pub struct Terminal(pub TempDir);

impl Terminal {
    /// Runs a command, and then shows its exit code and the terminal's settings.
    pub fn run(command: &Command) -> Self {
        let terminal = Self(open_folder());
        let variables = command
            .get_envs()
            .map(|(name, value)| format!("{}={}", name.display(), value.unwrap().display()));
        let words = [command.get_program()]
            .into_iter()
            .chain(command.get_args())
            .map(|word| word.display().to_string());
        let line = shell_words::join(["env".to_owned()].into_iter().chain(variables).chain(words));
        let script = format!(
            "sh -c 'echo $$ >{}/pid; exec \"$@\"' - {line}; echo ended $?; stty -a; sleep 600",
            terminal.0.path().display()
        );
        terminal.tmux(&[
            "-u",
            "-f",
            "/dev/null",
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "sh",
            "-c",
            &script,
        ]);
        terminal
    }

    pub fn tmux(&self, arguments: &[&str]) -> String {
        run(Command::new("tmux").arg("-S").arg(self.0.path().join("socket")).args(arguments)).out
    }

    #[track_caller]
    pub fn shows(&self, words: &[&str]) -> String {
        wait_for(&format!("{words:?}"), || {
            Some(self.tmux(&["capture-pane", "-p"]))
                .filter(|screen| words.iter().all(|word| screen.contains(word)))
        })
    }

    pub fn is_restored(&self) {
        self.shows(&["ended 0", " icanon", " echo "]);
        assert_eq!(self.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"]), "0 1\n");
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

/// Counts the cells in which a plot is drawn.
pub fn dots(screen: &str) -> usize {
    screen.chars().filter(|c| ('\u{2801}'..='\u{28ff}').contains(c)).count()
}
