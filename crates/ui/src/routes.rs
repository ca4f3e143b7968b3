//! The page's files, and the three questions that it asks.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Serialize;

use crate::board::{Board, lock};
use crate::guard::{self, Secret};
use crate::layout::Drawing;
use crate::map::{self, Graph, Index};
use crate::{nodes, traffic};

macro_rules! embed {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../web/", $name)))),*] };
}

const PAGE: &str = include_str!("../web/index.html");
const FILES: [(&str, &[(&str, &str)]); 3] = [
    ("image/svg+xml", embed!("logo.svg")),
    ("text/css; charset=utf-8", embed!("base.css", "map.css", "panels.css")),
    (
        "text/javascript; charset=utf-8",
        embed!(
            "api.js",
            "details.js",
            "dom.js",
            "main.js",
            "map.js",
            "nodes.js",
            "parts.js",
            "sidebar.js",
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
        let (mut traffic, now) = (lock(&board.traffic), Instant::now());
        traffic.expire(now);
        (Graph::new(&traffic, &scope), Index::new(&traffic, &scope), traffic.is_crowded(now))
    };
    match board.layouts.draw(&graph).await {
        Ok(drawing) => Json(MapView { graph, index, drawing: &drawing, crowded }).into_response(),
        Err(error) => {
            let message = format!("This map cannot be drawn: {error}. Choose a namespace or a workload.");
            (StatusCode::INTERNAL_SERVER_ERROR, message).into_response()
        }
    }
}

async fn table(State(board): State<Arc<Board>>, Query(filter): Query<traffic::Filter>) -> Response {
    Json(lock(&board.traffic).table(&filter)).into_response()
}

async fn nodes(State(board): State<Arc<Board>>, Query(search): Query<nodes::Search>) -> Response {
    board.watched.notify_one();
    Json(lock(&board.nodes).view(&search)).into_response()
}
