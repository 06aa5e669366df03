/// A bar chart in which the last bar stands out.
pub fn svg(title: &str, bars: &[(String, f64)]) -> String {
    let longest = bars.iter().map(|(_, value)| *value).fold(0.0, f64::max);
    let height = 56 + 32 * bars.len();
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 720 {height}\" font-family=\"sans-serif\" \
         font-size=\"14\" fill=\"#1f2328\" role=\"img\">\n<title>{title}</title>\n\
         <rect width=\"720\" height=\"{height}\" fill=\"#fff\"/>\n\
         <text x=\"16\" y=\"28\" font-weight=\"bold\">{title}</text>\n"
    );
    for (index, (name, value)) in bars.iter().enumerate() {
        let (top, width) = (46 + 32 * index, 410.0 * value / longest);
        let colour = if index + 1 == bars.len() { "#17753f" } else { "#a3adb8" };
        svg += &format!(
            "<text x=\"230\" y=\"{line}\" text-anchor=\"end\">{name}</text>\
             <rect x=\"240\" y=\"{top}\" width=\"{width:.0}\" height=\"22\" fill=\"{colour}\"/>\
             <text x=\"{end:.0}\" y=\"{line}\">{thousands:.0}k</text>\n",
            line = top + 16,
            end = 248.0 + width,
            thousands = value / 1000.0,
        );
    }
    svg + "</svg>\n"
}
