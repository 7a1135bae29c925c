//! The real binary on a pseudo-terminal, with a terminal emulator reading it.

use std::{
    io::{self, Read, Write},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use portable_pty::{CommandBuilder, PtySize};

use super::{Rig, lab};

pub struct Terminal {
    pub emulator: Arc<Mutex<vt100::Parser>>,
    pub bytes: Arc<Mutex<Vec<u8>>>,
    /// While set, nothing is read, so the program's writes end up blocking.
    pub frozen: Arc<AtomicBool>,
    pub master: Box<dyn portable_pty::MasterPty + Send>,
    child: Box<dyn portable_pty::Child + Send + Sync>,
    keys: Box<dyn Write + Send>,
}

impl Terminal {
    pub fn open(rig: &Rig, line: &str) -> Self {
        Self::sized(&rig.command(line), 80, 24)
    }

    pub fn sized(command: &std::process::Command, cols: u16, rows: u16) -> Self {
        let pty =
            portable_pty::native_pty_system().openpty(PtySize { rows, cols, ..PtySize::default() }).unwrap();
        let mut builder = CommandBuilder::new(command.get_program());
        builder.args(command.get_args());
        builder.env_clear();
        builder.env("TERM", "xterm-256color");
        command.get_envs().for_each(|(name, value)| builder.env(name, value.unwrap_or_default()));
        let child = pty.slave.spawn_command(builder).unwrap();
        let terminal = Self {
            emulator: Arc::new(Mutex::new(vt100::Parser::new(
                rows.try_into().unwrap(),
                cols.try_into().unwrap(),
                0,
            ))),
            bytes: Arc::default(),
            frozen: Arc::default(),
            keys: pty.master.take_writer().unwrap(),
            master: pty.master,
            child,
        };
        let mut output = terminal.master.try_clone_reader().unwrap();
        let (emulator, bytes, frozen) =
            (terminal.emulator.clone(), terminal.bytes.clone(), terminal.frozen.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                emulator.lock().unwrap().process(&buffer[..length]);
                bytes.lock().unwrap().extend(&buffer[..length]);
                super::until("the terminal thaws", || !frozen.load(Relaxed));
            }
        });
        terminal
    }

    pub fn screen(&self) -> String {
        self.emulator.lock().unwrap().screen().contents()
    }

    #[track_caller]
    pub fn shows(&mut self, text: &str) -> &mut Self {
        let shown =
            || self.screen().contains(text).then_some(()).ok_or_else(|| io::Error::other(self.screen()));
        lab::eventually(shown).unwrap_or_else(|screen| panic!("no {text:?} on:\n{screen}"));
        self
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.keys.write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn pid(&self) -> u32 {
        self.child.process_id().unwrap()
    }

    pub fn echoes(&self) -> bool {
        format!("{:?}", self.master.get_termios().unwrap().local_flags)
            .split(|c: char| !c.is_alphabetic())
            .any(|flag| flag == "ECHO")
    }

    /// Types a secret once the program has turned echo off.
    pub fn answer(&mut self, prompt: &str, secret: &str) -> &mut Self {
        self.shows(prompt);
        super::until("echo is off", || !self.echoes());
        self.press(&format!("{secret}\r"))
    }

    /// Waits for the exit, and checks that the terminal is as it was found.
    #[track_caller]
    pub fn exits(&mut self, code: u32) -> &mut Self {
        let status =
            lab::eventually(|| self.child.try_wait()?.ok_or_else(|| io::Error::other("still running")));
        assert_eq!(status.map(|status| status.exit_code()).ok(), Some(code), "{}", self.screen());
        super::until("the screen is given back", || {
            let emulator = self.emulator.lock().unwrap();
            !emulator.screen().alternate_screen() && !emulator.screen().hide_cursor()
        });
        assert!(self.echoes());
        self
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            super::kill(self.pid(), "KILL");
            let _ = self.child.wait();
        }
    }
}
