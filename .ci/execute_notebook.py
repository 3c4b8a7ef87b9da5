"""Execute the notebook whose path is the argument, and fail if a cell raises.

`jupyter execute` releases its TCP ports before the kernel binds them, so a kernel can find one in use and fail to
start. This script connects through Unix sockets in a temporary directory instead.
"""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from traitlets.config import Config

notebook_path = Path(sys.argv[1])
notebook = nbformat.read(notebook_path, as_version=4)
print(f"Executing {notebook_path}", flush=True)
with tempfile.TemporaryDirectory() as socket_directory:
    config = Config(KernelManager={"transport": "ipc", "ip": f"{socket_directory}/kernel"})
    nbclient.execute(notebook, cwd=str(notebook_path.parent), config=config)
