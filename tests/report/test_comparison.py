import pytest

from pomona.report.comparison import compare_arms
from tests.report.support import BASE, offset_base
from tests.simulated import write_score_sweep


def compare_scores(output_directory, scores, **options):
    return compare_arms(write_score_sweep(output_directory, scores, **options).read_record())


def test_each_arm_is_compared_with_its_baseline(tmp_path):
    offsets = {"n": 0, "s+": 0.21, "n+": 0.02, "s": 0.2}
    scores = {name: offset_base(*[offset] * 3) for name, offset in offsets.items()}
    comparison = compare_scores(tmp_path, scores, baselines={name: name[0] for name in scores})
    assert [arm.name for arm in comparison.arms] == ["n", "n+", "s", "s+"]
    differences = [comparison.get_primary_score(arm).difference for arm in comparison.compared_arms]
    assert differences == pytest.approx([0.02, 0.01])


def test_difference_uses_only_seeds_that_both_arms_finished(tmp_path):
    comparison = compare_scores(tmp_path, {"base": BASE, "new": [0.5, None, 0.52]})
    assert comparison.get_primary_score(comparison.arms[1]).difference == pytest.approx(0.105)


def test_grid_is_sorted_by_number_of_changes(tmp_path):
    names = ["ABC", "AB", "AC", "A", "BC", "B", "C", "none"]
    options = [{axis: axis * (axis in name) for axis in "ABC"} for name in names]
    baselines = dict.fromkeys(names, "none")
    comparison = compare_scores(tmp_path, dict.fromkeys(names, BASE), baselines=baselines, options=options)
    assert [arm.name for arm in comparison.arms] == ["none", "A", "B", "C", "AB", "AC", "BC", "ABC"]
