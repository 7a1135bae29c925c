//! Fleets that steer by a map.

use super::*;

const COLOURS: &str = "backend web\n server blue {b} check\nbackend green\n server green {c} check\n";
pub const ROUTES: &str = "# by config management\nsite web\n\ntenant-1\tweb  \n";
pub const RULES: &str = "^/a first\n^/b second\n^/a again\n^/ last\n";

impl Rig {
    /// `routes.map` picks the backend, in `rules.map` the first match wins, and `blocked.acl` has paths to deny.
    pub fn with_maps(shape: Shape, routes: &str) -> Self {
        let rig = Self::new(Shape { backends: Some(COLOURS.into()), ..shape });
        for node in &rig.nodes {
            for (name, text) in [
                ("routes.map", routes),
                ("rules.map", RULES),
                ("blocked.acl", "/old\n"),
                ("nets.acl", "10.0.0.0/8\n10.1.1.1/32\n"),
            ] {
                fs::write(node.folder.join(name), text).unwrap();
            }
            let rules = format!(
                "http-request deny if {{ path -f {0}/blocked.acl }} or {{ src -f {0}/nets.acl }}
  http-request set-header x-rule %[path,map_reg({0}/rules.map)]
  use_backend %[str(site),map({0}/routes.map)]",
                node.folder.display()
            );
            reconfigure(node, "use_backend %[req.hdr(x-backend)]", &rules);
        }
        rig
    }

    pub fn pin_maps(&self) {
        self.edit_inventory(|text| text.replace("[[nodes]]\n", "[[nodes]]\npin_maps = true\n"));
    }
}

/// The table's lines in the node's worker.
pub fn entries(node: &LabNode, name: &str) -> Vec<String> {
    let ask = format!("show {} {}", name.rsplit_once('.').unwrap().1, node.folder.join(name).display());
    let reply = lab::eventually(|| node.ask(&ask)).unwrap();
    reply.lines().filter_map(|line| Some(line.split_once(' ')?.1.into())).collect()
}
