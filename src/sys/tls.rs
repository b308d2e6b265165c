//! Certificates, for the collector's HTTPS and for PostgreSQL.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::config;

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = || {
        let text = config::read_text(path, 4 << 20)?;
        let all: Vec<CertificateDer> =
            CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>()?;
        ensure!(!all.is_empty(), "the file has no certificate in PEM form");
        Ok(all)
    };
    read().with_context(|| format!("cannot read certificates from {}", path.display()))
}

/// Returns TLS settings that trust the authorities in the given file, or else the system's.
pub fn client(authorities: Option<&Path>) -> Result<ClientConfig> {
    let trusted = match authorities {
        Some(file) => certificates(file)?,
        None => {
            let system = rustls_native_certs::load_native_certs();
            for error in &system.errors {
                tracing::debug!("cannot load one of the system's certificates: {error}");
            }
            system.certs
        }
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted);
    let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

pub fn server(chain: &Path, key: &Path) -> Result<ServerConfig> {
    let secret = PrivateKeyDer::from_pem_slice(config::read_secret(key)?.as_slice())
        .with_context(|| format!("{} holds no private key in PEM form", key.display()))?;
    let builder = ServerConfig::builder_with_provider(Arc::new(default_provider()));
    let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
    builder
        .with_single_cert(certificates(chain)?, secret)
        .with_context(|| format!("{} is not the key of {}", key.display(), chain.display()))
}
