//! Answers `kubectl exec` as a kubelet does: runs the command in `pods/NAMESPACE/POD/CONTAINER`.

use std::{fs, net::TcpStream, path::PathBuf, process::Stdio};

use axum::{
    extract::{
        Path, WebSocketUpgrade,
        ws::{Message, WebSocket},
    },
    http::Uri,
};
use futures::{SinkExt, StreamExt, stream};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::support::*;

// The first byte of a message.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;

/// Returns the HAProxy that gives it TLS.
pub fn start(rig: &Rig, port: u16) -> Running {
    let (plain, pods) = (rig.ports.take().unwrap(), rig.folder.join("pods"));
    let exec = async move |Path(container): Path<String>, uri: Uri, upgrade: WebSocketUpgrade| {
        let url = reqwest::Url::parse(&format!("http://kubelet{uri}")).unwrap();
        let command =
            url.query_pairs().filter(|(key, _)| key == "command").map(|(_, word)| word.into()).collect();
        upgrade
            .protocols(["v5.channel.k8s.io"])
            .on_upgrade(move |socket| run(socket, pods.join(container), command))
    };
    let routes = axum::Router::new().route("/exec/{*container}", axum::routing::any(exec));
    rig.runtime().spawn(async move {
        axum::serve(tokio::net::TcpListener::bind(("127.0.0.1", plain)).await.unwrap(), routes).await
    });
    let config = format!(
        "listen tls\n mode tcp\n bind 127.0.0.1:{port} ssl crt both.pem\n server plain 127.0.0.1:{plain}\n"
    );
    fs::write(rig.folder.join("tls.cfg"), config).unwrap();
    let tls = Running::start(rig.program(lab::program("haproxy").unwrap()).args(["-f", "tls.cfg"]));
    until("the kubelet listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    tls
}

async fn run(socket: WebSocket, folder: PathBuf, words: Vec<String>) {
    let mut command = tokio::process::Command::new(&words[0]);
    command
        .args(&words[1..])
        .current_dir(folder)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let ((mut outgoing, mut incoming), mut stdin) = (socket.split(), child.stdin.take().unwrap());
    tokio::spawn(async move {
        while let Some(Ok(message)) = incoming.next().await {
            let Message::Binary(bytes) = message else { continue };
            // The only other message is the end of the input.
            if bytes[0] != STDIN || stdin.write_all(&bytes[1..]).await.is_err() {
                break;
            }
        }
    });
    let message = |channel: u8, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    let stdout = ReaderStream::new(child.stdout.take().unwrap()).map(|it| Ok(message(STDOUT, &it.unwrap())));
    let stderr = ReaderStream::new(child.stderr.take().unwrap()).map(|it| Ok(message(STDERR, &it.unwrap())));
    let _ = outgoing.send_all(&mut stream::select(stdout, stderr)).await;
    let status = match child.wait().await.unwrap().code().unwrap_or(137) {
        0 => json!({"status": "Success"}),
        code => json!({
            "status": "Failure", "reason": "NonZeroExitCode",
            "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
        }),
    };
    let _ = outgoing.send(message(STATUS, status.to_string().as_bytes())).await;
    let _ = outgoing.close().await;
}
