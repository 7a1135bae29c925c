//! Makes the README's picture: runs a real rollout on the 77-node lab, and saves what the
//! terminal shows as docs/screen.svg.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/fleet/support/mod.rs"]
mod support;

use support::{terminal::Terminal, *};

const SIZE: (u16, u16) = (104, 31);
const CELL: (u16, u16) = (9, 19);
const BACKGROUND: &str = "#14161b";
const PALETTE: [&str; 8] =
    ["#14161b", "#f0717a", "#8fd18a", "#e8c577", "#72a7f2", "#d395ea", "#67c9d6", "#d8dce4"];

fn main() {
    let rig = Rig::ssh(77);
    let _traffic = rig.traffic(rig.zone("b").map(|node| node.port).collect(), 900);
    let mut command = rig.command(&format!("maint {ZONE_B} --change CR-20220 --interval 9s --watch --yes"));
    let mut terminal = Terminal::sized(command.env("HAFLEET_OPERATOR", "oncall"), SIZE.0, SIZE.1);
    terminal.shows("wave 3 of 4 · next in");
    std::thread::sleep(std::time::Duration::from_secs(2));
    rig.zone("b")
        .find(|node| node.states().unwrap().values().any(|bits| *bits == 1))
        .unwrap()
        .reload()
        .unwrap();
    terminal.shows("REPAIRED");
    std::thread::sleep(std::time::Duration::from_secs(1));
    let picture = svg(terminal.emulator.lock().unwrap().screen());
    std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/screen.svg"), picture).unwrap();
}

fn svg(screen: &vt100::Screen) -> String {
    let (width, height) = (SIZE.0 * CELL.0 + 20, SIZE.1 * CELL.1 + 20);
    let mut out = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"-10 -10 {width} {height}\" width=\"{width}\" height=\"{height}\" \
         font-family=\"DejaVu Sans Mono,Menlo,Consolas,monospace\" font-size=\"15\">\n\
         <rect x=\"-10\" y=\"-10\" width=\"{width}\" height=\"{height}\" rx=\"8\" fill=\"{BACKGROUND}\"/>\n"
    );
    let style = |cell: &vt100::Cell| (cell.fgcolor(), cell.bold(), cell.dim(), cell.inverse());
    for row in 0..SIZE.1 {
        let cells: Vec<_> =
            (0..SIZE.0).map(|column| (column * CELL.0, screen.cell(row, column).unwrap())).collect();
        for run in cells.chunk_by(|a, b| style(a.1) == style(b.1)) {
            let (colour, bold, dim, inverse) = style(run[0].1);
            let mut ink =
                PALETTE[if let vt100::Color::Idx(index) = colour { usize::from(index % 8) } else { 7 }];
            if inverse {
                let (x, y, width) = (run[0].0, row * CELL.1, run.len() as u16 * CELL.0);
                out += &format!(
                    "<rect x=\"{x}\" y=\"{y}\" width=\"{width}\" height=\"{}\" fill=\"{ink}\"/>",
                    CELL.1
                );
                ink = BACKGROUND;
            }
            let look = format!(
                "{}{}",
                if bold { " font-weight=\"bold\"" } else { "" },
                if dim { " opacity=\".55\"" } else { "" }
            );
            for word in
                run.split(|(_, cell)| cell.contents().trim().is_empty()).filter(|word| !word.is_empty())
            {
                let text = word
                    .iter()
                    .map(|(_, cell)| cell.contents())
                    .collect::<String>()
                    .replace('&', "&amp;")
                    .replace('<', "&lt;");
                let (x, y, length) = (word[0].0, row * CELL.1 + 14, word.len() as u16 * CELL.0);
                out += &format!(
                    "<text x=\"{x}\" y=\"{y}\" textLength=\"{length}\" fill=\"{ink}\"{look}>{text}</text>"
                );
            }
        }
        out.push('\n');
    }
    out + "</svg>\n"
}
