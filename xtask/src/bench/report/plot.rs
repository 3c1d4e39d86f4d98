//! Curves, as SVG.

use std::collections::BTreeMap;

use anyhow::Result;
use plotters::prelude::*;

use super::super::results::{Point, Row, summary};
use super::digits;

/// As in page.css.
const OURS: RGBColor = RGBColor(0x00, 0x72, 0xb2);
const BASELINE: RGBColor = RGBColor(0x8c, 0x95, 0x9f);

pub fn curves(rows: &[&Row]) -> Vec<String> {
    let mut curves = BTreeMap::<_, Vec<_>>::new();
    for (&row, point) in rows.iter().filter_map(|row| Some((row, row.point.as_ref()?))) {
        curves.entry(&point.curve).or_default().push((point, row));
    }
    curves.values().map(|points| draw(points).expect("drawing into a string succeeds")).collect()
}

/// Linear from zero, or logarithmic if the values span a wide range and would crowd near zero.
struct Axis {
    least: f64,
    middle: f64,
    most: f64,
}

impl Axis {
    fn over(values: impl Iterator<Item = f64>) -> Self {
        let (middle, [least, most]) = summary(values);
        Self { least, middle, most }
    }

    fn is_logarithmic(&self) -> bool {
        self.least > 0.0 && self.most / self.least >= 100.0 && self.most / self.middle >= 5.0
    }

    fn place(&self, value: f64) -> f64 {
        if self.is_logarithmic() { value.log10() } else { value }
    }

    fn label(&self, place: f64) -> String {
        digits(if self.is_logarithmic() { 10f64.powf(place) } else { place })
    }

    fn range(&self) -> std::ops::Range<f64> {
        match self.is_logarithmic() {
            true => self.least.log10().floor()..self.most.log10().ceil(),
            false => 0.0..(self.most * 1.05).max(1e-9),
        }
    }
}

fn draw(points: &[(&Point, &Row)]) -> Result<String> {
    let (mut svg, (first, row)) = (String::new(), points[0]);
    let x = Axis::over(points.iter().map(|(point, _)| point.x));
    let y =
        Axis::over(points.iter().flat_map(|(_, row)| [row.range, row.baseline_range]).flatten());
    {
        let area = SVGBackend::with_string(&mut svg, (390, 260)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .caption(&first.curve, ("sans-serif", 17))
            .margin(14)
            .x_label_area_size(36)
            .y_label_area_size(58)
            .build_cartesian_2d(x.range(), y.range())?;
        (chart.configure_mesh().max_light_lines(0).x_labels(5).y_labels(6))
            .label_style(("sans-serif", 14))
            .x_label_formatter(&|&place| x.label(place))
            .y_label_formatter(&|&place| y.label(place))
            .x_desc(&first.axis)
            .y_desc(&row.unit)
            .draw()?;
        type Side = fn(&Row) -> (f64, [f64; 2]);
        let sides: [(_, Side); 2] = [
            (BASELINE, |row| (row.baseline, row.baseline_range)),
            (OURS, |row| (row.ours, row.range)),
        ];
        for (colour, side) in sides {
            let at = |point: &Point, value| (x.place(point.x), y.place(value));
            let medians = points.iter().map(|(point, row)| at(point, side(row).0));
            chart.draw_series(
                LineSeries::new(medians, colour.filled().stroke_width(2)).point_size(3),
            )?;
            for (point, row) in points {
                chart
                    .draw_series(LineSeries::new(side(row).1.map(|end| at(point, end)), colour))?;
            }
        }
        area.present()?;
    }
    Ok(svg)
}
