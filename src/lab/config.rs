//! The lab's fleet shape, haproxy configs and inventory.

use std::path::Path;

use super::{Lab, LabNode, Origin, Origins, Shape};

const ZONES: [&str; 3] = ["us-east1-b", "us-east1-c", "us-east1-d"];
/// Nodes in each zone of the full-size fleet of 77.
const ROLES: [(&str, [usize; 3]); 4] =
    [("main", [13, 13, 13]), ("ci", [5, 7, 6]), ("pages", [2, 3, 3]), ("registry", [3, 4, 5])];

/// Name, zone and role of each of `size` nodes, in the full fleet's proportions.
pub fn fleet(size: usize) -> Vec<(String, &'static str, &'static str)> {
    let mut counts = [[0_usize; 3]; 4];
    for _ in 0..size {
        let cells = (0..4).flat_map(|role| (0..3).map(move |zone| (role, zone)));
        let claim = |(role, zone): &(usize, usize)| {
            std::cmp::Reverse(ROLES[*role].1[*zone] * 1_000_000 / (2 * counts[*role][*zone] + 1))
        };
        let (role, zone) = cells.min_by_key(claim).unwrap_or_default();
        counts[role][zone] += 1;
    }
    let of_role = |((role, _), counts): (&(&'static str, _), [usize; 3])| {
        let (role, zones) =
            (*role, ZONES.into_iter().zip(counts).flat_map(|(zone, count)| std::iter::repeat_n(zone, count)));
        zones.zip(1..).map(move |(zone, number)| (format!("haproxy-{role}-{number:02}"), zone, role))
    };
    ROLES.iter().zip(counts).flat_map(of_role).collect()
}

/// The node's own zone is active, the others are backups, and a light canary is active too.
fn backends(node: &LabNode, shape: &Shape) -> (&'static str, String) {
    let (zonal, canaries): (&[&'static str], usize) = match node.role {
        "pages" => (&["pages", "pages_https"], 0),
        "registry" => (&["registry"], 1),
        _ => (&["web", "api", "https_git", "websockets", "ssh", "kas", "ai_assisted", "api_rate_limit"], 5),
    };
    // Thousands of checks a second would leave a small machine no time for anything else.
    let spare_check = if shape.nodes <= 12 { " check" } else { "" };
    let mut out = String::new();
    for (at, backend) in zonal.iter().enumerate() {
        let service = backend.split('_').next().unwrap_or(backend);
        out += &format!("backend {backend}\n");
        for zone in ZONES {
            let role = if zone == node.zone { " check".into() } else { format!(" backup{spare_check}") };
            out +=
                &format!("  server {service}-gke-{zone} {{{}}} weight 100{role}\n", &zone[zone.len() - 1..]);
        }
        let canary = format!("  server gke-cny-{service} {{canary}} weight 5 check\n");
        out += &canary;
        if at < canaries {
            out += &format!("backend canary_{backend}\n{canary}");
        }
    }
    (zonal[0], out)
}

pub fn node(node: &LabNode, shape: &Shape, origins: &Origins, dead_port: u16) -> String {
    let LabNode { name, port, health_port, .. } = node;
    let (default, backends) =
        shape.backends.clone().map_or_else(|| backends(node, shape), |own| ("web", own));
    let inter = match shape.nodes {
        0..=12 => "400ms",
        _ if shape.quick_checks => "2s",
        13..=100 => "10s",
        _ => "60s",
    };
    let down_inter = if shape.nodes <= 100 { "400ms" } else { "5s" };
    let (file, load) = if shape.pins {
        ("server-state-file {folder}/server-state", "load-server-state-from-file global")
    } else {
        ("", "")
    };
    let global = &shape.global;
    let config = format!(
        "global
  nbthread 1
  maxconn 256
  stats socket {{folder}}/admin.sock mode 600 level admin
  stats timeout 30s
  hard-stop-after 10m
  {file}
  {global}
defaults
  mode http
  balance roundrobin
  option allbackups
  option httpchk GET /health
  timeout connect 5s
  timeout check 5s
  timeout client 5m
  timeout server 5m
  {load}
  default-server inter {inter} downinter {down_inter} rise 2 fall 3
frontend http
  bind 127.0.0.1:{port}
  http-request set-header x-node {name}
  use_backend %[req.hdr(x-backend)]
  default_backend {default}
frontend health
  bind 127.0.0.1:{health_port}
  http-request return status 200
{backends}
"
    );
    let places = ["{b}", "{c}", "{d}", "{canary}"]
        .into_iter()
        .zip(Origin::ALL.map(|origin| origins.port(origin)))
        .chain([("{dead}", dead_port)]);
    places
        .fold(config, |config, (mark, port)| config.replace(mark, &format!("127.0.0.1:{port}")))
        .replace("{folder}", &node.folder.to_string_lossy())
}

/// No retries, so that any request that a shutdown would lose is seen to fail. A check probes the
/// node, and then asks an origin whether a firewall rule would have stopped that probe.
pub fn outer(nodes: &[LabNode], port: u16, origin_port: u16) -> String {
    let inter = if nodes.len() <= 24 { 250 } else { 1000 };
    let servers: String = nodes
        .iter()
        .map(|node| {
            format!("  server {} 127.0.0.1:{} check port {}\n", node.name, node.port, node.health_port)
        })
        .collect();
    format!(
        "global\n  nbthread 1\n  maxconn 512\nlisten outer\n  mode tcp\n  bind 127.0.0.1:{port}\n  balance roundrobin\n  retries 0\n  \
         option httpchk\n  http-check connect default\n  http-check send meth GET uri /\n  http-check expect status 200\n  \
         http-check connect port {origin_port}\n  http-check send meth GET uri-lf /rotation/%[srv_name]\n  \
         http-check expect status 200\n  timeout connect 5s\n  timeout check 5s\n  timeout client 5m\n  timeout server 5m\n  \
         default-server inter {inter}ms rise 1 fall 1\n{servers}"
    )
}

pub fn inventory(lab: &Lab, shape: &Shape, haproxy: &Path) -> String {
    let (folder, haproxy) = (lab.folder.display(), haproxy.display());
    let (via, ssh) = if shape.ssh { ("ssh", "config = \"ssh_config\"\n") } else { ("direct", "") };
    let cd = format!("cd {folder}/$HAFLEET_NODE");
    let start = super::node::START;
    let mut out = format!(
        "name = \"lab\"

[defaults]
via = \"{via}\"

[ssh]
{ssh}
[groups]
canary = [\"*-cny-*\"]

[guards]
may_empty = [\"canary_*\"]
min_nodes_up = \"50%\"

[hooks]
config_is_paused = '{cd} && test -e chef-paused'
pause_config = '{cd} && echo \"$HAFLEET_REASON\" > chef-paused'
resume_config = '{cd} && rm -f chef-paused'
leave_rotation = '{cd} && touch out-of-rotation'
join_rotation = '{cd} && rm -f out-of-rotation'
stop = '{cd} && if [ -e haproxy.pid ]; then kill $(cat haproxy.pid); rm -f haproxy.pid; fi'
start = '{cd} && if [ ! -e haproxy.pid ]; then {haproxy} {start} >start.log 2>&1; fi'

[shutdown]
ignore_frontends = [\"health\"]
quiet_for = \"2s\"
"
    );
    for LabNode { name, zone, role, folder, .. } in &lab.nodes {
        let folder = folder.display();
        out += &format!(
            "\n[[nodes]]\nname = \"{name}\"\nzone = \"{zone}\"\nrole = \"{role}\"\nsocket = \"{folder}/admin.sock\"\n"
        );
        out.extend(shape.master.then(|| format!("master_socket = \"{folder}/master.sock\"\n")));
        out.extend(shape.pins.then(|| format!("state_file = \"{folder}/server-state\"\n")));
    }
    out
}
