//! Pods that come and go. A script stands in for kubectl, and each lab node is one pod's container.

use std::fs;

use serde_json::json;

use crate::support::{clients::*, *};

const KUBECTL: &str = r#"cd "${0%/*}"
if [ "$1" = get ]; then echo >>asked; exec cat pods.json; fi
cd "pods/$3" 2>/dev/null || { echo "Error from server (NotFound): pods \"$3\" not found" >&2; exit 1; }
shift 4; exec "$@""#;

const INVENTORY: &str = r#"name = "lab"
[defaults]
via = "exec"
exec = ["./kubectl", "exec", "-i", "{host}", "--"]
socket = "admin.sock"
state_file = "./server-state"
[discovery]
command = ["./kubectl", "get", "pods", "-o", "json"]
format = "pods"
every = "200ms"
"#;

struct Cluster(Rig);

impl Cluster {
    /// The first nodes run as these pods.
    fn new(nodes: usize, pods: &[&str]) -> Self {
        let cluster = Self(Rig::with(nodes, PAIR));
        cluster.0.script("kubectl", KUBECTL);
        cluster.0.edit_inventory(|_| INVENTORY.into());
        sh(&cluster.0.folder, "mkdir pods; touch pods.json");
        pods.iter().enumerate().for_each(|(node, pod)| cluster.start(pod, node));
        cluster.list(pods);
        cluster
    }

    fn start(&self, pod: &str, node: usize) {
        std::os::unix::fs::symlink(&self.0.nodes[node].folder, self.0.folder.join("pods").join(pod)).unwrap();
    }

    fn delete(&self, pod: &str, node: usize) {
        fs::remove_file(self.0.folder.join("pods").join(pod)).unwrap();
        self.0.nodes[node].stop().unwrap();
    }

    fn list(&self, pods: &[&str]) {
        let pod = |name| json!({"metadata": {"name": name, "labels": {"zone": "a"}}, "status": {"phase": "Running"}});
        let list = json!({"items": Vec::from_iter(pods.iter().map(pod))});
        edit(&self.0.folder.join("pods.json"), |_| list.to_string());
    }

    /// Waits until a running command has acted on the list as it is now.
    fn await_answers(&self) {
        let asked = || fs::read(self.0.folder.join("asked")).unwrap().len();
        let before = asked();
        until("the pods have been listed again", || asked() >= before + 5);
    }

    fn bits(&self, node: usize) -> u8 {
        self.0.nodes[node].states().unwrap()["web/a"]
    }
}

#[test]
fn a_replaced_pod_joins_a_hold_and_a_deleted_one_leaves_it() {
    let cluster = Cluster::new(4, &["p-0", "p-1"]);
    let rig = &cluster.0;
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    cluster.delete("p-0", 0);
    cluster.start("p-2", 2);
    cluster.list(&["p-1", "p-2"]);
    watcher.wait_for("p-0: the pod is gone").wait_for("p-2: new node");
    until("the successor is held", || cluster.bits(2) == 1);

    // A StatefulSet's pod comes back under its old name.
    cluster.start("p-0", 3);
    cluster.list(&["p-0", "p-1", "p-2"]);
    until("the namesake is held", || cluster.bits(3) == 1);
    until("the change verifies", || rig.run("verify C").code == Some(0));
    rig.ok(&format!("restore C {AT_ONCE}")).says("3 nodes verified");
    assert_eq!([1, 2, 3].map(|node| cluster.bits(node)), [0; 3]);
    watcher.finish().exits(0);
    rig.ok("report C").says("the pod is gone");
}

#[test]
fn a_hold_outlives_all_of_its_pods() {
    let cluster = Cluster::new(3, &["p-0", "other"]);
    cluster.0.ok(&format!("maint a --node 'p-*' --change C {AT_ONCE}"));
    let watcher = cluster.0.watcher("C", "");
    cluster.delete("p-0", 0);
    cluster.list(&["other"]);
    cluster.await_answers();
    cluster.0.run("verify C").exits(4).says("NotFound");
    cluster.start("p-1", 2);
    cluster.list(&["other", "p-1"]);
    watcher.wait_for("p-0: the pod is gone");
    assert_eq!([1, 2].map(|node| cluster.bits(node)), [0, 1]);
}

#[test]
fn with_no_watcher_only_a_pod_that_is_unlisted_and_silent_is_let_go() {
    let cluster = Cluster::new(3, &["p-0", "p-1", "p-2"]);
    let rig = &cluster.0;
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    cluster.delete("p-0", 0);
    rig.run("verify C").exits(4).says("p-0");
    // p-1 has only lost its label.
    cluster.list(&["p-2"]);
    rig.ok("verify C --holding").says("on 2 nodes");
    rig.ok("verify --no-traffic a");
    rig.script("kubectl", &format!("[ \"$3\" != p-1 ] || exec sleep 5\n{KUBECTL}"));
    rig.run("verify C --timeout 500ms").exits(4).says("p-1");
    rig.script("kubectl", KUBECTL);
    edit(&rig.folder.join("pods.json"), |_| "the server is down".into());
    rig.run("verify C").exits(4).says("using its last good answer").says("p-0");
    cluster.list(&["p-2"]);
    rig.ok(&format!("restore C {AT_ONCE}")).says("p-0: the pod is gone");
    assert_eq!([1, 2].map(|node| cluster.bits(node)), [0, 0]);
    rig.ok(&format!("reapply C {AT_ONCE}"));
    assert_eq!([1, 2].map(|node| cluster.bits(node)), [1, 1]);
}

#[test]
fn a_rollout_lets_go_of_a_pod_that_is_replaced_after_its_wave_and_holds_the_successor() {
    let cluster = Cluster::new(4, &["p-0", "p-1", "p-2"]);
    let gate = "--gate 'test $HAFLEET_WAVE -lt 3 || test -e go'";
    let rollout = cluster.0.spawn(&format!("maint a --change C {gate} {ONE_BY_ONE}"));
    rollout.wait_for("p-1: done");
    cluster.delete("p-0", 0);
    cluster.start("p-3", 3);
    cluster.list(&["p-1", "p-2", "p-3"]);
    cluster.await_answers();
    cluster.0.go();
    rollout.finish().exits(0).says("p-0: the pod is gone").says("3 nodes verified");
    assert_eq!([1, 2, 3].map(|node| cluster.bits(node)), [1; 3]);
}

#[test]
fn a_pod_that_is_deleted_before_its_wave_stops_the_run_and_resume_goes_on_without_it() {
    let cluster = Cluster::new(4, &["p-0", "p-1", "p-2", "p-3"]);
    let rig = &cluster.0;
    rig.edit_inventory(|text| text + "[gates]\nbuiltin = false\n");
    let rollout = rig.spawn(&format!("maint a --change C --timeout 1s {UNTIL_GO}"));
    rollout.wait_for("p-0: done");
    cluster.delete("p-0", 0);
    cluster.delete("p-2", 2);
    cluster.list(&["p-1", "p-3"]);
    rig.go();
    rollout.finish().exits(4).says("p-2: FAILED");
    rig.ok("resume C --yes").says("2 nodes verified");
    assert_eq!([1, 3].map(|node| cluster.bits(node)), [1, 1]);
}

#[test]
fn an_imported_pod_is_reached_in_its_namespace_and_container() {
    let home = tempfile::tempdir().unwrap();
    let import = |text: &str| {
        fs::write(home.path().join("input"), text).unwrap();
        Running::start(isolated(HAFLEET, home.path()).args(words("import pods input"))).finish()
    };
    let pods = include_str!("../fixtures/import/pods.json");
    import(pods)
        .exits(0)
        .says(r#"exec = ["kubectl", "exec", "-i", "-n", "edge", "-c", "proxy", "{host}", "--"]"#)
        .says(r#"exec = ["kubectl", "exec", "-i", "-n", "ingress", "{host}", "--"]"#)
        .never_says("sudo");
    import(&pods.replace("\"Pod\"", "\"Deployment\"")).exits(2).says("not a pod");
    let containers = ["public", "internal"].map(|name| json!({"name": name, "image": "haproxy"}));
    let two = json!({"metadata": {"name": "p", "labels": {"zone": "a"}}, "spec": {"containers": containers}});
    import(&two.to_string()).exits(0).says(r#""public" and "internal" both look like HAProxy"#);
    import("NAME READY STATUS\n").exits(2).says("kubectl get pods -o json");
}

#[test]
fn one_bad_pod_hides_no_other() {
    let cluster = Cluster::new(3, &["p-0"]);
    let rig = &cluster.0;
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    cluster.start("p-1", 1);
    cluster.start("p-2", 2);
    cluster.list(&["p-0", "p-1", "p-2", "no name"]);
    edit(&rig.folder.join("pods.json"), |list| list.replacen("zone", "other", 2));
    rig.run("verify --no-traffic a").exits(4).says("p-[1-2]: web/a takes new requests");
    rig.run("resume C --interval 0 --yes").exits(4).says("others may be serving");
    assert_eq!([1, 2].map(|node| landings(&rig.nodes[node], "")), [only([Origin::C]), only([Origin::C])]);
    rig.run("verify --no-traffic a").exits(4).says("others may be serving");
    rig.run("verify C --holding").exits(4).says("others may be serving");
    rig.run("doctor").exits(4).says("old or incomplete");
    cluster.list(&["p-0", "p-1", "p-2"]);
    rig.ok("verify --no-traffic a");
}

#[test]
fn no_hold_is_done_while_discovery_is_known_to_lack_a_node() {
    let cluster = Cluster::new(1, &["p-0"]);
    let rig = &cluster.0;
    let instance = json!({"InstanceId": "p-0", "Placement": {"AvailabilityZone": "a"}});
    for (format, answer) in [
        ("hosts", "p-0 a\np-1 a!\n".into()),
        ("hosts", "p-0 a\np! a\n".into()),
        ("hosts", "a-1 a\nname zone\np-0 a\n".into()),
        ("knife", json!({"results": 2, "rows": ["p-0"]}).to_string()),
        ("aws", json!({"NextToken": "x", "Reservations": [{"Instances": [instance]}]}).to_string()),
    ] {
        let before = fs::read_to_string(rig.inventory()).unwrap();
        rig.edit_inventory(|text| text.replace("format = \"pods\"", &format!("format = '{format}'")));
        fs::write(rig.folder.join("pods.json"), answer).unwrap();
        for line in ["evacuate a --change E --yes", "watch E --for 1ms"] {
            rig.run(line).exits(4).says("others may be serving");
        }
        assert_eq!(cluster.bits(0), 1);
        rig.run("roll-nodes --in-rotation --run true --yes").exits(3).says("would miss nodes");
        rig.ok(&format!("restore E {AT_ONCE}"));
        rig.ok(&format!("maint a --node p-0 --change C {AT_ONCE}"));
        rig.ok(&format!("restore C {AT_ONCE}"));
        rig.edit_inventory(|_| before);
    }
}

#[test]
fn an_old_list_of_machines_passes_only_while_its_source_is_down() {
    let cluster = Cluster::new(1, &["p-0"]);
    let rig = &cluster.0;
    rig.edit_inventory(|text| text.replace("format = \"pods\"", "format = \"hosts\""));
    sh(&rig.folder, "echo p-0 a > pods.json");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    sh(&rig.folder, "rm pods.json");
    rig.ok("verify C --holding").says("using its last good answer");
    for then in ["printf 'p-0 a\\np-1 a\\np-1 b\\n' > pods.json", "rm pods.json"] {
        sh(&rig.folder, then);
        rig.run("verify C --holding").exits(4).says("others may be serving");
    }
}

#[test]
fn neither_of_two_pods_of_one_name_is_passed_over() {
    let cluster = Cluster::new(1, &["p-0"]);
    let pods =
        ["edge", "other"].map(|namespace| json!({"metadata": {"name": "p-0", "namespace": namespace}}));
    edit(&cluster.0.folder.join("pods.json"), |_| json!({"items": pods}).to_string());
    cluster.0.run(&format!("maint a {AT_ONCE}")).exits(3).says("both named p-0");
    assert_eq!(cluster.bits(0), 0);
}

#[test]
fn the_pods_that_a_script_lists_are_not_taken_for_another_clusters() {
    let cluster = Cluster::new(2, &["east", "west"]);
    let rig = &cluster.0;
    rig.script(
        "kubectl",
        r#"cd "${0%/*}"
        case $* in
        'config current-context') exec cat context;;
        'get pods -o jsonpath'*) exec echo "${5#--context=}";;
        'exec -i p-0 --context '*) cd "pods/$5" && exec sh;;
        esac
        echo "not expected: $*" >&2; exit 1"#,
    );
    rig.edit_inventory(|text| {
        text.replace(r#""./kubectl", "get", "pods", "-o", "json""#, r#""cat", "pods.json""#)
    });
    let set = |listed: &str, current: &str| {
        let pod = json!({"metadata": {"name": "p-0", "uid": listed}});
        fs::write(rig.folder.join("pods.json"), json!({"items": [pod]}).to_string()).unwrap();
        fs::write(rig.folder.join("context"), current).unwrap();
    };
    set("east", "west");
    rig.run(&format!("maint a --change C {AT_ONCE}")).exits(3).says("not in kubectl's context west");
    set("east", "east");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    assert_eq!([0, 1].map(|node| cluster.bits(node)), [1, 0]);
    set("west", "west");
    rig.ok(&format!("restore C {AT_ONCE}")).says("not in kubectl's context east");
    assert_eq!([0, 1].map(|node| cluster.bits(node)), [0, 0]);
}

#[test]
fn discovery_names_each_pods_container_and_context_and_asks_its_node_for_the_zone() {
    let cluster = Cluster::new(2, &["p-0", "p-1"]);
    let rig = &cluster.0;
    rig.script(
        "kubectl",
        r#"cd "${0%/*}"
        case $* in
        'config current-context') exec cat context;;
        'get pods -o json'*' --context=east') exec cat pods.json;;
        'get nodes '*' --context=east') exec cat nodes.json;;
        'exec -i p-'?' --context east -n edge -c proxy -- sh') cd "pods/$3" && exec sh;;
        esac
        echo "not expected: $*" >&2; exit 1"#,
    );
    let containers =
        json!([{"name": "haproxy-logs", "image": "busybox"}, {"name": "proxy", "image": "haproxy"}]);
    let pod = |at| {
        let metadata = json!({"name": format!("p-{at}"), "namespace": "edge"});
        json!({"metadata": metadata, "spec": {"nodeName": format!("n-{at}"), "containers": containers}})
    };
    let node =
        |name, zone| json!({"metadata": {"name": name, "labels": {"topology.kubernetes.io/zone": zone}}});
    for (file, items) in
        [("pods.json", [pod(0), pod(1)]), ("nodes.json", [node("n-0", "a"), node("n-1", "b")])]
    {
        fs::write(rig.folder.join(file), json!({"items": items}).to_string()).unwrap();
    }
    sh(&rig.folder, "echo east > context");
    rig.ok(&format!("maint a -z b --change C {AT_ONCE}"));
    assert_eq!([0, 1].map(|node| cluster.bits(node)), [0, 1]);
    edit(&rig.folder.join("pods.json"), |list| list.replace("n-1", "n-2"));
    sh(&rig.folder, "rm nodes.json");
    rig.run(&format!("maint a -z a --change D {AT_ONCE}")).exits(4).says("others may be serving");
    rig.ok(&format!("restore D {AT_ONCE}"));

    sh(&rig.folder, "echo west > context");
    rig.edit_inventory(|text| text.replace(r#""json""#, r#""json", "--request-timeout=9s""#));
    rig.ok(&format!("restore C {AT_ONCE}")).says("stays in the context east");
    assert_eq!([0, 1].map(|node| cluster.bits(node)), [0, 0]);
}

/// `$KUBECONFIG` is a cluster's name, with anything after a `+`. Each has one context, `default`, and one pod.
const TWO_CLUSTERS: &str = r#"cd "${0%/*}"; cluster=${KUBECONFIG%+*}
case $* in
'config current-context') exec echo default;;
'config view'*) exec echo "{\"server\": \"https://$KUBECONFIG\"}";;
'get pods -o jsonpath'*) exec echo "$cluster$NS";;
'get pods'*) exec echo "{\"items\": [{\"metadata\": {\"name\": \"$(cat "$cluster")\", \"uid\": \"$cluster$NS\", \"namespace\": \"${NS:-edge}\"}}]}";;
"exec -i $(cat "$cluster") "*) cd "pods/$cluster" && exec sh;;
esac
echo "not found: $*" >&2; exit 1"#;

#[test]
fn a_change_stays_in_the_cluster_that_it_was_made_in() {
    let cluster = Cluster::new(2, &["east", "west"]);
    let rig = &cluster.0;
    rig.script("kubectl", TWO_CLUSTERS);
    let start =
        |kubeconfig: &str, line: &str| Running::start(rig.command(line).env("KUBECONFIG", kubeconfig));
    sh(&rig.folder, "echo p-0 > east");
    start("east", &format!("maint a --change C {AT_ONCE}")).finish().exits(0);
    for pod in ["p-0", "p-1"] {
        sh(&rig.folder, &format!("echo {pod} > west"));
        for line in ["restore C --yes", "verify C", "maint b --change C --yes", "watch C"] {
            start("west", line).finish().exits(3).says("made in another cluster");
        }
        start("west", "watch --for 300ms").finish().exits(4).says("made in another cluster");
    }
    let mut in_staging = rig.command("restore C --yes");
    Running::start(in_staging.envs([("KUBECONFIG", "east"), ("NS", "staging")])).finish().exits(3);
    assert_eq!([0, 1].map(|node| cluster.bits(node)), [1, 0]);
    start("east+proxy", &format!("restore C {AT_ONCE}")).finish().exits(0);
    assert_eq!([0, 1].map(|node| cluster.bits(node)), [0, 0]);

    rig.edit_inventory(|text| text.replace("command = [", r#"command = ["env", "KUBECONFIG=east", "#));
    sh(&rig.folder, "echo p-0 > west");
    start("west", &format!("maint a {AT_ONCE}")).finish().exits(3).says("not in kubectl's context default");
    assert_eq!([0, 1].map(|node| cluster.bits(node)), [0, 0]);
}

#[test]
fn a_runbooks_verify_sees_a_pod_that_its_last_step_has_started() {
    let cluster = Cluster::new(2, &["p-0", "p-1"]);
    let rig = &cluster.0;
    rig.edit_inventory(|text| text.replace("200ms", "1h"));
    sh(&rig.folder, "cp pods.json both.json");
    cluster.list(&["p-0"]);
    rig.runbook(
        &[],
        &["out do maint a", "scale run cp both.json pods.json", "idle do verify --no-traffic a"],
    );
    rig.ok(crate::runbooks::APPLY).says("passed on 2 nodes");
    assert_eq!(landings(&rig.nodes[1], ""), only([Origin::C]));
}
