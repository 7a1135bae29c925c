//! A fleet of real haproxy and sshd processes on loopback, in a temporary folder. The demo, the
//! tests and the benchmarks all use it. It shares no code with the engine, so it can judge it.

mod config;
mod node;
mod origins;
mod ports;
mod relay;
mod sshd;
mod traffic;

use std::{
    fs, io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

pub use node::LabNode;
pub use origins::{Origin, Origins};
pub use ports::Ports;
pub use relay::Relay;
pub use traffic::Traffic;

#[derive(Clone)]
pub struct Shape {
    pub nodes: usize,
    /// An sshd a node, behind a bastion.
    pub ssh: bool,
    pub master: bool,
    pub pins: bool,
    /// An outer HAProxy that health-checks the nodes.
    pub outer: bool,
    /// Check servers often even in a large fleet.
    pub quick_checks: bool,
    /// The round trip to the bastion.
    pub delay: Duration,
    /// Replaces the backends; one must be `web`. `{b}`, `{c}`, `{d}` and `{canary}` are origins'
    /// addresses, `{dead}` one where nothing listens, and `{folder}` the node's folder.
    pub backends: Option<String>,
    /// More lines for haproxy's `global` section.
    pub global: String,
    /// Lines that go first in the nodes' sshd_config.
    pub sshd: String,
    /// A command that the nodes' sshd is started under.
    pub sshd_wrapper: Vec<String>,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            nodes: 3,
            ssh: false,
            master: true,
            pins: false,
            outer: false,
            quick_checks: false,
            delay: Duration::ZERO,
            backends: None,
            global: String::new(),
            sshd: String::new(),
            sshd_wrapper: Vec::new(),
        }
    }
}

pub struct Lab {
    pub folder: PathBuf,
    pub nodes: Vec<LabNode>,
    pub origins: Origins,
    pub ports: Ports,
    /// The link to the bastion.
    pub relay: Option<Relay>,
    outer: Option<u16>,
    runtime: Option<tokio::runtime::Runtime>,
    janitor: Child,
}

/// Waits for its input to close, which happens however this process ends, and then ends every
/// process that has a pid file in the lab, with its children.
const JANITOR: &str = r#"trap '' INT TERM HUP; read -r _
pids=$(cat "$1"/*/*.pid 2>/dev/null)
if [ -n "$pids" ]; then
  kill -STOP $pids; children=$(pgrep -P "$(echo $pids | tr ' ' ,)"); kill -KILL $pids $children
fi
rm -rf "$1""#;

impl Lab {
    pub fn start(shape: Shape) -> io::Result<Self> {
        let haproxy = program("haproxy")?;
        // Under /tmp, since a socket's path must be short.
        let folder = tempfile::Builder::new().prefix("hafleet-lab-").tempdir_in("/tmp")?.keep();
        let mut janitor = Command::new("sh");
        janitor.args(["-c", JANITOR, "janitor"]).arg(&folder).process_group(0);
        let janitor = janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let origins = Origins::start(runtime.handle(), &folder)?;
        let mut lab = Self {
            folder,
            nodes: Vec::new(),
            origins,
            ports: Ports::default(),
            relay: None,
            outer: None,
            runtime: Some(runtime),
            janitor,
        };

        let dead = lab.ports.take()?;
        for (name, zone, role) in config::fleet(shape.nodes) {
            let (port, health_port, ssh_port) = (lab.ports.take()?, lab.ports.take()?, lab.ports.take()?);
            let node = LabNode {
                folder: lab.folder.join(&name),
                name,
                zone,
                role,
                port,
                health_port,
                ssh_port,
                haproxy: haproxy.clone(),
            };
            fs::create_dir(&node.folder)?;
            fs::write(node.folder.join("haproxy.cfg"), config::node(&node, &shape, &lab.origins, dead))?;
            fs::write(node.state_file(), "1\n")?;
            lab.nodes.push(node);
        }
        if shape.ssh {
            lab.relay = Some(sshd::start(&lab, &shape)?);
        }
        in_parallel(&lab.nodes, LabNode::start)?;
        if shape.outer {
            lab.outer = Some(lab.start_outer(&haproxy)?);
        }
        fs::write(lab.inventory(), config::inventory(&lab, &shape, &haproxy))?;
        Ok(lab)
    }

    fn start_outer(&self, haproxy: &Path) -> io::Result<u16> {
        let (folder, port) = (self.folder.join("outer"), self.ports.take()?);
        fs::create_dir(&folder)?;
        fs::write(
            folder.join("haproxy.cfg"),
            config::outer(&self.nodes, port, self.origins.port(Origin::B)),
        )?;
        run(Command::new(haproxy)
            .args(["-D", "-f", "haproxy.cfg", "-p", "haproxy.pid"])
            .current_dir(folder))?;
        Ok(port)
    }

    pub fn inventory(&self) -> PathBuf {
        self.folder.join("lab.toml")
    }

    pub fn state_folder(&self) -> PathBuf {
        self.folder.join("state")
    }

    /// The nodes of the zone that ends in `letter`.
    pub fn zone(&self, letter: &str) -> impl Iterator<Item = &LabNode> {
        self.nodes.iter().filter(move |node| node.zone.ends_with(letter))
    }

    /// Where clients connect: the outer balancer, or else every node.
    pub fn entrances(&self) -> Vec<u16> {
        self.outer.map_or_else(|| self.nodes.iter().map(|node| node.port).collect(), |port| vec![port])
    }

    pub fn runtime(&self) -> &tokio::runtime::Handle {
        self.runtime.as_ref().expect("the runtime lives until the lab is dropped").handle()
    }

    pub fn traffic(&self, ports: Vec<u16>, requests_a_second: u32) -> Traffic {
        Traffic::start(self.runtime(), ports, requests_a_second)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
        drop(self.janitor.stdin.take());
        let _ = self.janitor.wait();
    }
}

/// Finds a program on PATH or in the sbin folders, which an ordinary user's PATH lacks.
pub fn program(name: &str) -> io::Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin", "/usr/local/sbin"].map(PathBuf::from));
    let found = folders.map(|folder| folder.join(name)).find(|file| file.is_absolute() && file.is_file());
    found.ok_or_else(|| {
        io::Error::other(format!(
            "{name} is not installed; the lab needs haproxy, openssh-server, openssh-client, socat and procps"
        ))
    })
}

/// Runs a command that ends, or that forks into the background.
pub fn run(command: &mut Command) -> io::Result<String> {
    // A file, since a daemon may keep a pipe open.
    let mut log = tempfile::tempfile()?;
    let status = command
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?)
        .status()?;
    io::Seek::rewind(&mut log)?;
    let said = io::read_to_string(log)?;
    if status.success() {
        Ok(said)
    } else {
        Err(io::Error::other(format!("{:?} ended with {status}: {said}", command.get_program())))
    }
}

/// Polls until `look` succeeds; after half a minute, fails with what it last saw.
pub fn eventually<T>(mut look: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let started = Instant::now();
    loop {
        match look() {
            Err(_) if started.elapsed() < Duration::from_secs(30) => {
                std::thread::sleep(Duration::from_millis(5).max(started.elapsed() / 20))
            }
            result => return result,
        }
    }
}

fn in_parallel(nodes: &[LabNode], work: impl Fn(&LabNode) -> io::Result<()> + Sync) -> io::Result<()> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = nodes
            .chunks(nodes.len().div_ceil(4).max(1))
            .map(|some| scope.spawn(|| some.iter().try_for_each(&work)))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
