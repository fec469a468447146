"""Tables for papers, in ASCII, needing only the booktabs and graphicx packages."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

from sepbench.host.plain import plain
from sepbench.reports.standings.boards import Board, Contest, Entry, kind_of
from sepbench.reports.text import columns, notes, wording
from sepbench.reports.text.layout import Chapter
from sepbench.reports.text.wording import Display, Name

_PREAMBLE = r"""% Written by `sepbench leaderboard`. Needs \usepackage{booktabs,graphicx}.
% Each contest has a table over every radius, and one with all columns at the radius of the front page.
"""
_MOST_EPS = 6
_MATHS = {
    **{"ε": r"\varepsilon", "ℓ": r"\ell", "∞": r"\infty", "Ŝ": r"\hat{S}", "µ": r"\mu", "±": r"\pm", "−": "-"},
    **{"↓": r"\downarrow", "↑": r"\uparrow", "≤": r"\leq", "≥": r"\geq", "×": r"\times"},
    **{c: "\\" + unicodedata.name(c).split()[-1].lower().replace("lamda", "lambda") for c in "αβγδηθκλμπρστφω"},
    "Δ": r"\Delta",
}
_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"${command}$" for char, command in _MATHS.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    # After a line break, these would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
    "…": r"\dots{}",
    wording.NOTHING: "--",
}
_ACCENTS = {"\u0300": "`", "\u0301": "'", "\u0308": '"', "\u030c": "v"}


def escape(text: str) -> str:
    """`text` as LaTeX prints it. A character that pdfLaTeX may lack is written as its code point."""
    escaped = "".join(_ESCAPES.get(c) or _letter(c) for c in plain(text))
    return re.sub(r"\$\\ell\$(?:([12])|\$(\\infty)\$)", lambda norm: rf"$\ell_{{{norm[1] or norm[2]}}}$", escaped)


def _letter(char: str) -> str:
    parts = unicodedata.normalize("NFD", char)
    if parts[0].isascii() and parts[1:] in _ACCENTS:
        return rf"\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return char if char.isascii() else f"U+{ord(char):04X}"


def latex_tables(chapters: Sequence[Chapter], display: Display) -> bytes:
    tables = [_PREAMBLE]
    for chapter in chapters:
        for contest in chapter.contests:
            title = f"{display.name(contest.dataset)}: {wording.threat(contest, chapter.contests)}."
            label = f"tab:{chapter.stem(contest)}".replace("_", "-")
            for start in range(0, len(contest.boards), _MOST_EPS):
                boards, part = contest.boards[start : start + _MOST_EPS], f".from{start + 1}" if start else ""
                tables.append(_over_eps(contest, boards, title, label + part, display))
            tables.append(_at_headline(contest, title, f"{label}.headline", display))
    return "\n".join(tables).encode()


def _over_eps(contest: Contest, boards: Sequence[Board], title: str, label: str, display: Display) -> str:
    entries = [entry for board in boards for entry in board.entries]
    flags = list(notes.flag_meanings(entries))
    ends = ["Robust" if display.accuracy else "Adv.", *["Cert."] * any(entry.certified for entry in entries)]
    width, proofs = len(ends), ["Proof"] * (len(ends) - 1)

    def spans(texts: Iterable[str]) -> list[str]:
        return [*(rf"\multicolumn{{{width}}}{{c}}{{{escape(text)}}}" for text in texts), *[""] * len(proofs)]

    rules = (rf"\cmidrule(lr){{{4 + i * width}-{3 + (i + 1) * width}}}" for i in range(len(boards)))
    measure = f"{'Accuracy' if display.accuracy else 'Risk'} (%), {display.term('better')} is better"
    lines = [
        _line(["", "", rf"\multicolumn{{{1 + width * len(boards)}}}{{c}}{{{escape(measure)}}}", *[""] * len(proofs)]),
        _line(["", "", "", *spans(f"ε = {board.eps:g}" for board in boards)]) + " " + "".join(rules),
        _line(["Defense", "Model", "Clean", *ends * len(boards), *proofs]),
        r"\midrule",
    ]
    for series, by_eps in contest.series.items():
        if own := [by_eps[board.eps] for board in boards if board.eps in by_eps]:
            names = (
                wording.text(display.defense(series)),
                display.name(series.model),
                display.rate(own[0].risk.mean, ""),
            )
            rates = (cell for b in boards for cell in _bracket(by_eps.get(b.eps), b, flags, display)[:width])
            proof = columns.proof(own) or wording.NOTHING
            lines.append(_line([*map(escape, names), *rates, *[escape(proof)] * len(proofs)]))
    lines.append(r"\midrule")
    floor = display.term("floor").capitalize()
    for name, values in {floor: [b.floor for b in boards], f"{floor}, all data": [b.floor_all for b in boards]}.items():
        if not all(map(math.isnan, values)):
            lines.append(_line([name, "", "", *spans(display.rate(value, "") for value in values)]))
    caption = (
        f"{title} {notes.threat_model(contest)} Means over seeds. "
        f"The true {display.term('attacked')} lies between the figure from attacks "
        f"({ends[0]}) and the {display.term('certified')}" + " (Cert.)" * len(proofs) + "."
    )
    bold = "Bold: the best certified figure and those tied with it, if clearly better than a constant answer."
    marks = [bold] if any(board.winners for board in boards) else []
    marks += ["In parentheses: not trusted."] if any(e.certified and e.disqualified for e in entries) else []
    marks += (
        [r"$\dagger$: claimed, by code that is not sepbench's, and not ranked."]
        if any(e.claimed for e in entries)
        else []
    )
    return _float(
        caption,
        label,
        "llr" + "r" * width * len(boards) + "l" * len(proofs),
        lines,
        [*marks, *_notes(contest, entries, display)],
    )


def _bracket(entry: Entry | None, board: Board, flags: list[Name], display: Display) -> list[str]:
    if entry is None:
        return ["", ""]
    attacked = escape(display.rate(entry.attacked.mean, "")) + _marks(entry, flags)
    if entry.certified is None:
        return [attacked, "--"]
    certified = escape(display.rate(entry.certified.mean, ""))
    certified = rf"\textbf{{{certified}}}" if entry in board.winners else certified
    certified = f"({certified})" if entry.disqualified else certified
    return [attacked, certified + (r"\textsuperscript{$\dagger$}" if entry.claimed else "")]


def _at_headline(contest: Contest, title: str, label: str, display: Display) -> str:
    board = contest.headline
    shown, flags = columns.used(display, [board]), list(notes.flag_meanings(board.entries))
    # What stands beside a rate has a column of its own, so that the rates line up.
    doubled = ("attacked", "certified")
    titles = (rf"\multicolumn{{2}}{{c}}{{{escape(c.title)}}}" if c.key in doubled else escape(c.title) for c in shown)
    lines = [_line(titles), r"\midrule"]
    for entry in board.entries:
        texts = []
        for column in shown:
            cell = column.cell(entry, board)
            main = escape(wording.text(cell.main).removesuffix("%" if column.numeric else ""))
            main = escape(columns.status(entry)) + _marks(entry, flags) if column.key == "status" else main
            texts.append(
                rf"\textbf{{{main}}}" if entry in board.winners and column.key in ("rank", "certified") else main
            )
            texts += [rf"{{\tiny {escape(cell.aside)}}} {cell.mark}".strip()] if column.key in doubled else []
        lines.append(_line(texts))
    caption = (
        f"{title} {notes.threat_model(contest, board.eps)} {notes.about_board(contest, board, display)} "
        "Rates are in percent, as means over "
        f"seeds, with their standard deviation and 95% interval in small type; {display.term('better')} is better."
    )
    layout = "".join("rl" if column.key in doubled else "r" if column.numeric else "l" for column in shown)
    ranks = filter(None, [notes.BOLD * bool(board.winners), wording.text(notes.about_ranks(board, display))])
    return _float(caption, label, layout, lines, [*map(escape, ranks), *_notes(contest, board.entries, display)])


def _marks(entry: Entry, flags: list[Name]) -> str:
    numbers = sorted({flags.index(Name(kind_of(flag))) + 1 for flag in entry.flags})
    return rf"\textsuperscript{{!{','.join(map(str, numbers))}}}" if numbers else ""


def _notes(contest: Contest, entries: Sequence[Entry], display: Display) -> list[str]:
    flags = (f"!{i} {flag}: {meaning}" for i, (flag, meaning) in enumerate(notes.flag_meanings(entries).items(), 1))
    rows = map(wording.text, notes.about_rows(contest, display))
    several = [columns.SEVERAL_PROOFS] * any(" +" in columns.proof([entry]) for entry in entries)
    return list(map(escape, (*notes.about_contest(contest), notes.ties([contest]), *several, *rows, *flags)))


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _float(caption: str, label: str, layout: str, body: Sequence[str], footnotes: Sequence[str]) -> str:
    lines = [
        r"\begin{table}[!htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{escape(caption)}}}\label{{{label}}}",
        r"\begin{lrbox}{0}",
        rf"\begin{{tabular}}{{{layout}}}",
        r"\toprule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{lrbox}",
        r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\usebox{0}}",
        rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize {' '.join(footnotes)}}}",
        r"\end{table}",
    ]
    return "".join(f"{line}\n" for line in lines)
