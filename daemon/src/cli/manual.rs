//! Man pages and shell completions, for `make install`.

use std::fs;
use std::path::Path;

use anyhow::Context;
use clap::Command;
use clap_complete::Shell;

/// Where each shell looks, below `share`.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "pillion"),
    (Shell::Fish, "fish/vendor_completions.d", "pillion.fish"),
    (Shell::Zsh, "zsh/site-functions", "_pillion"),
];

pub fn write(all: Command, share: &Path) -> anyhow::Result<()> {
    // Completions would offer hidden commands too.
    let shown = all.get_subcommands().filter(|it| !it.is_hide_set()).cloned();
    let mut command = Command::new("pillion")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .args(all.get_arguments())
        .subcommands(shown);
    let made = |folder| fs::create_dir_all(share.join(folder)).map(|()| share.join(folder));
    let mut write = || {
        clap_mangen::generate_to(command.clone(), made("man/man1")?)?;
        COMPLETIONS.into_iter().try_for_each(|(shell, folder, file)| {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, "pillion", &mut script);
            fs::write(made(folder)?.join(file), script)
        })
    };
    write().with_context(|| format!("cannot write below {share:?}"))
}
