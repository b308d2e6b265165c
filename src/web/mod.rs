//! `sgpu web`: serves pages on loopback to whoever has the token.
//!
//! The pages show what the user who started the server may see.

mod cluster;
mod history;
mod job;
mod node;
mod report;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::Router;
use axum::extract::{Query as QueryString, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, Uri, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;

use crate::api::{ApiError, blocking};
use crate::config::{BadArgument, Config};
use crate::model::Coverage;
use crate::model::query::{Reply, Scope};
use crate::query::{Query, Source};
use crate::render::report::page::{Input, Page, Part};
use crate::render::report::{Sink, Table};
use crate::render::{self, Column, escape_control};
use crate::slurm::hostlist;

const CONTENT_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'";

pub struct WebApp {
    pub config: Config,
    pub db: Option<PathBuf>,
    pub token: String,
    pub port: u16,
}

/// One request, and the page that answers it.
struct PageRequest<'a> {
    app: &'a WebApp,
    query: HashMap<String, String>,
    page: Page,
}

impl PageRequest<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    fn list(&self, name: &str) -> Vec<String> {
        self.get(name)
            .into_iter()
            .flat_map(|list| list.split(','))
            .map(|item| item.trim().to_owned())
            .collect()
    }

    /// The users, accounts, partitions and nodes that the form selects. The page warns of those
    /// that no record has.
    fn scope(&mut self) -> Result<Scope, BadArgument> {
        let nodes = hostlist::expand(self.get("node").unwrap_or_default())
            .map_err(|error| BadArgument(error.to_string()))?;
        let scope = Scope {
            users: self.list("user"),
            accounts: self.list("account"),
            partitions: self.list("partition"),
            clusters: Vec::new(),
            nodes,
        };
        let source = Source::new(self.app.db.clone(), &self.app.config);
        self.warn(source.unknown_name_warnings(&scope, &[]));
        Ok(scope)
    }

    /// Takes each field's name, with an example of its value.
    fn form(&mut self, fields: &[(&'static str, &'static str)]) {
        let input = |(name, example): &(&'static str, &'static str)| Input {
            name,
            example,
            value: self.get(name).unwrap_or_default().to_owned(),
        };
        let form = Part::Form(fields.iter().map(input).collect());
        self.page.parts.push(form);
    }

    /// Adds the warnings that the page does not show yet.
    fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            let warning = escape_control(&warning.replace('\n', "; "));
            let is_same = |part: &Part| matches!(part, Part::Warning(shown) if *shown == warning);
            if !self.page.parts.iter().any(is_same) {
                self.page.parts.push(Part::Warning(warning));
            }
        }
    }

    fn ask<Q: Query>(&mut self, query: &Q) -> Result<(Q::Answer, Coverage)> {
        let reply = Source::new(self.app.db.clone(), &self.app.config).ask(query)?;
        Ok(self.show_warnings(reply))
    }

    /// Puts a reply's warnings on the page, and returns the rest of it.
    fn show_warnings<T>(&mut self, reply: Reply<T>) -> (T, Coverage) {
        self.warn(reply.warnings);
        self.warn(render::missing_records_warning(&reply.coverage, self.app.config.timezone));
        (reply.answer, reply.coverage)
    }

    fn table<R>(
        &mut self,
        title: &str,
        columns: &[Column<R>],
        layout: &str,
        rows: &[R],
        max_rows: usize,
    ) -> Result<()> {
        Ok(self.page.table(Table { json_key: None, title, columns, layout, rows, max_rows })?)
    }
}

pub fn routes(app: WebApp) -> Router {
    Router::new().fallback(get(serve_page)).with_state(Arc::new(app))
}

async fn serve_page(
    State(app): State<Arc<WebApp>>,
    uri: Uri,
    headers: HeaderMap,
    QueryString(query): QueryString<HashMap<String, String>>,
) -> Result<Response, ApiError> {
    if !is_for_localhost(&headers) {
        let advice = "sgpu web answers only at localhost; from another machine, use `ssh -L`";
        return Err(ApiError(StatusCode::FORBIDDEN, advice.to_owned()));
    }
    // A browser sends a host's cookies to all its ports, so the cookie's name includes the port.
    let cookie = format!("sgpu{}=", app.port);
    let cookies = header_text(&headers, header::COOKIE).split(';');
    let mut tokens = cookies
        .filter_map(|entry| entry.trim().strip_prefix(&cookie))
        .chain(query.get("token").map(String::as_str));
    if !tokens.any(|token| verify_slices_are_equal(token.as_bytes(), app.token.as_bytes()).is_ok())
    {
        let advice = "the token is missing or wrong: open the whole link that `sgpu web` printed";
        return Err(ApiError(StatusCode::FORBIDDEN, advice.to_owned()));
    }
    let headers = [
        (header::SET_COOKIE, format!("{cookie}{}; HttpOnly; SameSite=Strict; Path=/", app.token)),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY.to_owned()),
        (header::REFERRER_POLICY, "no-referrer".to_owned()),
        (header::CACHE_CONTROL, "no-store".to_owned()),
    ];
    let (status, html) = blocking(move || render_page(&app, uri.path(), query)).await?;
    Ok((status, headers, Html(html)).into_response())
}

fn header_text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Guards against DNS rebinding: a site whose name points at loopback still sends its own name.
/// The port is not checked, since a tunnel may change it.
fn is_for_localhost(headers: &HeaderMap) -> bool {
    let host = header_text(headers, header::HOST);
    let name = match host.rsplit_once(':') {
        Some((name, port)) if port.parse::<u16>().is_ok() => name,
        _ => host,
    };
    ["localhost", "127.0.0.1", "[::1]"].contains(&name)
}

fn render_page(
    app: &WebApp,
    path: &str,
    query: HashMap<String, String>,
) -> Result<(StatusCode, String)> {
    let mut request = PageRequest { app, query, page: Page::for_server(app.config.timezone) };
    let outcome = match path {
        "/" if app.db.is_none() => cluster::fill(&mut request),
        "/" | "/history" => history::fill(&mut request),
        "/node" => node::fill(&mut request),
        "/job" => job::fill(&mut request),
        "/report" => report::fill(&mut request),
        _ => {
            request.page.title = "There is no such page".to_owned();
            return Ok((StatusCode::NOT_FOUND, request.page.html()?));
        }
    };
    let status = match outcome {
        Ok(()) => StatusCode::OK,
        Err(error) => {
            request.warn([format!("{error:#}")]);
            if error.is::<BadArgument>() {
                StatusCode::BAD_REQUEST
            } else {
                StatusCode::BAD_GATEWAY
            }
        }
    };
    Ok((status, request.page.html()?))
}
