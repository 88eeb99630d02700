//! `dovetail status`: pools and nodes with their usage and cost, and pending pods.

mod view;

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kube::Client;
use tokio::time::{sleep, timeout};

use self::view::{StatusView, ViewArgs};
use super::input::CommonArgs;
use super::live::{self, LiveCluster};
use super::terminal::{self, Format, escape_control_chars};

const FRAME_INTERVAL: Duration = Duration::from_millis(500);
const RECONNECT_DELAY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Keep it up to date until interrupted
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    choice: ViewArgs,
    #[command(flatten)]
    common: CommonArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    live::block_on(async {
        let client = live::connect_client(&args.common.cluster).await?;
        let mut live = args.read_cluster(&client).await?;
        if !args.watch {
            return Ok(terminal::print_output(&args.render_frame(&live, None)?)?);
        }
        let mut screen = Screen::new(args.common.output);
        loop {
            let started = Instant::now();
            if screen.draw_frame(args.render_frame(&live, screen.get_height())?).is_err() {
                return Ok(());
            }
            // In a large cluster, rendering must leave most of the time for processing watch events.
            let Ok(mut error) = timeout(FRAME_INTERVAL.max(started.elapsed() * 3), watch_until_error(&mut live)).await
            else {
                continue;
            };
            live = loop {
                screen.report_error(&error);
                sleep(RECONNECT_DELAY).await;
                match args.read_cluster(&client).await {
                    Ok(live) => break live,
                    Err(next_error) => error = next_error,
                }
            };
        }
    })
}

async fn watch_until_error(live: &mut LiveCluster) -> anyhow::Error {
    loop {
        if let Err(error) = live.apply_next_event().await {
            return error;
        }
    }
}

impl Args {
    async fn read_cluster(&self, client: &Client) -> anyhow::Result<LiveCluster> {
        let mut live = LiveCluster::from_client(client, &self.common).await?;
        self.common.relocate_builtin_catalog(&mut live.loader);
        Ok(live)
    }

    fn render_frame(&self, live: &LiveCluster, max_lines: Option<usize>) -> anyhow::Result<String> {
        let (view, format) = (StatusView::new(&live.loader, &self.choice, &self.common)?, self.common.output);
        format.render(&view, || view.format_text(format == Format::Wide, max_lines, Timestamp::now()))
    }
}

/// Redraws a terminal in place. Any other output receives the frames in sequence.
struct Screen {
    format: Format,
    in_place: bool,
    last_frame: String,
}

impl Screen {
    fn new(format: Format) -> Self {
        let in_place = std::io::stdout().is_terminal() && matches!(format, Format::Table | Format::Wide);
        Self { format, in_place, last_frame: String::new() }
    }

    /// Returns the usable line count. The terminal's last line is reserved for the cursor.
    fn get_height(&self) -> Option<usize> {
        let (_, rows) = crossterm::terminal::size().ok().filter(|(_, rows)| self.in_place && *rows > 0)?;
        Some(usize::from(rows) - 1)
    }

    fn draw_frame(&mut self, frame: String) -> std::io::Result<()> {
        use crossterm::cursor::MoveTo;
        use crossterm::terminal::{Clear, ClearType, DisableLineWrap, EnableLineWrap};

        if frame == self.last_frame {
            return Ok(());
        }
        let text = if self.in_place {
            let lines = frame.lines().take(self.get_height().unwrap_or(usize::MAX));
            let body: String = lines.map(|line| format!("{}{line}\n", Clear(ClearType::CurrentLine))).collect();
            // Each frame restores the terminal's modes, so that Ctrl-C needs no cleanup.
            let mut text = Vec::new();
            crossterm::queue!(
                text,
                MoveTo(0, 0),
                DisableLineWrap,
                crossterm::style::Print(body),
                EnableLineWrap,
                Clear(ClearType::FromCursorDown)
            )?;
            text
        } else {
            format!("{frame}{}", if self.format == Format::Yaml { "---\n" } else { "\n" }).into_bytes()
        };
        self.last_frame = frame;
        let mut out = std::io::stdout().lock();
        out.write_all(&text).and_then(|()| out.flush())
    }

    fn report_error(&mut self, error: &anyhow::Error) {
        eprintln!("Reconnecting: {}", escape_control_chars(&format!("{error:#}")));
        self.last_frame.clear();
    }
}
