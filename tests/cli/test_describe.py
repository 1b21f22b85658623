import json

from pomona.cli.main import main


def test_json_has_the_parameters_and_gflops_of_yolov8n(capsys):
    assert main(["describe", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["parameters"], round(summary["gflops"], 1)) == (3_011_027, 8.1)


def test_table_lists_the_insertion_points(capsys):
    assert main(["describe", "model/neck=repgfpn", "--classes", "1"]) == 0
    assert "model.block.at can be: stage1, stage2, stage3, stage4\n" in capsys.readouterr().out
