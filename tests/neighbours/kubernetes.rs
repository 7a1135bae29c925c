//! The real kubectl and API server. A real kubelet would change this machine, so a stand-in answers for it.

mod kubelet;

use std::{fs, process::Command};

use serde_json::json;

use crate::support::{clients::*, servers::Etcd, *};

struct Cluster {
    rig: Rig,
    _servers: (Etcd, [Running; 2]),
}

impl Cluster {
    /// It has the Nodes `in-a` and `in-b`. It is the context `east`; nothing answers in `west`.
    fn start() -> Self {
        let rig = Rig::with(3, PAIR);
        let etcd = Etcd::start(&rig, 1, &[]);
        let [api, kubelet, dead] = [(); 3].map(|()| rig.ports.take().unwrap());
        sh(
            &rig.folder,
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem 2>&1
            cat key.pem cert.pem > both.pem; echo secret,op,1,system:masters > tokens.csv",
        );
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:{} --bind-address=127.0.0.1 --advertise-address=192.0.2.1 --secure-port={api} \
             --cert-dir=certs --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer=https://test \
             --service-account-key-file=key.pem --service-account-signing-key-file=key.pem --endpoint-reconciler-type=none \
             --disable-admission-plugins=ServiceAccount --feature-gates=TranslateStreamCloseWebsocketRequests=false",
            etcd.members[0].0
        );
        let api_server =
            Running::start(with_programs(&mut rig.program("kube-apiserver")).args(words(&flags)));
        let cluster = Self { _servers: (etcd, [api_server, kubelet::start(&rig, kubelet)]), rig };
        cluster.sh("kubectl config set-credentials op --token=secret");
        for (name, port) in [("west", dead), ("east", api)] {
            cluster.sh(&format!(
                "kubectl config set-cluster {name} --server=https://127.0.0.1:{port} --insecure-skip-tls-verify
                kubectl config set-context {name} --cluster={name} --user=op; kubectl config use-context {name}"
            ));
        }
        until("the API server is ready", || cluster.run("kubectl create namespace edge").code == Some(0));
        for zone in ["a", "b"] {
            cluster.create(json!({
                "apiVersion": "v1", "kind": "Node",
                "metadata": {"name": format!("in-{zone}"), "labels": {"topology.kubernetes.io/zone": zone}},
                "status": {
                    "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
                    "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet}},
                },
            }));
        }
        cluster
    }

    fn run(&self, script: &str) -> Ran {
        Running::start(with_programs(&mut self.rig.program("sh")).args(["-ec", script])).finish()
    }

    #[track_caller]
    fn sh(&self, script: &str) -> Ran {
        self.run(script).exits(0)
    }

    fn create(&self, object: serde_json::Value) {
        fs::write(self.rig.folder.join("object.json"), object.to_string()).unwrap();
        self.sh("kubectl create -f object.json");
    }

    /// The lab's node runs as `lb-NODE`, behind a sidecar that kubectl would choose.
    fn add_pod(&self, node: usize, zone: &str) {
        let (name, folder) = (format!("lb-{node}"), &self.rig.nodes[node].folder);
        self.create(json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "edge"},
            "spec": {"nodeName": format!("in-{zone}"), "containers": [
                {"name": "haproxy-config-reloader", "image": "reloader"}, {"name": "proxy", "image": "haproxy:3.0"},
            ]},
        }));
        self.sh(&format!(
            r#"mkdir -p pods/edge/{name}/haproxy-config-reloader; ln -s {folder:?} pods/edge/{name}/proxy
            kubectl -n edge patch pod {name} --subresource=status -p '{{"status": {{"phase": "Running"}}}}'"#
        ));
    }

    fn landings(&self) -> Vec<usize> {
        self.rig.nodes.iter().map(|node| landings(node, "").len()).collect()
    }
}

fn with_programs(command: &mut Command) -> &mut Command {
    let (hafleet, kubernetes) =
        (std::path::Path::new(HAFLEET).parent().unwrap(), in_the_project("target/neighbours/kubernetes/bin"));
    command.env(
        "PATH",
        format!("{}:{}:{}", hafleet.display(), kubernetes.display(), std::env::var("PATH").unwrap()),
    )
}

#[test]
fn imported_pods_are_reached_in_their_cluster_container_and_zone() {
    let cluster = Cluster::start();
    ["a", "a", "b"].into_iter().enumerate().for_each(|(node, zone)| cluster.add_pod(node, zone));
    cluster.sh("kubectl -n edge get pods -o json > pods.json; kubectl config use-context west");
    cluster.run("hafleet import pods pods.json").exits(2).says("--context");
    let named = cluster.sh("hafleet import pods pods.json --context east").stdout;
    cluster.sh("kubectl config use-context east");
    assert_eq!(cluster.sh("hafleet import pods pods.json").stdout, named);
    cluster.rig.edit_inventory(|_| named.replace("[[nodes]]", "[[nodes]]\nsocket = \"admin.sock\""));

    cluster.sh(&format!("kubectl config use-context west; hafleet maint web/a -z a --change C {AT_ONCE}"));
    assert_eq!(cluster.landings(), [1, 1, 2]);
    cluster.sh(&format!("hafleet restore C {AT_ONCE}"));
    assert_eq!(cluster.landings(), [2, 2, 2]);
}

#[test]
fn a_discovered_pod_is_held_in_its_container_and_its_nodes_zone() {
    let cluster = Cluster::start();
    cluster.add_pod(0, "a");
    cluster.add_pod(1, "b");
    cluster.rig.edit_inventory(|_| {
        r#"name = "lab"
        defaults = { via = "exec", exec = ["kubectl", "exec", "-i", "{host}", "--"], socket = "admin.sock" }
        discovery = { command = ["kubectl", "-n", "edge", "get", "pods", "-o", "json"], format = "pods", every = "1s" }"#
            .into()
    });
    cluster.sh(&format!("hafleet maint web/a -z a --change C {AT_ONCE}"));
    assert_eq!(cluster.landings(), [1, 2, 2]);

    let watcher = Running::start(with_programs(&mut cluster.rig.command("watch C")));
    cluster.add_pod(2, "a");
    cluster.sh("kubectl config use-context west");
    cluster.rig.nodes[0].reload().unwrap();
    until("the new pod and the reloaded one are held", || cluster.landings() == [1, 2, 1]);
    let digest = cluster.sh("grep -ho '\"place\":\"[0-9a-f]\\{8\\}/edge\"' -r . --include=C.jsonl | sort -u");
    assert_eq!(digest.stdout.lines().count(), 1, "kubectl has shown its entry for the cluster");
    cluster.sh(&format!("hafleet restore C {AT_ONCE}")).says("stays in the context east");
    assert_eq!(cluster.landings(), [2, 2, 2]);
    watcher.finish().exits(0);
}
