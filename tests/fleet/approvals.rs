//! `approve`, and what a fleet with `[approvals]` refuses.

use std::fs;

use crate::support::{agent::Agent, *};

fn planned() -> Rig {
    let rig = Rig::with(1, FOUR);
    rig.wants_two_approvals();
    rig.runbook(&[], &["out do maint a", "work run echo ran >> log", "back do restore"]);
    rig.ok("plan r.toml --change C --out plan");
    rig
}

#[test]
fn only_two_allowed_people_make_two_approvals() {
    let rig = planned();
    let has_one =
        |why| drop(rig.run("apply plan --yes").exits(3).says("has 1 of 2 approvals (alice").says(why));
    rig.run("apply r.toml --yes").exits(3).says("unapproved");
    rig.ok("approve plan --key alice").says("maint a").says("1 of 2 approvals");
    rig.ok("approve plan --key stranger").says("does NOT count");
    has_one("signature 2 is by a key that `signers` does not allow");
    // The same key twice and under two names, and the same name with another key, in a file from Windows.
    sh(&rig.folder, "sed -n '/BEGIN SSH/,/END SSH/{p;/END/q}' plan > first; cat first >> plan");
    sh(
        &rig.folder,
        r#"printf '\357\273\277alice,carol %s\r\nalice %s\r\n' "$(cat alice.pub)" "$(cat stranger.pub)" > allowed_signers"#,
    );
    has_one("signature 3 is of");
    // The name in common is on a key's second line, or is a pattern.
    let signers = fs::read(rig.folder.join("allowed_signers")).unwrap();
    for names in ["alice dave erin erin", "alice@x *@x a b"] {
        let lines = names.split(' ').zip(["alice", "stranger"].iter().cycle());
        let lines = lines.map(|(name, key)| format!("echo '{name}' $(cat {key}.pub);"));
        sh(&rig.folder, &format!("({}) > allowed_signers", String::from_iter(lines)));
        has_one("signature 2 is of");
    }
    fs::write(rig.folder.join("allowed_signers"), signers).unwrap();
    rig.ok("plan r.toml --change C --out other");
    sh(&rig.folder, "echo bob $(cat bob.pub) >> allowed_signers");
    rig.ok("approve other --key bob");
    sh(&rig.folder, "sed -n '/BEGIN SSH/,$p' other >> plan");
    has_one("signature 4 is not of this plan");
    assert!(rig.logged().is_empty());
    rig.ok("approve plan --key bob");
    rig.ok("apply plan --yes");
}

#[test]
fn a_key_in_the_agent_signs_as_ssh_keygen_checks_and_the_plan_runs_once_and_unaltered() {
    let rig = Rig::new(Shape { nodes: 1, ssh: true, backends: Some(FOUR.into()), ..Shape::default() });
    let agent = Agent::install(&rig, "sk");
    rig.wants_two_approvals();
    sh(&rig.folder, "echo carol $(cat token.pub) >> allowed_signers");
    rig.runbook(&[], &["out do maint a", "work run echo ran >> log", "back do restore"]);
    rig.ok("plan r.toml --change C --out plan");
    let before = agent.signed();
    let mut approve = rig.command("approve plan --key token.pub");
    Running::start(approve.env("SSH_AUTH_SOCK", rig.folder.join("token.sock"))).finish().exits(0);
    assert_eq!(agent.signed(), before + 1);
    sh(
        &rig.folder,
        "sed -n '/^-----BEGIN/,$p' plan > signature
         sed '/^-----BEGIN/,$d' plan | ssh-keygen -Y verify -f allowed_signers -I carol -n hafleet -s signature",
    );
    rig.ok("approve plan --key bob");
    let (path, text) = (rig.folder.join("plan"), fs::read_to_string(rig.folder.join("plan")).unwrap());
    for altered in [
        text.replace("maint a", "maint b"),
        text.replace("\"C\"", "\"D\""),
        text[..200].into(),
        format!("{text}x"),
    ] {
        fs::write(&path, altered).unwrap();
        rig.run("apply plan --yes --allow unapproved").exits(3).says("altered");
        rig.run("approve plan --key alice").exits(3);
    }
    fs::write(&path, format!("\u{feff}{}", text.trim_end().replace('\n', " \r\n"))).unwrap();
    rig.ok("apply plan --yes").says("approved by carol, bob");
    rig.run("apply plan --yes").exits(3).says("a plan runs once");
    rig.ok("prune --older-than 0 --yes").says("deleted 1");
    rig.run("apply plan --yes").exits(3).says("a plan runs once");
    assert_eq!(rig.logged(), ["ran"]);
}

#[test]
fn what_takes_traffic_away_needs_an_approval_and_the_ways_back_do_not() {
    let rig = planned();
    let takes_away = ["drain a", "maint a", "weight 50% a", "roll a --run true", "drill a --for 1s"];
    for line in takes_away.into_iter().chain(["shutdown -z b", "roll-nodes --run true"]) {
        rig.run(&format!("{line} --change D {AT_ONCE}")).exits(3).says("--allow unapproved");
    }
    rig.run(&format!("set-server-state -f {} maint web/a", rig.inventory().display()))
        .exits(3)
        .says("unapproved");
    assert_eq!(rig.bits("web/a"), [0]);
    rig.ok(&format!("maint a b --change D --allow unapproved {AT_ONCE}"));
    for line in ["resume D --yes", "watch D --for 100ms", "ready b --change D --yes", "restore D --yes"] {
        rig.ok(line);
    }
    rig.run("reapply D --yes").exits(3).says("unapproved");
    rig.ok("apply plan --yes --allow unapproved");
    rig.ok("report C").says("OVERRIDE unapproved: the plan has 0 of 2");
}
