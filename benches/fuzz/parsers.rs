//! Feeds each input to every parser of ours. `make fuzz` runs it.
#![no_main]

use std::{collections::BTreeSet, path::Path};

use hafleet::unstable::{Inventory, Key, KnownHosts, format, model::*, parse, range, state_file};

const STATE: &str = include_str!("../../tests/fixtures/replies/2.8.0/show-servers-state.txt");
const STAT: &str = include_str!("../../tests/fixtures/replies/2.8.0/show-stat.csv");
const INFO: &str = include_str!("../../tests/fixtures/replies/2.8.0/show-info.txt");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let _ = (parse::info(&text), parse::processes(&text), parse::sessions(&text).count());
    let replies = match text.as_bytes() {
        [b'#', ..] => Some((STATE, &*text)),
        [b'1', ..] => Some((&*text, STAT)),
        _ => None,
    };
    if let Some((state, stat)) = replies {
        let _ = parse::snapshot(Default::default(), parse::info(INFO).unwrap(), true, state, stat);
    }
    let _ = (
        KnownHosts::parse(&text, "[lb-1]:22"),
        text.parse::<Period>(),
        text.parse::<WaveSizes>(),
        text.parse::<Socket>(),
    );
    if text.starts_with(['#', 'n']) {
        let _ = Inventory::parse(Path::new("fuzz.toml"), &text);
    }

    if let Some(names) = range::expand(&text)
        .ok()
        .filter(|names| names.len() < 200 && names.iter().all(|name| name.parse::<NodeName>().is_ok()))
    {
        let again = range::expand(&range::fold(&names)).unwrap();
        assert_eq!(BTreeSet::from_iter(again), BTreeSet::from_iter(names));
    }

    let pins =
        [state_file::Pin { row: "b/up".parse().unwrap(), state: Admin::Maint, port: 80, mute_agent: false }];
    let pins = state_file::Pins { held: pins.into(), ..Default::default() };
    let rewrite = |file: &str| state_file::rewrite(file, &ChangeId::adhoc(), &pins);
    if let Ok(once) = rewrite(&text) {
        assert_eq!(rewrite(&once).unwrap(), once);
    }

    // With checksums made right again, mutations reach the fold.
    let key = Key { fleet: "lab".parse().unwrap(), id: "FORMAT-1".parse().unwrap() };
    let records = text.lines().filter_map(|line| line.split_once("\"record\":")?.1.strip_suffix('}'));
    let mended: String = records
        .map(|record| format!("{{\"crc\":{},\"record\":{record}}}\n", crc32fast::hash(record.as_bytes())))
        .collect();
    for journal in [bytes, mended.as_bytes()] {
        let _ = format::replay(journal, &key, "fuzz").map(|replay| replay.change.phase());
    }
});
