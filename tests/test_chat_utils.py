from dataclasses import asdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ling.batch import SAMPLING, Admission, Batch
from ling.chat_utils import ControlInfo, ControlMessageType


@given(st.integers(1, 5), st.integers(1, 9), st.integers(0, 3), st.booleans(), st.booleans(), st.booleans())
def test_a_batch_survives_the_wire(rows, width, admitted, decoding, masked, scored):
    rng = np.random.default_rng(0)

    def words(*shape):
        return rng.integers(-2, 1000, shape, np.int32)

    admissions = [
        Admission(slot, words(width), words(slot), words(2), words(slot), rng.random(slot, np.float32))
        for slot in range(admitted)
    ]
    batch = Batch(
        *(decoding, words(rows, width), words(rows), words(rows), words(rows, 3), words(rows), words(rows)),
        sampling=abs(words(rows * len(SAMPLING))).view(SAMPLING),
        admissions=admissions,
        masks=words(rows, 2) if masked else None,
        scored=words(rows, width) if scored else None,
    )
    received = ControlInfo.unpack(ControlInfo(ControlMessageType.NORMAL, batch).pack())
    np.testing.assert_equal(asdict(received.batch), asdict(batch))
