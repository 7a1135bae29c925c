//! Snapshots of each panel's states.

use std::{sync::Arc, time::Duration};

use crossterm::event::{KeyCode, KeyEvent};
use jiff::Timestamp;
use ratatui::{Terminal, backend::TestBackend};

use super::{App, Question, Wants, draw, keys};
use crate::{
    events::{Activity, GateState},
    inventory::Inventory,
    model::{Admin, AdminBits, Cause, Event, Load, Notice, Observation, Record, Row, Touch},
    testing::{node, row, snapshot},
    view::{Board, NodeView},
};

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn at(seconds: u64) -> Timestamp {
    START + Duration::from_secs(seconds)
}

fn set(view: &mut NodeView, activity: Activity, held: bool, seen: u64) {
    let (bits, rates) = if held { (AdminBits(1), [0, 40]) } else { (AdminBits(0), [40, 0]) };
    let rows = [
        ("web/main", Row { bits, rate: rates[0], sessions: rates[0] / 10, ..row(100) }),
        ("web/spare", Row { backup: true, rate: rates[1], ..row(100) }),
    ];
    (view.activity, view.observation, view.seen) =
        (activity, Some(Observation::Up(Arc::new(snapshot(rows)))), Some(at(seen)));
    view.wanted.insert("CR-1".parse().unwrap(), vec![("web/main".parse().unwrap(), Admin::Maint)]);
    view.tally();
}

fn log(board: &mut Board, seconds: u64, event: Event) {
    board.apply(&Notice { change: None, record: Record { at: at(seconds), event } });
}

/// The example fleet in wave 2 of 4, at second 75.
fn rolling() -> Board {
    let inventory =
        Inventory::load(concat!(env!("CARGO_MANIFEST_DIR"), "/inventory/example-77.toml").as_ref()).unwrap();
    let mut board = Board::new("prod".parse().unwrap(), START);
    for (number, listed) in inventory.nodes.values().enumerate() {
        let short =
            node(listed.name.as_ref().split('.').next().unwrap(), listed.zone.as_ref(), listed.role.as_ref());
        let done = listed.zone.as_ref().ends_with('b') && number % 2 == 0;
        set(board.view(&short), if done { Activity::Done } else { Activity::Waiting }, done, 75);
    }
    board.changes.insert("CR-1".parse().unwrap(), None);
    board.run.title = "step 1: maint main".into();
    (board.run.wave, board.run.interval, board.run.next_wave, board.run.gate) =
        (Some((2, 4)), Duration::from_secs(60), Some(at(120)), GateState::Passed);
    log(&mut board, 60, Event::Progress { node: None, text: "next wave in 1m".into() });
    board
}

fn troubled() -> Board {
    let mut board = rolling();
    let mut views = board.nodes.values_mut();
    let mut next = || views.next().unwrap();
    next().activity = Activity::Failed("the stop hook failed: \u{1b}[2J\u{7}".into());
    next().observation = Some(Observation::Unknown("timed out".into()));
    set(next(), Activity::Done, true, 15);
    set(next(), Activity::Watched, false, 75);
    next().activity = Activity::Working("draining: 4 sessions open".into());
    let stopped = next();
    (stopped.activity, stopped.shut_down, stopped.observation) =
        (Activity::Done, true, Some(Observation::Stopped(String::new())));
    let (node, rows) = ("haproxy-main-01".parse().unwrap(), vec!["web/main".parse().unwrap()]);
    log(
        &mut board,
        70,
        Event::Repaired { entries: Vec::new(), node, cause: Cause::Reload, rows, exposure_ms: 31 },
    );
    (0..9).for_each(|_| log(&mut board, 71, Event::Note { node: None, text: "routine".into() }));
    board
}

fn screen(app: &mut App, board: &Board, size: (u16, u16), pressed: &str) -> String {
    let mut terminal = Terminal::new(TestBackend::new(size.0, size.1)).unwrap();
    for key in pressed.chars() {
        keys::press(app, KeyEvent::from(if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) }));
    }
    terminal.draw(|frame| draw(frame, app, board, at(75))).unwrap();
    let cells = &terminal.backend().buffer().content;
    let line = |cells: &[ratatui::buffer::Cell]| {
        cells.iter().map(|cell| cell.symbol()).collect::<String>().trim_end().to_owned() + "\n"
    };
    cells.chunks(size.0.max(1).into()).map(line).collect()
}

fn small(board: &Board, pressed: &str) -> String {
    screen(&mut App::default(), board, (80, 24), pressed)
}

#[test]
fn a_rollout_of_77_nodes_fits_80_by_24() {
    insta::assert_snapshot!(small(&rolling(), ""));
}

#[test]
fn trouble_sorts_first_and_stale_data_never_looks_healthy() {
    let shown = screen(&mut App::default(), &troubled(), (150, 24), "");
    assert!(!shown.contains(|c: char| c.is_control() && c != '\n'));
    insta::assert_snapshot!(shown);
}

#[test]
fn every_banner_at_once() {
    let mut board = rolling();
    (board.touch, board.store_error) =
        (Some(Touch { number: 12, of: 24, missed: 1 }), Some("cannot use etcd".into()));
    (board.run.paused, board.run.gate) =
        (true, GateState::Failing("web answers 40% of requests with 5xx".into()));
    board.changes.insert("CR-1".parse().unwrap(), Some(at(15)));
    insta::assert_snapshot!(small(&board, ""));
}

#[test]
fn overlays() {
    for (name, pressed) in [
        ("help", "?"),
        ("quit", "q"),
        ("node", "j\n"),
        ("unknown_node", "/unknown\n\n"),
        ("filter", "/pages"),
    ] {
        insta::assert_snapshot!(name, small(&troubled(), pressed));
    }
}

#[test]
fn a_passphrase_is_never_shown() {
    let (mut app, (answer, mut answered)) = (App::default(), tokio::sync::oneshot::channel());
    app.questions.push_back(Question { text: "Passphrase for key:".into(), wants: Wants::Secret, answer });
    insta::assert_snapshot!(screen(&mut app, &rolling(), (80, 24), "sesame"));
    screen(&mut app, &rolling(), (80, 24), "\n");
    assert_eq!(answered.try_recv().unwrap(), "sesame");
}

#[test]
fn a_question_stays_until_it_gets_one_of_its_answers() {
    let (mut app, (answer, mut answered)) = (App::default(), tokio::sync::oneshot::channel());
    let wants = Wants::OneOf(vec!["yes".into(), "no".into()]);
    app.questions.push_back(Question { text: "Is the work over?".into(), wants, answer });
    assert!(screen(&mut app, &rolling(), (80, 24), "\n\nyse\nnp\nq\n").contains("Is the work over?"));
    assert!(answered.try_recv().is_err() && app.mode == Default::default());
    assert!(!screen(&mut app, &rolling(), (80, 24), "Yes\n").contains("Is the work over?"));
    assert_eq!(answered.try_recv().unwrap(), "Yes");
}

#[test]
fn a_watch_of_a_thousand_nodes_shows_traffic_moving_and_hides_no_trouble() {
    let (mut board, mut app) = (Board::new("prod".parse().unwrap(), START), App::default());
    (board.run.title, board.run.until) = ("watch".into(), Some(at(3675)));
    let mut terminal = Terminal::new(TestBackend::new(80, 24)).unwrap();
    for second in 60..76 {
        for number in 0..1000 {
            let view = board.view(&node(&format!("lb-{number:04}"), &format!("zone-{}", number % 3), "main"));
            set(view, Activity::Watched, number < (second - 60) * 100 && number != 700, second);
        }
        terminal.draw(|frame| draw(frame, &mut app, &board, at(second))).unwrap();
    }
    insta::assert_snapshot!(screen(&mut app, &board, (80, 32), ""));
}

#[test]
fn at_80_by_24_five_nodes_and_the_traffic_are_shown() {
    let mut board = rolling();
    let shown = small(&board, "");
    assert!(shown.matches("haproxy-").count() >= 5 && shown.contains("latency"), "{shown}");
    board
        .nodes
        .retain(|name, _| name.as_ref().starts_with("haproxy-pages") && name.as_ref() < "haproxy-pages-06");
    let shown = small(&board, "");
    assert!(shown.contains("1-5 of 5") && shown.contains("traffic"), "{shown}");
}

/// Three nodes. Each second `web/a` gets 10 requests, and `web/b` 40 of which 4 fail; `api` has no
/// server on the first node, and answers 5 requests with 503 there.
fn busy(board: &mut Board, second: u64, pid: u32) {
    for number in 0..3 {
        let counted = |rate: u64, errors: u64| Row {
            total_sessions: rate * second,
            answers: crate::model::Answers { responses: 0, errors: errors * second },
            rate,
            sessions: (50 - rate) * (number + 1),
            ..row(100)
        };
        let api = if number == 0 { Row { bits: AdminBits(1), ..row(1) } } else { counted(1, 0) };
        let mut read = snapshot([("api/a", api), ("web/a", counted(10, 0)), ("web/b", counted(40, 4))]);
        let refused = if number == 0 { 5 * second } else { 0 };
        read.backends
            .insert("api".parse().unwrap(), Load { responses: refused, errors: refused, ..Load::default() });
        (read.at, read.worker.pid) = (at(second), pid);
        let view = board.view(&node(&format!("lb-{number}"), "z", "main"));
        (view.observation, view.seen) = (Some(Observation::Up(read.into())), Some(at(second)));
        view.tally();
    }
}

/// The screen at second 75, after a look at second 73 at the worker `earlier_pid`.
fn after_two_reads(earlier_pid: u32, pressed: &str) -> String {
    let (mut board, mut app) = (Board::new("prod".parse().unwrap(), START), App::default());
    board.run.title = "status".into();
    busy(&mut board, 73, earlier_pid);
    Terminal::new(TestBackend::new(80, 24))
        .unwrap()
        .draw(|frame| draw(frame, &mut app, &board, at(73)))
        .unwrap();
    busy(&mut board, 75, 1);
    screen(&mut app, &board, (80, 24), pressed)
}

/// The first word of each line of the page's table.
fn listed(shown: &str) -> Vec<&str> {
    let lines = shown.lines().skip_while(|line| !line.ends_with("NOTE")).skip(1);
    lines.map_while(|line| line.split_whitespace().next().filter(|word| *word != "─")).collect()
}

#[test]
fn backends_and_servers_show_request_and_error_rates() {
    insta::assert_snapshot!(after_two_reads(1, "b"));
}

#[test]
fn counters_are_not_compared_across_a_reload_and_unseen_nodes_are_owned_up_to() {
    let shown = after_two_reads(2, "b");
    let web = shown.lines().find(|line| line.starts_with(" web")).unwrap();
    assert_eq!(Vec::from_iter(web.split_whitespace()), ["web", "3/3", "300", "150", "-", "-"]);
    assert!(small(&troubled(), "b").contains("on only 74 of 77 nodes"));
}

#[test]
fn each_table_can_be_sorted_and_filtered() {
    for (pressed, expected) in [
        ("b", &["api", "a", "web", "b", "a"][..]),
        ("bs", &["web", "b", "a", "api", "a"]),
        ("bss", &["web", "b", "a", "api", "a"]),
        ("bsss", &["web", "a", "b", "api", "a"]),
        ("bssss", &["api", "a", "web", "a", "b"]),
        ("b/web/b\n", &["web", "b"]),
        ("ss", &["lb-2", "lb-1", "lb-0"]),
        ("bb", &["lb-0", "lb-1", "lb-2"]),
    ] {
        assert_eq!(listed(&after_two_reads(1, pressed)), expected, "{pressed}");
    }
}

#[test]
fn a_node_whose_backend_has_no_server_left_is_not_called_serving() {
    insta::assert_snapshot!(after_two_reads(1, ""));
}

#[test]
fn the_scrollback_shows_whole_events_and_stays_put_while_more_arrive() {
    let (mut board, mut app) = (rolling(), App::default());
    let note = |board: &mut Board, text: String| log(board, 70, Event::Note { node: None, text });
    (0..2000).for_each(|number| note(&mut board, format!("event {number}")));
    note(&mut board, format!("a long one: {}", "word ".repeat(16)));
    insta::assert_snapshot!(screen(&mut app, &board, (80, 24), "e"));
    let top = |shown: String| shown.lines().nth(3).unwrap().rsplit(' ').next().unwrap().to_owned();
    assert_eq!(top(screen(&mut app, &board, (80, 24), "kkk")), "1979");
    (0..50).for_each(|number| note(&mut board, format!("later {number}")));
    assert_eq!(top(screen(&mut app, &board, (80, 24), "")), "1979");
    assert_eq!(top(screen(&mut app, &board, (80, 24), "g")), "51");
    assert!(screen(&mut app, &board, (80, 24), "G").contains("later 49"));
    assert_eq!(top(screen(&mut app, &board, (80, 24), "/event 777\n")), "777");
}

#[test]
fn no_window_is_too_small() {
    let board = troubled();
    for size in [0, 1, 2, 3, 5, 9, 17]
        .into_iter()
        .flat_map(|height| [0, 1, 4, 12, 40, 141].map(|width| (width, height)))
    {
        for pressed in ["", "?", "q", "G\nG", "bG", "eg"] {
            let shown = screen(&mut App::default(), &board, size, pressed);
            assert!(size.0 < 12 || size.1 == 0 || shown.contains("hafleet"), "{size:?}");
        }
    }
}
