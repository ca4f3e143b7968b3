//! Lists a collection in pages.

use std::time::Duration;

use bootlace_model::objects::Name;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::collection::{Answer, Collection, Freshness};
use crate::link::{Failure, Link, Request, escape};

const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
const CACHE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Listing<T> {
    pub objects: Vec<(Name, T)>,
    /// How many the server sent, those that are none of our business included.
    pub(super) items: u32,
    /// `None` if the cluster lacks the API.
    pub(super) position: Option<Position>,
}

/// How far the receiver has been told.
pub(super) struct Position {
    pub path: String,
    pub version: String,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: Marks,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Marks {
    resource_version: String,
    r#continue: String,
}

pub async fn list<T>(link: &Link, collection: &Collection<T>) -> Result<Listing<T>, Failure> {
    let mut absent = Failure::silence();
    for path in &collection.paths {
        match list_at(link, collection, path).await {
            Err(failure) if failure.is(StatusCode::NOT_FOUND) => absent = failure,
            outcome => return outcome,
        }
    }
    if collection.optional {
        Ok(Listing { objects: Vec::new(), items: 0, position: None })
    } else {
        Err(absent)
    }
}

async fn list_at<T>(link: &Link, collection: &Collection<T>, path: &str) -> Result<Listing<T>, Failure> {
    let Collection { page_size, freshness, convert, .. } = collection;
    let selectors = collection.selectors();
    let (mut objects, mut items) = (Vec::new(), 0);
    let mut start = match freshness {
        Freshness::Current => String::new(),
        // With version 0 the server would ignore the limit.
        Freshness::Cached => "&resourceVersion=1&resourceVersionMatch=NotOlderThan".into(),
    };
    loop {
        let request = collection.request(format!("{path}?limit={page_size}{start}{selectors}"), Answer::List);
        let body = link.call(request, PAGE_TIMEOUT).await?;
        let text = String::from_utf8_lossy(&body);
        let page: Page = serde_json::from_str(&text)?;
        let converted =
            page.items.iter().flatten().inspect(|_| items += 1).filter_map(|item| convert(item.get()));
        objects.extend(converted.filter_map(|item| Some((item.name, item.object?))));
        if page.metadata.r#continue.is_empty() {
            let position = Some(Position { path: path.into(), version: page.metadata.resource_version });
            return Ok(Listing { objects, items, position });
        }
        start = format!("&continue={}", escape(&page.metadata.r#continue));
    }
}

/// How far the server's cache of the collection has come, if it says.
pub(super) async fn cached_version<T>(link: &Link, collection: &Collection<T>) -> Option<String> {
    let query = format!("{}?resourceVersion=0{}", collection.paths.first()?, collection.empty_selectors());
    let body = link.call(Request::get(query), CACHE_TIMEOUT).await.ok()?;
    Some(serde_json::from_slice::<Page>(&body).ok()?.metadata.resource_version)
}
