//! Man pages and shell completions, for packages.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{
    Cli,
    exit::{Ending, Exit},
};

pub fn write(folder: &Path) -> Ending {
    let write = || {
        std::fs::create_dir_all(folder)?;
        clap_mangen::generate_to(Cli::command(), folder)?;
        [Shell::Bash, Shell::Zsh, Shell::Fish].into_iter().try_for_each(|shell| {
            clap_complete::generate_to(shell, &mut Cli::command(), "hafleet", folder).map(drop)
        })
    };
    write().map(|()| Exit::Done).map_err(|error: std::io::Error| {
        Exit::Usage.because(format!("cannot write to {}: {error}", folder.display()))
    })
}
