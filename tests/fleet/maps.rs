//! Entries of maps and ACLs, held as states are.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::{
    runbooks::APPLY,
    support::{maps::*, *},
};

fn rig(nodes: usize) -> Rig {
    Rig::with_maps(Shape { nodes, ..Shape::default() }, ROUTES)
}

/// How many of ten requests to each node get to green.
fn to_green(rig: &Rig) -> usize {
    let replies = rig.nodes.iter().flat_map(|node| (0..10).map(|_| response(send(node.port, "/", ""))));
    replies.filter(|reply| reply.ends_with(Origin::C.name())).count()
}

fn by_hand(node: &LabNode, line: &str) {
    assert_eq!(node.ask(&line.replace('@', &format!("{}/", node.folder.display()))).unwrap().trim(), "");
}

#[test]
fn a_switch_goes_out_in_waves_is_repaired_and_is_restored_with_no_request_failed() {
    let rig = Rig::with_maps(Shape { nodes: 3, ssh: true, ..Shape::default() }, ROUTES);
    let traffic = rig.traffic(rig.entrances(), 100);
    rig.ok(&format!("map set routes.map site green --change C {ONE_BY_ONE}")).says("3 waves");
    let watcher = rig.watcher("C", "");
    rig.nodes[1].reload().unwrap();
    watcher.wait_for("REPAIRED");
    by_hand(&rig.nodes[2], "set map @routes.map site web");
    watcher.wait_for_many("REPAIRED", 2);
    watcher.stop("TERM");
    assert_eq!(traffic.stop().1, 0);
    assert_eq!(to_green(&rig), 30);
    rig.ok("verify C --holding");
    rig.nodes[0].reload().unwrap();
    rig.run("verify C").exits(4).says("\"site\" in routes.map");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(to_green(&rig), 0);
}

#[test]
fn it_turns_back_when_green_answers_500() {
    let rig = rig(3);
    rig.origins.set_sick(Origin::C, true);
    let traffic = rig.traffic(rig.entrances(), 300);
    rig.run(&format!("map set routes.map site green --change C --on-gate-failure back {ONE_BY_ONE}"))
        .exits(4)
        .says("the run is undone");
    traffic.stop();
    assert_eq!(to_green(&rig), 0);
    assert_eq!(rig.origins.hits_through(Origin::C, &rig.nodes[2].name), 0);
}

#[test]
fn absent_and_doubled_keys_and_their_order_are_restored() {
    let rig = rig(1);
    let all = || ["rules.map", "blocked.acl"].map(|name| entries(&rig.nodes[0], name));
    let before = all();
    let steps = [
        "map set rules.map ^/a ours",
        "map del rules.map ^/a",
        "map del rules.map ^/b",
        "map set rules.map new 1",
        "acl add blocked.acl /new",
        "acl del blocked.acl /old",
    ];
    for some in steps.chunks(1).chain([&steps[..]]) {
        some.iter().for_each(|step| drop(rig.ok(&format!("{step} --change C {AT_ONCE}"))));
        assert_ne!(all(), before, "{some:?}");
        rig.ok(&format!("restore C {AT_ONCE}"));
        assert_eq!(all(), before, "{some:?}");
    }
}

#[test]
fn keys_and_values_stay_text_in_commands_and_in_files() {
    let rig = rig(1);
    rig.pin_maps();
    let texts = [
        ("a;b", "x; set map"),
        ("back\\slash", "c:\\ d\\"),
        ("#key", "# no comment"),
        ("k<<", "v <<"),
        ("é", "$(id) '\""),
    ];
    for (key, value) in texts {
        let mut command = rig.command(&format!("map set --change C {AT_ONCE} routes.map"));
        Running::start(command.args([key, value])).finish().exits(0);
    }
    rig.ok(&format!("acl add blocked.acl '/a b' --change C {AT_ONCE}"));
    for _ in 0..2 {
        assert_eq!(entries(&rig.nodes[0], "routes.map")[2..].len(), texts.len());
        let has = |(key, value)| entries(&rig.nodes[0], "routes.map").contains(&format!("{key} {value}"));
        assert!(texts.into_iter().all(has), "{:?}", entries(&rig.nodes[0], "routes.map"));
        assert_eq!(entries(&rig.nodes[0], "blocked.acl"), ["/old", "/a b"]);
        rig.nodes[0].reload().unwrap();
    }
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(entries(&rig.nodes[0], "routes.map"), ["site web", "tenant-1 web"]);
}

#[test]
fn what_cannot_be_carried_or_found_is_refused_before_the_first_write() {
    let rig = rig(2);
    for (words, why) in [
        ("'a b' 1", "has a space"),
        ("a ''", "is empty"),
        ("a 'x\ny'", "line break"),
        ("'#0x1' 1", "address"),
    ] {
        rig.run(&format!("map set routes.map {words} {AT_ONCE}")).exits(2).says(why);
    }
    rig.run(&format!("map set rutes.map a 1 {AT_ONCE}")).exits(3).says("routes.map");
    rig.run(&format!("map set rules.map ^/c 1 {AT_ONCE}")).exits(0);
    rig.run(&format!("map set rules.map /c 1 {AT_ONCE}")).exits(3).says("^/");
    let node = &rig.nodes[1];
    sh(&node.folder, "mkdir other; cp routes.map other");
    let second = format!(
        "http-request set-header x %[path,map({}/other/routes.map)]\n http-request deny",
        node.folder.display()
    );
    reconfigure(node, "http-request deny", &second);
    rig.run(&format!("map set routes.map site green {AT_ONCE}")).exits(3).says("several files");
    assert_eq!(to_green(&rig), 0);
}

#[test]
fn a_pin_outlasts_reloads_and_an_overwritten_file_is_never_brought_back() {
    let rig = Rig::with_maps(Shape { nodes: 1, ssh: true, ..Shape::default() }, ROUTES);
    rig.pin_maps();
    let (node, file) = (&rig.nodes[0], rig.nodes[0].folder.join("routes.map"));
    let text = || fs::read_to_string(&file).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    let switch = || drop(rig.ok(&format!("map set routes.map site green --change C {AT_ONCE}")));
    switch();
    node.reload().unwrap();
    assert_eq!((to_green(&rig), fs::metadata(&file).unwrap().permissions().mode() & 0o777), (10, 0o640));
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!((to_green(&rig), text()), (0, ROUTES.into()));

    switch();
    let newer = ROUTES.replace("tenant-1", "tenant-2");
    edit(&file, |_| newer.clone());
    rig.run("verify C").exits(4);
    rig.ok("resume C --yes");
    let watcher = rig.watcher("C", "");
    edit(&file, |_| newer.clone());
    watcher.wait_for("has been overwritten");
    watcher.stop("TERM");
    node.reload().unwrap();
    assert_eq!(to_green(&rig), 10);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!((to_green(&rig), text()), (0, newer));
}

#[test]
fn an_entry_is_claimed_and_a_colleagues_value_is_left() {
    let rig = rig(1);
    rig.ok(&format!("map set routes.map site green --change C {AT_ONCE}"));
    rig.run(&format!("map del routes.map site --change D {AT_ONCE}")).exits(5);
    rig.ok(&format!("map set routes.map other 1 --change D {AT_ONCE}"));
    rig.ok(&format!("map del rules.map ^/a --change C {AT_ONCE}"));
    for step in ["del rules.map ^/b", "set rules.map new 1"] {
        rig.run(&format!("map {step} --change D {AT_ONCE}")).exits(5).says("the order of");
    }
    by_hand(&rig.nodes[0], "set map @routes.map other theirs");
    rig.run(&format!("restore D {AT_ONCE}")).says("theirs");
    assert_eq!(entries(&rig.nodes[0], "routes.map"), ["site green", "tenant-1 web", "other theirs"]);
}

#[test]
fn show_groups_the_nodes_and_compares_the_files_and_a_restart_does_not_lose_an_entry() {
    let rig = rig(3);
    by_hand(&rig.nodes[1], "set map @routes.map site green");
    let name = &rig.nodes[1].name;
    rig.ok("map show routes.map")
        .says(&format!("ONLY on {name}:\n  site green"))
        .says("site is \"green\" in memory, and \"web\" in the file");
    rig.ok("acl show blocked.acl").says("/old").never_says("ONLY");
    for restart in ["shutdown", "roll-nodes --run true"] {
        rig.run(&format!("{restart} -z '*' --node {name} --change C --yes"))
            .exits(3)
            .says("loses-state")
            .says("\"site\"");
    }
}

#[test]
fn the_plan_warns_of_a_backend_that_cannot_serve_and_a_runbook_has_such_steps() {
    let rig = rig(1);
    rig.ok("map set routes.map site gren --dry-run").says("gren").says("no backend");
    rig.nodes[0].ask("set server green/green state maint").unwrap();
    rig.ok("map set routes.map site green --dry-run").says("no usable server");
    rig.nodes[0].ask("set server green/green state ready").unwrap();
    rig.runbook(&[], &["over do map set routes.map site green", "ask confirm Go?", "back do restore"]);
    rig.run(APPLY).exits(4);
    assert_eq!(to_green(&rig), 10);
    rig.ok("resume C --confirm ask --yes");
    assert_eq!(to_green(&rig), 0);
}

#[test]
fn keys_are_compared_as_haproxy_matches_them() {
    let rig = rig(1);
    rig.run(&format!("acl del nets.acl 10.1.1.1 {AT_ONCE}")).exits(3).says("same as \"10.1.1.1/32\"");
    rig.ok("acl del nets.acl 10.1.1.1/32 --dry-run").says("will still match, by \"10.0.0.0/8\"");
    by_hand(&rig.nodes[0], "del map @rules.map ^/b; add map @rules.map ^/b second");
    rig.run("shutdown -z '*' --dry-run").exits(3).says("the order of the lines");
    by_hand(&rig.nodes[0], "add map @rules.map . all");
    rig.ok(&format!("map set rules.map ^/a ours --change C {AT_ONCE}"));
}

#[test]
fn a_file_that_cannot_take_a_pin_stops_the_step_before_its_write() {
    let rig = rig(1);
    rig.pin_maps();
    fs::write(rig.nodes[0].folder.join("routes.map"), b"site web\n# caf\xe9\n").unwrap();
    rig.run(&format!("map set routes.map site green --change C {AT_ONCE}")).exits(4).says("not a text file");
    assert_eq!(to_green(&rig), 0);
    rig.ok(&format!("restore C {AT_ONCE}"));
}
