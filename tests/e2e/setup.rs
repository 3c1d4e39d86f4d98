//! `yagura setup`, with real daemons and page stores on loopback.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use yagura_api::channel::{self, Channel};
use yagura_api::identity::{Authority, Identity, Role};
use yagura_api::setup::{Member, Members, MembersReply, Token};
use yagura_testkit::{Run, Running, eventually_within};

use crate::{YAGURA, assert_contains};

const CONFIG: &str = "# Written by hand.
run_dir = 'run'
state_dir = 'state'  # keep this
ram_dir = 'ram'
identity = 'host.pem'
libvirt = 'qemu+unix:///system?socket=/nonexistent'
";

#[track_caller]
fn eventually(what: &str, condition: impl FnMut() -> bool) {
    eventually_within(Duration::from_secs(60), what, condition);
}

struct Host {
    name: &'static str,
    /// A loopback address of its own, so that no other test takes its ports.
    ip: String,
    port: u16,
    store_port: u16,
    daemon: Option<Running>,
    store: Option<Running>,
    /// A process whose network namespace its commands run in.
    network: Option<u32>,
    dir: TempDir,
}

impl Host {
    fn new(name: &'static str) -> Self {
        let ip = format!("127.{}.{}.1", fastrand::u8(1..255), fastrand::u8(..));
        let [port, store_port] = [(); 2]
            .map(|()| TcpListener::bind((&*ip, 0)).unwrap())
            .map(|listener| listener.local_addr().unwrap().port());
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("daemon.toml"), CONFIG).unwrap();
        Self { name, ip, port, store_port, daemon: None, store: None, network: None, dir }
    }

    /// A running CA host, and its token.
    fn first(name: &'static str) -> (Self, String) {
        let mut host = Self::new(name);
        let report = host.setup("").json();
        host.start(&report);
        (host, report["token"].as_str().unwrap().into())
    }

    fn joined(name: &'static str, token: &str) -> Self {
        let mut host = Self::new(name);
        let report = host.setup(&format!("--join {token}")).json();
        host.start(&report);
        host
    }

    fn address(&self) -> String {
        format!("{}:{}", self.ip, self.port)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    fn add_config(&self, lines: &str) {
        fs::write(self.path("daemon.toml"), self.read("daemon.toml") + lines).unwrap();
    }

    fn identity(&self) -> Identity {
        Identity::load(&self.path("host.pem")).unwrap()
    }

    fn yagura(&self, line: &str) -> Command {
        let mut command = Command::new(if self.network.is_some() { "nsenter" } else { YAGURA });
        if let Some(pid) = self.network {
            command.args(["--net", "--target", &pid.to_string(), YAGURA]);
        }
        command.args(["--host", "./run"]).args(line.split_whitespace());
        command.current_dir(&self.dir).env_remove("YAGURA_LAB");
        command
    }

    /// `yagura setup` with no option but these.
    fn plain_setup(&self, options: &str) -> Command {
        self.yagura(&format!("setup --config daemon.toml {options}"))
    }

    fn setup(&self, options: &str) -> Command {
        let (name, address, port) = (self.name, self.address(), self.store_port);
        self.plain_setup(&format!(
            "--json --name {name} --address {address} --store-port {port} {options}"
        ))
    }

    fn new_token(&self, options: &str) -> String {
        self.plain_setup(&format!("--json {options}")).json()["token"].as_str().unwrap().into()
    }

    /// Runs the commands that `yagura setup` has asked for.
    fn start(&mut self, report: &Value) {
        for line in report["to_start"].as_array().unwrap() {
            let line = line.as_str().unwrap().strip_prefix("yagura ").unwrap();
            if line.starts_with("store") {
                let line = format!("{line} --dir pages --save-dir saved");
                self.store = Some(self.yagura(&line).start());
                let address = (&*self.ip, self.store_port);
                eventually("the store listens", || TcpStream::connect(address).is_ok());
            } else {
                assert_eq!(line, "daemon --config daemon.toml");
                self.start_daemon();
            }
        }
    }

    fn start_daemon(&mut self) {
        self.daemon = Some(self.yagura("daemon --config daemon.toml").start());
        eventually("the daemon serves", || self.yagura("vm list").start().finish().0.success());
    }

    /// The stores that its daemon knows and can use.
    fn stores(&self) -> Vec<String> {
        let stores = self.yagura("store list --json").json();
        let usable = stores.as_array().unwrap().iter().filter(|it| it["free_bytes"].is_u64());
        let mut names: Vec<String> = usable.map(|it| it["name"].as_str().unwrap().into()).collect();
        names.sort();
        names
    }

    fn hosts(&self) -> Value {
        self.plain_setup("--json").json()["hosts"].take()
    }

    /// Returns the error, and checks that the attempt has left nothing behind.
    #[track_caller]
    fn cannot_join(&self, token: &str) -> String {
        let files = || {
            let names = fs::read_dir(&self.dir).unwrap().map(|it| it.unwrap().file_name());
            (names.collect::<std::collections::BTreeSet<_>>(), self.read("daemon.toml"))
        };
        let before = files();
        let error = self.setup(&format!("--join {token}")).fails();
        assert_eq!(files(), before);
        error
    }
}

fn altered(token: &str, change: impl FnOnce(&mut Token)) -> String {
    let mut token = token.parse().unwrap();
    change(&mut token);
    token.to_string()
}

#[test]
fn three_hosts_know_and_reach_each_other_after_one_command_on_each() {
    let (a, token) = Host::first("a");
    let b = Host::joined("b", &token);
    let mut c = Host::new("c");
    let mut join = c.setup("--join - --store-capacity 64M").start();
    join.send(&a.plain_setup("").ok());
    c.start(&serde_json::from_str(&join.succeeds()).unwrap());

    let all = json!({ "a": a.address(), "b": b.address(), "c": c.address() });
    for host in [&a, &b, &c] {
        assert_eq!(host.stores(), ["a-store", "b-store", "c-store"], "on {}", host.name);
        assert_eq!(host.hosts(), all, "on {}", host.name);
        for other in [&a, &b, &c] {
            Channel::connect(&other.address(), &host.identity(), Role::Host).unwrap();
        }
        assert_eq!(host.path("host.pem").metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(host.path("authority.pem").exists(), host.name == "a");
    }
    assert_contains(b.yagura("store list").ok(), "64 MiB");
}

#[test]
fn a_host_that_was_down_learns_of_the_hosts_that_joined_meanwhile() {
    let (mut a, token) = Host::first("a");
    let mut b = Host::joined("b", &token);
    b.daemon = None;
    let mut c = Host::new("c");
    let report = c.setup(&format!("--join {token}")).json();
    assert_eq!(report["unreached"], json!(["b"]));
    c.start(&report);

    a.daemon = None;
    b.start_daemon();
    assert_eq!(b.stores(), ["a-store", "b-store"]);
    a.start_daemon();
    eventually("b knows of c", || b.stores() == ["a-store", "b-store", "c-store"]);
}

#[test]
fn damaged_forged_and_expired_tokens_are_refused() {
    let ((a, token), (other, others_token)) = (Host::first("a"), Host::first("other"));
    let b = Host::new("b");
    assert_contains(b.cannot_join("secret"), "incomplete or damaged");
    let (start, end) = token.split_at(token.len() - 16);
    let typo = format!("{start}{}{}", if end.starts_with('A') { 'B' } else { 'A' }, &end[1..]);
    assert_contains(b.cannot_join(&typo), "incomplete or damaged");

    let expired = a.new_token("--expires 0s");
    assert_contains(b.cannot_join(&expired), "the token has expired");
    let foreign_secret = others_token.parse::<Token>().unwrap().secret;
    for forged in [
        altered(&expired, |token| token.secret.as_mut().unwrap().expires += 3600),
        altered(&token, |token| token.secret = None),
        altered(&token, |token| token.secret = foreign_secret),
    ] {
        assert_contains(b.cannot_join(&forged), "the token was not issued by this CA");
    }
    let redirected = altered(&token, |token| token.addresses = vec![other.address()]);
    assert_contains(b.cannot_join(&redirected), "does not have the certificate that the token");
    assert_eq!(a.hosts(), json!({ "a": a.address() }));

    // As on a host with several interfaces, of which only the last leads to the CA host.
    let wrong = [b.address(), other.address()];
    let several = altered(&token, |token| _ = token.addresses.splice(..0, wrong));
    assert_eq!(b.setup(&format!("--join {several}")).json()["ca_host"], "a");
}

#[test]
fn running_it_again_changes_nothing_and_prints_a_new_token() {
    let (a, token) = Host::first("a");
    let b = Host::joined("b", &token);
    let files = |host: &Host| {
        ["daemon.toml", "store.env", "host.pem", "store.pem", "state/members.json"]
            .map(|file| host.read(file))
    };
    let (before, ca) = ([files(&a), files(&b)], a.read("authority.pem"));
    assert_eq!(before[0][0], format!("listen = \"{}\"\n{CONFIG}", a.address()));

    let new_token = a.new_token("");
    assert_ne!(new_token, token);
    for (host, options) in [(&a, ""), (&b, ""), (&b, &*format!("--join {new_token}"))] {
        assert_eq!(host.plain_setup(&format!("--json {options}")).json()["to_start"], json!([]));
    }
    assert_eq!(([files(&a), files(&b)], a.read("authority.pem")), (before, ca));
    assert_contains(a.plain_setup("--name z").fails(), "is for the name a");
    assert_contains(b.plain_setup("--no-store").fails(), "only the CA host, a, can change");

    let c = Host::new("c");
    c.plain_setup(&format!("--join {token} --name c --address {} --no-store", c.address())).ok();
    assert_contains(c.plain_setup(&format!("--join {token}")).ok(), "without a page store");
    assert!(!c.path("store.pem").exists());
}

#[test]
fn a_store_is_restarted_for_a_new_certificate_and_moves_with_its_host() {
    let (a, token) = Host::first("a");
    let mut b = Host::joined("b", &token);
    a.yagura("revoke b-store --authority authority.pem").ok();
    let token = a.new_token("");
    fs::remove_file(b.path("store.pem")).unwrap();
    let outcome = b.setup(&format!("--join {token}")).json();
    assert_contains(outcome["to_start"].to_string(), "store serve");

    (b.daemon, b.store) = (None, None);
    let (old, new) = (b.ip.clone(), format!("{}0", b.ip));
    fs::write(b.path("daemon.toml"), b.read("daemon.toml").replace(&old, &new)).unwrap();
    b.ip = new;
    let report = b.setup(&format!("--join {token}")).json();
    assert_eq!(report["stores"]["b-store"], format!("{}:{}", b.ip, b.store_port));
    b.start(&report);
    assert_eq!(a.stores(), ["a-store", "b-store"]);

    // A store that the config names stays where it is.
    (b.daemon, b.store) = (None, None);
    let (listen, config) = (format!("{}:{}", b.ip, b.store_port), b.read("daemon.toml"));
    fs::write(b.path("daemon.toml"), config.replace(&b.ip, &old)).unwrap();
    b.add_config(&format!("stores.b-store = '{listen}'\n"));
    b.ip = old;
    b.setup(&format!("--join {token}")).ok();
    assert_contains(b.read("store.env"), &listen);
}

#[test]
fn a_host_and_its_store_may_have_been_enrolled_under_one_name() {
    let a = Host::new("a");
    a.yagura("enrol a --authority authority.pem --out host.pem").ok();
    a.yagura("enrol a --store --authority authority.pem --out store.pem").ok();
    let report = a.setup("").json();
    assert!(report["hosts"]["a"].is_string() && report["stores"]["a"].is_string(), "{report}");
}

#[test]
fn a_join_that_was_interrupted_can_be_repeated() {
    let (a, token) = Host::first("a");
    let b = Host::new("b");
    // The CA host issues the certificates, and then b cannot save the list.
    fs::write(b.path("state"), "").unwrap();
    b.setup(&format!("--join {token}")).fails();
    assert_eq!(a.hosts()["b"], b.address());
    fs::remove_file(b.path("state")).unwrap();
    b.setup(&format!("--join {token}")).ok();
    Channel::connect(&a.address(), &b.identity(), Role::Host).unwrap();
    assert!(!b.path("host.pem.pending").exists());
}

#[test]
fn the_name_and_the_address_default_to_the_host_name_and_the_route_to_the_ca_host() {
    let ((_a, token), b) = (Host::first("first-host"), Host::new("b"));
    // Nothing is started, but the CA host will try this port, so it must be the test's own.
    let reserved = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = reserved.local_addr().unwrap().port();
    b.add_config(&format!("listen = '0.0.0.0:{port}'\n"));
    std::thread::spawn(move || reserved.incoming().for_each(drop));
    let report = b.plain_setup(&format!("--json --join {token} --no-store")).json();
    let host_name = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    let name = host_name.split('.').next().unwrap();
    assert_eq!(report["hosts"][name], format!("127.0.0.1:{port}"));
}

#[test]
fn a_ca_host_with_several_addresses_is_listed_at_the_one_that_another_host_reaches() {
    let script = "ip link set lo up; ip address add 10.0.2.15/32 dev lo
        ip address add 192.0.2.1/32 dev lo; echo ready; exec cat";
    let mut network = Command::new("unshare").args(["--net", "sh", "-ec", script]).start();
    network.expect("ready");
    let [mut a, b] = ["a", "b"].map(|it| Host { network: Some(network.pid()), ..Host::new(it) });
    assert_eq!(a.plain_setup("--json --name a").json()["hosts"], json!({}));
    a.start_daemon();
    let token = altered(&a.new_token(""), |token| {
        assert_eq!(token.addresses, ["10.0.2.15:7471", "192.0.2.1:7471"]);
        token.addresses.remove(0);
    });
    let report = b.setup(&format!("--join {token}")).json();
    assert_eq!(report["hosts"]["a"], "192.0.2.1:7471");
    assert_eq!(report["stores"]["a-store"], "192.0.2.1:7472");
    assert_eq!(a.new_token("").parse::<Token>().unwrap().addresses, ["192.0.2.1:7471"]);
    assert_contains(a.read("daemon.toml"), "listen = \"0.0.0.0:7471\"");
    assert_contains(a.read("store.env"), "LISTEN=0.0.0.0:7472");
}

#[test]
fn a_name_or_an_address_in_use_and_a_host_of_another_ca_are_refused() {
    let (a, token) = Host::first("a");
    let b = Host::joined("b", &token);
    a.yagura("enrol by-hand --authority authority.pem").ok();
    for name in ["a", "b", "b-store", "by-hand"] {
        assert_contains(Host::new(name).cannot_join(&token), &format!("the name {name} is taken"));
    }
    let twin = Host { ip: b.ip.clone(), port: b.port, ..Host::new("c") };
    assert_contains(twin.cannot_join(&token), "belongs to b");

    let (other, others_token) = Host::first("other");
    assert_contains(other.cannot_join(&token), "this host has the key of a CA");
    assert_contains(b.cannot_join(&others_token), "the certificate of b is from another CA");
    let c = Host::new("c");
    fs::copy(other.path("store.pem"), c.path("store.pem")).unwrap();
    assert_contains(c.cannot_join(&token), "the certificate of other-store is from another CA");
    assert_eq!(a.hosts(), json!({ "a": a.address(), "b": b.address() }));
}

#[test]
fn hosts_that_were_set_up_by_hand_keep_their_certificates_and_settings() {
    let [mut a, mut b] = ["a", "b"].map(Host::new);
    let names = format!(
        "hosts.a = '{}'\nhosts.b = '{}'\nstores.s1 = '{}:{}'\n",
        a.address(),
        b.address(),
        a.ip,
        a.store_port
    );
    for host in [&a, &b] {
        host.add_config(&format!("listen = '{}'\n{names}", host.address()));
        let line = format!("enrol {} --authority authority.pem --out", host.name);
        a.yagura(&line).arg(host.path("host.pem")).ok();
    }
    a.add_config(&format!("stores.cache = 'redis://:hunter2@{}'\n", a.address()));
    a.yagura("enrol s1 --store --authority authority.pem --out store.pem").ok();
    let env = format!("# Mine.\nLISTEN={}:{}\nCAPACITY=1GiB\n", a.ip, a.store_port);
    fs::write(a.path("store.env"), env).unwrap();
    let files = |a: &Host, b: &Host| {
        let of_a = ["daemon.toml", "store.env", "host.pem", "store.pem"].map(|it| a.read(it));
        (of_a, ["daemon.toml", "host.pem"].map(|it| b.read(it)))
    };
    let before = files(&a, &b);
    a.start_daemon();
    b.start_daemon();
    assert_contains(b.plain_setup("").fails(), "authority.pem is not in the same directory");

    let report = a.plain_setup("--json").json();
    a.start(&report);
    let token = report["token"].as_str().unwrap();
    let c = Host::joined("c", token);
    assert_eq!(c.hosts(), json!({ "a": a.address(), "b": b.address(), "c": c.address() }));
    assert!(!(c.read("state/members.json") + &report.to_string()).contains("hunter2"));
    b.plain_setup(&format!("--join {token} --no-store")).ok();
    eventually("b knows of c", || b.stores() == ["c-store", "s1"]);
    assert_eq!(files(&a, &b), before);
}

#[test]
fn a_revoked_host_cannot_return_with_an_old_token_or_change_the_list() {
    let (a, token) = Host::first("a");
    let [b, c] = ["b", "c"].map(|name| Host::joined(name, &token));
    let old_list: Members = serde_json::from_str(&c.read("state/members.json")).unwrap();
    assert_contains(a.yagura("revoke b --authority authority.pem").ok(), "revoke b-store");
    a.yagura("revoke b-store --authority authority.pem").ok();
    eventually("c has forgotten b", || !c.read("state/members.json").contains("\"b"));

    assert_contains(b.cannot_join(&token), "the certificate of b has been revoked");
    for name in ["b", "disguised"] {
        assert_contains(Host::new(name).cannot_join(&token), "older than the last `yagura revoke`");
    }

    // c does not have the revocation list yet, so it still accepts b's connections.
    let send = |ca: PathBuf, list: &Members| {
        let signed = Authority::open_or_create(&ca).unwrap().sign_members(list).unwrap();
        let mut channel = Channel::connect_to_send_members(&c.address(), &b.identity()).unwrap();
        channel.send(&signed, &[]).unwrap();
        channel.receive::<MembersReply>().unwrap().refused
    };
    let planted = Member { name: "a".into(), address: b.address(), ..Member::default() };
    let forged = Members { version: u64::MAX, members: vec![planted], ..old_list.clone() };
    assert_contains(send(b.path("own-ca.pem"), &forged).unwrap(), "not signed by this host's CA");
    assert_eq!(send(a.path("authority.pem"), &old_list), None);
    assert_eq!(c.hosts(), json!({ "a": a.address(), "c": c.address() }));

    // That run of `yagura setup` has installed the revocation list, and so does a join.
    let new_b = Host::joined("b", &a.new_token(""));
    for host in [&a, &c, &new_b] {
        let error = Channel::connect(&host.address(), &b.identity(), Role::Host).err();
        assert!(matches!(error, Some(channel::Error::OwnCertificateRevoked)), "{}", host.name);
    }
}

#[test]
fn a_ca_that_is_restored_from_its_first_backup_knows_every_certificate_and_revocation() {
    let (mut a, token) = Host::first("a");
    let backup = ["authority.pem", "authority.register"].map(|file| (file, a.read(file)));
    assert_contains(&backup[1].1, " a-store\n");
    let [b, c, d] = ["b", "c", "d"].map(|name| Host::joined(name, &token));
    a.yagura("revoke c --authority authority.pem").ok();
    eventually("b has the revocation", || b.read("state/members.json").contains("X509 CRL"));
    a.daemon = None;
    fs::remove_dir_all(a.path("state")).unwrap();

    backup.iter().for_each(|(file, text)| fs::write(b.path(file), text).unwrap());
    assert_eq!(b.plain_setup("--json").json()["ca_host"], "b");
    let is_revoked = |host: &Host| {
        let error = Channel::connect(&b.address(), &host.identity(), Role::Host).err();
        matches!(error, Some(channel::Error::OwnCertificateRevoked))
    };
    assert_eq!([&a, &c, &d].map(is_revoked), [false, true, false]);
    for name in ["a", "d"] {
        b.yagura(&format!("revoke {name} --authority authority.pem")).ok();
    }
    assert_eq!([&a, &c, &d].map(is_revoked), [true; 3]);
}

#[test]
fn a_join_keeps_a_newer_member_list_unless_that_is_of_another_ca() {
    let (_a, token) = Host::first("a");
    let b = Host::joined("b", &token);
    let knows_c_after_joining = |ca: Option<&str>| {
        let mut list: Value = serde_json::from_str(&b.read("state/members.json")).unwrap();
        list["version"] = json!(list["version"].as_u64().unwrap() + 3_600_000);
        list["members"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "name": "c", "address": "127.0.0.1:1" }));
        ca.into_iter().for_each(|ca| list["ca"] = ca.into());
        fs::write(b.path("state/members.json"), list.to_string()).unwrap();
        b.setup(&format!("--join {token}")).json()["hosts"]["c"].is_string()
    };
    assert!(knows_c_after_joining(None));
    assert!(!knows_c_after_joining(Some("another")));
}

#[test]
fn a_certificate_from_a_join_is_renewed_like_any_other() {
    let (a, token) = Host::first("a");
    let b = Host::joined("b", &token);
    a.yagura("enrol b --authority authority.pem --out new.pem").ok();
    a.yagura("revoke b --older --authority authority.pem").ok();
    let new = Identity::load(&a.path("new.pem")).unwrap();
    Channel::connect(&a.address(), &new, Role::Host).unwrap();
    let error = Channel::connect(&a.address(), &b.identity(), Role::Host).err();
    assert!(matches!(error, Some(channel::Error::OwnCertificateRevoked)));
}

#[test]
fn connections_without_a_token_are_limited_and_do_not_keep_their_places() {
    let (a, token) = Host::first("a");
    let digest = token.parse::<Token>().unwrap().certificate_digest;
    let silent = Channel::connect_to_join(&a.address(), &digest, None).unwrap();
    // Each of these announces a large frame, and then sends it too slowly to finish.
    let connect = |_| {
        let mut socket = TcpStream::connect(a.address()).unwrap();
        socket.write_all(b"\0\0\0\0JOIN\0\0\x10\0\0\0\0\0").unwrap();
        socket
    };
    let mut slow: Vec<_> = (0..127).map(connect).collect();
    let mut extra = TcpStream::connect(a.address()).unwrap();
    extra.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    assert_eq!(extra.read(&mut [0]).unwrap(), 0);

    drop(silent);
    eventually("every place is taken by a slow connection", || {
        slow.push(TcpStream::connect(a.address()).unwrap());
        let last = slow.last_mut().unwrap();
        last.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        let _ = last.write_all(b"\0\0\0\0JOIN\0\0\x10\0\0\0\0\0");
        last.read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    });
    eventually_within(Duration::from_secs(30), "a host can connect", || {
        slow.iter_mut().for_each(|socket| _ = socket.write_all(&[0]));
        Channel::connect(&a.address(), &a.identity(), Role::Host).is_ok()
    });
}
