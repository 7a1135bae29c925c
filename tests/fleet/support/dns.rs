//! A name server that gives the same answer for every name.

use std::{
    net::{Ipv4Addr, UdpSocket},
    sync::{Arc, Mutex},
};

const A: u8 = 1;
const SRV: u8 = 33;

pub struct Dns {
    /// A `resolvers` section called `r`.
    pub section: String,
    pub addresses: Arc<Mutex<Vec<Ipv4Addr>>>,
}

fn record(kind: u8, data: &[u8]) -> Vec<u8> {
    // The name is the question's, and the answer lasts five seconds.
    [&[0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 5, 0, data.len() as u8], data].concat()
}

impl Dns {
    /// Its one SRV record has port 80 and the weight 100.
    pub fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let section = format!(
            "resolvers r\n nameserver n {}\n timeout resolve 100ms\n hold valid 100ms\n",
            socket.local_addr().unwrap()
        );
        let dns = Self { section, addresses: Arc::default() };
        let (addresses, mut query) = (dns.addresses.clone(), [0; 512]);
        std::thread::spawn(move || {
            while let Ok((_, peer)) = socket.recv_from(&mut query) {
                let question = &query[12..12 + query[12..].iter().position(|byte| *byte == 0).unwrap() + 5];
                let answers = match question[question.len() - 3] {
                    A => addresses.lock().unwrap().iter().map(|ip| record(A, &ip.octets())).collect(),
                    SRV => vec![record(SRV, b"\0\0\x64\0\0\x50\x01h\x04test\0")],
                    _ => Vec::new(),
                };
                let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, answers.len() as u8, 0, 0, 0, 0];
                let _ = socket.send_to(&[&header, question, &answers.concat()].concat(), peer);
            }
        });
        dns
    }
}
