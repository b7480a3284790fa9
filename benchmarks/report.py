"""Writes every figure and chart of docs/performance.md and the README, from benchmarks/results/.

In a page, what follows a line `<!-- figures: NAME -->` up to the next empty one is written here.
"""

from __future__ import annotations

import dataclasses
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks import append, chart, cpu, host, models, sweep
from benchmarks.named import DECODING, TRAINING
from benchmarks.nvcc import ROOT
from benchmarks.records import (
    COMPILED,
    DIRECTIONS,
    EAGER,
    FLASHINFER,
    PADDLE,
    Results,
    Row,
    leads,
    percentile,
    ratios,
)

PAGES = ["README.md", "README_cn.md", "docs/performance.md"]
DATA = ROOT / "benchmarks" / "results"
REGION = re.compile(r"^(<!-- figures: (\w+) -->\n)(?:.+\n)*", re.MULTILINE)
Numbers = Iterable[float | None]


def _both(values: Numbers, digits: int = 2) -> str:
    """Forward / backward."""
    return " / ".join(f"{x:.{digits}f}" for x in values if x is not None)


def _range(values: Numbers, digits: int = 2) -> str:
    known = sorted(filter(None, values))
    ends = dict.fromkeys(f"{x:.{digits}f}" for x in known[:1] + known[-1:])
    return " to ".join(ends) or "(not measured)"


def _listed(words: Iterable[str]) -> str:
    *first, last = [*words]
    return f"{', '.join(first)} and {last}" if first else last


def _paragraph(*sentences: str) -> str:
    return textwrap.fill(" ".join(filter(None, sentences)), 100, break_on_hyphens=False)


def _table(words: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = "|" + "---|" * len(words) + "--:|" * len(figures)
    header, *lines = (f"| {' | '.join(cells)} |" for cells in [[*words, *figures], *rows])
    return "\n".join([header, rule, *lines])


def _spread(rows: Sequence[Row], percent: int) -> str:
    return _both(percentile(rows, direction, percent) for direction in DIRECTIONS)


def _in_full(row: Row) -> str:
    return f"{row.shape}: {row.variant}"


def _beside_compile(rows: list[Row]) -> list[Row]:
    """Those that were timed beside torch.compile, or all if none was."""
    return [row for row in rows if row.over(COMPILED, "forward")] or rows


def _slowest(rows: Sequence[Row]) -> str:
    known = [(ratio, row) for row in rows for x in DIRECTIONS if (ratio := row.of_copy(x))]
    slowest = sorted(known, key=lambda pair: pair[0])[:1]
    return "".join(_in_full(row) for _, row in slowest)


@dataclasses.dataclass
class Report:
    """Each public method makes the region of its name. Times are the first card's."""

    cards: dict[str, Results]
    on_host: Results

    @property
    def _first(self) -> tuple[str, Results]:
        return next(iter(self.cards.items()))

    def _each_card(self, figure: Callable[[Results], str]) -> str:
        return _listed(f"{figure(results)} on the {card}" for card, results in self.cards.items())

    def _named(
        self, title: str, rows: Iterable[Row], peers: Sequence[str], in_full: bool = False
    ) -> str:
        by_name = [{row.name: row for row in results.rows()} for results in self.cards.values()]

        def cells(row: Row) -> list[str]:
            same = [each.get(row.name, Row(row.group, row.name, {})) for each in by_name]
            ours, *theirs = (
                _both((row.figures.get(who + x) for x in DIRECTIONS), 1)
                for who in ["", *(f"{peer} " for peer in peers)]
            )
            of_copy = [_both(map(x.of_copy, DIRECTIONS)) for x in same]
            return [row.label, _in_full(row) if in_full else row.shape, *of_copy, ours, *theirs]

        return _table([title, "Shape"], [*self.cards, "Time", *peers], map(cells, rows))

    def _drawn(self, group: str, labels: Iterable[str], percents: dict[str, int]) -> str:
        figures = [f"{card}: {name}" for card in self.cards for name in percents]
        last_card, last = [*self.cards.items()][-1]
        rows = []
        for label in labels:
            each = [results.rows(group, label) for results in self.cards.values()]
            counts = _range((len(ratios(x, "forward")) for x in each), 0)
            spreads = [_spread(x, percent) for x in each for percent in percents.values()]
            rows.append([label, counts, *spreads, _slowest(last.rows(group, label))])
        return _table(["Shapes"], ["Draws", *figures, f"The worst on the {last_card}"], rows)

    def _headline_figures(self) -> dict[str, object]:
        """Of the first card: its first model with the norm, and the rotation alone."""
        card, results = self._first
        model = results.rows("qk-norm")[0]
        batch, seq = map(int, model.shape.split(", ")[:2])
        training, decoding = (results.rows("rotation", x) for x in (TRAINING, DECODING))

        def both_ways(who: str) -> str:
            return _range([sum(model.figures.get(who + x, 0) for x in DIRECTIONS)], 0)

        return {
            "card": card,
            "model": model.label,
            "tokens": batch * seq,
            "ours": both_ways(""),
            "eager": both_ways(f"{EAGER} "),
            "compiled": both_ways(f"{COMPILED} "),
            "of_copy": _range(ratios(training, "forward")),
            "training": _range((x.over(PADDLE, "forward") for x in training), 1),
            "decoding": _range((x.over(PADDLE, "forward") for x in decoding), 1),
        }

    def headline(self) -> str:
        text = (
            "On an {card}, each layer of {model} spends {ours} µs on the norm and rotation of q "
            "and k, forward and backward, for {tokens:,} tokens. The unfused ops of model code "
            "take {eager} µs in PyTorch, and {compiled} µs under torch.compile. The rotation "
            "alone runs at {of_copy} of the speed of a copy in training. Paddle's own kernel "
            "takes {training} times as long there, and {decoding} times in decoding."
        )
        return _paragraph(text.format(**self._headline_figures()))

    def headline_cn(self) -> str:
        text = (
            "在 {card} 上，{model} 的每一层对 q 和 k 做归一化和旋转，前向加反向共需 {ours} µs"
            "（{tokens:,} 个 token）。模型代码中未融合的算子在 PyTorch 中需要 {eager} µs，"
            "经 torch.compile 编译后需要 {compiled} µs。训练时，单独旋转的速度为显存拷贝的 "
            "{of_copy} 倍，Paddle 内置算子的耗时是本库的 {training} 倍，解码时为 {decoding} 倍。"
        )
        return text.format(**self._headline_figures()).replace(" to ", " 至 ")

    def model_draws(self) -> str:
        percents = {"median": 50, "10th percentile": 10, "worst": 0}
        return self._drawn("models", (models.LONG, models.SHORT), percents)

    def qk_norm(self) -> str:
        rows = _beside_compile(self._first[1].rows("qk-norm"))
        return self._named("Model", rows, [COMPILED, EAGER], in_full=True)

    def rotation(self) -> str:
        rows = [row for x in (TRAINING, DECODING) for row in self._first[1].rows("rotation", x)]
        return self._named("Use", rows, [COMPILED, FLASHINFER, PADDLE])

    def rotation_variants(self) -> str:
        def lowest(group: str, label: str | None = None) -> str:
            return _listed(
                _range(
                    sorted(r for x in DIRECTIONS for r in ratios(each.rows(group, label), x))[:1]
                )
                for each in self.cards.values()
            )

        labels = dict.fromkeys(row.label for row in self._first[1].rows("rotation"))
        others = [
            f"{lowest('rotation', x)} with {x}" for x in labels if x not in (TRAINING, DECODING)
        ]
        return _paragraph(
            f"The lowest ratios on the {_listed(self.cards)} are {'; '.join(others)};",
            f"and {lowest('apply')} with the views and tables that models pass, such as Llama,",
            "ERNIE, gpt-oss, GLM-4.5 and DeepSeek.",
        )

    def other_ops(self) -> str:
        results = self._first[1]
        rows = _beside_compile(results.rows("fused") + results.rows("softmax"))
        appends = results.rows("append", append.WITH_NORM)
        return self._named("Op", [*rows, *appends[:1], *appends[-1:]], [COMPILED, FLASHINFER])

    def memory(self) -> str:
        rows = self._first[1].rows("memory")
        peaks = [_range(row.figures.get(f"{x} peak") for row in rows) for x in DIRECTIONS]
        return _paragraph(
            f"Rotating views of q and k allocates {peaks[0]} times the results' bytes in forward,",
            f"and {peaks[1]} times in backward, where the norm's weights need some scratch.",
        )

    def any_shape(self) -> str:
        return self._drawn("sweep", sweep.KINDS, {"median": 50, "worst": 0})

    def against_compile(self) -> str:
        def timings(results: Results) -> list[float]:
            return [lead for x in DIRECTIONS for lead, _ in leads(results.rows(), COMPILED, x)]

        faster = self._each_card(lambda x: f"{sum(y < 1 for y in timings(x))} of {len(timings(x))}")
        best = self._each_card(lambda x: _range(sorted(timings(x))[:1]))
        return _paragraph(
            f"Of the timings beside it, torch.compile is faster in {faster}.",
            f"Its lowest time, divided by ours, is {best}.",
        )

    def host_and_cpu(self) -> str:
        def calls(label: str, state: int) -> list[Row]:
            return [x for x in self.on_host.rows("host", label) if x.variant == host.STATES[state]]

        def times_as_long(label: str, state: int, digits: int = 2) -> str:
            return _range((row.quotient("call", "beside") for row in calls(label, state)), digits)

        def of_clone(dtype: str) -> str:
            return _range(ratios(self.on_host.rows("cpu", f"Rotation in {dtype}"), "forward"))

        alone = _range((row.figures.get("call") for row in calls(host.CALL, 0)), 0)
        rotations = [row for row in self.on_host.rows("cpu") if row.label != "Softmax"]
        unfused = _range((row.over(cpu.UNFUSED, "forward") for row in rotations), 0)
        return _paragraph(
            f"A call on tiny tensors takes {alone} µs on the host:",
            f"{times_as_long(host.CALL, 0, 1)} times as long as Paddle's `q + k`, or",
            f"{times_as_long(host.CALL, 1, 0)} times while both record a gradient. At one token, a",
            f"patched function takes {times_as_long(host.PATCHED, 0)} of its original's time, or",
            f"{times_as_long(host.PATCHED, 1)} while recording. Another library's custom op takes",
            f"{times_as_long(host.FOREIGN, 0)} times as long once this one is imported. On the",
            f"CPU, the rotation's ratio to `Tensor.clone()` is {of_clone('float32')} in float32",
            f"and {of_clone('bfloat16')} in bfloat16. Unfused ops take {unfused} times as long.",
        )

    def runs(self) -> str:
        sentences = []
        for name, results in [*self.cards.items(), ("The host", self.on_host)]:
            runs = [group["run"] for group in results.groups.values()]
            facts = {
                key: _listed(dict.fromkeys(str(run[key]) for run in runs if key in run))
                for key in (
                    "card",
                    "cores",
                    "commit",
                    "Paddle",
                    "nvcc",
                    "PyTorch",
                    "FlashInfer",
                    "seed",
                )
                if any(key in run for run in runs)
            }
            title = facts.pop("card", name)
            sentences.append(f"{title}: {', '.join(f'{key} {x}' for key, x in facts.items())}.")
            if lost := sum(bool(row.failures or not row.figures) for row in results.rows()):
                sentences.append(f"There, {lost} of the rows failed or were not reached.")
        return _paragraph(*sentences)

    def chances(self) -> str:
        choices = [
            f"*{name}*: {', '.join(f'{choice} ({chance})' for choice, chance in each.items())}."
            for name, each in models.CHANCES.items()
        ]
        return _paragraph(
            "The q/k norm's shapes are drawn with these chances, in percent.", *choices
        )


def files(data: Path = DATA, root: Path = ROOT) -> dict[Path, str]:
    """What each page and chart under `root` should hold."""
    paths = [path for path in sorted(data.glob("*.json")) if path.stem != "host"]
    if not paths:
        raise FileNotFoundError(f"{data} has no card's results: see docs/performance.md")
    cards = {path.stem.upper(): Results(path) for path in paths}
    report = Report(cards, Results(data / "host.json"))
    made = {
        root / page: REGION.sub(
            lambda found: f"{found[1]}{getattr(report, found[2])()}\n", (root / page).read_text()
        )
        for page in PAGES
    }
    made[root / "docs/speed.svg"] = chart.peers(*next(iter(cards.items())))
    made[root / "docs/models.svg"] = chart.models(cards)
    return made


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
