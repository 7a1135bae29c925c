//! An etcd endpoint that does not speak JSON.

use crate::support::{servers::Etcd, *};

#[test]
fn an_endpoint_without_its_gateway_is_named_and_passed_over() {
    let rig = Rig::with(1, PAIR);
    let (client, peer) = (rig.ports.take().unwrap(), rig.ports.take().unwrap());
    let url = format!("http://127.0.0.1:{client}");
    let mut command = rig.program(lab::program("etcd").unwrap());
    command.env("ETCD_UNSUPPORTED_ARCH", "arm64").args(words(&format!(
        "--enable-grpc-gateway=false --listen-client-urls {url} --advertise-client-urls {url} \
         --listen-peer-urls http://127.0.0.1:{peer} --initial-advertise-peer-urls http://127.0.0.1:{peer} \
         --initial-cluster default=http://127.0.0.1:{peer}"
    )));
    let without = Running::start(&mut command);
    let mut healthy = Etcd::start(&rig, 1, &[]);
    without.wait_for("ready to serve client requests");
    rig.edit_inventory(|text| text.replace("etcd = [", &format!("etcd = [{url:?}, ")));
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok("changes").says("holding");

    healthy.members.clear();
    rig.run("changes").exits(3).says(&format!("{url} has no JSON gateway")).says("--enable-grpc-gateway");
}
