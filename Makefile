BIN := .venv/bin

.PHONY: demo test lint slow gpu gpu-speed race speed
demo: .venv/installed
	$(BIN)/python -m src.train -m model/neck=repgfpn,pan loss=inner_siou,ciou seed=0,1,2

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

slow: .venv/installed
	$(BIN)/pytest -m slow -n auto

gpu: .venv/installed
	$(BIN)/pytest tests/gpu -n 4

gpu-speed: gpu .venv-peer/installed
	$(BIN)/python benchmarks/speed.py gpu $(OPTIONS)

speed: .venv/installed .venv-peer/installed
	$(BIN)/python benchmarks/speed.py $(OPTIONS)

race: .venv/installed .venv-peer/installed
	$(BIN)/python benchmarks/race.py "$(DATA)" $(OPTIONS)

.venv/installed: .python-version pyproject.toml constraints.txt
	sh scripts/create_venv.sh .venv
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@

# An environment of its own, because its OpenCV clashes with the headless one, and its OpenVINO export fails on torch 2.16.
.venv-peer/installed: Makefile
	sh scripts/create_venv.sh .venv-peer
	.venv-peer/bin/python -m pip install "torch<2.15" torchvision ultralytics==8.4.190 openvino click fire shapely tqdm
	.venv-peer/bin/python -m pip install --no-deps sahi==0.12.8
	touch $@
