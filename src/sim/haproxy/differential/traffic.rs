//! Sends the same requests to both.

use super::*;

#[test]
fn requests_go_to_the_same_servers_and_are_counted_alike() {
    let servers = " server a {b} weight 30 cookie a\n server b {c} weight 10\n server c {dead} weight 10\n server d {d} backup\n server e {canary} backup\n";
    let line = |name, origin, weight| ServerLine {
        weight,
        backup: weight == 1,
        ..ServerLine::new(RowId::new("web", name).unwrap(), Origin(origin))
    };
    let lines = [line("a", 0, 30), line("b", 2, 10), line("c", 1, 10), line("d", 3, 1), line("e", 4, 1)]
        .map(Arc::new);
    let origins = Origins { dead: vec![DEAD], bad: [Origin(2)].into(), ..Origins::default() };
    for (balance, words) in [
        (Balance::RoundRobin, ""),
        (Balance::First, " balance first\n"),
        (Balance::Cookie, " cookie S\n"),
        (Balance::Persist, " cookie S\n option persist\n"),
    ] {
        let lab = Lab::start(Shape {
            nodes: 1,
            backends: Some(format!(
                "backend web\n no option allbackups\n timeout connect 20ms\n retries 0\n{words}{servers}"
            )),
            ..Shape::default()
        })
        .unwrap();
        lab.origins.set_sick(lab::Origin::C, true);
        let backends =
            vec![Backend { name: "web".parse().unwrap(), disabled: false, balance, servers: lines.to_vec() }];
        let config =
            Config { version: Version::V2_6, backends, port: 80, grace: Duration::ZERO, side: Bind::Nothing };
        let mut model = Daemon::start(100, Arc::new(config), "1\n", Duration::ZERO).current;
        for state in [
            "a state ready",
            "a state drain",
            "b weight 0",
            "c state maint",
            "a state maint",
            "d state maint",
            "e state drain",
        ] {
            let (line, mut reply) = (format!("set server web/{state}"), String::new());
            model.answer(&Request::parse(&line), Duration::ZERO, &mut reply);
            lab.nodes[0].ask(&line).and(lab.nodes[0].ask("clear counters all")).unwrap();
            model
                .servers
                .all
                .iter_mut()
                .for_each(|it| (it.total_sessions, it.answered_500, it.refused) = (0, 0, 0));
            model.answers[0] = Default::default();
            model.balance(100, &origins, Duration::ZERO);
            for at in 0..100 {
                let mut client = TcpStream::connect(("127.0.0.1", lab.nodes[0].port)).unwrap();
                let cookie = if at % 10 == 0 { "cookie: S=a\r\n" } else { "" };
                client
                    .write_all(
                        format!("GET / HTTP/1.1\r\nhost: x\r\n{cookie}connection: close\r\n\r\n").as_bytes(),
                    )
                    .unwrap();
                client.read_to_end(&mut Vec::new()).unwrap();
            }
            model.answer(&Request::parse("show stat"), Duration::ZERO, &mut reply);
            let counters = |reply: &str| {
                let mut lines = reply
                    .lines()
                    .skip_while(|line| !line.starts_with("# "))
                    .map(|line| Vec::from_iter(line.split(',')));
                let header = lines.next().unwrap();
                let columns = ["stot", "hrsp_5xx", "econ"]
                    .map(|name| header.iter().position(|it| *it == name).unwrap());
                let wanted = |row: &Vec<&str>| {
                    columns
                        .map(|at| row[at].parse::<u32>().unwrap_or(0))
                        .into_iter()
                        .take(if row[1] == "BACKEND" { 2 } else { 3 })
                };
                Vec::from_iter(lines.filter(|row| row[0] == "web").flat_map(|row| wanted(&row)))
            };
            let (real, model) = (counters(&lab.nodes[0].ask("show stat").unwrap()), counters(&reply));
            // HAProxy is somewhere in its round when the counting begins.
            let are_close = real.len() == model.len()
                && real.iter().zip(&model).all(|(real, model)| real.abs_diff(*model) <= 3);
            assert!(are_close, "{balance:?}, after {state}: {real:?} against the model's {model:?}");
        }
    }
}
