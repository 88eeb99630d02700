//! Logs: JSON for machines, plain lines on a terminal.

use std::fs::File;
use std::io::{IsTerminal, stderr, stdout};

use anyhow::Context as _;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, fmt};

pub fn init_logging(level: Level, paths: &[String]) -> anyhow::Result<()> {
    let outputs = paths.iter().map(|path| build_output_layer(path)).collect::<anyhow::Result<Vec<_>>>()?;
    // Libraries' logs are filtered out: their errors reach us as values, and their debug lines can contain user data.
    let filter = Targets::new().with_target("dovetail", level);
    Ok(tracing_subscriber::registry().with(outputs.with_filter(filter)).try_init()?)
}

fn build_output_layer(path: &str) -> anyhow::Result<Box<dyn Layer<Registry> + Send + Sync>> {
    let (writer, is_terminal) = match path {
        "stdout" => (BoxMakeWriter::new(stdout), stdout().is_terminal()),
        "stderr" => (BoxMakeWriter::new(stderr), stderr().is_terminal()),
        _ => {
            let file = File::options().create(true).append(true).open(path);
            (BoxMakeWriter::new(file.with_context(|| format!("cannot write logs to {path}"))?), false)
        }
    };
    let layer = fmt::layer().with_writer(writer).with_target(false);
    Ok(if is_terminal { layer.compact().boxed() } else { layer.json().flatten_event(true).boxed() })
}
