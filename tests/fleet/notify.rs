//! A command and a webhook that hear of a change.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use axum::{Router, http::StatusCode, routing::post};
use serde_json::Value;

use crate::support::*;

/// A webhook that keeps what is posted to /ok/SECRET, refuses at /bad/SECRET, hangs at /slow/SECRET, and turns
/// every other post away at /busy/SECRET.
struct Chat {
    port: u16,
    posts: Arc<Mutex<Vec<Value>>>,
}

impl Chat {
    fn start(rig: &Rig) -> Self {
        let listener = rig.runtime().block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let chat = Self { port: listener.local_addr().unwrap().port(), posts: Arc::default() };
        let posts = chat.posts.clone();
        let keep = async move |body: String| posts.lock().unwrap().push(serde_json::from_str(&body).unwrap());
        let (posts, turns) = (chat.posts.clone(), Arc::new(Mutex::new([false, true].into_iter().cycle())));
        let every_other = async move |body: String| {
            let is_taken = turns.lock().unwrap().next() == Some(true);
            posts.lock().unwrap().extend(is_taken.then(|| serde_json::from_str(&body).unwrap()));
            (if is_taken { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS }, [("retry-after", "4")])
        };
        let routes = Router::new()
            .route("/busy/SECRET", post(every_other))
            .route("/ok/SECRET", post(keep))
            .route("/bad/SECRET", post(async || (StatusCode::FORBIDDEN, "no hook at /bad/SECRET")))
            .route("/slow/SECRET", post(std::future::pending::<()>));
        rig.runtime().spawn(axum::serve(listener, routes).into_future());
        chat
    }

    fn url(&self, kind: &str) -> String {
        format!("http://127.0.0.1:{}/{kind}/SECRET", self.port)
    }

    fn posts(&self) -> Vec<Value> {
        self.posts.lock().unwrap().clone()
    }
}

#[test]
fn both_receivers_hear_of_start_halt_finish_repair_and_restore_and_text_stays_text() {
    let rig = Rig::with(2, PAIR);
    let chat = Chat::start(&rig);
    rig.script("tell", "cat >>told");
    rig.edit_inventory(|text| {
        format!("{text}[notify]\ncommand = ['./tell']\nwebhook = '{}'\n", chat.url("ok"))
    });
    rig.ok("doctor").says("the notify command can be run").says("nothing was posted").never_says("SECRET");
    rig.ok("maint a --dry-run");
    assert!(chat.posts().is_empty() && !rig.folder.join("told").exists());

    let reason = "<!channel> @all `*now*`";
    let halted = rig.run(&format!("maint a --change C --reason '{reason}' --gate-timeout 0 {UNTIL_GO}"));
    halted.exits(4).never_says("warning: the");
    rig.go();
    rig.ok("resume C --yes");
    let watcher = rig.watcher("C", "");
    rig.nodes[0].reload().unwrap();
    let told = || fs::read_to_string(rig.folder.join("told")).unwrap();
    until("the repair is told", || chat.posts().len() == 5 && told().lines().count() == 5);
    rig.ok(&format!("restore C {AT_ONCE} --json -vv")).never_says("SECRET");
    watcher.finish().exits(0);

    let posts = chat.posts();
    assert_eq!(
        posts,
        Vec::from_iter(told().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()))
    );
    let field = |key: &str| Vec::from_iter(posts.iter().map(|post| post[key].as_str().unwrap()));
    assert_eq!(field("event"), ["start", "halt", "start", "finish", "repair", "restore", "finish"]);
    let texts = field("text");
    assert_eq!(field("reason")[0], reason);
    assert!(texts[0].ends_with("starts `maint a` on 2 nodes, for `&lt;!channel&gt; @\u{200b}all '*now*'`"));
    assert!(
        texts[1].contains("HALTED with 1 of 2 nodes not done") && texts[1].contains("a gate still fails")
    );
    assert!(texts[4].contains("repaired 1 row on `haproxy-main-01` after reload"), "{texts:?}");
    assert_eq!(texts[6], "`C` on `lab`: restored, 2 nodes verified, 2 rows changed");
    assert!(!fs::read_to_string(rig.journal("C")).unwrap().contains("SECRET"));
}

#[test]
fn a_restore_of_a_part_is_not_told_as_the_end_of_the_change() {
    let rig = Rig::with(2, PAIR);
    let chat = Chat::start(&rig);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.edit_inventory(|text| format!("{text}[notify]\nwebhook = '{}'\n", chat.url("ok")));
    rig.ok(&format!("restore C -z b {AT_ONCE}"));
    let texts = Vec::from_iter(chat.posts().iter().map(|post| post["text"].to_string()));
    assert!(texts[0].contains("starts a restore of `haproxy-main-01`"), "{texts:?}");
    assert!(texts[1].contains("the rest is still open"), "{texts:?}");
}

#[test]
fn a_slow_or_dead_receiver_is_reported_once_and_neither_stalls_nor_fails_a_run() {
    let rig = Rig::with(2, PAIR);
    let chat = Chat::start(&rig);
    rig.edit_inventory(|text| text + "[notify]\ncommand = ['./tell']\n");
    let dead = format!("http://127.0.0.1:{}/SECRET", rig.ports.take().unwrap());
    for (step, bits, webhook, command, causes) in [
        ("maint", 1, dead, "echo SECRET >&2; exit 7", ["Connection refused", "exited 7"]),
        ("ready", 0, chat.url("bad"), "kill $$", ["403 Forbidden", "a signal ended it"]),
        ("drain", 8, chat.url("slow"), "echo $$ >slow; exec sleep 600", ["had not answered"; 2]),
    ] {
        rig.script("tell", command);
        let mut run = rig.command(&format!("{step} a {ONE_BY_ONE} --json"));
        let ran = Running::start(run.env("HAFLEET_NOTIFY_WEBHOOK", webhook)).finish().exits(0);
        assert_eq!(rig.bits("web/a"), [bits; 2]);
        for receiver in ["the webhook failed", "the notify command failed"] {
            assert_eq!(ran.all.matches(receiver).count(), 1, "{}", ran.all);
        }
        // Waiting for even one message would have taken ten seconds.
        assert!(ran.json().last().unwrap()["elapsed_ms"].as_u64().unwrap() < 9000);
        ran.says(causes[0]).says(causes[1]).never_says("SECRET");
    }
    let state = || sh(&rig.folder, "ps -o stat= -p $(cat slow) || true");
    until("the slow command has been ended", || !state().starts_with(['S', 'R']));
}

#[test]
fn doctor_names_receivers_that_cannot_work_and_the_variable_alone_tells_nobody() {
    let rig = Rig::with(1, PAIR);
    let chat = Chat::start(&rig);
    let with =
        |line: &str, url: &str| Running::start(rig.command(line).env("HAFLEET_NOTIFY_WEBHOOK", url)).finish();
    with(&format!("maint a {AT_ONCE}"), &chat.url("ok")).exits(0);
    assert!(chat.posts().is_empty());

    rig.edit_inventory(|text| text + "[notify]\n");
    rig.run("doctor").exits(4).says("HAFLEET_NOTIFY_WEBHOOK is not set");
    with("release adhoc --yes", &chat.url("ok")).exits(0);
    assert_eq!(chat.posts()[0]["event"], "release");
    with("doctor", "chat.test/SECRET").exits(4).says("not an http://").never_says("SECRET");
    rig.edit_inventory(|text| text + "command = ['./missing']\n");
    let dead = format!("http://127.0.0.1:{}/SECRET", rig.ports.take().unwrap());
    with("doctor", &dead)
        .exits(4)
        .says("missing or not executable")
        .says("Connection refused")
        .never_says("SECRET");
}

#[test]
fn a_roll_posts_its_start_and_its_end_and_a_rate_limit_does_not_lose_the_end() {
    let rig = Rig::with(1, PAIR);
    let chat = Chat::start(&rig);
    rig.edit_inventory(|text| format!("{text}[notify]\nwebhook = '{}'\n", chat.url("ok")));
    let events =
        || Vec::from_iter(chat.posts().iter().map(|post| post["event"].as_str().unwrap().to_owned()));
    rig.ok("roll '*' --run true --yes");
    assert_eq!(events(), ["start", "finish"]);
    rig.edit_inventory(|text| text.replace("/ok/", "/busy/"));
    rig.run("roll '*' --run '[ $HAFLEET_SERVER = a ]' --yes").exits(4);
    assert_eq!(events().last().unwrap(), "halt");
}
