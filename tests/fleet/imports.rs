//! Other tools' node lists, and the old scripts' interface.

use std::fs;

use crate::support::*;

/// Imports `text`, and lists the nodes of the inventory that comes out.
fn import(flags: &str, text: &str) -> (Ran, Vec<String>) {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("input"), text).unwrap();
    let input = fs::File::open(home.path().join("input")).unwrap();
    let imported =
        Running::start(isolated(HAFLEET, home.path()).arg("import").args(words(flags)).stdin(input)).finish();
    if imported.code != Some(0) {
        return (imported, Vec::new());
    }
    sh(home.path(), "mkdir -p .config/hafleet");
    fs::write(home.path().join(".config/hafleet/prod.toml"), &imported.stdout).unwrap();
    let listed =
        Running::start(isolated(HAFLEET, home.path()).args(words("-i prod nodes --json"))).finish().exits(0);
    let line = |node: &serde_json::Value| {
        let values = ["name", "zone", "role", "host", "user", "port"]
            .map(|key| &node[key])
            .into_iter()
            .filter(|value| !value.is_null());
        values.map(|value| value.to_string().replace('"', "")).collect::<Vec<_>>().join(" ")
    };
    (imported, listed.json()[0]["nodes"].as_array().unwrap().iter().map(line).collect())
}

#[test]
fn each_format_imports_the_same_however_the_file_was_saved() {
    for (flags, file, dead, expected) in [
        (
            "knife",
            "knife.json",
            0,
            &[
                "haproxy-ci-01 us-east-1a lb-ci haproxy-ci-01",
                "haproxy-main-01 us-east1-b lb-main haproxy-main-01.example.test",
            ][..],
        ),
        (
            "knife --role-from '/^haproxy-([a-z]+)/'",
            "knife-attributes.json",
            0,
            &[
                "haproxy-main-01 us-east1-b main one.example.test",
                "haproxy-main-02 us-east1-c main haproxy-main-02",
            ],
        ),
        ("ansible", "ansible.json", 0, &["lb-1 b default 192.0.2.1 deploy 2222", "lb-2 c edge lb-2"]),
        ("GCloud", "gcloud.json", 1, &["lb-1 us-east1-b main 192.0.2.1"]),
        ("gcloud --host-from name --zone-from labels.role", "gcloud.json", 1, &["lb-1 main main lb-1"]),
        ("aws", "aws.json", 1, &["lb-i-1 us-east-1a main 192.0.2.1", "lb-i-2 us-east-1b default 192.0.2.2"]),
        ("consul", "consul-catalog.json", 0, &["lb-1 b default 192.0.2.1"]),
        ("consul", "consul-health.json", 1, &["lb-1 b main 192.0.2.1"]),
        ("hosts", "hosts.txt", 0, &["lb-01 b main lb-01", "lb-02 b main lb-02", "lb-03 c default lb-03"]),
    ] {
        let clean =
            fs::read_to_string(format!("{}/tests/fixtures/import/{file}", env!("CARGO_MANIFEST_DIR")))
                .unwrap();
        for text in [format!("\u{feff}\r\n{}", clean.replace('\n', " \t\r\n\r\n  ")), clean] {
            let (ran, nodes) = import(flags, &text);
            assert_eq!(nodes, expected, "{file}: {}", ran.all);
            assert_eq!(ran.all.contains("left out 1 dead instance"), dead == 1, "{file}");
        }
    }
}

#[test]
fn bad_input_says_what_was_expected() {
    for (flags, text, complaint) in [
        ("aws", " \n", "the input is empty; expected the output of `aws ec2"),
        ("knife", "[]", "expected the output of `knife"),
        ("gcloud", "NAME ZONE\n", "not JSON"),
        ("hosts", "{\"rows\": []}", "line 1"),
        ("knife", "{\"rows\": [\"lb-1\", \"lb-2\"]}", "no zone found for lb-[1-2]"),
        ("hosts", "a b\na c\n", "both named a"),
        ("hosts", "lb-[1-999999] b", "limit of 100000"),
    ] {
        import(flags, text).0.exits(2).says(complaint);
    }
    assert_eq!(
        import("gcloud", r#"[{"name": "lb", "zone": "z", "status": "REPAIRING"}]"#).1,
        ["lb z default lb"]
    );
    assert_eq!(import("hosts", "# old\rlb z\r").1, ["lb z default lb"]);
    assert_eq!(import("hosts --zone-from =z", "lb-1").1, ["lb-1 z default lb-1"]);
}

#[test]
fn a_discovery_command_that_hangs_times_out() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("d.toml"), "name = \"d\"\n[discovery]\ncommand = [\"sleep\", \"600\"]\nformat = \"hosts\"\ntimeout = \"200ms\"\n").unwrap();
    Running::start(isolated(HAFLEET, home.path()).args(words("-i d.toml nodes")))
        .finish()
        .exits(3)
        .says("no answer in 200ms");
}

#[test]
fn the_old_scripts_work_under_their_own_names_with_the_same_guards_and_journal() {
    let rig = Rig::direct(3);
    sh(
        &rig.folder,
        &format!(
            "mkdir inventory; cp lab.toml inventory/gprd.toml; for name in get set; do ln -s {HAFLEET} $name-server-state; done"
        ),
    );
    let old = |line: &str| {
        let words = words(line);
        Running::start(
            rig.program(rig.folder.join(&words[0])).env_remove("HAFLEET_INVENTORY").args(&words[1..]),
        )
        .finish()
    };
    old("set-server-state -z b gprd drain cny").exits(3).says("no terminal");
    old("set-server-state -f -z b gprd drain us-east1-b").exits(3).says("concentration");
    old("set-server-state -s 60 gprd drain cny --dry-run")
        .exits(0)
        .says("3 nodes in 3 waves; expected duration: about 2m");
    old("set-server-state -f -z b gprd maint cny").exits(0);
    assert_eq!(rig.bits("web/gke-cny-web"), [1, 0, 0]);
    until("the first checks have passed", || !old("get-server-state gprd eb/gke-cny").stdout.contains("UP "));
    let expected = "1 main canary_web/gke-cny-web: MAINT\n2 main canary_web/gke-cny-web: UP\n1 main web/gke-cny-web: MAINT\n2 main web/gke-cny-web: UP\n";
    assert_eq!(old("get-server-state gprd eb/gke-cny").exits(0).stdout, expected);
    rig.ok("verify adhoc");
    rig.ok("set-server-state -f gprd ready cny");
    assert_eq!(rig.bits("web/gke-cny-web"), [0, 0, 0]);
}
