"""Tables for papers, in ASCII, needing only the booktabs and graphicx packages."""

from collections.abc import Sequence

from sepbench.reports import wording
from sepbench.reports.layout import Chapter
from sepbench.reports.plain import plain
from sepbench.reports.standings import Contest, Entry

_PREAMBLE = r"""% Written by `sepbench leaderboard`. Needs \usepackage{booktabs,graphicx}.
% One table for each dataset and norm, at the radius that the leaderboard's front page shows.
"""
_HEADER = r"Rank & Defense & Model & Risk & Adv.\ risk & 95\% interval & Certified & Ratio & $\mu$s & Status \\"
_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    wording.NOTHING: "--",
}


def escape(text: str) -> str:
    """`text` as LaTeX prints it. A character that pdfLaTeX may lack is written as its code point."""
    return "".join(_ESCAPES.get(c, c if c.isascii() else f"U+{ord(c):04X}") for c in plain(text))


def latex_tables(chapters: Sequence[Chapter]) -> bytes:
    return "\n".join([_PREAMBLE, *(_table(contest) for chapter in chapters for contest in chapter.plotted)]).encode()


def _table(contest: Contest) -> str:
    board = contest.headline
    norm = r"\infty" if contest.norm == "inf" else contest.norm
    caption = (
        rf"\texttt{{{escape(contest.dataset)}}}, {contest.n} points, adversary \texttt{{{escape(contest.adversary)}}}, "
        rf"$\ell_{{{norm}}}$, $\varepsilon = \mbox{{{board.eps:g}}}$. "
        rf"The floor $\hat S(2\varepsilon)$ is {escape(wording.percent(board.floor))}. "
        r"Rates are in percent, mean $\pm$ standard deviation over seeds. "
        "Ranks are by the certified bound; = marks a tie."
    )
    winners = board.winners
    lines = [
        r"\begin{table}[!htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{caption}}}",
        r"\begin{lrbox}{0}",
        r"\begin{tabular}{rllrrrrrrl}",
        r"\toprule",
        _HEADER,
        r"\midrule",
        *(_row(entry, bold=entry in winners) for entry in board.entries),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{lrbox}",
        r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\usebox{0}}",
        r"\end{table}",
    ]
    return "".join(f"{line}\n" for line in lines)


def _row(entry: Entry, *, bold: bool) -> str:
    spread = rf" $\pm$ {100 * entry.attacked.spread:.1f}" if len(entry.records) > 1 else ""
    certified = escape(wording.mean(entry.certified, sign=""))
    cells = [
        escape(str(entry.rank or wording.NOTHING)),
        escape(entry.label),
        escape(entry.model),
        escape(wording.mean(entry.risk, sign="")),
        escape(wording.mean(entry.attacked, sign="")) + spread,
        escape(wording.interval(entry.attacked)),
        rf"\textbf{{{certified}}}" if bold else certified,
        escape(wording.figure(entry.ratio)),
        escape(wording.figure(entry.query_us)),
        entry.status + (", flagged" if entry.flagged else ""),
    ]
    return " & ".join(cells) + r" \\"
