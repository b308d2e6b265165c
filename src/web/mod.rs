//! `sgpu web`: pages on loopback, for whoever has the token, with the rights of whoever started it.

mod cluster;
mod node;
mod past;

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
use crate::query::{Query, Source};
use crate::render::report::page::{Input, Page, Part};
use crate::render::report::{Sink, Table};
use crate::render::{self, Column, escape_control};

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'";

pub struct WebApp {
    pub config: Config,
    pub db: Option<PathBuf>,
    pub token: String,
    pub port: u16,
}

/// One request, and the page that answers it.
struct PageRequest<'a> {
    site: &'a WebApp,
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
            .map(|each| each.trim().to_owned())
            .collect()
    }

    /// Each field's name, with an example.
    fn form(&mut self, fields: &[(&'static str, &'static str)]) {
        let input = |(name, example): &(&'static str, &'static str)| Input {
            name,
            example,
            value: self.get(name).unwrap_or_default().to_owned(),
        };
        let form = Part::Form(fields.iter().map(input).collect());
        self.page.parts.push(form);
    }

    fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in
            warnings.into_iter().map(|warning| escape_control(&warning.replace('\n', "; ")))
        {
            if !self
                .page
                .parts
                .iter()
                .any(|part| matches!(part, Part::Warning(told) if *told == warning))
            {
                self.page.parts.push(Part::Warning(warning));
            }
        }
    }

    fn ask<Q: Query>(&mut self, question: &Q) -> Result<(Q::Answer, Coverage)> {
        let config = &self.site.config;
        let reply = Source::new(self.site.db.clone(), config).ask(question)?;
        self.warn(
            reply.warnings.into_iter().chain(render::lacking(&reply.coverage, config.timezone)),
        );
        Ok((reply.answer, reply.coverage))
    }

    fn table<R>(
        &mut self,
        title: &str,
        columns: &[Column<R>],
        layout: &str,
        rows: &[R],
        most: usize,
    ) -> Result<()> {
        Ok(self.page.table(Table { key: "", title, columns, layout, rows, most })?)
    }
}

pub fn routes(site: WebApp) -> Router {
    Router::new().fallback(get(answer)).with_state(Arc::new(site))
}

async fn answer(
    State(site): State<Arc<WebApp>>,
    uri: Uri,
    headers: HeaderMap,
    QueryString(query): QueryString<HashMap<String, String>>,
) -> Result<Response, ApiError> {
    let text = |name: HeaderName| {
        headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    };
    // A site whose name has been pointed at loopback sends its own. A tunnel may change the port.
    let host = text(header::HOST);
    let name = host
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(host, |(name, _)| name);
    if !["localhost", "127.0.0.1", "[::1]"].contains(&name) {
        return Err(ApiError(
            StatusCode::FORBIDDEN,
            "open this as localhost, through `ssh -L` from another machine".to_owned(),
        ));
    }
    // A browser sends a host's cookies to all its ports.
    let cookie = format!("sgpu{}=", site.port);
    let kept = text(header::COOKIE).split(';').filter_map(|each| each.trim().strip_prefix(&cookie));
    if !kept
        .chain(query.get("token").map(String::as_str))
        .any(|token| verify_slices_are_equal(token.as_bytes(), site.token.as_bytes()).is_ok())
    {
        return Err(ApiError(
            StatusCode::FORBIDDEN,
            "open the link that `sgpu web` printed, with its token".to_owned(),
        ));
    }
    let headers = [
        (header::SET_COOKIE, format!("{cookie}{}; HttpOnly; SameSite=Strict; Path=/", site.token)),
        (header::CONTENT_SECURITY_POLICY, POLICY.to_owned()),
        (header::REFERRER_POLICY, "no-referrer".to_owned()),
        (header::CACHE_CONTROL, "no-store".to_owned()),
    ];
    let (status, html) = blocking(move || render(&site, uri.path(), query)).await?;
    Ok((status, headers, Html(html)).into_response())
}

fn render(
    site: &WebApp,
    path: &str,
    query: HashMap<String, String>,
) -> Result<(StatusCode, String)> {
    let mut request = PageRequest { site, query, page: Page::new(site.config.timezone, true) };
    let outcome = match path {
        "/" if site.db.is_none() => cluster::fill(&mut request),
        "/" | "/history" => past::history(&mut request),
        "/node" => node::fill(&mut request),
        "/job" => past::job(&mut request),
        "/report" => past::report(&mut request),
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
