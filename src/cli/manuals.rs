//! Man pages, shell completions, schemas and the manual's generated pages.

use std::{fs, path::Path};

use clap_complete::Shell;

use super::{
    args::command,
    exit::{Ending, Exit},
    reference,
};

pub fn write(folder: &Path) -> Ending {
    let write = || {
        fs::create_dir_all(folder)?;
        reference::files().into_iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
        clap_mangen::generate_to(command(), folder)?;
        [Shell::Bash, Shell::Zsh, Shell::Fish].into_iter().try_for_each(|shell| {
            clap_complete::generate_to(shell, &mut command(), "hafleet", folder).map(drop)
        })
    };
    write().map(|()| Exit::Done).map_err(|error: std::io::Error| {
        Exit::Usage.because(format!("cannot write to {}: {error}", folder.display()))
    })
}
