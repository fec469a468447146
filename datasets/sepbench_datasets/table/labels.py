"""Finds the column of labels, and names its classes."""

import re
import unicodedata

import pandas as pd

from sepbench import InputError, suggest
from sepbench_datasets.table.columns import FLAGS, NO_NUMBER, Cells, fault, spelling
from sepbench_datasets.table.header import NUMERAL, SAMPLED

SURE = ("target", "labels")
"""Names that only a column of labels has, after `label` itself."""
LIKELY = ("class", "classes", "y", "outcome")
"""Names that a feature may have too."""
MANY = 10
"""A column with more distinct numbers than this is likelier a count than a class."""
_NEVER_A_CLASS = ("", "nan", "#n/a", "<na>")


def as_text(cells: Cells) -> Cells:
    return cells.astype(object).where(cells.notna(), "").map(str)


def label_column(table: pd.DataFrame, label: str | None) -> tuple[str, tuple[str, ...]]:
    """The column that `label` names, by default `label`, or else the best guess; and warnings if it is in doubt."""
    names, wanted = list(table.columns), (label or "label").strip()
    matches = [wanted] if label and wanted in names else [n for n in names if n.casefold() == wanted.casefold()]
    if repeats := len(matches) - 1 + sum(f"{name}.1" in names for name in matches) if matches else 0:
        raise InputError(f"{repeats + 1} columns are called {wanted!r}. Rename all but one.")
    if label and not matches:
        raise InputError(f"label: there is no column {label!r}. {suggest(label, names)[:500]}")
    return (matches[0], ()) if matches else _guess(table)


def _guess(table: pd.DataFrame) -> tuple[str, tuple[str, ...]]:
    """A column with a label's name, unless the last one is likelier; the last; or the only column of words."""
    last, advice = table.columns[-1], "If that is wrong, name the column with --label."
    named = [name for name in table.columns if name.casefold() in SURE + LIKELY and _classes(table[name])]
    likely = sorted(named, key=lambda name: (name.casefold() not in SURE, name != last))
    if likely and (likely[0] == last or (likely[0].casefold() in SURE and len(_classes(table[likely[0]])) <= MANY)):
        return likely[0], ()
    rivals = _classes(table[last])
    if likely and not rivals:
        return likely[0], ()
    if likely:
        fewer = len(_classes(table[likely[0]])) < len(rivals) and not _are_words(rivals)
        chosen, other = (likely[0], last) if fewer else (last, likely[0])
        return chosen, (f"Column {chosen!r} was taken for the labels, and {other!r} for a feature. {advice}",)
    if _are_words(rivals):
        return last, ()
    words = [name for name in table.columns if _are_words(_classes(table[name]))]
    if len(words) == 1 and not 0 < len(rivals) <= MANY:
        return words[0], (f"Column {words[0]!r} was taken for the labels, as {last!r} looks like a feature. {advice}",)
    if odd := next((text for text in as_text(table[last]).unique() if _is_fraction(text)), None):
        raise fault(as_text(table[last]), odd, f"{odd[:40]!r} looks like a feature. Name the labels with --label.")
    doubtful = len(rivals) > MANY or (bool(rivals) and table.columns[0] in words)
    return last, (f"Column {last!r} was taken for the labels only because it is last. {advice}",) if doubtful else ()


def _classes(cells: Cells) -> list[str]:
    """The distinct values, if they could be classes: there are several, some repeat, and none is a fraction."""
    if any(map(_is_fraction, as_text(cells.head(SAMPLED)))):
        return []
    texts = [text for text in as_text(cells.drop_duplicates()) if text.casefold() not in _NEVER_A_CLASS]
    return texts if 1 < len(texts) < max(len(cells), 10) and not any(map(_is_fraction, texts)) else []


def _are_words(texts: list[str]) -> bool:
    return bool(texts) and not any(NUMERAL.fullmatch(text) or text.casefold() in FLAGS for text in texts)


def _is_count(text: str) -> bool:
    """Whether it is a number, and no code such as 01."""
    return bool(NUMERAL.fullmatch(text)) and not re.match(r"0\d", text)


def _is_fraction(text: str) -> bool:
    return bool(NUMERAL.fullmatch(text)) and not _value(text).is_integer()


def _value(text: str) -> float:
    return float(text.replace(",", ".").replace("−", "-"))


def class_names(labels: Cells, least: int) -> tuple[str, ...]:
    """The labels as written, in order: by value if all are numbers. There must be `least` classes."""
    names = list(labels.unique())
    known = [name for name in names if name.casefold() not in NO_NUMBER]
    counted = len(known) > 1 and (all(map(_is_count, known)) or FLAGS.keys() >= set(map(str.casefold, known)))
    seen: dict[str, str] = {}
    for name in names:
        quoted = repr(name[:40])
        if name.casefold() in (NO_NUMBER if counted else _NEVER_A_CLASS):
            written = f" ({quoted})" if name else ""
            raise fault(labels, name, f"the label is missing{written}. Fill it in, or remove the row.")
        if len(names) < least:
            raise fault(labels, name, f"{quoted} is the single class. If these are not the labels, give --label.")
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise fault(labels, name, f"{quoted} holds a line break or another control character. Check the quotes.")
        plain = re.sub(r"^\+|[.,]0*$", "", name).replace("−", "-") if NUMERAL.fullmatch(name) else spelling(name)
        if seen.setdefault(plain, name) != name:
            rare, usual = sorted((name, seen[plain]), key=lambda each: (labels == each).sum())
            raise fault(labels, rare, f"{rare[:40]!r} is also written {usual[:40]!r}. Write each class one way.")
    if all(map(NUMERAL.fullmatch, names)):
        return tuple(sorted(sorted(names), key=_value))
    return tuple(sorted(names, key=lambda name: unicodedata.normalize("NFC", name)))
