use std::path::Path;

use plotters::prelude::*;

use crate::fleet::Figures;

/// Each curve has a name, and its figures at each load.
pub fn latency_against_load(
    path: &Path,
    curves: &[(&str, Vec<(f64, Figures)>)],
) -> anyhow::Result<()> {
    let points = || curves.iter().flat_map(|(_, points)| points);
    let most = points().map(|&(load, _)| load).fold(0.0, f64::max);
    let slowest = points().map(|(_, figures)| figures.p99_us / 1e3).fold(0.0, f64::max);
    let canvas = SVGBackend::new(path, (680, 400)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .margin(16)
        .set_left_and_bottom_label_area_size(52)
        .build_cartesian_2d(0.0..most * 1.02, (1.0..slowest * 1.5).log_scale())?;
    let whole = |value: &f64| format!("{value:.0}");
    (chart.configure_mesh().max_light_lines(0).label_style(("sans-serif", 16)))
        .x_desc("requests due a second")
        .y_desc("latency, ms")
        .x_label_formatter(&whole)
        .y_label_formatter(&whole)
        .draw()?;
    for ((name, points), colour) in curves.iter().zip([RGBColor(213, 94, 0), RGBColor(0, 114, 178)])
    {
        for (percent, style) in [(50, colour.stroke_width(3)), (99, colour.stroke_width(1))] {
            let latency =
                |figures: &Figures| if percent == 50 { figures.p50_us } else { figures.p99_us };
            let line = points.iter().map(|(load, figures)| (*load, latency(figures) / 1e3));
            (chart.draw_series(LineSeries::new(line, style))?.label(format!("{name}, p{percent}")))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
    }
    (chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft))
        .label_font(("sans-serif", 16))
        .background_style(WHITE)
        .draw()?;
    Ok(canvas.present()?)
}
