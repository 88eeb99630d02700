//! Tables for people, and JSON or YAML for scripts.

use std::collections::BTreeMap;
use std::io::{self, Write};

use comfy_table::{Attribute, Cell, CellAlignment, Color, Table, presets};
use serde::Serialize;

use crate::planner::UnschedulablePod;

/// The value that AWS uses for monthly prices.
const HOURS_PER_MONTH: f64 = 730.0;
const BAR_CELLS: usize = 10;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    /// A table that leaves nothing out
    Wide,
    Json,
    Yaml,
}

impl Format {
    pub fn render(self, data: &impl Serialize, format_text: impl FnOnce() -> String) -> anyhow::Result<String> {
        Ok(match self {
            Self::Table | Self::Wide => format_text(),
            Self::Json => serde_json::to_string_pretty(data)? + "\n",
            Self::Yaml => serde_saphyr::to_string(data)?,
        })
    }
}

/// Writes `text` to standard output. A broken pipe, as with `head`, is not an error.
pub fn print_output(text: &str) -> io::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// Escapes the control characters in `text`, except newlines, so that a terminal does not interpret them.
pub fn escape_control_chars(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && c != '\n' { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

pub fn format_table(headings: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    table.set_header(headings.iter().map(|heading| Cell::new(heading).add_attribute(Attribute::Bold)));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

pub fn format_text_cell(text: &str) -> Cell {
    Cell::new(escape_control_chars(text))
}

pub fn format_number_cell(number: impl ToString) -> Cell {
    Cell::new(number).set_alignment(CellAlignment::Right)
}

pub fn format_cost_cell(hourly: Option<f64>) -> Cell {
    format_number_cell(hourly.map_or("-".into(), |hourly| format!("{hourly:.4}")))
}

/// Formats `used` of `total` as a bar. The colour warns of low utilization.
pub fn format_usage_bar(used: i64, total: i64) -> Cell {
    if total <= 0 {
        return format_text_cell("-");
    }
    let share = used as f64 / total as f64;
    let filled = ((share * BAR_CELLS as f64).round() as usize).min(BAR_CELLS);
    let colour = match share {
        0.7.. => Color::Green,
        0.4.. => Color::Yellow,
        _ => Color::Red,
    };
    Cell::new(format!("{}{} {:>3.0}%", "█".repeat(filled), "░".repeat(BAR_CELLS - filled), share * 100.0)).fg(colour)
}

pub fn format_cost(hourly: f64) -> String {
    format!("${hourly:.2} an hour, ${:.0} a month", hourly * HOURS_PER_MONTH)
}

/// "1 node", "2 nodes".
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats unschedulable `pods`, grouped by reason. Long lists are truncated unless `wide`.
pub fn format_unschedulable(pods: &[UnschedulablePod], wide: bool) -> String {
    let mut grouped = BTreeMap::<_, Vec<&str>>::new();
    pods.iter().for_each(|rejected| grouped.entry(rejected.reason.to_string()).or_default().push(&rejected.pod));
    let describe = |(reason, pods): (String, Vec<&str>)| {
        let (named, rest) = pods.split_at(if wide { pods.len() } else { pods.len().min(3) });
        let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        escape_control_chars(&format!("  {}{more}\n    {reason}\n", named.join(", ")))
    };
    let reasons: String = grouped.into_iter().map(describe).collect();
    format!("No node for {}:\n{reasons}", format_count(pods.len(), "pod"))
}
