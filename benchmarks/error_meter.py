"""One figure for how far a result is from the verifier's float64 reference."""

import math

from torch import Tensor

from autogemm.tuning.verify import Verifier


class ErrorMeter(Verifier):
    def relative_error(self, out: Tensor) -> float:
        """Of a first output that was computed elsewhere: ‖out − reference‖ / ‖reference‖."""
        out = out.reshape(self._operands["out0"].shape)[:, self._order]
        norms = [
            (
                float((out[:, x.rows].to(x.expected.dtype) - x.expected).float().norm()),
                float(x.expected.float().norm()),
            )
            for x in self._reference()
            if x.output == 0
        ]
        return math.hypot(*(error for error, _ in norms)) / math.hypot(*(size for _, size in norms))
