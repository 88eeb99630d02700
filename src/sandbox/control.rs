//! The control API, with which a test or a user inspects the simulated AWS and injects faults and events.

use std::collections::HashMap;

use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde_json::{Value, json};

use super::aws::{Aws, ExternalInstance, Fault, InstanceEvent};
use super::rest::apply_merge_patch;
use super::world::matches_pattern;

pub fn build_router(aws: Aws) -> Router {
    Router::new()
        .route("/world", get(async |State(aws): State<Aws>| to_json_response(&aws.lock().world)).patch(patch_world))
        .route(
            "/faults",
            get(async |State(aws): State<Aws>| to_json_response(&aws.lock().faults))
                .post(add_fault)
                .delete(clear_faults),
        )
        .route("/calls", get(list_calls))
        .route("/instances", get(list_instances).post(launch_instance))
        .route("/instances/{id}/{event}", post(inject_event))
        .route("/templates", get(async |State(aws): State<Aws>| to_json_response(&aws.lock().templates)))
        .route("/profiles", get(async |State(aws): State<Aws>| to_json_response(&aws.lock().profiles)))
        .route("/queue", get(async |State(aws): State<Aws>| to_json_response(&aws.lock().queue)).post(enqueue_message))
        .with_state(aws)
}

fn to_json_response(value: &impl serde::Serialize) -> Response {
    Json(value).into_response()
}

fn result_to_response(result: anyhow::Result<impl serde::Serialize>) -> Response {
    result.map_or_else(
        |error| (StatusCode::BAD_REQUEST, format!("{error:#}")).into_response(),
        |value| to_json_response(&value),
    )
}

async fn patch_world(State(aws): State<Aws>, Json(patch): Json<Value>) -> Response {
    let mut cloud = aws.lock();
    let mut world = json!(cloud.world);
    apply_merge_patch(&mut world, &patch);
    result_to_response(serde_json::from_value(world).map(|world| cloud.world = world).map_err(Into::into))
}

async fn add_fault(State(aws): State<Aws>, Json(fault): Json<Fault>) -> Json<()> {
    aws.lock().faults.push(fault);
    Json(())
}

async fn clear_faults(State(aws): State<Aws>) -> Json<()> {
    aws.lock().clear_faults();
    Json(())
}

async fn list_calls(State(aws): State<Aws>, Query(query): Query<HashMap<String, String>>) -> Response {
    let pattern = query.get("action").map_or("*", String::as_str);
    to_json_response(&aws.lock().calls.iter().filter(|call| matches_pattern(pattern, &call.action)).collect::<Vec<_>>())
}

async fn list_instances(State(aws): State<Aws>) -> Response {
    to_json_response(&aws.lock().instances.values().collect::<Vec<_>>())
}

async fn launch_instance(State(aws): State<Aws>, Json(external): Json<ExternalInstance>) -> Response {
    result_to_response(aws.lock().launch_external(external))
}

async fn inject_event(State(aws): State<Aws>, Path((id, event)): Path<(String, InstanceEvent)>) -> Response {
    result_to_response(aws.lock().inject_event(&id, event))
}

/// A JSON string is enqueued as raw text, so that a test can send a malformed message.
async fn enqueue_message(State(aws): State<Aws>, Json(body): Json<Value>) -> Json<()> {
    aws.lock().queue.send_message(body.as_str().map_or_else(|| body.to_string(), str::to_owned));
    Json(())
}
