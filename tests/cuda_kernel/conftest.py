from importlib.util import find_spec

import torch

from ..triton_kernels.interpreter import speed_up

collect_ignore_glob = []
if not (find_spec("triton") and find_spec("cuda") and find_spec("cuda.bindings")):
    collect_ignore_glob = ["test_*.py"]
elif torch.cuda.is_available():  # these put CPU tensors through Triton's interpreter
    collect_ignore_glob = ["test_auto.py", "test_compiled.py", "test_host.py"]
else:
    speed_up()
