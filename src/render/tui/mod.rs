//! Draws the live plots of `sgpu graph`.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::Line;
use ratatui::widgets::canvas::{self, Canvas};
use ratatui::widgets::{Block, Gauge};

use crate::model::{GpuStatus, Metric, MetricUnit, Millis, Span, UnixMs, Zone};
use crate::render::{Cell, escape_control};

/// The smallest pane has a border, a memory bar and two rows of plot. Sixteen of them fill 80x24.
const MIN_PANE_WIDTH: u16 = 20;
const MIN_PANE_HEIGHT: u16 = 5;
/// A recorded value counts as the present one for this long.
const MAX_VALUE_AGE: Millis = Millis::seconds(60);

/// What the panes show.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Plot {
    #[default]
    Utilization,
    /// The part of the tensor cores' peak rate that is used
    Flops,
    /// Traffic with other GPUs, over NVLink or xGMI
    Peer,
    /// Traffic over PCIe
    Pcie,
    /// Each node's traffic over InfiniBand
    Infiniband,
}

impl Plot {
    pub fn metric(self) -> Metric {
        match self {
            Self::Utilization => Metric::Utilization,
            Self::Flops => Metric::Flops,
            Self::Peer => Metric::PeerTraffic,
            Self::Pcie => Metric::PcieTraffic,
            Self::Infiniband => Metric::InfinibandTraffic,
        }
    }

    /// The words that follow the scale in the footer.
    fn caption(self) -> &'static str {
        match self {
            Self::Utilization => "",
            Self::Flops => " FLOP utilization",
            Self::Peer => " with other GPUs",
            Self::Pcie => " over PCIe",
            Self::Infiniband => " over InfiniBand",
        }
    }

    fn is_rate(self) -> bool {
        self.metric().spec().unit == MetricUnit::Traffic
    }

    fn format(self, value: f64) -> String {
        if self.is_rate() {
            Cell::MibPerSecond(value).human(Zone::default())
        } else {
            format!("{value:.0}%")
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Pane {
    /// The node is named only if the screen shows several.
    pub node: Option<String>,
    pub gpu: GpuStatus,
    /// The plotted values, in time order. None leaves a gap in the line.
    pub points: Vec<(UnixMs, Option<f64>)>,
}

impl Pane {
    pub fn is_measured(&self) -> bool {
        self.points.iter().any(|(_, value)| value.is_some())
    }

    fn present_value(&self, plot: Plot, now: UnixMs) -> Option<f64> {
        if plot == Plot::Utilization {
            return self.gpu.utilization_percent;
        }
        let recent = self.points.iter().rev().take_while(|(at, _)| now - *at <= MAX_VALUE_AGE);
        recent.filter_map(|(_, value)| *value).next()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Screen {
    pub plot: Plot,
    pub panes: Vec<Pane>,
    /// What is wrong, or how old the readings are.
    pub note: Option<String>,
}

impl Screen {
    /// Returns the top of the scale. All panes share it, so that they can be compared.
    fn top(&self) -> f64 {
        if !self.plot.is_rate() {
            return 100.0;
        }
        let points = self.panes.iter().flat_map(|pane| &pane.points);
        points.filter_map(|(_, value)| *value).fold(1.0, f64::max)
    }
}

/// Draws one page of panes, and gives the number of pages.
pub fn draw(frame: &mut Frame, screen: &Screen, window: Span, page: usize) -> usize {
    let [body, footer] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
    let panes_per_page = usize::from((body.width / MIN_PANE_WIDTH).max(1))
        * usize::from((body.height / MIN_PANE_HEIGHT).max(1));
    let pages = screen.panes.len().div_ceil(panes_per_page).max(1);
    let panes = screen.panes.chunks(panes_per_page).nth(page % pages).unwrap_or_default();

    let (columns, rows) = grid(body, panes.len() as u16);
    let cells = Layout::vertical(vec![Constraint::Fill(1); rows.into()]).split(body);
    let cells = cells.iter().flat_map(|row| {
        Layout::horizontal(vec![Constraint::Fill(1); columns.into()]).split(*row).to_vec()
    });
    let plot = screen.plot;
    let top = screen.top();
    for (pane, area) in panes.iter().zip(cells) {
        draw_pane(frame, pane, area, Axes { window, plot, top });
    }

    let whole_seconds = std::time::Duration::from_secs(window.len().to_duration().as_secs());
    let span = humantime::format_duration(whole_seconds);
    let mut parts = vec![
        "q quits".to_owned(),
        format!("last {span}, 0-{}{}", plot.format(top), plot.caption()),
    ];
    if pages > 1 {
        parts.push(format!("page {} of {pages}: press space", page % pages + 1));
    }
    if let Some(note) = &screen.note {
        parts.push(escape_control(note));
    }
    frame.render_widget(Line::from(parts.join(" | ")).dim(), footer);
    pages
}

/// The columns and rows that give the largest panes and keep them several times as wide as high.
fn grid(area: Rect, count: u16) -> (u16, u16) {
    let shapes = (1..=count.max(1)).map(|columns| (columns, count.max(1).div_ceil(columns)));
    let size = |(columns, rows): &(u16, u16)| {
        let width = area.width / columns;
        let height = area.height / rows;
        (
            width >= MIN_PANE_WIDTH && height >= MIN_PANE_HEIGHT,
            width.min(height.saturating_mul(6)),
            width,
        )
    };
    shapes.max_by_key(size).unwrap_or((1, 1))
}

#[derive(Clone, Copy)]
struct Axes {
    window: Span,
    plot: Plot,
    top: f64,
}

fn draw_pane(frame: &mut Frame, pane: &Pane, area: Rect, axes: Axes) {
    let Pane { node, gpu, points } = pane;
    let if_unknown = if gpu.is_lost { "LOST" } else { "?" };
    let value = pane.present_value(axes.plot, axes.window.end);
    let value = value.map_or(if_unknown.to_owned(), |value| axes.plot.format(value));
    let prefix = node.as_ref().map_or("GPU".to_owned(), |node| escape_control(node));
    let model = gpu.name.as_deref().unwrap_or("?");
    let model = model.trim_start_matches("NVIDIA ").trim_start_matches("AMD ");
    let is_of_node = axes.plot == Plot::Infiniband;
    let title = if is_of_node {
        prefix
    } else {
        format!("{prefix} {}: {}", gpu.label(), escape_control(model))
    };
    let title: String =
        title.chars().take(usize::from(area.width).saturating_sub(3 + value.len())).collect();
    let block =
        Block::bordered().title(title.bold()).title(Line::from(value.bold()).right_aligned());
    if is_of_node {
        draw_line(frame, points, block.inner(area), axes);
        frame.render_widget(block, area);
        return;
    }
    let block = block.title_bottom(escape_control(&gpu.holder().unwrap_or_default()));
    let [plot, bar] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(block.inner(area));
    frame.render_widget(block, area);
    draw_line(frame, points, plot, axes);
    draw_memory(frame, gpu, bar);
}

fn draw_line(frame: &mut Frame, points: &[(UnixMs, Option<f64>)], area: Rect, axes: Axes) {
    let Axes { window, top, .. } = axes;
    let x = |at: UnixMs| (at - window.start).as_seconds().clamp(0.0, window.len().as_seconds());
    let plot = Canvas::default()
        .marker(Marker::Braille)
        .x_bounds([0.0, x(window.end)])
        .y_bounds([0.0, top])
        .paint(|context| {
            for pair in points.windows(2) {
                if let [(from, Some(y1)), (to, Some(y2))] = *pair
                    && to > window.start
                {
                    let colour = if y2 > 0.9 * top { Color::LightGreen } else { Color::Cyan };
                    context.draw(&canvas::Line::new(x(from), y1, x(to), y2, colour));
                }
            }
        });
    frame.render_widget(plot, area);
}

fn draw_memory(frame: &mut Frame, gpu: &GpuStatus, area: Rect) {
    let fraction_used = match (gpu.memory_used, gpu.memory_total) {
        (Some(used), Some(total)) => (used.0 as f64 / total.0.max(1) as f64).clamp(0.0, 1.0),
        _ => 0.0,
    };
    let colour = if fraction_used > 0.9 { Color::Red } else { Color::Blue };
    let [used, total] = [gpu.memory_used, gpu.memory_total]
        .map(|mib| mib.map_or("?".to_owned(), |mib| mib.to_string()));
    let bar = Gauge::default()
        .ratio(fraction_used)
        .gauge_style(Style::new().fg(colour))
        .label(format!("{used}/{total} MiB").reset());
    frame.render_widget(bar, area);
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;
    use crate::model::{GpuIndex, Mib};

    fn screen_text(
        count: u32,
        (width, height): (u16, u16),
        points: &[(i64, Option<f64>)],
    ) -> String {
        let pane = |index| Pane {
            gpu: GpuStatus {
                index: GpuIndex(index),
                memory_used: Some(Mib(81_000)),
                memory_total: Some(Mib(81_559)),
                ..GpuStatus::default()
            },
            points: points.iter().map(|(at, value)| (UnixMs(*at), *value)).collect(),
            node: None,
        };
        let screen = Screen { panes: (0..count).map(pane).collect(), ..Screen::default() };
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal
            .draw(|frame| _ = draw(frame, &screen, Span::new(UnixMs(0), UnixMs(1000)), 0))
            .unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn up_to_sixteen_gpus_fit_and_more_are_paged() {
        for count in 1..=17 {
            let text = screen_text(count, (80, 24), &[]);
            assert_eq!(text.matches("81000/81559 MiB").count(), count.min(16) as usize, "{text}");
            assert!(text.contains(&format!("GPU {}:", count.min(16) - 1)));
            assert_eq!(text.contains("page 1 of 2"), count > 16);
        }
        assert!(!screen_text(8, (3, 2), &[(0, Some(5.0)), (9, Some(9.0))]).is_empty());
    }

    #[test]
    fn what_was_not_measured_is_not_drawn() {
        let dots = |points| {
            screen_text(1, (42, 8), points)
                .chars()
                .filter(|c| ('\u{2801}'..='\u{28ff}').contains(c))
                .count()
        };
        assert_eq!(dots(&[(0, Some(0.0)), (1000, Some(0.0))]), 40);
        assert_eq!(dots(&[(0, Some(0.0)), (245, Some(0.0)), (500, None), (1000, Some(0.0))]), 10);
    }
}
