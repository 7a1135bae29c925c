//! Parsing, planning, replay and rendering, with no I/O.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use criterion::{Criterion, criterion_group, criterion_main};
use hafleet::unstable::{App, Board, Change, Inputs, Inventory, Key, Plan, draw, format, model::*, parse};
use jiff::Timestamp;
use ratatui::{Terminal, backend::TestBackend};

fn snapshot() -> Snapshot {
    let info = parse::info(include_str!("../tests/fixtures/replies/2.8.0/show-info.txt")).unwrap();
    let state = include_str!("../tests/fixtures/replies/2.8.0/show-servers-state.txt");
    parse::snapshot(
        Timestamp::now(),
        info,
        true,
        state,
        include_str!("../tests/fixtures/replies/2.8.0/show-stat.csv"),
    )
    .unwrap()
}

/// A fleet, and a maint of nearly half of each node's 29 rows.
fn fleet(size: usize) -> (Inventory, Step) {
    let zone = |zone| format!("[[nodes]]\nname = \"lb-{zone}-[1-{}]\"\nzone = \"zone-{zone}\"\n", size / 4);
    let inventory = Inventory::parse(
        Path::new("bench.toml"),
        &format!("name = \"bench\"\n{}", (0..4).map(zone).collect::<String>()),
    )
    .unwrap();
    let rows = RowFilter(vec!["b/[dunfw]*".parse().unwrap()]);
    let ask = Ask::new(StepKind::Maint, NodeFilter::default(), rows, Options::default(), String::new());
    let step = Step {
        number: StepNo(1),
        operator: String::new(),
        nodes: inventory.nodes.values().cloned().collect(),
        ask,
    };
    (inventory, step)
}

fn benches(criterion: &mut Criterion) {
    criterion.bench_function("parse one node's 29 rows", |bench| bench.iter(snapshot));
    let seen = Arc::new(snapshot());

    let (inventory, step) = fleet(10_000);
    let observations: BTreeMap<_, _> = inventory
        .nodes
        .keys()
        .map(|name| (name.clone(), Observation::Up(Arc::new(Snapshot::clone(&seen)))))
        .collect();
    criterion.bench_function("plan 10,000 nodes", |bench| {
        bench.iter(|| {
            let mut change = Change::new(ChangeId::adhoc(), inventory.name.clone());
            change.apply(&Record { at: Timestamp::now(), event: Event::Step { step: step.clone().into() } });
            let inputs = Inputs {
                configs: &Default::default(),
                site: inventory.site(),
                change: &change,
                others: &[],
                observations: &observations,
                unreachable: BTreeMap::new(),
                holds_everything: true,
            };
            assert_eq!(
                Plan::new(inputs, vec![(Stage::Do(step.number), Options::default())]).unwrap().nodes.len(),
                10_000
            );
        });
    });

    let (inventory, step) = fleet(1000);
    let key = Key { fleet: inventory.name.clone(), id: ChangeId::adhoc() };
    let selected = || seen.rows.iter().filter(|(id, row)| step.rows.matches(id, row.address()));
    let [ready, maint] = [Admin::Ready, Admin::Maint].map(Value::State);
    let rows: Vec<_> =
        selected().map(|(id, row)| Intent::new(id, row.condition(), ready, ready, maint)).collect();
    let intent = |node: &NodeName| Event::Intent {
        stage: Stage::Do(step.number),
        node: node.clone(),
        worker: seen.worker,
        rows: rows.clone(),
        load: seen.backends.clone(),
    };
    let head = [
        Event::Opened { format: format::VERSION, id: key.id.clone(), fleet: key.fleet.clone() },
        Event::Step { step: step.clone().into() },
    ];
    let mut journal = Vec::new();
    head.into_iter()
        .chain(inventory.nodes.keys().map(intent))
        .for_each(|event| format::encode(&Record { at: Timestamp::now(), event }, &mut journal));
    criterion.bench_function("replay a change of 1,000 nodes", |bench| {
        bench.iter(|| format::replay(&journal, &key, "bench").unwrap())
    });

    let mut board = Board::new(inventory.name.clone(), Timestamp::now());
    for node in inventory.nodes.values() {
        let view = board.view(node);
        (view.observation, view.seen) = (Some(Observation::Up(seen.clone())), Some(seen.at));
        view.wanted.insert(key.id.clone(), selected().map(|(id, _)| (id.clone(), Admin::Maint)).collect());
        view.tally();
        board.apply(&Notice {
            change: None,
            record: Record {
                at: Timestamp::now(),
                event: Event::Done {
                    stage: Stage::Do(step.number),
                    node: node.name.clone(),
                    changed: 13,
                    sessions: 0,
                },
            },
        });
    }
    let (mut terminal, mut app) = (Terminal::new(TestBackend::new(200, 50)).unwrap(), App::new(true, false));
    criterion.bench_function("render 1,000 nodes at 200x50", |bench| {
        bench.iter(|| terminal.draw(|frame| draw(frame, &mut app, &board, seen.at)).map(drop))
    });
}

criterion_group!(name = all; config = Criterion::default().sample_size(10); targets = benches);
criterion_main!(all);
