//! Sends the same seeded commands for maps and ACLs to both.

use super::*;

#[test]
fn maps_and_acls_take_the_same_commands_alike() {
    let folder = tempfile::tempdir().unwrap();
    let files = ["routes.map", "blocked.acl"].map(|name| folder.path().join(name).display().to_string());
    files.iter().zip(TABLE_FILES).for_each(|(file, (_, text))| fs::write(file, text).unwrap());
    let [map, acl] = &files;
    let backends = format!(
        "backend web\n http-request set-header x %[path,map_sub({map})]\n http-request deny if {{ path -f {acl} }}\n"
    );
    let lab = Lab::start(Shape { nodes: 1, backends: Some(backends), ..Shape::default() }).unwrap();
    let (mut model, mut random) =
        (TABLE_FILES.map(|(_, text)| Table::load(text)), fastrand::Rng::with_seed(1));
    let (mut version, mut history) = (0, Vec::new());
    for round in 1..=300 {
        let (table, key) = (usize::from(random.u8(..3) == 0), format!("k{}", random.u8(..4)));
        let (kind, value) = (["map", "acl"][table], ["v1", "v2"][random.usize(..2)]);
        let lines = match (random.u8(..5), table) {
            (0, _) => vec![format!("del {kind} FILE {key}")],
            (1, _) => vec![format!("get {kind} FILE {key}")],
            (_, 1) => vec![format!("add acl FILE {key}")],
            (2, _) => vec![format!("set map FILE {key} {value}")],
            (3, _) => vec![format!("add map FILE {key} {value}")],
            _ => {
                version += 1;
                let add = format!("add map @{version} FILE {key} {value}");
                let commit = format!("commit map @{version} FILE");
                vec![add.clone(), "prepare map FILE".into(), add, commit.clone(), commit]
            }
        };
        for line in lines.into_iter().flat_map(|line| [line, format!("show {kind} FILE")]) {
            let Request::Table(_, request) = Request::parse(&line.replace("FILE", TABLE_FILES[table].0))
            else {
                panic!("the model does not know {line}");
            };
            let (real, mut ours) =
                (lab.nodes[0].ask(&line.replace("FILE", &files[table])).unwrap(), String::new());
            model[table].answer(table == 0, &request, &mut ours);
            history.push(line);
            let words = |reply: &str| {
                Vec::from_iter(reply.split_whitespace().filter(|it| !it.starts_with("0x")).map(String::from))
            };
            assert_eq!(
                words(&real),
                words(&ours),
                "after {:#?}",
                &history[history.len().saturating_sub(12)..]
            );
        }
        if round % 100 == 0 {
            lab.nodes[0].reload().unwrap();
            (model, version) = (TABLE_FILES.map(|(_, text)| Table::load(text)), 0);
        }
    }
}
