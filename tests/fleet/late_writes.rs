//! A write that was given up can still land.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::{UnixListener, UnixStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use crate::support::*;

/// Stands between hafleet and a socket as a frozen sshd would: it keeps a write, and its connection.
#[derive(Default)]
struct Freezer {
    catching: AtomicBool,
    thawed: AtomicBool,
    caught: AtomicUsize,
}

fn freezer(rig: &Rig) -> Arc<Freezer> {
    let listener = UnixListener::bind(rig.folder.join("proxy.sock")).unwrap();
    rig.edit_inventory(|text| text.replace("haproxy-main-01/admin.sock", "proxy.sock"));
    let (freezer, socket) = (Arc::new(Freezer::default()), rig.nodes[0].folder.join("admin.sock"));
    let shared = freezer.clone();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (freezer, mut haproxy) = (shared.clone(), UnixStream::connect(&socket).unwrap());
            let (mut from, mut to) = (haproxy.try_clone().unwrap(), client.try_clone().unwrap());
            std::thread::spawn(move || {
                let _ = std::io::copy(&mut from, &mut to);
                std::io::copy(&mut from, &mut std::io::sink())
            });
            std::thread::spawn(move || {
                for line in BufReader::new(client).lines().map_while(Result::ok) {
                    if line.starts_with("set server") && freezer.catching.load(SeqCst) {
                        freezer.caught.fetch_add(1, SeqCst);
                        until("the thaw", || freezer.thawed.load(SeqCst));
                        let _ = writeln!(haproxy, "{line}");
                        freezer.caught.fetch_sub(1, SeqCst);
                        break;
                    }
                    let _ = writeln!(haproxy, "{line}");
                }
                haproxy.shutdown(std::net::Shutdown::Write)
            });
        }
    });
    freezer
}

#[test]
fn no_run_is_done_while_an_earlier_write_can_undo_it() {
    let (maint, restore) = (format!("maint a --change C {AT_ONCE}"), format!("restore C {AT_ONCE}"));
    for signal in ["INT", "KILL"] {
        for (before, given_up, then, bits) in
            [(Some(&maint), &restore, &maint, 1), (None, &maint, &restore, 0)]
        {
            let rig = Rig::with(1, "backend web\n server a {b}\n server b {c}\n");
            let freezer = freezer(&rig);
            before.map(|line| rig.ok(line));
            freezer.catching.store(true, SeqCst);
            let first = rig.spawn(&format!("{given_up} --timeout 1s"));
            until("its write is on its way", || freezer.caught.load(SeqCst) > 0);
            assert_ne!(first.stop(signal).code, Some(0));
            freezer.catching.store(false, SeqCst);

            let mut second = rig.spawn(then);
            until("it ends or waits", || {
                !second.is_running() || second.output().contains("waiting until an earlier write")
            });
            freezer.thawed.store(true, SeqCst);
            until("the late write has landed", || freezer.caught.load(SeqCst) == 0);
            second.finish().exits(0);
            assert_eq!(rig.bits("web/a"), [bits], "{then} after {signal}");
        }
    }
}
