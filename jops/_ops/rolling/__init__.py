"""Reductions over sliding windows: `rolling`.

`statistics.py` builds each reduction from the ops of `ops.py`. Those are written in terms of the merge functions of
`merges.py` and a function that applies a merge to the windows of one axis, which is all that the reference
implementation and `accelerator.py` differ in.
"""

from jops._ops.rolling import accelerator, cpu  # noqa: F401  (importing them registers their implementations)
