//! One master-worker haproxy, driven and read directly.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    process::Command,
    time::Duration,
};

use super::{eventually, run};

/// haproxy's arguments, for a shell in the node's folder.
pub(super) const START: &str = "-W -D -f $PWD/haproxy.cfg -p $PWD/haproxy.pid -S $PWD/master.sock";

pub struct LabNode {
    pub name: String,
    pub zone: &'static str,
    pub role: &'static str,
    pub folder: PathBuf,
    pub port: u16,
    pub health_port: u16,
    pub ssh_port: u16,
    pub(super) haproxy: PathBuf,
}

impl LabNode {
    pub fn state_file(&self) -> PathBuf {
        self.folder.join("server-state")
    }

    fn ask_at(&self, socket: &str, command: &str) -> io::Result<String> {
        let mut stream = UnixStream::connect(self.folder.join(socket))?;
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        stream.write_all(format!("{command}\n").as_bytes())?;
        stream.shutdown(std::net::Shutdown::Write)?;
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply)?;
        Ok(String::from_utf8_lossy(&reply).into())
    }

    /// One command on a fresh connection to the admin socket.
    pub fn ask(&self, command: &str) -> io::Result<String> {
        self.ask_at("admin.sock", command)
    }

    pub fn ask_master(&self, command: &str) -> io::Result<String> {
        self.ask_at("master.sock", command)
    }

    /// `srv_admin_state` of every `backend/server`.
    pub fn states(&self) -> io::Result<BTreeMap<String, u8>> {
        let reply = self.ask("show servers state")?;
        let row = |line: &str| {
            let fields: Vec<_> = line.split(' ').collect();
            Some((format!("{}/{}", fields.get(1)?, fields.get(3)?), fields.get(6)?.parse().ok()?))
        };
        // HAProxy 2.4 lists its master's own proxy too.
        let states: BTreeMap<_, _> =
            reply.lines().skip(2).filter_map(row).filter(|(row, _)| !row.starts_with("MASTER/")).collect();
        if states.is_empty() {
            Err(io::Error::other(format!("{} lists no server: {reply:?}", self.name)))
        } else {
            Ok(states)
        }
    }

    /// The pid of the worker, once the master and the admin socket agree about it.
    pub fn worker(&self) -> io::Result<u32> {
        let pid = |reply: String| reply.lines().find_map(|line| line.strip_prefix("Pid: ")?.parse().ok());
        let (current, answering) = (pid(self.ask_master("@1 show info")?), pid(self.ask("show info")?));
        current
            .filter(|_| current == answering)
            .ok_or_else(|| io::Error::other(format!("{} has no current worker", self.name)))
    }

    pub fn start(&self) -> io::Result<()> {
        run(Command::new("sh")
            .args(["-c", &format!("exec \"$0\" {START}")])
            .arg(&self.haproxy)
            .current_dir(&self.folder))?;
        // A reload that is asked for before the master answers is lost.
        eventually(|| self.worker()).map(drop)
    }

    /// Sends a signal, named as `kill` names it, to the master.
    pub fn signal(&self, name: &str) -> io::Result<()> {
        let pid = fs::read_to_string(self.folder.join("haproxy.pid"))?;
        run(Command::new("sh").args(["-c", &format!("kill -{name} {}", pid.trim())])).map(drop)
    }

    /// Reloads, and waits for the new worker.
    pub fn reload(&self) -> io::Result<()> {
        let old = eventually(|| self.worker())?;
        self.signal("USR2")?;
        eventually(|| {
            (self.worker()? != old)
                .then_some(())
                .ok_or_else(|| io::Error::other(format!("{} has not reloaded", self.name)))
        })
    }

    /// A hard stop, as `systemctl stop` makes.
    pub fn stop(&self) -> io::Result<()> {
        self.signal("TERM")?;
        eventually(|| match self.ask("show info").is_err() && self.ask_master("show proc").is_err() {
            true => Ok(()),
            false => Err(io::Error::other(format!("{} is still running", self.name))),
        })?;
        fs::remove_file(self.folder.join("haproxy.pid"))
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    /// Sends a signal to the sshd processes that serve connections to the node.
    pub fn signal_ssh_sessions(&self, name: &str) -> io::Result<()> {
        let listener = fs::read_to_string(self.folder.join("sshd.pid"))?;
        let script = format!(
            "for p in $(pgrep -P {}); do kill -{name} $p $(pgrep -P $p sshd) 2>/dev/null; done; true",
            listener.trim()
        );
        run(Command::new("sh").args(["-c", &script])).map(drop)
    }

    /// Edits haproxy.cfg; a reload makes it count.
    pub fn edit_config(&self, edit: impl FnOnce(String) -> String) -> io::Result<()> {
        let path = self.folder.join("haproxy.cfg");
        fs::write(&path, edit(fs::read_to_string(&path)?))
    }
}
