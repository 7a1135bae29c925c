//! A stock Debian under systemd, with Debian's HAProxy in front of two of a lab's origins.

use std::{
    collections::BTreeSet,
    fs,
    io::Write,
    net::TcpStream,
    process::{Child, Command, Stdio},
};

use crate::support::*;

const PINS: &str = r"sudo sed -i -e '/^global/a server-state-file /var/lib/haproxy/server-state' \
    -e '/^defaults/a load-server-state-from-file global' /etc/haproxy/haproxy.cfg";

pub struct Machine {
    /// Its inventory has this machine alone, which is reached over SSH.
    pub rig: Rig,
    keeper: Child,
}

/// The reply to one request. It is empty if nothing listens.
pub fn request() -> String {
    let Ok(mut stream) = TcpStream::connect("127.0.0.1:80") else { return String::new() };
    let _ = stream.write_all(b"GET / HTTP/1.1\r\nhost: lab\r\nconnection: close\r\n\r\n");
    response(stream)
}

/// Where two dozen requests go.
pub fn landings() -> BTreeSet<Option<Origin>> {
    (0..24).map(|_| clients::answered_by(&request())).collect()
}

impl Machine {
    /// `web/web-1` leads to origin B, and `web/web-2` to C.
    pub fn boot() -> Self {
        let routes = fs::read_to_string("/proc/self/net/route").unwrap().lines().skip(1).count();
        let is_alone =
            ["22", "80"].iter().all(|port| TcpStream::connect(format!("127.0.0.1:{port}")).is_err());
        assert!(is_alone && routes == 0, "this needs a network of its own: run `make neighbours`");
        let rig = Rig::with(1, PAIR);
        let image = in_the_project("target/neighbours/debian");
        let [b, c] = [Origin::B, Origin::C].map(|origin| rig.origins.port(origin));
        let (from, deb) = (image.display(), in_the_project("target/debian"));
        sh(
            &rig.folder,
            &format!(
                r#"mkdir -p machine/upper/etc/haproxy machine/upper/etc/ssh/sshd_config.d machine/upper/srv
                ssh-keygen -q -t ed25519 -N '' -f key
                cp key.pub machine/upper/etc/ssh/op.pub
                echo 'AuthorizedKeysFile /etc/ssh/op.pub' > machine/upper/etc/ssh/sshd_config.d/op.conf
                echo '127.0.0.1 localhost' $(hostname) > machine/upper/etc/hosts
                cp {deb:?}/hafleet_*.deb machine/upper/srv
                {{ cat "{from}/etc/haproxy/haproxy.cfg"; printf '%s\n' 'frontend www' ' bind :80' ' default_backend web' 'backend web' \
                    ' server web-1 127.0.0.1:{b} check inter 400ms' ' server web-2 127.0.0.1:{c} check inter 400ms'
                }} > machine/upper/etc/haproxy/haproxy.cfg
                echo "127.0.0.1 $(cat "{from}/etc/ssh/ssh_host_ed25519_key.pub")" > known_hosts
                printf '%s\n' 'HostName 127.0.0.1' 'User op' "IdentityFile $PWD/key" 'IdentityAgent none' \
                    "UserKnownHostsFile $PWD/known_hosts" > ssh_config"#
            ),
        );
        let mut boot = Command::new("sh");
        boot.arg(in_the_project("tests/neighbours/boot")).arg(image).arg(rig.folder.join("machine"));
        let machine = Self { keeper: boot.stdin(Stdio::piped()).spawn().unwrap(), rig };
        until("the machine is up", || machine.run("systemctl is-active haproxy").code == Some(0));
        machine.find_again();
        machine
    }

    pub fn with_pins() -> Self {
        let machine = Self::boot();
        machine.ok(&format!("{PINS}; sudo systemctl restart haproxy"));
        machine.find_again();
        machine
    }

    fn find_again(&self) {
        let found = self.rig.ok("init lb --ssh-config ssh_config").stdout;
        self.rig.edit_inventory(|_| format!("name = \"lab\"\n{found}"));
    }

    /// Runs a script as a user who may use sudo.
    pub fn run(&self, script: &str) -> Ran {
        let line = format!("set -e; {script}");
        Running::start(self.rig.program("ssh").args(["-F", "ssh_config", "lb", &line])).finish()
    }

    #[track_caller]
    pub fn ok(&self, script: &str) -> Ran {
        self.run(script).exits(0)
    }

    pub fn write(&self, path: &str, text: &str) {
        self.ok(&format!("printf %s {} | sudo tee {path} >/dev/null", shlex::try_quote(text).unwrap()));
    }

    pub fn worker(&self) -> String {
        self.run("pgrep -n -x haproxy").stdout
    }

    /// Has systemd reload or restart HAProxy, and waits until only the new worker is left.
    pub fn renew(&self, how: &str) {
        let before = self.worker();
        self.ok(&format!("sudo systemctl {how} haproxy"));
        until("a new worker serves alone", || {
            self.worker() != before && self.run("pgrep -c -x haproxy").stdout == "2\n"
        });
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        drop(self.keeper.stdin.take());
        let _ = self.keeper.wait();
    }
}
