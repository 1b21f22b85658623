"""The modules that the fork server imports once for all workers."""

import gc

gc.disable()  # these imports create millions of objects, none of which is garbage
import torch._dynamo  # noqa: E402, F401 (otherwise imported by the first optimizer)

import pomona.launchers.supervisor  # noqa: E402 (defines or imports every class that is sent to a worker)
import pomona.training.profiling  # noqa: E402
import pomona.training.task  # noqa: E402, F401

gc.freeze()
gc.enable()
