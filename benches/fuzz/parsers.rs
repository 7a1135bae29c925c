//! Feeds each input to the parser that `FUZZ_PARSER` names. `make fuzz` runs it for each in turn.
#![no_main]

use std::{collections::BTreeSet, path::Path, sync::LazyLock};

use hafleet::unstable::{
    Format, Inventory, Key, KnownHosts, Mapping, config, find, format, model::*, parse, query_claims,
    state_file, write,
};

const STATE: &str = include_str!("../../tests/fixtures/replies/2.8.0/show-servers-state.txt");
const STAT: &str = include_str!("../../tests/fixtures/replies/2.8.0/show-stat.csv");
const INFO: &str = include_str!("../../tests/fixtures/replies/2.8.0/show-info.txt");

static PARSER: LazyLock<fn(&[u8], &str)> =
    LazyLock::new(|| match std::env::var("FUZZ_PARSER").unwrap_or_default().as_str() {
        "replies" => |_, text| replies(text),
        "processes" => |_, text| drop(ProcessList::parse(text).map(|list| list.relatives(1))),
        "config" => |_, text| _ = config::read(text),
        "state-file" => |_, text| pins(text),
        "journal" => journal,
        "inventory" => |_, text| drop(Inventory::parse(Path::new("fuzz.toml"), text)),
        "ranges" => |_, text| ranges(text),
        "import" => |_, text| imports(text),
        "known-hosts" => |_, text| drop(KnownHosts::parse(text, "[lb-1]:22")),
        "queries" => |_, text| drop(query_claims(text)),
        "arguments" => |_, text| arguments(text),
        other => panic!("there is no parser {other:?}; scripts/fuzz lists them"),
    });

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| PARSER(bytes, &String::from_utf8_lossy(bytes)));

fn replies(text: &str) {
    let _ = (parse::info(text), parse::processes(text), parse::sessions(text).count());
    let _ = (parse::own_states(text), parse::admin_connections(text), parse::message(text));
    let (state, stat) = match text.as_bytes() {
        [b'#', ..] => (STATE, text),
        [b'1', ..] => (text, STAT),
        _ => return,
    };
    let _ = parse::snapshot(Default::default(), parse::info(INFO).unwrap(), true, state, stat);
}

fn pins(text: &str) {
    let pin = |row: &str| Pin::new(row.parse().unwrap(), 80);
    let (held, neighbours) = (vec![Pin { state: Admin::Maint, ..pin("b/up") }], vec![pin("b/slot")]);
    let let_go = [(
        "b/down".parse().unwrap(),
        LetGo { state: Some(Admin::Ready), weight: Some(1), ..Default::default() },
    )]
    .into();
    let pins = Pins { held, neighbours, let_go, ..Default::default() };
    let rewrite = |file: &str| state_file::rewrite(file, &ChangeId::adhoc(), &pins);
    if let Ok(once) = rewrite(text) {
        assert_eq!(rewrite(&once).unwrap(), once);
    }
}

fn journal(bytes: &[u8], text: &str) {
    // With checksums made right again, mutations reach the fold.
    let key = Key { fleet: "lab".parse().unwrap(), id: "FORMAT-1".parse().unwrap() };
    let records = text.lines().filter_map(|line| line.split_once("\"record\":")?.1.strip_suffix('}'));
    let mended: String = records
        .map(|record| format!("{{\"crc\":{},\"record\":{record}}}\n", crc32fast::hash(record.as_bytes())))
        .collect();
    for journal in [bytes, mended.as_bytes()] {
        let _ = format::replay(journal, &key, "fuzz").map(|replay| replay.change.phase());
    }
}

fn ranges(text: &str) {
    let valid =
        |names: &Vec<String>| names.len() < 200 && names.iter().all(|name| name.parse::<NodeName>().is_ok());
    if let Some(names) = range::expand(text).ok().filter(valid) {
        let again = range::expand(&range::fold(&names)).unwrap();
        assert_eq!(BTreeSet::from_iter(again), BTreeSet::from_iter(names));
    }
}

fn imports(text: &str) {
    use Format::*;
    for format in [Knife, Ansible, Gcloud, Aws, Consul, Hosts, Pods] {
        let _ = find(format, text, &Mapping::default(), false)
            .map(|it| write(format, &it, &"fuzz".parse().unwrap()));
    }
}

fn arguments(text: &str) {
    let _ = (text.parse::<Period>(), text.parse::<WaveSizes>(), text.parse::<Socket>());
    let _ = (text.parse::<RowPattern>(), text.parse::<RowId>());
}
