//! The least that a verified write can cost: a client that logs in, reads a node, and writes and reads
//! it back. It has no config, no known_hosts, no plan and no journal, parses nothing, and no node
//! waits for another.

use std::sync::Arc;

use futures::future::join_all;
use russh::{
    client::{self, Handle},
    keys::{PrivateKeyWithHashAlg, PublicKeyOrCertificate},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    runtime::Runtime,
};

use crate::support::*;

const READ: &str = "show servers state\nshow stat\nshow info\n";

struct Trusting;

impl client::Handler for Trusting {
    type Error = russh::Error;

    async fn check_server_key(&mut self, _: &PublicKeyOrCertificate) -> Result<bool, russh::Error> {
        Ok(true)
    }
}

pub struct Floor<'a> {
    rig: &'a Rig,
    relayed: bool,
    user: String,
    nodes: Vec<Handle<Trusting>>,
    bastion: Option<Handle<Trusting>>,
    runtime: Runtime,
}

impl<'a> Floor<'a> {
    fn at_bastion(rig: &'a Rig, relayed: bool) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let user = sh(&rig.folder, "id -un").trim().into();
        let mut floor = Self { rig, relayed, user, nodes: Vec::new(), bastion: None, runtime };
        let stream = floor
            .runtime
            .block_on(TcpStream::connect(("127.0.0.1", rig.relay.as_ref().unwrap().port)))
            .unwrap();
        stream.set_nodelay(true).unwrap();
        floor.bastion = Some(floor.runtime.block_on(floor.authenticate(stream)));
        floor
    }

    pub fn log_in(rig: &'a Rig, relayed: bool) -> Self {
        let mut floor = Self::at_bastion(rig, relayed);
        floor.nodes = floor.runtime.block_on(join_all(rig.nodes.iter().map(|node| floor.reach(node))));
        floor
    }

    pub fn cold(rig: &'a Rig, relayed: bool) {
        let floor = Self::at_bastion(rig, relayed);
        let each = async |node| floor.write_to(node, &floor.reach(node).await).await;
        floor.runtime.block_on(join_all(rig.nodes.iter().map(each)));
    }

    pub fn write(&self) {
        let each = |(node, session)| self.write_to(node, session);
        self.runtime.block_on(join_all(self.rig.nodes.iter().zip(&self.nodes).map(each)));
    }

    async fn authenticate(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Handle<Trusting> {
        let key = russh::keys::load_secret_key(self.rig.folder.join("user_key"), None).unwrap();
        let mut session = client::connect_stream(Arc::default(), stream, Trusting).await.unwrap();
        let key = PrivateKeyWithHashAlg::new(Arc::new(key), None);
        assert!(session.authenticate_publickey(&self.user, key).await.unwrap().success());
        session
    }

    async fn reach(&self, node: &LabNode) -> Handle<Trusting> {
        let bastion = self.bastion.as_ref().unwrap();
        let tunnel = bastion.channel_open_direct_tcpip("127.0.0.1", node.ssh_port.into(), "127.0.0.1", 0);
        self.authenticate(tunnel.await.unwrap().into_stream()).await
    }

    async fn write_to(&self, node: &LabNode, session: &Handle<Trusting>) {
        let socket = format!("{}/admin.sock", node.folder.display());
        let channel = match self.relayed {
            true => {
                let channel = session.channel_open_session().await.unwrap();
                channel.exec(false, format!("socat -t0 STDIO UNIX-CONNECT:{socket}")).await.unwrap();
                channel
            }
            false => session.channel_open_direct_streamlocal(socket).await.unwrap(),
        };
        let commands = std::fs::read_to_string(node.folder.join("commands")).unwrap().replace(';', "\n");
        let mut stream = channel.into_stream();
        for lines in [format!("prompt\n{READ}"), commands + READ] {
            stream.write_all(lines.as_bytes()).await.unwrap();
            let mut replies = Vec::new();
            while memchr::memmem::find_iter(&replies, b"\n> ").count() < lines.lines().count() {
                // As hafleet does, so that sshd does not wait for an acknowledgement.
                if !replies.is_empty() {
                    stream.write_all(b" ").await.unwrap();
                }
                replies.reserve(64 << 10);
                assert!(stream.read_buf(&mut replies).await.unwrap() > 0);
            }
        }
    }
}
