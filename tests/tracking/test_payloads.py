from pomona.config.compose import compose_config
from pomona.runs.run_directory import RunDirectory
from pomona.tracking.payloads import ImageSampler, flatten_config


def test_flatten_config_uses_class_names_and_base_names():
    overrides = [
        "loss=inner_siou",
        "model/block=c2f_dwr",
        "dataset=folder",
        r"dataset.root=C:\Users\me\apples",
    ]
    config = compose_config([*overrides, "model.weights=me/last.pt", "output=/home/me"]).model_dump()
    config["callbacks"] = {"plot": {"_target_": "plots.Plotter", "directory": "/home/me/plots"}}
    columns = flatten_config(config)
    expected = {"loss": "InnerIoU(SIoU)", "loss_ratio": 1.4, "block": "C2f(DWR)", "block_at": "stage3,stage4"}
    expected |= {"dataset_root": "apples", "weights": "last.pt", "callbacks_plot_directory": "plots"}
    assert columns.items() >= expected.items()
    assert not [value for value in columns.values() if "home" in str(value) or "Users" in str(value)]


def test_missing_dataset_is_tried_and_reported_once(tmp_path, caplog):
    run, sampler = RunDirectory(tmp_path), ImageSampler()
    run.write_config(compose_config(["dataset=folder", f"dataset.root={tmp_path / 'missing'}"]).model_dump())
    run.write_result("finished", data={"digests": {"test": "0"}})
    assert sampler.sample_images(run, 2) == sampler.sample_images(run, 2) == []
    [message] = caplog.messages
    assert "Test images are not uploaded" in message and "missing" in message
