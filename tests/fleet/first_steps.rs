//! `init`, the smallest inventory, `--help` and the tutorial.

use std::{fs, path::Path};

use regex::Regex;

use crate::support::{clients::*, *};

#[test]
fn init_finds_all_that_one_haproxy_needs() {
    let rig = Rig::pinned(1, PAIR);
    let (node, home) = (&rig.nodes[0], tempfile::tempdir().unwrap());
    let run = |line: &str| Running::start(isolated(HAFLEET, home.path()).args(words(line))).finish();
    let found = run(&format!("init --socket {}/admin.sock", node.folder.display())).exits(0);
    let found = found.says("web/a, web/b").says("state_file").says("master_socket").stdout;
    assert!(!["name", "zone", "role"].iter().any(|key| found.contains(&format!("\n{key} ="))), "{found}");
    fs::write(home.path().join("lb.toml"), found).unwrap();

    run("-i lb.toml drain a --change first --yes").exits(0);
    node.reload().unwrap();
    assert_eq!(landings(node, ""), only([Origin::C]));
    run("-i lb restore first --yes").exits(0);
    assert_eq!(landings(node, ""), only([Origin::B, Origin::C]));
    run("init --socket nothing.sock").exits(3).says("no inventory was made").says("nothing.sock");
}

#[test]
fn two_files_of_one_name_do_not_act_on_each_others_haproxy() {
    let (rig, home) = (Rig::with(2, PAIR), tempfile::tempdir().unwrap());
    let spawn = |line: &str| Running::start(isolated(HAFLEET, home.path()).args(words(line)));
    let run = |line: &str| spawn(line).finish();
    for (folder, node) in ["one", "two"].into_iter().zip(&rig.nodes) {
        let found = run(&format!("init --socket {}/admin.sock", node.folder.display())).exits(0).stdout;
        fs::create_dir(home.path().join(folder)).unwrap();
        fs::write(home.path().join(folder).join("lb.toml"), found).unwrap();
    }
    let port = rig.ports.take().unwrap();
    let watcher = spawn(&format!("-i two/lb.toml watch --forever --metrics 127.0.0.1:{port}"));
    until("the watcher runs", || servers::http(port, "/metrics", None).contains("hafleet_"));
    run("-i one/lb.toml maint a --change C --yes").exits(0);
    watcher.wait_for("NOT watching");
    for line in ["restore C --yes", "maint b --yes", "verify C", "watch"] {
        run(&format!("-i two/lb.toml {line}")).exits(3).says("a `name` of its own");
    }
    assert_eq!([rig.bits("web/a"), rig.bits("web/b")], [[1, 0], [0, 0]]);
    watcher.stop("TERM");

    sh(home.path(), "mv one/lb.toml renamed.toml");
    run("-i renamed.toml status").exits(0).says("name = \"lb\"");
    edit(&home.path().join("renamed.toml"), |text| format!("name = 'lb'\n{text}"));
    edit(&home.path().join("two/lb.toml"), |text| format!("name = 'lb'\n{text}"));
    run("-i two/lb.toml restore C --yes").exits(3).says("made on another HAProxy");
    let watcher = spawn("-i two/lb.toml watch C");
    watcher.wait_for("NOT following the inventory");
    rig.nodes[0].reload().unwrap();
    until("the hold is back where it was made", || rig.bits("web/a") == [1, 0]);
    watcher.stop("TERM");
    run("-i renamed.toml restore C --yes").exits(0);
    run("-i two/lb.toml reapply C --yes").exits(3).says("made on another HAProxy");
    assert_eq!(rig.bits("web/a"), [0, 0]);
}

#[test]
fn a_new_name_for_the_node_or_the_file_does_not_get_round_a_hold() {
    let (rig, home) = (Rig::with(1, TRIO), tempfile::tempdir().unwrap());
    let run = |line: &str| Running::start(isolated(HAFLEET, home.path()).args(words(line))).finish();
    let found = run(&format!("init --socket {}/admin.sock", rig.nodes[0].folder.display())).exits(0).stdout;
    fs::create_dir(home.path().join("named")).unwrap();
    let named = found.replace("[[nodes]]", "[[nodes]]\nname = 'lb1'");
    for (file, text) in [("lb.toml", &found), ("copy.toml", &found), ("named/lb.toml", &named)] {
        fs::write(home.path().join(file), text).unwrap();
    }
    run("-i lb.toml maint a --change C --yes").exits(0);
    for file in ["copy.toml", "named/lb.toml"] {
        for step in ["ready a", "evacuate a"] {
            run(&format!("-i {file} {step} --yes")).exits(5).says("held by the open change C");
        }
    }
    run("-i copy.toml drain b --yes").exits(0);
    assert_eq!([rig.bits("web/a"), rig.bits("web/b")], [[1], [8]]);
}

#[test]
fn init_reads_each_hosts_config_and_leaves_no_host_out() {
    // The lab's nodes share one list of processes. Each is shown its own.
    let rig =
        Rig::with_only("sh cat sed grep socat tr readlink ls head", Shape { nodes: 1, ..Shape::default() });
    let (node, ps) = (&rig.nodes[0], sh(&rig.folder, "which ps"));
    rig.script(
        "bin/ps",
        &format!(
            "m=$(cat {}/haproxy.pid); {} \"$@\" | grep -E \"^ *([0-9]+ +)?$m \"",
            node.folder.display(),
            ps.trim()
        ),
    );
    let found = rig.ok(&format!("init {} --ssh-config ssh_config", node.name)).says("/admin.sock").stdout;
    rig.edit_inventory(|_| found);
    rig.ok("maint a --change C --yes");
    assert_eq!(landings(node, ""), only([Origin::C]));

    let dead = rig.ports.take().unwrap();
    rig.prefer_in_ssh_config(&format!(
        "Host lost\n HostName 127.0.0.1\n Port {dead}\n ProxyJump none\nHost *"
    ));
    let failed = rig.run(&format!("init {} lost --ssh-config ssh_config --timeout 1s", node.name));
    assert_eq!(failed.exits(3).says("lost:").stdout, "");

    let config = std::fs::read_to_string(rig.folder.join("ssh_config")).unwrap();
    let both = config.replace(&format!("Host {}\n", node.name), &format!("Host {} alias\n", node.name));
    std::fs::write(rig.folder.join("ssh_config"), both).unwrap();
    let twice = rig.run(&format!("init {} alias --ssh-config ssh_config", node.name));
    assert_eq!(twice.exits(3).says("alias: it is the same HAProxy process").stdout, "");
}

#[test]
fn help_begins_with_what_is_needed_every_day() {
    let home = tempfile::tempdir().unwrap();
    for (line, in_order) in [
        (
            "--help",
            &["Every day:", " drain ", " restore ", "Getting started:", " init ", " roll ", " migrate "][..],
        ),
        ("maint --help", &["--change", "--dry-run", "--wave ", "--state-dir"]),
    ] {
        let help = Running::start(isolated(HAFLEET, home.path()).args(words(line))).finish().exits(0).stdout;
        assert!(in_order.iter().map(|text| help.find(text).expect(text)).is_sorted(), "{help}");
    }
}

/// Without what differs from run to run.
fn steady(text: &str) -> String {
    let varying = Regex::new(r"\d\d:\d\d:\d\d(\.\d+)?|\b[\d.]+ ?m?s\b|pid \d+").unwrap();
    Vec::from_iter(varying.replace_all(text, "_").split_whitespace()).join(" ")
}

/// Each `sh` block has to succeed, and to print each line of the `text` block after it, up to any `...`.
#[test]
fn the_tutorial_works_as_written() {
    let home = tempfile::tempdir().unwrap();
    let page = fs::read_to_string(in_the_project("docs/tutorial.md")).unwrap();
    let fenced = page.split("```").skip(1).step_by(2);
    let mut blocks = fenced.map(|block| block.split_once('\n').unwrap());
    let first = words(blocks.next().unwrap().1);
    let lab = Running::start(isolated(HAFLEET, home.path()).args(&first[1..]));
    let exports =
        lab.wait_for("Ctrl-C").output().lines().find(|line| line.contains("export")).unwrap().to_owned();
    let path =
        format!("{}:{}", Path::new(HAFLEET).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let (mut printed, mut compared) = (String::new(), 0);
    for (language, block) in blocks {
        if language == "sh" {
            let script = format!("{exports}\nhafleet() {{ command hafleet --yes \"$@\"; }}\n{block}");
            let mut shell = isolated("sh", home.path());
            printed = Running::start(shell.env("PATH", &path).args(["-ec", &script])).finish().exits(0).all;
            continue;
        }
        for line in block.lines().map(|line| line.trim_end_matches("...")) {
            assert!(steady(&printed).contains(&steady(line)), "no {line:?} in:\n{printed}");
            compared += 1;
        }
    }
    assert!(compared > 10);
    lab.stop("INT").exits(130);
}
