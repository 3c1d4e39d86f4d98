//! A server's URL, and the files with secrets that it names.

use std::path::{Path, PathBuf};

use redis::{
    Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, TlsCertificates,
};
use url::Url;
use yagura_wire::text::printable;

use crate::{Error, Result};

const BAD_URL: &str =
    "the URL is not of the form redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB][?OPTION=FILE&...]";

#[derive(Clone)]
pub struct Address {
    server: ConnectionInfo,
    password_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
    /// A certificate and its key.
    client_files: Option<(PathBuf, PathBuf)>,
}

/// Returns the address without its credentials and options, for display.
pub fn without_secrets(address: &str) -> String {
    match address.split_once("://") {
        Some((scheme, rest)) => {
            let place = rest.rsplit('@').next().unwrap_or_default();
            format!("{scheme}://{}", place.split('?').next().unwrap_or_default())
        }
        None => address.rsplit('@').next().unwrap_or_default().into(),
    }
}

fn refused(why: impl AsRef<str>) -> Error {
    Error::Refused(printable(why.as_ref()))
}

fn read(file: &Path) -> Result<Vec<u8>> {
    yagura_wire::file::read(file)
        .map_err(|error| refused(format!("cannot read {}: {error}", file.display())))
}

impl Address {
    pub fn parse(address: &str) -> Result<Self> {
        let rest = address.split_once("://").map_or("", |(_, rest)| rest);
        if rest.rsplit_once('@').is_some_and(|(login, _)| login.contains(['/', '?', '#'])) {
            return Err(refused(
                "the URL's password contains `/`, `?` or `#`. Write them as %2F, %3F and %23, or \
                 use ?password_file=FILE",
            ));
        }
        let mut url = Url::parse(address)
            .ok()
            .filter(|url| url.fragment().is_none())
            .ok_or(refused(BAD_URL))?;
        let [mut password_file, mut ca_file, mut cert_file, mut key_file] = [const { None }; 4];
        let query = url.query_pairs().into_owned().collect::<Vec<_>>();
        url.set_query(None);
        for (name, value) in query {
            let file = match &*name {
                "password_file" => &mut password_file,
                "ca_file" => &mut ca_file,
                "cert_file" => &mut cert_file,
                "key_file" => &mut key_file,
                "protocol" => {
                    url.query_pairs_mut().append_pair(&name, &value);
                    continue;
                }
                _ => {
                    return Err(refused(
                        "the URL has an unknown option. Use password_file, ca_file, cert_file or \
                         key_file",
                    ));
                }
            };
            if !file.insert(PathBuf::from(value)).is_absolute() {
                return Err(refused(format!("the URL's {name} must be an absolute path")));
            }
        }
        if !url.username().is_empty() && url.password().is_none() && password_file.is_none() {
            return Err(refused(
                "the URL has a user but no password. Put the password after a colon, as in \
                 redis://:PASSWORD@HOST",
            ));
        }
        if cert_file.is_some() != key_file.is_some() {
            return Err(refused("the URL must have both cert_file and key_file, or neither"));
        }
        let server = url.into_connection_info().map_err(|_| refused(BAD_URL))?;
        let parsed = Self { server, password_file, ca_file, client_files: cert_file.zip(key_file) };
        match parsed.server.addr() {
            ConnectionAddr::TcpTls { .. } => Ok(parsed),
            ConnectionAddr::Tcp(..)
                if parsed.ca_file.is_none() && parsed.client_files.is_none() =>
            {
                Ok(parsed)
            }
            ConnectionAddr::Tcp(..) => {
                Err(refused("certificate options need a TLS URL. Use rediss:// or valkeys://"))
            }
            _ => Err(refused(BAD_URL)),
        }
    }

    pub fn is_tls(&self) -> bool {
        matches!(self.server.addr(), ConnectionAddr::TcpTls { .. })
    }

    pub fn host_and_port(&self) -> (&str, u16) {
        match self.server.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                (host, *port)
            }
            _ => unreachable!("`parse` takes no other"),
        }
    }

    /// Another node of the same cluster.
    pub fn of_node(&self, host: &str, port: u16) -> Self {
        let addr = match self.is_tls() {
            true => ConnectionAddr::TcpTls {
                host: host.into(),
                port,
                insecure: false,
                tls_params: None,
            },
            false => ConnectionAddr::Tcp(host.into(), port),
        };
        Self { server: self.server.clone().set_addr(addr), ..self.clone() }
    }

    /// The files are read for each connection, so their contents can be replaced under a running VM.
    pub fn login(&self) -> Result<ConnectionInfo> {
        let Some(file) = &self.password_file else { return Ok(self.server.clone()) };
        let text = String::from_utf8(read(file)?).map_err(|_| {
            refused(format!("the password file {} is not valid UTF-8", file.display()))
        })?;
        let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        let settings = self.server.redis_settings().clone().set_password(password);
        Ok(self.server.clone().set_redis_settings(settings))
    }

    pub fn certificates(&self) -> Result<Option<TlsCertificates>> {
        let client = |(cert, key): &(PathBuf, PathBuf)| {
            Ok::<_, Error>(ClientTlsConfig { client_cert: read(cert)?, client_key: read(key)? })
        };
        let client_tls = self.client_files.as_ref().map(client).transpose()?;
        let root_cert = self.ca_file.as_deref().map(read).transpose()?;
        Ok(self.is_tls().then_some(TlsCertificates { client_tls, root_cert }))
    }

    pub fn client(&self) -> Result<Client> {
        Ok(match self.certificates()? {
            Some(certificates) => Client::build_with_tls(self.login()?, certificates)?,
            None => Client::open(self.login()?)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_password_is_shown() {
        for address in ["redis://me:p@ss@h:1/2", "redis://:pa/ss?@h:1/2", "redis://h:1/2?pass=x"] {
            assert_eq!(without_secrets(address), "redis://h:1/2");
        }
    }

    #[test]
    fn passwords_are_parsed_verbatim_and_bad_urls_name_the_cause() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}p@s:s/ #\r\n").unwrap();
        let from_file = format!("valkeys://me@h?password_file={}", file.path().display());
        for (address, password) in
            [("redis://:p@s:s@h", "p@s:s"), ("valkey://:a%2Fb@h", "a/b"), (&from_file, "p@s:s/ #")]
        {
            let login = Address::parse(address).unwrap().login().unwrap();
            assert_eq!(login.redis_settings().password(), Some(password));
        }
        for (address, cause) in [
            ("redis://:sesa/me@h", "%2F"),
            ("redis://me:12/sesame@h", "%2F"),
            ("redis://:sesa#me@h", "%23"),
            ("redis://sesame@h", "after a colon"),
            ("redis://h?password=sesame", "password_file"),
            ("redis://h?ca_file=/ca.pem", "rediss://"),
            ("rediss://h#insecure", "not of the form"),
        ] {
            let error = Address::parse(address).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.contains("sesa"), "{error}");
        }
    }
}
