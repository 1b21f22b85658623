"""`pomona describe`: a summary of the composed model."""

import json
from dataclasses import asdict

from rich import box
from rich.table import Table

from pomona.cli.main import create_config_parser, create_console
from pomona.errors import InputError

EXAMPLES = """examples:
  pomona describe model/neck=repgfpn model/attention=ema
  pomona describe model.scale=s recipe.image_size=320 --classes 3 --json
  pomona describe model.weights=yolov8n.pt model/block=c2f_dwr"""


def run_describe(argv: list[str]) -> int:
    """Run `pomona describe` with the arguments `argv`, and return the exit status."""
    parser = create_config_parser("describe", "Show a model's modules, shapes and costs.", EXAMPLES)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--classes", type=int, help="the class count (default: that of dataset.root, else 1)")
    parser.add_argument("--depth", type=int, default=2, help="the depth of the module tree (default: 2)")
    options = parser.parse_intermixed_args(argv)
    if options.classes is not None and options.classes < 1:
        raise InputError(f"--classes must be at least 1, not {options.classes}.")

    from pomona.config.compose import compose_config
    from pomona.config.instantiate import build_dataset_index, build_detector, explain_model_errors

    config = compose_config(["recipe.image_size=640", *options.overrides], options.config_dir)
    class_count = options.classes or 1
    if not options.classes and "root" in config.dataset:
        class_count = len(build_dataset_index(config).classes)

    from pomona.models.complexity import measure_complexity
    from pomona.models.weights.metadata import format_pretrained_info
    from pomona.report.formatting import format_count

    image_size = config.recipe.image_size
    with explain_model_errors():
        detector = build_detector(config, class_count)
        total, *modules = measure_complexity(detector, image_size, options.depth)
    if options.json:
        summary: dict[str, object] = {"format": 1, "parameters": total.parameters, "gflops": total.gflops}
        summary |= {"image_size": image_size, "classes": class_count, "pretrained": detector.pretrained_info}
        summary |= {"places": detector.insertion_points, "parts": list(map(asdict, modules))}
        print(json.dumps(summary, indent=2))
        return 0

    table = Table("module", "type", "output", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("parameters", "GFLOPs"):
        table.add_column(title, justify="right", no_wrap=True)
    for module in modules:
        name = "  " * module.name.count(".") + module.name.rpartition(".")[2]
        shapes = ", ".join("×".join(map(str, shape)) for shape in module.shapes)
        table.add_row(name, module.kind, shapes, f"{module.parameters:,}", f"{module.gflops:.2f}")
    console = create_console()
    console.print(table)
    inputs = f"{image_size} px and {format_count(class_count, 'class')}"
    console.print(f"{total.parameters:,} parameters and {total.gflops:.1f} GFLOPs, unfused, at {inputs}.")
    for kind, names in detector.insertion_points.items():
        console.print(f"model.{kind}.at can be: {', '.join(names)}")
    if summary_line := format_pretrained_info(detector.pretrained_info):
        console.print(summary_line)
    return 0
