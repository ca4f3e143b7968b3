//! The page's files, and the questions that it asks.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Serialize;

use crate::addresses::AddressesView;
use crate::board::{Board, lock};
use crate::clock;
use crate::filter::Filter;
use crate::guard::{self, Secret};
use crate::layout::Drawing;
use crate::map::{self, Graph, Index};
use crate::nodes::Search;

macro_rules! embed {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../web/", $name)))),*] };
}

const PAGE: &str = include_str!("../web/index.html");
const FILES: [(&str, &[(&str, &str)]); 3] = [
    ("image/svg+xml", embed!("logo.svg")),
    ("text/css; charset=utf-8", embed!("base.css", "cluster.css", "map.css", "narrow.css", "panels.css")),
    (
        "text/javascript; charset=utf-8",
        embed!(
            "addresses.js",
            "api.js",
            "details.js",
            "dom.js",
            "main.js",
            "map.js",
            "nodes.js",
            "parts.js",
            "poll.js",
            "sidebar.js",
            "state.js",
            "table.js",
            "viewport.js"
        ),
    ),
];

pub fn router(board: Arc<Board>, secret: Secret) -> Router {
    let file = |kind: &'static str, text: &'static str| get(([(header::CONTENT_TYPE, kind)], text));
    let mut router = Router::new()
        .route("/api/map", get(map))
        .route("/api/table", get(table))
        .route("/api/nodes", get(nodes))
        .route("/api/addresses", get(addresses))
        .route_layer(from_fn_with_state(secret, guard::only_with_the_secret))
        .route("/", file("text/html; charset=utf-8", PAGE));
    for (kind, files) in FILES {
        for (name, text) in files {
            router = router.route(&format!("/{name}"), file(kind, text));
        }
    }
    router.layer(from_fn(guard::only_from_the_page)).with_state(board)
}

#[derive(Serialize)]
struct MapView<'a> {
    #[serde(flatten)]
    graph: Graph,
    #[serde(flatten)]
    index: Index,
    drawing: &'a Drawing,
    crowded: bool,
}

async fn map(State(board): State<Arc<Board>>, Query(scope): Query<map::Scope>) -> Response {
    let (graph, index, crowded) = {
        let (mut traffic, now) = (lock(&board.traffic), clock::now());
        traffic.links.advance(now);
        (Graph::new(&traffic, &scope, now), Index::new(&traffic, &scope), traffic.links.is_crowded(now))
    };
    match board.layouts.draw(&graph).await {
        Ok(drawing) => Json(MapView { graph, index, drawing: &drawing, crowded }).into_response(),
        Err(error) => {
            let message = format!("This map cannot be drawn: {error}. Choose a namespace or a workload.");
            (StatusCode::INTERNAL_SERVER_ERROR, message).into_response()
        }
    }
}

async fn table(State(board): State<Arc<Board>>, Query(filter): Query<Filter>) -> Response {
    Json(lock(&board.traffic).table(&filter)).into_response()
}

async fn nodes(State(board): State<Arc<Board>>, Query(search): Query<Search>) -> Response {
    board.nodes_asked.notify_one();
    Json(lock(&board.nodes).view(&search)).into_response()
}

async fn addresses(State(board): State<Arc<Board>>, Query(search): Query<Search>) -> Response {
    board.addresses_asked.notify_one();
    Json(AddressesView::new(&lock(&board.nodes).survey, &lock(&board.services), &search)).into_response()
}
