//! A real Redis or Valkey server.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::{Lab, Run, Running};

const PASSWORD: &str = "sesame";

pub struct Redis {
    host: String,
    port: String,
    _process: Running,
}

impl Redis {
    pub const PASSWORD: &str = PASSWORD;

    /// Starts a server on the lab's own loopback address.
    pub fn start(lab: &Lab, port: u16, options: &str) -> Self {
        Self::start_program("redis-check-rdb".as_ref(), lab, port, options)
    }

    /// Like [`Self::start`], with the Valkey of Debian 12's backports.
    pub fn start_valkey(lab: &Lab, port: u16, options: &str) -> Self {
        let dir = lab.scratch().join("valkey");
        crate::apt::unpack_from("bookworm-backports", &["valkey-tools"], &dir);
        Self::start_program(&dir.join("usr/bin/valkey-check-rdb"), lab, port, options)
    }

    fn start_program(program: &Path, lab: &Lab, port: u16, options: &str) -> Self {
        let (host, port) =
            (lab.address("a").split(':').next().unwrap().to_owned(), port.to_string());
        let line = format!(
            "--bind {host} --bind-source-addr {host} --port {port} --requirepass {PASSWORD} --cluster-config-file {port}.conf --save"
        );
        // redis-check-rdb is the same binary as redis-server, whose Debian package would also start
        // a service.
        let mut command = Command::new(program);
        command.arg0("redis-server").current_dir(lab.scratch()).args(line.split(' ')).arg("");
        let mut process = command.args(options.split_whitespace()).start();
        process.expect("Ready to accept");
        Self { host, port, _process: process }
    }

    /// Starts a server that also accepts TLS on the next port, with its own CA. Returns the server
    /// and its TLS URL.
    pub fn start_with_tls(lab: &Lab, port: u16, options: &str) -> (Self, String) {
        let [ca, certificate, key, password] = ["ca.pem", "tls.pem", "tls.key", "password"]
            .map(|name| lab.scratch().join(name).display().to_string());
        let host = lab.address("a").split(':').next().unwrap().to_owned();
        if !Path::new(&ca).exists() {
            let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
            let script = format!(
                "{new} -subj /CN=ca -keyout {ca}.key -out {ca} && {new} -subj /CN=redis -keyout {key} -out {certificate} \
                 -CA {ca} -CAkey {ca}.key -addext subjectAltName=IP:{host} -addext basicConstraints=CA:FALSE"
            );
            Command::new("sh").args(["-c", &script]).ok();
            std::fs::write(&password, format!("{PASSWORD}\r\n")).unwrap();
        }
        let tls = format!(
            "--tls-port {} --tls-cert-file {certificate} --tls-key-file {key} --tls-ca-cert-file {ca}",
            port + 1
        );
        let files =
            format!("password_file={password}&ca_file={ca}&cert_file={certificate}&key_file={key}");
        (
            Self::start(lab, port, &format!("{tls} {options}")),
            format!("valkeys://{host}:{}?{files}", port + 1),
        )
    }

    pub fn cli(&self, line: &str) -> String {
        let mut command = Command::new("redis-cli");
        command
            .env("REDISCLI_AUTH", PASSWORD)
            .args(["-h", &self.host, "-p", &self.port])
            .args(line.split(' '))
            .ok()
    }

    pub fn host_and_port(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn address(&self) -> String {
        format!("redis://:{PASSWORD}@{}", self.host_and_port())
    }
}
