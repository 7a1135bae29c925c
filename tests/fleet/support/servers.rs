//! Real etcd and Prometheus on loopback.

use std::{fs, io::Write, net::TcpStream, path::Path, process::Command};

use super::{Rig, Running, lab, response, until};

pub fn http(port: u16, path: &str, body: Option<&str>) -> String {
    let Ok(mut stream) = TcpStream::connect(("127.0.0.1", port)) else { return String::new() };
    stream.set_read_timeout(Some(std::time::Duration::from_secs(5))).unwrap();
    let (method, body) = body.map_or(("GET", ""), |body| ("POST", body));
    let _ = write!(stream, "{method} {path} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    response(stream)
}

pub struct Etcd {
    pub members: Vec<(u16, Option<Running>)>,
}

impl Etcd {
    /// Starts a cluster and names it in the rig's inventory. `tls` are the flags for https.
    pub fn start(rig: &Rig, size: usize, tls: &[&str]) -> Self {
        Self::start_with(rig, size, if tls.is_empty() { "http" } else { "https" }, tls)
    }

    pub fn start_with(rig: &Rig, size: usize, scheme: &str, flags: &[&str]) -> Self {
        let ports: Vec<_> =
            (0..size).map(|_| (rig.ports.take().unwrap(), rig.ports.take().unwrap())).collect();
        let cluster: Vec<_> =
            ports.iter().map(|(client, peer)| format!("m{client}=http://127.0.0.1:{peer}")).collect();
        let member = |(client, peer): &(u16, u16)| {
            let (client_url, peer_url) =
                (format!("{scheme}://127.0.0.1:{client}"), format!("http://127.0.0.1:{peer}"));
            let mut command = Command::new(lab::program("etcd").unwrap());
            command.current_dir(&rig.folder).env("ETCD_UNSUPPORTED_ARCH", "arm64").args(flags);
            command.args(["--name", &format!("m{client}"), "--initial-cluster", &cluster.join(",")]);
            command.args(["--listen-client-urls", &client_url, "--advertise-client-urls", &client_url]);
            command.args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url]);
            (*client, Some(Running::start(&mut command)))
        };
        let members: Vec<_> = ports.iter().map(member).collect();
        for running in members.iter().flat_map(|(_, running)| running) {
            running.wait_for("ready to serve client requests");
        }
        let urls: Vec<_> = ports.iter().map(|(client, _)| format!("{scheme}://127.0.0.1:{client}")).collect();
        rig.edit_inventory(|text| format!("{text}\n[store]\netcd = {urls:?}\n"));
        Self { members }
    }

    pub fn call(&self, path: &str, body: &str) -> String {
        let reply = http(self.members[0].0, &format!("/v3/{path}"), Some(body));
        assert!(reply.starts_with("HTTP/1.0 200"), "{reply}");
        reply
    }

    pub fn leader(&self) -> usize {
        self.members
            .iter()
            .position(|(port, _)| http(*port, "/metrics", None).contains("etcd_server_is_leader 1"))
            .unwrap()
    }
}

/// Starts Prometheus, scraping `target`, and returns its port.
pub fn prometheus(rig: &Rig, target: u16, rules: &Path) -> (u16, Running) {
    let port = rig.ports.take().unwrap();
    let config = format!(
        "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\nrule_files: [{rules:?}]\n\
         scrape_configs: [{{job_name: hafleet, static_configs: [{{targets: ['127.0.0.1:{target}']}}]}}]\n"
    );
    fs::write(rig.folder.join("prometheus.yml"), config).unwrap();
    let mut command = Command::new(lab::program("prometheus").unwrap());
    command.current_dir(&rig.folder).args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
    let running = Running::start(command.arg(format!("--web.listen-address=127.0.0.1:{port}")));
    until("Prometheus is ready", || http(port, "/-/ready", None).contains(" 200 "));
    (port, running)
}
