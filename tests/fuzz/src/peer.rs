//! Input from unauthenticated clients and enrolled hosts to a store or a migration's destination,
//! and responses from Redis.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::thread;

use prost::Message;
use yagura_api::channel::Channel;
use yagura_api::identity::{Identity, Role, issue_temporary};
use yagura_api::peer::{Request, StoreRequest, request, store_request};
use yagura_guest_ram::{SharedRam, create_file};
use yagura_migration::{PageKeys, Receiver, Secret, Sink};
use yagura_page_store::{Folder, PAGE, Store};

use crate::Input;

static HOST: LazyLock<(Identity, TcpListener)> = LazyLock::new(|| {
    let identity = issue_temporary(tempfile::tempdir().unwrap().path(), Role::Host).unwrap();
    (identity, TcpListener::bind("127.0.0.1:0").unwrap())
});

/// Runs a server and a client, and returns once both are done. A panic in either propagates.
fn run_connection(serve: impl FnOnce(Channel) + Send, client: impl FnOnce(&str)) {
    let (identity, listener) = &*HOST;
    thread::scope(|scope| {
        scope.spawn(|| Channel::accept(listener.accept().unwrap().0, identity).map(serve));
        client(&listener.local_addr().unwrap().to_string());
    });
}

/// Sends each piece of the input that decodes as a message, followed by as many pages as `bulk`
/// returns for it.
fn send_messages<M: Message + Default>(
    mut input: Input,
    serve: impl FnOnce(Channel) + Send,
    bulk: impl Fn(&mut M) -> usize,
) {
    run_connection(serve, |address| {
        let mut channel = Channel::connect(address, &HOST.0, Role::Host).unwrap();
        while let Some(piece) = input.length_prefixed() {
            let Ok(mut message) = M::decode(piece) else { continue };
            let pages = vec![7; bulk(&mut message) * PAGE];
            let _ = channel.send(&message, &pages);
            // Unread responses would turn the close into a reset, which could overtake the
            // requests.
            let _ = channel.set_read_timeout(Some(std::time::Duration::from_millis(1)));
            let _ = channel.receive::<()>();
        }
    });
}

pub fn peer(bytes: &[u8]) {
    let mut input = Input(bytes);
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    match input.byte() % 4 {
        0 => run_connection(
            |_| panic!("an unauthenticated client was accepted"),
            |address| {
                let mut stream = TcpStream::connect(address).unwrap();
                let _ = stream.write_all(input.0).and(stream.shutdown(Shutdown::Write));
                let _ = io::copy(&mut stream, &mut io::sink());
            },
        ),
        1 => {
            let store = Folder::open(dir.path(), 8 << 20).unwrap();
            store.reserve("a", 0).unwrap();
            let serve = |channel| drop(yagura_page_store::serve_connection(channel, &store));
            send_messages(input, serve, |message: &mut StoreRequest| {
                if message.space.is_empty() {
                    message.space = "a".into();
                }
                match &message.request {
                    Some(store_request::Request::Put(keys)) => keys.versions.len(),
                    _ => 0,
                }
            });
            drop(store);
            Folder::open(dir.path(), 8 << 20).unwrap();
        }
        2 => {
            let (path, len) = (dir.path().join("ram"), 64 * PAGE as u64);
            create_file(&path, len).unwrap();
            let sink = Sink::File { file: SharedRam::open(&path).unwrap(), pager: None };
            let receiver = Receiver::new(PageKeys::new(&Secret([1; 32]), "a"), 1, sink).unwrap();
            send_messages(
                input,
                |channel| receiver.serve(channel),
                |message: &mut Request| match &message.request {
                    Some(request::Request::Pages(pages)) => pages.carried.len(),
                    _ => 0,
                },
            );
            assert_eq!(path.metadata().unwrap().len(), len);
        }
        _ => _ = yagura_page_store::cluster_nodes(&String::from_utf8_lossy(input.0)).count(),
    }
}
