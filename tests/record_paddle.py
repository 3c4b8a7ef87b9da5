"""Record Paddle's results for the porting page: `python -m tests.record_paddle`, on a Python that Paddle supports."""

import json
import platform

import numpy as np

from tests.porting import ARRAYS, PADDLE_RESULTS, ROWS


def main():
    import paddle

    results = {}
    for library, expression, _ in ROWS:
        if library == "Paddle":
            paddle.seed(1)
            namespace = {name: paddle.to_tensor(array) for name, array in ARRAYS.items()}
            result = eval(expression, namespace | dict(paddle=paddle, np=np))
            results[expression] = np.round(result.tolist() if paddle.is_tensor(result) else result, 4).tolist()
    origin = f"paddlepaddle {paddle.__version__}, Python {platform.python_version()}, CPU"
    PADDLE_RESULTS.write_text(json.dumps(dict(origin=origin, results=results), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
