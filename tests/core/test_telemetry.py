"""The metrics that go into the event log."""

from outlast.core.telemetry.metrics import Curve
from outlast.protocol.messages import Heartbeat


def test_the_curve_averages_over_ranks_and_grows_with_time_not_steps():
    curve = Curve(0)
    curve.begin(2)
    records = []
    for step in range(1, 20_001):
        for rank in range(2):
            records.append(
                curve.add(Heartbeat(recorded=[(step, {"loss": rank * 2.0}, {})]), step / 20)
            )
    records = list(filter(None, records))
    assert records[0].step == 1
    assert records[0].metrics == {"loss": 1.0}
    assert len(records) < 500
