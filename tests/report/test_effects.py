import pytest

from pomona.config.compose import ConfigComposer
from pomona.report.comparison import compare_arms
from pomona.report.effects import compute_effects, find_changes
from pomona.runs.run_directory import RunDirectory
from pomona.runs.sweep_directory import ArmRecord, SweepRecord
from pomona.sweeps.arms import expand_arms
from pomona.sweeps.definition import find_sweep_file, read_sweep_definition
from tests.report.support import BASE, offset_base
from tests.simulated import write_score_sweep


def test_grid_yields_main_effects_and_interactions(tmp_path):
    cells = [(a, size) for size in "nsm" for a in (0, 1)]
    gains = {cell: 0.02 * cell[0] + 0.1 * "nsm".index(cell[1]) + 0.03 * (cell == (1, "m")) for cell in cells}
    scores = {str(cell): offset_base(gain, gain, gain + 1e-4 * cell[0]) for cell, gain in gains.items()}
    options = [{"A": "A" * a, "size": f"size={size}"} for a, size in cells]
    effects = compute_effects(
        compare_arms(write_score_sweep(tmp_path, scores, options=options).read_record())
    )
    expected = {"A": 0.03, "size=s": 0.1, "size=m": 0.215, "A × size=s": 0, "A × size=m": 0.03}
    assert {effect.label: effect.difference for effect in effects} == pytest.approx(expected, abs=1e-4)
    assert [effect.verdict for effect in effects] == ["better", "better", "better", "unclear", "better"]


@pytest.mark.parametrize(
    ("sweep_name", "arm_name", "expected"),
    [
        ("pear_ablation", "all", ["P2-P4", "DmixerP", "KWC2f", "DyHead"]),
        ("apple_dwr_placement", "stages 3-4", ["stage 3", "stage 4"]),
    ],
)
def test_named_arm_is_decomposed_into_changes(tmp_path, sweep_name, arm_name, expected):
    definition = read_sweep_definition(find_sweep_file(sweep_name, []))
    arms, _ = expand_arms(ConfigComposer([]), definition, [], multirun=True)
    records = []
    for index, arm in enumerate(arms):
        run = RunDirectory.from_fingerprint(tmp_path, str(index), 0)
        run.write_config(arm.config.model_dump())
        records.append(ArmRecord(arm.name, arm.baseline, arm.options, list(map(str, arm.differences)), [run]))
    changes = find_changes(compare_arms(SweepRecord(sweep_name, "", "test", records)).arms)
    assert {arm.name: names for arm, names in changes.items()}[arm_name] == expected


def test_callback_counts_as_change(tmp_path):
    names = ["base", "A", "B", "both"]
    options = [{"arm": name} for name in names]
    record = write_score_sweep(tmp_path, dict.fromkeys(names, BASE), options=options).read_record()
    for arm in record.arms:
        callbacks = {"freeze": {"_target_": "my.Freeze"}} if arm.name in ("A", "both") else {}
        arm.runs[0].write_config({"recipe": {"lr": 1 + (arm.name in ("B", "both"))}, "callbacks": callbacks})
    assert list(find_changes(compare_arms(record).arms).values()) == [[], ["A"], ["B"], ["A", "B"]]
