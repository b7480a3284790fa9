"""The files of results, and what is made of them: verdicts, comparisons and the manual."""

import pytest

from benchmarks import compare, models, report, targets
from benchmarks.__main__ import run_stages
from benchmarks.records import Job, Results, file_name


def job(group, name, **figures):
    return Job(group, name, lambda: {key.replace("_", " "): x for key, x in figures.items()})


def run(path, *jobs, commit="first"):
    groups = dict.fromkeys(each.group for each in jobs)
    stages = [(group, [each for each in jobs if each.group == group]) for group in groups]
    return run_stages(stages, Results(path), {"commit": commit})


@pytest.fixture(autouse=True)
def _leave_the_collector_alone(monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "h200.json"


def test_the_pages_and_charts_are_what_the_results_make():
    for path, text in report.files().items():
        assert path.read_text() == text, "run python -m benchmarks.report"


@pytest.mark.parametrize(
    ("card", "name"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA H200", "h200"), ("NVIDIA H100 PCIe", "h100-pcie")],
)
def test_a_card_has_its_own_file(card, name):
    assert file_name(card) == f"{name}.json"


def test_a_run_replaces_only_its_groups(path):
    run(path, job("apply", "kept", forward=1), job("fused", "gone", forward=2))
    run(path, job("fused", "new", forward=3), commit="second")
    assert Results(path).groups == {
        "apply": {"run": {"commit": "first"}, "rows": {"kept": {"forward": 1}}},
        "fused": {"run": {"commit": "second"}, "rows": {"new": {"forward": 3}}},
    }


def test_a_failing_row_is_recorded_and_the_others_are_measured(path):
    failed = run(path, Job("apply", "bad", lambda: 1 / 0), job("apply", "good", forward=2))
    bad, good = Results(path).rows()
    assert failed == ["apply: bad"]
    assert bad.failures == ["ZeroDivisionError: division by zero"]
    assert good.figures == {"forward": 2}


def test_an_interrupted_run_keeps_its_finished_rows(path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(path, job("apply", "done", forward=1), Job("apply", "cut", interrupt))
    assert [row.figures for row in Results(path).rows()] == [{"forward": 1}, {}]


def test_each_card_has_its_own_targets(tmp_path):
    row = job("models", f"{models.LONG}; shape; variant", forward=100, forward_copy=96)
    for card, words in [("h100", ["MISSED", "met"]), ("h200", ["met", "met"])]:
        run(tmp_path / f"{card}.json", row)
        assert [x.split()[0] for x in targets.verdicts(Results(tmp_path / f"{card}.json"))] == words


def test_a_faster_torch_compile_in_backward_misses_the_target(path):
    figures = {"forward": 10, "backward": 20}
    figures |= {"torch.compile forward": 11, "torch.compile backward": 19}
    run(path, job("fused", "row", **figures))
    assert [x.split()[0] for x in targets.verdicts(Results(path))] == ["met", "MISSED"]


@pytest.mark.parametrize(("backward", "status"), [(101.9, 0), (102.1, 1)])
def test_a_comparison_fails_on_a_row_that_got_slower(path, tmp_path, backward, status):
    run(tmp_path / "old.json", job("apply", "row", forward=100, backward=100))
    run(path, job("apply", "row", forward=50, backward=backward), job("apply", "new", forward=9))
    assert compare.main([str(tmp_path / "old.json"), str(path)]) == status


def test_a_page_gets_its_figures_and_tells_of_lost_rows(path, tmp_path):
    rows = [
        job("models", f"{models.LONG}; {time}; slow", forward=time, forward_copy=100)
        for time in (100, 200, 125)
    ]
    run(path, *rows, Job("models", f"{models.LONG}; 0; bad", lambda: 1 / 0))
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "README_cn.md"):
        (tmp_path / name).write_text("<!-- figures: runs -->\n")
    page = tmp_path / "docs/performance.md"
    page.write_text("Before\n\n<!-- figures: model_draws -->\nstale\nlines\n\nAfter\n")
    made = report.files(tmp_path, tmp_path)
    assert "| From 128 MiB | 3 | 0.80 | 0.56 | 0.50 | 200: slow |" in made[page]
    assert made[page].startswith("Before\n")
    assert made[page].endswith("|\n\nAfter\n")
    assert "stale" not in made[page]
    assert "1 of the rows failed" in made[tmp_path / "README.md"]
