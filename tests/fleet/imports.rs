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
        (
            "pods",
            "pods.json",
            1,
            &["edge-7c9f-x2k4q us-east1-b edge edge-7c9f-x2k4q", "ingress-0 us-east1-c ingress ingress-0"],
        ),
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
        ("aws", r#"{"Reservations": [], "NextToken": "x"}"#, "only one page"),
        ("pods", r#"{"items": [], "metadata": {"continue": "x"}}"#, "only one page"),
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

#[test]
fn ansibles_wrapped_values_and_every_connection_variable_are_read() {
    let text = r#"{"_meta": {"hostvars": {
        "lb-1": {"zone": {"__ansible_unsafe": "b"}, "tags": {"role": {"__ansible_unsafe": "main"}},
                 "ansible_host": {"__ansible_unsafe": "192.0.2.1"}, "ansible_user": {"__ansible_unsafe": "deploy"}},
        "lb-2": {"zone": "c", "ansible_host": "192.0.2.9", "ansible_ssh_host": "192.0.2.2", "ansible_ssh_port": "2222",
                 "ansible_ssh_user": "ops", "ansible_ssh_common_args": "-J gate", "ansible_password": "hunter2"}}},
        "edge": {"hosts": [{"__ansible_unsafe": "lb-1"}, "lb-2"], "vars": {"ansible_port": 22}}}"#;
    let (ran, nodes) = import("ansible --role-from tags.role", text);
    assert_eq!(nodes, ["lb-1 b main 192.0.2.1 deploy", "lb-2 c default 192.0.2.2 ops 2222"]);
    ran.says("lb-2: ansible_ssh_common_args is not imported")
        .says("lb-2: no role is found at tags.role")
        .says("without --export")
        .never_says("hunter2");
    let only_in_a_group = text.replace(r#""lb-2"]"#, r#"{"__ansible_unsafe": "lb-3"}]"#);
    import("ansible", &only_in_a_group).0.exits(2).says("no zone found for lb-3");
    let encrypted = text.replace(r#""ops""#, r#"{"__ansible_vault": "$ANSIBLE_VAULT;1.1;AES256"}"#);
    import("ansible", &encrypted).0.exits(2).says("ansible-vault");
}

#[test]
fn what_a_real_ansible_lists_is_imported_whole() {
    let home = tempfile::tempdir().unwrap();
    let inventory = "edge:
      vars: {ansible_ssh_user: !unsafe deploy, ansible_user: unused, role: !unsafe main}
      hosts:
        lb-[1:2]: {zone: !unsafe b, ansible_port: 2222, ansible_ssh_private_key_file: key}
        lb-3: {zone: c, ansible_host: !unsafe 192.0.2.3}";
    fs::write(home.path().join("hosts.yml"), inventory).unwrap();
    let mut list = isolated("ansible-inventory", home.path());
    let listed =
        Running::start(list.env("LC_ALL", "C.UTF-8").args(words("-i hosts.yml --list"))).finish().exits(0);
    let (ran, nodes) = import("ansible", &listed.says("__ansible_unsafe").stdout);
    assert_eq!(
        nodes,
        ["lb-1 b main lb-1 deploy 2222", "lb-2 b main lb-2 deploy 2222", "lb-3 c main 192.0.2.3 deploy"]
    );
    ran.says("lb-[1-2]: ansible_ssh_private_key_file is not imported");
}

#[test]
fn discovery_warns_of_a_field_that_matches_nothing() {
    let home = tempfile::tempdir().unwrap();
    let discovery = "[discovery]\ncommand = ['echo', 'lb b main']\nformat = 'hosts'\nrole_from = 'rol'\n";
    fs::write(home.path().join("d.toml"), format!("name = 'd'\n{discovery}")).unwrap();
    Running::start(isolated(HAFLEET, home.path()).args(words("-i d.toml nodes")))
        .finish()
        .exits(0)
        .says("warning: discovery: every node: no role is found at rol");
}

#[test]
fn chefs_levels_are_merged_deeply_and_a_field_that_matches_nothing_is_named() {
    let text = r#"{"rows": [{"name": "lb", "default": {"haproxy": {"role": "main", "zones": ["a"]}},
        "normal": {"haproxy": {"zones": ["b"]}}, "override": {"haproxy": {"maxconn": 9}}}]}"#;
    let (ran, nodes) =
        import("knife --zone-from haproxy.zones --role-from haproxy.role --host-from name", text);
    assert_eq!(nodes, ["lb b main lb"]);
    ran.never_says("warning");
    import("knife --zone-from =b --role-from rol", text).0.says("every node: no role is found at rol");
}

#[test]
fn a_huge_wrong_document_is_refused_in_little_memory() {
    let home = tempfile::tempdir().unwrap();
    let zeros = format!("[{}0]", "0,".repeat(8_000_000));
    let node = |value: &str| format!(r#"{{"rows": [{{"name": "lb", "default": {{"x": {value}}}}}]}}"#);
    let small_objects = format!("[{}0]", r#"{"a":0},"#.repeat(900_000));
    for (format, text) in [("knife", node(&zeros)), ("knife", node(&small_objects)), ("gcloud", zeros)] {
        fs::write(home.path().join("input"), text).unwrap();
        let limited = ["--data=200000000", HAFLEET, "import", format, "input"];
        Running::start(isolated("prlimit", home.path()).env("TOKIO_WORKER_THREADS", "1").args(limited))
            .finish()
            .exits(2)
            .says("expected the output of");
    }
}

#[test]
fn a_table_of_hosts_is_read_however_it_is_laid_out() {
    for text in [
        "NAME ZONE ROLE\nlb-[1,3] b main\nlb-2 c\n",
        "Role,name,ZONE\nmain,\"lb-[1,3]\",b\n,,\n,lb-2,c\n",
        "Edge fleet, March;;\n\nHost Name;Availability Zone;Role;Notes\nlb-[1,3];b;main;\"new;\nsee #4\"\nlb-2;c;;\n",
        "role\tzone\tnode\nmain\tb\tlb-[1,3]\n\t\t\n\tc\tlb-2\n",
        "name\t\tzone\trole\nlb-[1,3]\tb\tmain\nlb-2\t\tc\n",
        "| name | zone | role |\n|---|---|---|\n| lb-[1,3] | b | main |\n| lb-2 | c | |\n",
        "#,name,zone,role\n1,lb-[1,3],b,main\n2,lb-2,c, # spare\n",
        "name,notes,zone,role\nlb-[1,3],rack #4,b,main\nlb-2,19\" wide,c\n",
        "lb-1,b,main\nlb-2, c\nlb-3,b,main\n",
        "lb-[1,3];b;main\nlb-2;c\n",
        "lb-1,lb-3 b main\nlb-2 c\n",
    ] {
        let (ran, nodes) = import("hosts", text);
        assert_eq!(
            nodes,
            ["lb-1 b main lb-1", "lb-2 c default lb-2", "lb-3 b main lb-3"],
            "{text}\n{}",
            ran.all
        );
    }
    assert_eq!(
        import("hosts", "ops@lb-[1-2]:2222 b").1,
        ["lb-1 b default lb-1 ops 2222", "lb-2 b default lb-2 ops 2222"]
    );
    assert_eq!(import("hosts", "[2001:db8::1]:22 b").1, ["2001:db8::1 b default 2001:db8::1 22"]);
    assert_eq!(import("hosts", "name,ip,az,port\nlb,192.0.2.1,b,22").1, ["lb b default 192.0.2.1 22"]);
    assert_eq!(import("hosts", "node b main").1, ["node b main node"]);
    assert_eq!(
        import("hosts --zone-from =z", "Hostname\nlb-1,lb-2").1,
        ["lb-1 z default lb-1", "lb-2 z default lb-2"]
    );
    import("hosts", "Our fleet\nname zone rack\nlb b r1")
        .0
        .exits(0)
        .says("line 1 is above the header")
        .says("not read: rack");
    import("hosts --zone-from =z", "alpha,beta").0.exits(0).says("commas are read as a list of names");
    for (text, complaint) in [
        ("name,zone,az\nlb,b,c", "line 1: two columns give the zone"),
        ("name zone role user\n\nlb b ops", "line 3: a value is missing"),
        ("name,zone\n\nlb,b\n,c", "line 4: the name is empty"),
        ("The nodes of our fleet\nlb b", "begin a title with #"),
        ("name,zone,notes\nlb-1,b,\"new\nlb-2,c,", "line 2: a quote is never closed"),
        ("name,zone,notes\r\nlb-1,b,\"a\r\nb\"\r\n,c", "line 4: the name is empty"),
        ("# name zone\n1 lb b", "line 2: 1 is a number"),
        ("Machine,Zone,Role\nlb-1,b,main\nlb-2,b,main", "line 1: this looks like a header"),
        ("lb:99999 b", "its port"),
    ] {
        import("hosts", text).0.exits(2).says(complaint);
    }
}
