//! Silences in a real Alertmanager.

use std::{fs, io::Write, net::TcpStream, process::Command};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::{servers::http, *};

/// The first is the node of zone b. The last only begins as that does.
const INSTANCES: [&str; 3] = ["haproxy-main-01:9101", "haproxy-main-02:9101", "haproxy-main-011:9101"];

struct Alertmanager {
    port: u16,
    _process: Running,
}

impl Alertmanager {
    /// Starts it with an alert firing for each of the instances.
    fn start(rig: &Rig, port: u16) -> Self {
        Self::with(rig, port, "--cluster.listen-address=")
    }

    fn with(rig: &Rig, port: u16, cluster_flags: &str) -> Self {
        fs::write(rig.folder.join("am.yml"), "route: {receiver: nobody}\nreceivers: [{name: nobody}]\n")
            .unwrap();
        let mut command = Command::new(lab::program("prometheus-alertmanager").unwrap());
        command.current_dir(&rig.folder);
        command.args(words(&format!("--config.file=am.yml --storage.path=am{port} {cluster_flags}")));
        let process = Running::start(command.arg(format!("--web.listen-address=127.0.0.1:{port}")));
        until("Alertmanager is ready", || http(port, "/-/ready", None).contains(" 200 "));
        let alert = |instance| json!({"labels": {"alertname": "HaproxyDown", "instance": instance}});
        let body = json!(INSTANCES.map(alert)).to_string();
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let headers = format!("content-type: application/json\r\ncontent-length: {}", body.len());
        write!(stream, "POST /api/v2/alerts HTTP/1.0\r\n{headers}\r\n\r\n{body}").unwrap();
        assert!(response(stream).contains(" 200 "));
        Self { port, _process: process }
    }

    fn get(&self, what: &str) -> Vec<Value> {
        serde_json::from_str(
            http(self.port, &format!("/api/v2/{what}"), None).split_once("\r\n\r\n").unwrap().1,
        )
        .unwrap()
    }

    /// Whether each instance's alert fires.
    fn firing(&self) -> [bool; 3] {
        let alerts = self.get("alerts");
        INSTANCES.map(|instance| {
            alerts.iter().find(|it| it["labels"]["instance"] == instance).unwrap()["status"]["state"]
                == "active"
        })
    }

    /// The id and the end of the one silence that is active.
    fn silence(&self) -> (Value, Timestamp) {
        let active =
            Vec::from_iter(self.get("silences").into_iter().filter(|it| it["status"]["state"] == "active"));
        assert_eq!(active.len(), 1, "{active:?}");
        (active[0]["id"].clone(), active[0]["endsAt"].as_str().unwrap().parse().unwrap())
    }
}

fn fleet(settings: &str) -> (Rig, u16) {
    let rig = Rig::with(3, PAIR);
    let port = rig.ports.take().unwrap();
    let section =
        format!("[alertmanager]\nurl = 'http://127.0.0.1:{port}/'\nnode_label = 'instance'\n{settings}\n");
    rig.edit_inventory(|text| text.replace("quiet_for = \"2s\"", "quiet_for = \"1s\"") + &section);
    (rig, port)
}

#[test]
fn a_node_that_is_shut_down_is_silenced_for_the_stated_time_and_fires_again_after_the_restore() {
    let (rig, port) = fleet("");
    let alertmanager = Alertmanager::start(&rig, port);
    rig.ok("doctor").says("alertmanager: its silences can be read");
    rig.ok(&format!("maint a -z c --change M {AT_ONCE}"));
    assert_eq!(alertmanager.firing(), [true; 3]);

    let shutdown = format!("shutdown -z b --change S --expires 6h {AT_ONCE}");
    rig.ok(&shutdown).says("alerts for haproxy-main-01 are silenced until");
    assert_eq!(alertmanager.firing(), [false, true, true]);
    assert_eq!(alertmanager.silence().1.duration_since(Timestamp::now()).as_mins() / 10, 35);
    rig.ok(&format!("restore M {AT_ONCE}"));
    assert_eq!(alertmanager.firing(), [false, true, true]);
    rig.ok(&format!("restore S {AT_ONCE}")).never_says("silence");
    assert_eq!(alertmanager.firing(), [true; 3]);

    rig.ok(&shutdown);
    assert_eq!(alertmanager.firing(), [false, true, true]);
    rig.ok("release S --yes");
    assert_eq!(alertmanager.firing(), [true; 3]);
}

#[test]
fn a_silence_is_short_is_renewed_by_a_watcher_and_ends_when_that_dies() {
    let (rig, port) = fleet("lease = '6s'\nnode_pattern = '{name}:9101'");
    let alertmanager = Alertmanager::start(&rig, port);
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}")).says("silenced for at most 6s more");
    let watcher = rig.watcher("S", "");
    let (id, first_end) = alertmanager.silence();
    assert!(first_end < Timestamp::now() + SignedDuration::from_secs(7));
    until("the silence has outlived its first end", || {
        assert_eq!(alertmanager.firing(), [false, true, true]);
        Timestamp::now() > first_end + SignedDuration::from_secs(1)
    });
    assert_eq!(alertmanager.silence().0, id);
    watcher.stop("KILL");
    until("the alert fires again", || alertmanager.firing() == [true; 3]);
}

#[test]
fn an_alertmanager_that_is_down_is_reported_once_and_gets_its_silence_when_it_is_back() {
    let (rig, port) = fleet("lease = '6s'");
    rig.run("doctor").exits(4).says("its silences cannot be read");
    let shutdown = rig.spawn(&format!("shutdown -z b --change S --watch {AT_ONCE}"));
    shutdown.wait_for("done: 1 node verified").wait_for("Alertmanager's silences failed");
    let alertmanager = Alertmanager::start(&rig, port);
    until("the node is silenced", || alertmanager.firing() == [false, true, true]);
    drop(alertmanager);
    rig.ok(&format!("restore S {AT_ONCE}")).says("Alertmanager's silences failed");
    assert_eq!(shutdown.finish().exits(0).all.matches("silences failed").count(), 1);
}

#[test]
fn a_rolled_node_is_silenced_while_its_command_runs_and_no_longer() {
    let (rig, port) = fleet("");
    let alertmanager = Alertmanager::start(&rig, port);
    let wait = format!("until [ -e {}/go ]; do sleep 0.1; done", rig.folder.display());
    let roll = rig.spawn(&format!("roll-nodes -z b --change R --run '{wait}' --yes"));
    until("the node is silenced", || alertmanager.firing() == [false, true, true]);
    rig.go();
    roll.finish().exits(0);
    assert_eq!(alertmanager.firing(), [true; 3]);
}

#[test]
fn every_member_of_a_cluster_gets_one_silence_although_one_is_down_and_one_has_no_peers() {
    let (rig, dead) = fleet("");
    let [first, second, alone, gossip, echo] = [(); 5].map(|()| rig.ports.take().unwrap());
    let peers =
        format!("--cluster.peer=127.0.0.1:{gossip} --cluster.settle-timeout=0s --cluster.listen-address");
    let members = [
        Alertmanager::with(&rig, first, &format!("{peers}=127.0.0.1:{gossip}")),
        Alertmanager::with(&rig, second, &format!("{peers}=127.0.0.1:{echo}")),
        Alertmanager::start(&rig, alone),
    ];
    until("they have met", || http(first, "/api/v2/status", None).contains(&format!(":{echo}")));
    let urls = [dead, first, second, alone].map(|port| format!("http://127.0.0.1:{port}"));
    rig.edit_inventory(|text| text.replace(&format!("'http://127.0.0.1:{dead}/'"), &format!("{urls:?}")));

    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}")).says(&urls[0]);
    until("all are silent", || members.iter().all(|it| it.firing() == [false, true, true]));
    assert_eq!(members[0].silence().0, members[1].silence().0);
    rig.ok(&format!("restore S {AT_ONCE}"));
    until("all fire again", || members.iter().all(|it| it.firing() == [true; 3]));
}
